"""Samples of JAX's primitives, through the fused route into torch and against JAX itself.

Most are JAX's own harnesses. `more_primitive_samples` has the primitives and edges that those lack.
As a script, it runs them and prints the counts.
"""

import argparse
import collections
import functools
import random
import sys
import warnings
from typing import Any, NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import torch
from jax._src.internal_test_util import test_harnesses
from more_primitive_samples import MORE

import crossgrad as cg
from support import DEVICE

PUBLIC = {
    value.name
    for module in (jax.extend.core.primitives, jax.lax, jax.lax.linalg)
    for value in vars(module).values()
    if isinstance(value, jax.extend.core.Primitive)
}
LEAST_FUSED = 0.8
NO_REFERENCE = "JAX itself cannot run it."
WIDE = {"int64", "uint64", "float64", "complex128"}
TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2, "float64": 1e-9, "complex128": 1e-9}


class Sample(NamedTuple):
    name: str
    function: Any
    make_arguments: Any


def thin_svd(results):
    if not isinstance(results, tuple | list) or len(results) == 1:
        return results
    values, left, right = results
    count = values.shape[-1]
    return values, (left[..., :count] * values[..., None, :]) @ right[..., :count, :]


# What remains of the results that are not unique.
UNIQUE = {
    "cholesky": jnp.tril,
    "eigh": lambda ys: (ys[1], (ys[0] * ys[1][..., None, :]) @ ys[0].conj().mT),
    "eig": lambda ys: [(abs(y) ** 3).sum(-1) for y in ys],
    "svd": thin_svd,
    "approx_top_k": lambda ys: ys[0],
}


def of_harness(harness):
    unique = UNIQUE.get(harness.group_name, lambda results: results)
    if harness.group_name == "sort" and not harness.params["is_stable"]:
        unique = lambda ys: ys[: harness.params["num_keys"]]
    return Sample(
        harness.fullname,
        lambda *arrays: unique(harness.dyn_fun(*arrays)),
        lambda: harness.dyn_args_maker(np.random.RandomState(0)),
    )


GROUPS = collections.defaultdict(list)
for _harness in test_harnesses.all_harnesses:
    if _harness.filter("cpu"):
        GROUPS[_harness.group_name].append(of_harness(_harness))
for _group, _cases in MORE.items():
    for _n, (_function, *_arrays) in enumerate(_cases):
        GROUPS[_group].append(Sample(f"{_group}_{_n}", _function, functools.partial(list, _arrays)))


def is_key(x):
    return jax.dtypes.issubdtype(getattr(x, "dtype", np.int32), jax.dtypes.prng_key)


def is_tracked(x):
    return x.dtype in (np.float32, np.complex64)


def flat_function(sample, arguments):
    """Keys, and what torch has no type for, are closed over."""
    leaves, tree = jax.tree.flatten(arguments)
    places = [
        n for n, x in enumerate(leaves) if not is_key(x) and hasattr(torch, jnp.result_type(x).name)
    ]

    def function(_, *arrays):
        given = dict(zip(places, arrays))
        results = sample.function(*tree.unflatten([given.get(n, x) for n, x in enumerate(leaves)]))
        results = jax.tree.leaves(results)
        return [jax.random.key_data(y) if is_key(y) else jnp.asarray(y) for y in results]

    # The first argument only tells the caller's framework.
    return function, [np.zeros((), bool), *(np.array(jnp.asarray(leaves[n])) for n in places)]


def both_passes(function, seeds, *arrays):
    def of_tracked(tracked):
        results = function(*(tracked.get(n, x) for n, x in enumerate(arrays)))
        return {n: results[n] for n in seeds}

    tracked = {n: x for n, x in enumerate(arrays) if is_tracked(x)}
    pull = jax.vjp(of_tracked, tracked)[1]
    (gradients,) = pull({n: seed.conj() for n, seed in seeds.items()})
    # Under a derivative, eigh reads both triangles.
    return function(*arrays), {n: gradient.conj() for n, gradient in gradients.items()}


def in_jax(function, arrays):
    """The trace, cotangents, values and gradients. There are none where JAX has no derivative."""
    normal, shapes = np.random.default_rng(0).standard_normal, jax.eval_shape(function, *arrays)
    seeds = {
        n: np.asarray(normal(y.shape) * (1 + 0.5j if y.dtype.kind == "c" else 1), y.dtype)
        for n, y in enumerate(shapes)
        if is_tracked(y) and any(map(is_tracked, arrays))
    }
    try:
        if seeds:
            traced = jax.jit(functools.partial(both_passes, function, seeds)).trace(*arrays)
            return traced.jaxpr, seeds, *traced.lower().compile()(*arrays)
    except (NotImplementedError, ValueError, TypeError, AssertionError):
        pass
    traced = jax.jit(function).trace(*arrays)
    return traced.jaxpr, {}, traced.lower().compile()(*arrays), {}


def names_in(jaxpr):
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    inner = map(names_in, jax.extend.core.subjaxprs(jaxpr))
    return {equation.primitive.name for equation in jaxpr.eqns}.union(*inner)


def assert_like(found, expected, what):
    found, expected = cg.convert(found.detach().cpu(), "numpy", copy=True), np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), what
    if expected.dtype.kind in "biu":
        return np.testing.assert_array_equal(found, expected, what)
    tolerance = TOLERANCES.get(expected.dtype.name, 1e-4)
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    found, expected = found.astype(wide), expected.astype(wide)
    # Of the typical entry, since an extreme one would excuse all the others.
    scale = np.median(np.abs([*expected[np.isfinite(expected) & (expected != 0)], 1e-3]))
    return np.testing.assert_allclose(found, expected, tolerance, tolerance * scale, err_msg=what)


