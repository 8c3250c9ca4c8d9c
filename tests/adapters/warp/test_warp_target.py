"""Warp as a target, against the same mathematics in each source."""

import ast
import concurrent.futures
from pathlib import Path

import numpy as np
import pytest
import warp as wp

import crossgrad as cg
from support import DEVICE, FRAMEWORKS, JAX, TORCH, assert_close, error_text, ramp


@wp.kernel
def mix_kernel(a: wp.array(dtype=float), b: wp.array(dtype=float), out: wp.array(dtype=float)):
    i = wp.tid()
    out[i] = wp.sin(a[i]) * b[b.shape[0] - 1 - i]


@wp.kernel
def scale_kernel(
    points: wp.array(dtype=wp.vec3), factor: wp.array(dtype=float), out: wp.array(dtype=wp.vec3)
):
    out[wp.tid()] = points[wp.tid()] * factor[0]


@wp.kernel
def shift_kernel(x: wp.array(dtype=float)):
    x[wp.tid()] += 10.0


def mix(a, b):
    out = wp.empty_like(a)
    wp.launch(mix_kernel, len(a), inputs=[a, b], outputs=[out])
    return out


def shift(x):
    wp.launch(shift_kernel, len(x), inputs=[x], device=x.device)
    return x


def two_steps(a, b):
    return mix(mix(a, b), a)


def native(source):
    def reverse(x):
        return source.take(x, source.array(np.arange(x.shape[0])[::-1], "int32"))

    return lambda a, b: source.sin(source.sin(a) * reverse(b)) * reverse(a)


@pytest.mark.parametrize("source", FRAMEWORKS, ids=str)
def test_gradients_twice_on_one_run(source):
    args = source.array(ramp(4)), source.array(ramp(4, start=-1))
    out, pullback = source.vjp(cg.wrap(source.name, "warp")(two_steps), *args)
    expected, native_pullback = source.vjp(native(source), *args)
    assert_close(out, expected)
    seeds = [source.array(seed) for seed in ([1, 0, -2, 3], [0.5, 4, 1, 0])]
    assert_close([pullback(seed) for seed in seeds], [native_pullback(seed) for seed in seeds])


def test_under_jit_and_vmap():
    import jax

    def step(fn):
        def loss(a, b):
            return (jax.vmap(fn, (0, None))(a, b) * ramp(2, 4)).sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1)))(JAX.array(ramp(2, 4)), JAX.array(ramp(4)))

    assert_close(step(cg.wrap("jax", "warp")(two_steps)), step(native(JAX)))


def overwrites_b(a, b):
    wp.copy(b, mix(a, b))
    return mix(b, a)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("body", "copy"), [(overwrites_b, None), (overwrites_b, True), (two_steps, False)]
)
def test_a_gradient_reaches_an_argument_through_each_of_its_copies(body, copy, batched):
    import torch

    def pulled(fn):
        shape = (3, 4) if batched else (4,)
        args = TORCH.array(ramp(*shape)), TORCH.array(ramp(4, start=-1))
        out, pullback = TORCH.vjp(torch.vmap(fn, (0, None)) if batched else fn, *args)
        return out, pullback(TORCH.array(ramp(*shape, start=2)))

    wrapped = cg.wrap("torch", "warp", copy=copy)(body)
    for _ in range(2):
        assert_close(pulled(wrapped), pulled(native(TORCH)))


def test_a_backward_pass_launches_only_the_adjoints_of_the_body(monkeypatch):
    args = TORCH.array(ramp(4)), TORCH.array(ramp(4, start=-1))
    wrapped = cg.wrap("torch", "warp")(lambda a, b: (mix(a, b), mix(b, a)))
    _, pullback = TORCH.vjp(wrapped, *args)
    steps, backward = [], wp.Tape.backward
    monkeypatch.setattr(wp.Tape, "backward", lambda tape: steps.append(backward(tape)))
    monkeypatch.delattr(wp, "map")
    pullback(args)
    assert len(steps) == 2


def test_only_the_second_argument_is_tracked():
    a, b = TORCH.array(ramp(4)), TORCH.array(ramp(4, start=-1))
    wrapped = cg.wrap("torch", "warp")(two_steps)
    assert_close(
        TORCH.derivative("reverse", lambda b: wrapped(a, b), b),
        TORCH.derivative("reverse", lambda b: native(TORCH)(a, b), b),
    )


def test_vectors_a_scalar_and_a_result_returned_twice():
    @cg.wrap("torch", "warp")
    def scaled(points, factor):
        out = wp.empty_like(points.view(wp.vec3))
        wp.launch(scale_kernel, len(out), inputs=[points.view(wp.vec3), factor], outputs=[out])
        return out, out, factor

    args = TORCH.array(ramp(2, 3)), TORCH.array(1.5)
    assert_close(
        TORCH.derivative("reverse", scaled, *args),
        TORCH.derivative("reverse", lambda p, f: (p * f, p * f, f * 1), *args),
    )


@pytest.mark.parametrize("source", [TORCH, JAX], ids=str)
def test_a_kernel_that_writes_to_its_argument(source):
    wrapped, x = cg.wrap(source.name, "warp")(lambda x: shift(x)), source.array([1, 2])
    for _ in range(3):
        assert_close([wrapped(x), x], [np.array([11, 12]), np.array([1, 2])])
        out, pullback = source.vjp(wrapped, x)
        assert_close([out, *pullback(x), x], [np.array(v) for v in ([11, 12], [1, 2], [1, 2])])


