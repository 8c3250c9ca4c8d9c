"""torch's own samples of its operators, through the fused route and against torch itself.

As a program it runs every entry, or those that are named, and prints the counts.
"""

import argparse
import collections
import concurrent.futures
import multiprocessing
import sys
import warnings

import jax
import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import crossgrad as cg
from support import DEVICE

ENTRIES = {op.full_name: op for op in op_db if op.supports_dtype(torch.float32, DEVICE)}
SAMPLES, LEAST_FUSED = 3, 550


def samples_of(entry):
    """The first, the last and the middle one."""
    torch.manual_seed(0)
    found = list(entry.sample_inputs(DEVICE, torch.float32))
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
        found = [torch.as_tensor(result)] if entry.name == "item" else pytree.tree_leaves(result)
        return [x.to_dense() for x in found if isinstance(x, torch.Tensor)]

    return function, [leaves[n].detach().contiguous() for n in places]


def is_dense(leaf):
    is_there = isinstance(leaf, torch.Tensor) and leaf.device.type == DEVICE
    return is_there and leaf.layout is torch.strided


def tracked_places(entry, tensors):
    """The operands that torch's own tests differentiate."""
    if not entry.supports_autograd or not entry.supported_backward_dtypes(DEVICE) >= {
        torch.float32
    }:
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


def in_64_bits(function, tensors, place, seeds):
    given = [x.double() if x.is_floating_point() else x.clone() for x in tensors]
    start = given[place].requires_grad_()
    values = function(*(x.clone() for x in given))
    ends = [values[n] for n in seeds]
    cotangents = [seed.to(end.dtype) for seed, end in zip(seeds.values(), ends)]
    return torch.autograd.grad(ends, start, cotangents)[0].to(tensors[place].dtype)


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
    try:
        function(*(x.clone() for x in tensors))
    except (RuntimeError, AssertionError) as error:
        raise cg.FusionError(f"torch itself refuses a copy of the sample: {error}") from error
    fused = cg.wrap("jax", "torch", route="fused")(function)
    arrays = cg.convert(tensors, "jax", copy=True)
    jax.eval_shape(fused, *arrays)
    values, wrt, seeds, gradients = in_torch(function, tensors, tracked_places(entry, tensors))

    def both_passes(arrays, cotangents):
        def of_tracked(*tracked):
            given = dict(zip(wrt, tracked))
            results = fused(*(given.get(n, x) for n, x in enumerate(arrays)))
            return [results[n] for n in seeds], results

        if not wrt:
            return fused(*arrays), []
        _, pull, results = jax.vjp(of_tracked, *(arrays[n] for n in wrt), has_aux=True)
        return results, [x.conj() for x in pull([x.conj() for x in cotangents])]

    found = jax.jit(both_passes)(arrays, cg.convert([*seeds.values()], "jax", copy=True))
    for n, (got, expected) in enumerate(zip(found[0], values, strict=True)):
        if "empty" not in entry.name:
            assert_like(got, expected, f"result {n} of {sample.summary()}")
    for n, got, expected in zip(wrt, found[1], gradients, strict=True):
        what = f"gradient {n} of {sample.summary()}"
        try:
            assert_like(got, expected, what)
        except AssertionError:
            # Where a gradient cancels, torch's own float32 result is all rounding.
            assert_like(got, in_64_bits(function, tensors, n, seeds), what)


def refusal_of(name):
    """`None` if every sample fuses. Raises if one that fuses is wrong."""
    refusal = None
    exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
    with warnings.catch_warnings(), jax.enable_x64(True), exact:
        warnings.simplefilter("ignore")
        samples = samples_of(ENTRIES[name])
        for sample in samples:
            try:
                compare(ENTRIES[name], sample)
            except cg.FusionError as error:
                refusal = str(error)
    return refusal if samples else "It has no samples."


def outcome_of(name):
    # XLA's optimiser would take most of the time.
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        refusal = refusal_of(name)
    except Exception as error:
        return "wrong", " ".join(f"{type(error).__name__}: {error}".split())[:400]
    finally:
        jax.clear_caches()
    return ("fused", "") if refusal is None else ("refused", refusal.partition("\n")[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ENTRIES))
    parser.add_argument("--processes", type=int, default=2)
    options, counts = parser.parse_args(), collections.Counter()
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(options.processes, context) as pool:
        for name, (kind, why) in zip(options.names, pool.map(outcome_of, options.names)):
            counts[kind] += 1
            print(kind, name, why, flush=True)
    print(f"torch {torch.__version__} on {DEVICE}, {len(options.names)} entries: {dict(counts)}")
    return counts["wrong"] or (len(options.names) == len(ENTRIES) and counts["fused"] < LEAST_FUSED)


if __name__ == "__main__":
    sys.exit(bool(main()))
