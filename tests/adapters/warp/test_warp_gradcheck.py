"""Warp has no `Autodiff`, so `gradcheck` takes its derivatives by its target."""

import pytest

import crossgrad as cg
from support import ramp

wp = pytest.importorskip("warp")


@wp.kernel
def weigh(x: wp.array(dtype=float), counts: wp.array(dtype=int), out: wp.array(dtype=float)):
    i = wp.tid()
    out[i] = wp.sin(x[i]) * x[0] * float(counts[i])


def weighed(x, counts):
    out = wp.empty(len(x), dtype=float, requires_grad=True, device="cpu")
    wp.launch(weigh, len(x), inputs=[x, counts], outputs=[out], device="cpu")
    return out


def arguments():
    return wp.array(ramp(3), device="cpu"), wp.array([1, 2, 3], dtype=int, device="cpu")


def test_a_kernel_passes_and_its_arguments_stay_as_they_were():
    def clearing(x, counts):
        out = weighed(x, wp.clone(counts))
        counts.zero_()
        return out

    x, counts = arguments()
    report = cg.gradcheck(clearing, x, counts, modes=["reverse"])
    assert (report.framework, list(report.resolution)) == ("warp", ["args[0]"])
    assert counts.numpy().tolist() == [1, 2, 3]


def test_a_lost_gradient_is_caught():
    def stopped(x, counts):
        return weighed(wp.clone(x, requires_grad=False), counts)

    with pytest.raises(cg.GradcheckError, match="reverse mode gives 0"):
        cg.gradcheck(stopped, *arguments(), modes=["reverse"])


def test_forward_mode_says_how_to_skip_it():
    with pytest.raises(NotImplementedError, match=r'modes=\("reverse",\) skips it'):
        cg.gradcheck(weighed, *arguments())
