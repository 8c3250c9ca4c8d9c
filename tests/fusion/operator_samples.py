"""torch's own samples of its operators, through the fused route and against torch itself."""

import warnings

import jax
import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import crossgrad as cg

ENTRIES = {op.full_name: op for op in op_db if op.supports_dtype(torch.float32, "cpu")}
SAMPLES = 3


def samples_of(entry):
    """The first, the last and the middle one."""
    torch.manual_seed(0)
    found = list(entry.sample_inputs("cpu", torch.float32))
    return [
        found[n] for n in sorted({*np.linspace(0, len(found) - 1, SAMPLES, dtype=int)}) if found
    ]


def flat_function(entry, sample):
    leaves, tree = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [n for n, leaf in enumerate(leaves) if is_dense(leaf)]

    def function(*tensors):
        given = dict(zip(places, tensors))
        first, args, kwargs = tree.unflatten([given.get(n, x) for n, x in enumerate(leaves)])
        # This removes what is not unique, such as the signs of eigenvectors.
        result = sample.output_process_fn_grad(entry(first, *args, **kwargs))
        return [x.to_dense() for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)]

    return function, [leaves[n].detach().contiguous() for n in places]


def is_dense(leaf):
    return isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided


def tracked_places(entry, sample, tensors):
    """The operands that torch's own tests differentiate."""
    if not entry.supports_autograd or not entry.supported_backward_dtypes("cpu") >= {torch.float32}:
        return []
    return [n for n, x in enumerate(tensors) if x.is_floating_point() or x.is_complex()]


def in_torch(function, tensors, places):
    """Values, cotangents and gradients, for as many of `places` as torch can differentiate."""
    for wrt in dict.fromkeys([tuple(places), tuple(places[:1]), ()]):
        given = [x.clone().requires_grad_(n in wrt) for n, x in enumerate(tensors)]
        try:
            values = function(*given)
            live = [n for n, y in enumerate(values) if y.requires_grad]
            seeds = [torch.randn_like(values[n]) for n in live]
            ends, starts = [values[n] for n in live], [given[n] for n in wrt]
            wrt = wrt if live else ()
            found = torch.autograd.grad(ends, starts, seeds, materialize_grads=True) if wrt else []
        except RuntimeError:
            if not wrt:
                raise
            continue
        break
    return values, wrt, dict(zip(live, seeds)), found


def assert_like(found, expected, what):
    expected = cg.convert(expected.detach(), "numpy", copy=True)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), what
    if expected.dtype.kind not in "fcV":
        return np.testing.assert_array_equal(found, expected, what)
    found, expected = (np.asarray(x).astype(np.complex128) for x in (found, expected))
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.testing.assert_allclose(found, expected, 2e-4, 2e-5 * max(largest, 1), err_msg=what)


def compare(entry, sample):
    function, tensors = flat_function(entry, sample)
    places = tracked_places(entry, sample, tensors)
    values, wrt, seeds, gradients = in_torch(function, tensors, places)
    fused = cg.wrap("jax", "torch", route="fused")(function)

    def both_passes(arrays, cotangents):
        def of_tracked(*tracked):
            given = dict(zip(wrt, tracked))
            results = fused(*(given.get(n, x) for n, x in enumerate(arrays)))
            return [results[n] for n in seeds], results

        if not wrt:
            return fused(*arrays), []
        _, pull, results = jax.vjp(of_tracked, *(arrays[n] for n in wrt), has_aux=True)
        return results, [x.conj() for x in pull([x.conj() for x in cotangents])]

    found = jax.jit(both_passes)(*cg.convert((tensors, [*seeds.values()]), "jax", copy=True))
    for n, (got, expected) in enumerate(zip(found[0], values, strict=True)):
        if "empty" not in entry.name:
            assert_like(got, expected, f"result {n} of {sample.summary()}")
    for n, got, expected in zip(wrt, found[1], gradients, strict=True):
        assert_like(got, expected, f"gradient {n} of {sample.summary()}")


def refusal_of(name):
    """`None` if every sample fuses. Raises if one that fuses is wrong."""
    refusal = None
    with warnings.catch_warnings(), jax.enable_x64(True):
        warnings.simplefilter("ignore")
        samples = samples_of(ENTRIES[name])
        for sample in samples:
            try:
                compare(ENTRIES[name], sample)
            except cg.FusionError as error:
                refusal = str(error)
    return refusal if samples else "It has no samples."