def in_64_bits(function, seeds, arrays):
    def widened(x):
        return x.astype(np.result_type(x.dtype, np.float64)) if is_tracked(x) else x

    tracked = {n: widened(x) for n, x in enumerate(arrays) if is_tracked(x)}
    with jax.enable_x64(True):
        given = lambda tracked: function(*(tracked.get(n, x) for n, x in enumerate(arrays)))
        pull = jax.vjp(lambda tracked: {n: given(tracked)[n] for n in seeds}, tracked)[1]
        (gradients,) = pull({n: widened(seed).conj() for n, seed in seeds.items()})
        return jax.device_get((given(tracked), {n: x.conj() for n, x in gradients.items()}))


def assert_as_exact(found, expected, exact, what):
    """Where rounding is magnified, JAX's own result shows how much error is due."""
    try:
        assert_like(found, expected, what)
    except AssertionError:
        is_alike = found.shape == expected.shape and str(expected.dtype) in str(found.dtype)
        if not (is_alike and is_tracked(expected)):
            raise
        ours, own = (abs(np.asarray(x) - exact()).max() for x in (found.detach().cpu(), expected))
        if not ours <= 4 * own:
            raise


def compare(sample, arguments):
    """The primitives of a sample, and its refusal. Raises if it fuses and is wrong."""
    function, arrays = flat_function(sample, arguments)
    fused = cg.wrap("torch", "jax", route="fused")(function)
    with jax.default_device(jax.devices("cpu")[0]):
        try:
            jaxpr, seeds, values, gradients = in_jax(function, arrays)
        except (NotImplementedError, jax.errors.JaxRuntimeError):
            return set(), NO_REFERENCE
    tensors = [x.to(DEVICE) for x in cg.convert(arrays, "torch", copy=True)]
    try:
        results = fused(*(x.requires_grad_(n in gradients) for n, x in enumerate(tensors)))
        ends, wrt = [results[n] for n in seeds], [tensors[n] for n in gradients]
        cotangents = [torch.tensor(seed, device=DEVICE) for seed in seeds.values()]
        slopes = torch.autograd.grad(ends, wrt, cotangents) if seeds else []
    except cg.FusionError as error:
        if " gives " in str(error):  # The check has found a wrong rule.
            raise
        return names_in(jaxpr), str(error).partition("\n")[0]
    exact = functools.cache(lambda: in_64_bits(function, seeds, arrays))
    for n, (found, expected) in enumerate(zip(results, values, strict=True)):
        assert_as_exact(found, expected, lambda n=n: exact()[0][n], f"result {n}")
    for found, (n, expected) in zip(slopes, gradients.items(), strict=True):
        assert_as_exact(found, expected, lambda n=n: exact()[1][n], f"gradient {n}")
    return names_in(jaxpr), None


def outcome_of(sample):
    """One of four words, the sample's primitives, and why it has not fused."""
    arguments = sample.make_arguments()
    is_wide = any(str(getattr(x, "dtype", "")) in WIDE for x in jax.tree.leaves(arguments))
    exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
    with warnings.catch_warnings(), jax.enable_x64(is_wide), exact:
        warnings.simplefilter("ignore")
        try:
            names, refusal = compare(sample, arguments)
        except Exception as error:
            return "wrong", set(), " ".join(f"{type(error).__name__}: {error}".split())[:400]
    return {None: "fused", NO_REFERENCE: "skipped"}.get(refusal, "refused"), names, refusal


def sweep(samples):
    """Prints each sample that has not fused. Gives the counts and primitives by outcome."""
    # XLA's optimiser would take most of the time.
    jax.config.update("jax_disable_most_optimizations", True)
    counts, primitives = collections.Counter(), collections.defaultdict(set)
    for n, sample in enumerate(samples, 1):
        kind, names, why = outcome_of(sample)
        counts[kind] += 1
        primitives[kind] |= names & PUBLIC
        if why:
            print(kind, sample.name, why, flush=True)
        if n % 100 == 0:
            jax.clear_caches()
    return counts, primitives


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=sorted(GROUPS))
    parser.add_argument("--most", type=int, help="a seeded choice of this many from each group")
    options = parser.parse_args()
    groups = [GROUPS[name] for name in options.groups]
    if options.most:
        groups = [random.Random(0).sample(g, min(len(g), options.most)) for g in groups]
    samples = [sample for group in groups for sample in group]
    print(f"{len(samples)} of {sum(map(len, GROUPS.values()))} samples", flush=True)
    counts, primitives = sweep(samples)
    fused, refused = primitives["fused"], primitives["refused"] - primitives["fused"]
    print(
        f"JAX {jax.__version__} in torch {torch.__version__} on {DEVICE}, samples: {dict(counts)}"
    )
    print(f"{len(fused)} of {len(PUBLIC)} public primitives fuse.")
    print(f"{len(refused)} are refused:", *sorted(refused))
    unseen = PUBLIC - fused - refused
    print(f"{len(unseen)} are in no sample:", *sorted(unseen))
    return counts["wrong"] or (
        len(groups) == len(GROUPS) and len(fused) < LEAST_FUSED * len(PUBLIC)
    )


if __name__ == "__main__":
    sys.exit(bool(main()))
