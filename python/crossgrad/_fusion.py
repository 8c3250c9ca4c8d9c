"""`register_lowering` and `set_fusion_check`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ._runtime.fusion import check, request, rules

# Whose operators a user may add, and in whose arrays the rule is written.
_TABLES = {"torch": "jax", "jax": "torch"}


def register_lowering(op: object, rule: Callable[..., Any]) -> None:
    """Teaches `route="fused"` an operator, or replaces its rule for one.

    A backward operator needs a rule of its own, since the target's autodiff still defines every
    derivative. The rule is checked against the operator like any other, and holds for the
    programs that are compiled from now on.

    Args:
        op: An operator of torch, such as `torch.ops.mylib.cube`, one of its overloads, or a result
            of `torch.library.custom_op`. Or a primitive of JAX, for callers in torch.
        rule: Takes the operator's arguments, with JAX's arrays for tensors, and returns its
            results. For a primitive it takes tensors, and the parameters by keyword. The results
            are cast to the operator's dtypes.

    Examples:
        >>> import crossgrad as cg, jax.numpy as jnp, torch
        >>> @torch.library.custom_op("manual::cube", mutates_args=())
        ... def cube(x: torch.Tensor) -> torch.Tensor:
        ...     return torch.from_numpy(x.numpy() ** 3)
        >>> _ = cube.register_fake(torch.empty_like)
        >>> cg.register_lowering(cube, lambda x: x**3)
        >>> cg.wrap("jax", "torch", route="fused")(lambda x: cube(x) + 1)(jnp.array([2.0]))
        Array([9.], dtype=float32)
    """
    if not callable(rule):
        raise TypeError(f"rule must be a function, not {rule!r}.")
    packages = (cls.__module__.partition(".")[0] for cls in type(op).__mro__)
    if (start := next((name for name in packages if name in _TABLES), None)) is None:
        raise TypeError(f"op must be an operator such as torch.ops.aten.sin, not {op!r}.")
    request.lowering(start, _TABLES[start]).register(op, rule)
    rules.passed.clear()


def set_fusion_check(enabled: bool) -> bool:
    """Switches the check of fused programs on or off, and returns its previous setting.

    The check runs each new program once in the real framework, on made-up data. Without it, a
    wrong rule or a backward pass that cannot be transposed goes unnoticed.

    Examples:
        >>> import crossgrad as cg
        >>> cg.set_fusion_check(False)
        True
        >>> cg.set_fusion_check(True)
        False
    """
    previous, check.is_on = check.is_on, bool(enabled)
    return previous
