"""A fused operation under `torch.export`, whose programs hold no derivative of their own.

torch will differentiate the lowered steps. That is compared with the target's VJP on made-up data.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ...._core import convert
from ...._protocol import Array, FlatFunction
from ...._protocol.fusion import AnySpec, Fused, FusionError
from ...._runtime import registry
from ...._runtime.derivatives import marked, spread
from ...._runtime.fusion import samples, sizes
from ...._runtime.probes import refusal
from .. import private
from . import transforms
from .surroundings import device_of, outside

# Whether the inputs are tame, their scale and that of the cotangents. A rule may act in a range.
_TRIALS = [(False, 1, 1), (False, 16, 1e3), (False, 1e-2, 1), (True, 1, 1e3), (True, 1, 1e-3)]
_TRIALS += [(False, 0, 1)]  # Most kinks are at zero.
_CANCELLED = 1e-5
_NUDGE, _NUDGED_RUNS, _NOISE_MARGIN = 4, 3, 4
_OWN_RULE = "the body's own rule, such as a custom_vjp"

_faults: weakref.WeakKeyDictionary[FlatFunction, dict[int, str]] = weakref.WeakKeyDictionary()


def is_active() -> bool:
    return bool(torch.compiler.is_exporting())


def length(size: Any) -> Any:
    """A symbol stays open, unless the trace has fixed it."""
    return int(size) if str(size).isdigit() else size


def callback_refusal(name: str) -> FusionError:
    return FusionError(
        f"{name}: torch.export cannot hold a call that runs Python on each step. Pass "
        'route="fused" to wrap or wrap_module.'
    )


def require_derivative(op: Fused, arrays: Sequence[Array]) -> None:
    if private.outside_transforms is None and transforms.are_active(arrays):
        feature = f"{op.name}: torch.export of a fused call inside torch.func"
        raise refusal(feature, "temporarily_clear_interpreter_stack")
    for n, fault in faults(op, arrays).items():
        is_tracked = arrays[n].requires_grad or torch.func.debug_unwrap(arrays[n]).requires_grad
        message = (
            f"{op.name} cannot be exported with its gradient: torch would differentiate the "
            f"body's steps, and for {_path(op, n)} {fault}. For inference, export under "
            "torch.no_grad(). For training, use torch.compile."
        )
        if torch.is_grad_enabled() and is_tracked:
            raise FusionError(message)
        if torch.is_grad_enabled():
            warnings.warn(message, stacklevel=1)


def _path(op: Any, n: int) -> str:
    paths = op.fusion.body.paths()
    return str(paths[n]) if n < len(paths) else "a derivative's seed"


def guarded(op: Fused, function: FlatFunction, *arrays: Array) -> list[Array]:
    """`function`, through which a backward pass raises where it would be wrong."""
    if not (wrong := faults(op, arrays)):
        return function(*arrays)
    results = function(*(x.detach() if n in wrong else x for n, x in enumerate(arrays)))
    zero = sum(arrays[n].unsqueeze(0)[:0].sum().real.float() for n in wrong)
    # It is zero too. torch has no derivative for its first operand, and no decomposition.
    gate = torch.igamma(zero + 1, torch.zeros_like(zero))
    return [y - gate.to(y.dtype) if y.is_floating_point() or y.is_complex() else y for y in results]


def faults(op: Fused, arrays: Sequence[Array]) -> dict[int, str]:
    """For each input whose gradient would not be the target's, why."""
    if (function := op.lowered()) not in _faults:
        wrt = [spec.inexact for spec in op.input_specs()]
        with outside():
            try:
                _faults[function] = dict(_compared(op, wrt, device_of(arrays)))
            except Exception as error:
                cause = f"{type(error).__name__}: {error}".partition("\n")[0]
                fault = f"that cannot be held to the body's own VJP ({cause})"
                _faults[function] = dict.fromkeys(marked(range(len(wrt)), wrt), fault)
    return _faults[function]


def _compared(op: Fused, wrt: list[bool], device: Any) -> Iterator[tuple[int, str]]:
    of = [spec.inexact for spec in op.result_specs()]
    if not any(wrt) or not any(of):
        return
    vjp, random = op.tracking(wrt).derive("vjp", wrt, of), np.random.default_rng(0)
    specs, is_compared = sizes.sampled([*op.input_specs(), *marked(op.result_specs(), of)]), False

    def sample(spec: AnySpec, is_tame: bool, scale: float) -> Array:
        values = samples.sample(spec, random, is_tame)
        tensor = convert(values, registry.resolve("torch", "source"), True).to(device)
        return tensor * scale if spec.inexact else tensor

    for is_tame, scale, seed_scale in _TRIALS:
        inputs = [sample(spec, is_tame, scale) for spec in specs[: len(wrt)]]
        seeds = [sample(spec, False, seed_scale) for spec in specs[len(wrt) :]]
        expected = samples.on_host(vjp.lowered()(*inputs[: vjp.kept], *seeds))
        if not samples.are_finite(expected):
            continue
        is_compared, floor = True, _CANCELLED * max(map(samples.largest, expected))
        found = samples.on_host(_by_autograd(op.lowered(), inputs, wrt, spread(seeds, of)))
        if all(samples.agree(*pair, floor) for pair in zip(found, expected)):
            continue
        # A gradient that cancels, or that the body magnifies, may differ by rounding alone.
        nudged = (
            [_nudged(x, random) for x in inputs[: vjp.kept] + seeds] for _ in range(_NUDGED_RUNS)
        )
        others = zip(*(samples.on_host(vjp.lowered()(*arrays)) for arrays in nudged))
        for n, got, wanted, near in zip(marked(range(len(wrt)), wrt), found, expected, others):
            noise = max(samples.largest(other - wanted) for other in near)
            if not samples.agree(got, wanted, floor + _NOISE_MARGIN * noise):
                yield n, f"that differs from {_OWN_RULE if scale else 'the slope of the body at 0'}"
    if not is_compared:
        raise ValueError("it is not finite on made-up data")


def _nudged(x: Array, random: Any) -> Array:
    """By a few units of the last place. Short floats stay, since the tolerance covers them."""
    if x.itemsize < 4 or not (x.is_floating_point() or x.is_complex()):
        return x
    steps = torch.tensor(random.uniform(-_NUDGE, _NUDGE, x.shape), device=x.device)
    return x + x * (steps * torch.finfo(x.dtype).eps).to(x.dtype)


def _by_autograd(
    function: FlatFunction, inputs: list[Array], wrt: list[bool], seeds: list[Array | None]
) -> Sequence[Array]:
    leaves = [x.detach().requires_grad_(flag) for x, flag in zip(inputs, wrt)]
    with torch.enable_grad():
        results = function(*leaves)
    is_root = [y.requires_grad for y in results]
    if not any(is_root):
        return list(map(torch.zeros_like, marked(inputs, wrt)))
    roots, given = marked(results, is_root), marked(seeds, is_root)
    return [*torch.autograd.grad(roots, marked(leaves, wrt), given, materialize_grads=True)]