def test_copy_false_shares_and_refuses_a_write():
    x, pointers = TORCH.array([1, 2]), []
    look = cg.wrap("torch", "warp", copy=False)(lambda x: pointers.append(x.ptr))
    look(x)
    look(x)
    assert pointers == [x.data_ptr()] * 2
    with pytest.raises(ValueError, match="writes"):
        cg.wrap("torch", "warp", copy=False)(shift)(x)
    assert_close(x, np.array([1, 2]))


@pytest.mark.parametrize("part", [lambda kept: kept, lambda kept: kept[:2]], ids=["all", "view"])
def test_a_result_in_a_reused_array_keeps_its_values(part):
    kept = wp.zeros(2, dtype=float, device=DEVICE)

    @cg.wrap("jax", "warp")
    def through(x):
        wp.copy(kept, x)
        return part(kept)

    results = [through(JAX.array(values)) for values in ([1, 2], [3, 4])]
    assert_close(results, [np.array([1, 2]), np.array([3, 4])])


def test_threads_keep_their_launches_apart():
    wrapped = cg.wrap("torch", "warp")(two_steps)

    def work(start):
        args = TORCH.array(ramp(4, start=start)), TORCH.array(ramp(4))
        expected = TORCH.derivative("reverse", native(TORCH), *args)
        for _ in range(10):
            assert_close(TORCH.derivative("reverse", wrapped, *args), expected)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_forward_mode_is_a_clear_error():
    x = TORCH.array(ramp(4))
    with pytest.raises(NotImplementedError, match="two_steps.*no forward mode"):
        TORCH.derivative("forward", cg.wrap("torch", "warp")(two_steps), x, x)


def test_a_result_without_requires_grad_has_its_gradient():
    @cg.wrap("torch", "warp")
    def forgetful(x):
        out = wp.empty(len(x), dtype=float)
        wp.launch(mix_kernel, len(x), inputs=[x, x], outputs=[out])
        return out

    x = TORCH.array(ramp(4))
    assert_close(
        TORCH.derivative("reverse", forgetful, x),
        TORCH.derivative("reverse", lambda x: x.sin() * x.flip(0), x),
    )


def test_too_many_axes_are_a_clear_error():
    with pytest.raises(ValueError, match="at most 4 axes") as raised:
        cg.wrap("torch", "warp")(lambda x: x)(TORCH.array(ramp(1, 1, 1, 1, 2)))
    assert "args[0]" in error_text(raised.value)


def test_the_adapter_conforms():
    outcomes = cg.check_adapter("warp", two_steps, ramp(4), ramp(4, start=-1), write=shift)
    assert [title for title, outcome in outcomes.items() if outcome != "passed"] == [
        "forward mode",
        "source",
    ]


def test_the_adapter_uses_only_public_names():
    folder = Path(cg.__file__).parent / "_adapters" / "warp"
    imports = []
    for file in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level <= len(file.relative_to(folder).parts)
                assert not (node.module or "").startswith("crossgrad.")
                imports.append(node)
    used = {name.name for node in imports if node.module == "crossgrad" for name in node.names}
    assert "Adapter" in used
    assert used <= set(cg.__all__)


def through(scratch):
    def body(a, b):
        wp.launch(mix_kernel, len(a), inputs=[a, b], outputs=[scratch])
        return mix(scratch[:], a)

    return cg.wrap("torch", "warp")(body)


def test_a_gradient_left_in_a_captured_array_is_ignored():
    scratch = wp.zeros(4, dtype=float, device=DEVICE, requires_grad=True)
    scratch.grad.fill_(100.0)
    args = TORCH.array(ramp(4)), TORCH.array(ramp(4, start=-1))
    expected = TORCH.derivative("reverse", native(TORCH), *args)
    for _ in range(2):
        assert_close(TORCH.derivative("reverse", through(scratch), *args), expected)


def test_an_intermediate_that_a_later_call_overwrote_is_put_back():
    wrapped = through(wp.zeros(4, dtype=float, device=DEVICE, requires_grad=True))

    def gradient(fn):
        return TORCH.derivative("reverse", lambda x: fn(x, x) + fn(2 * x, x), TORCH.array(ramp(4)))

    assert_close(gradient(wrapped), gradient(native(TORCH)))


def test_a_result_over_foreign_memory_keeps_its_values():
    kept = TORCH.array([0, 0])

    @cg.wrap("torch", "warp")
    def borrowed(x):
        out = wp.from_torch(kept)
        wp.copy(out, x)
        return out

    results = [borrowed(TORCH.array(values)) for values in ([1, 2], [3, 4])]
    assert_close(results, [np.array([1, 2]), np.array([3, 4])])


def test_an_indexed_array_is_a_clear_error():
    indices = wp.array([2, 0], dtype=int, device=DEVICE)
    with pytest.raises(TypeError, match=r"result\[0\].*indices"):
        cg.wrap("torch", "warp")(lambda x: [x[indices]])(TORCH.array(ramp(3)).requires_grad_())
    with pytest.raises(TypeError, match=r"args\[0\].*indices"):
        cg.wrap("warp", "torch")(lambda x: x)(wp.array(ramp(3), device=DEVICE)[indices])
