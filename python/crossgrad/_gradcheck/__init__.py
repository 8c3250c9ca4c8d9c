"""Checks a function's derivatives against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .report import MODES, GradcheckError, Report

__all__ = ["GradcheckError", "gradcheck"]


def gradcheck(
    fn: Callable[..., Any],
    *args: Any,
    order: int = 1,
    modes: Sequence[str] = ("forward", "reverse"),
) -> Report:
    """Compares the derivatives of `fn(*args)` with finite differences, and with each other.

    The framework of the floating-point arrays in `args` takes the derivatives of every such array
    in the result. `fn` gets copies, runs many times, and must give the same result each time.

    Args:
        fn: Any function, wrapped or not.
        *args: Any nesting. Every real or complex floating-point array of a framework that
            differentiates is varied, tracked or not, and they must all belong to one. Integer
            arrays, NumPy arrays and other leaves stay fixed.
        order: `2` also checks the JVP and the VJP as functions of the inputs and of their own
            seed, in each of `modes`.
        modes: `("reverse",)` suits a function that has no forward rule.

    Returns:
        A report with `function`, `framework`, `order`, `modes`, `comparisons` and `resolution`.
            The last maps each input to about the least relative error that would have failed.

    Raises:
        GradcheckError: If a derivative is wrong, or `fn` is not repeatable.

    Warns:
        RuntimeWarning: If rounding or kinks hide every derivative.

    Examples:
        >>> import crossgrad as cg, jax.numpy as jnp, torch
        >>> print(cg.gradcheck(cg.wrap("torch", "jax")(jnp.tanh), torch.tensor([0.5, -1.0])))
        gradcheck(tanh) passed in torch: order 1, forward and reverse mode, ...
    """
    if order not in (1, 2):
        raise ValueError(f"gradcheck: order must be 1 or 2, not {order!r}")
    if isinstance(modes, str):
        modes = (modes,)
    if not modes or any(mode not in MODES for mode in modes):
        raise ValueError(f'gradcheck: modes must hold "forward", "reverse" or both, not {modes!r}')
    # NumPy loads only now, so that importing crossgrad stays quick.
    from .check import check

    return check(fn, args, order, tuple(mode for mode in MODES if mode in modes))
