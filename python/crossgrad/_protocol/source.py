"""The part of an adapter that makes a call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from .._core import Op
from .flat import Array
from .fusion import Inliner


class Source:
    """Makes a wrapped call part of the framework's own autodiff.

    A subclass defines `bind`. The default gives values alone.

    Examples:
        >>> import crossgrad as cg, numpy as np
        >>> class Dual:
        ...     __module__ = "dual"
        ...     def __init__(self, value, tangent=None):
        ...         self.value, self.tangent = value, tangent
        >>> class DualArrays(cg.Arrays):
        ...     profile = cg.Profile(["float64"], layouts="any", mutable=False)
        ...     def owns(self, cls):
        ...         return issubclass(cls, Dual)
        ...     def export(self, array, stream):
        ...         return array.value
        ...     def load(self, buffer, stream):
        ...         return Dual(np.from_dlpack(buffer))
        >>> class DualSource(cg.Source):
        ...     def bind(self, op, arrays):
        ...         results, node = op.run(arrays, [x.tangent is not None for x in arrays])
        ...         if node is not None:
        ...             for y, tangent in zip(results, node.jvp([x.tangent for x in arrays])):
        ...                 y.tangent = tangent
        ...         return results
        >>> cg.register_adapter(cg.Adapter("dual", ("dual",), DualArrays(), source=DualSource()))
        >>> square = cg.wrap("dual", "torch")(lambda x: x * x)
        >>> square(Dual(np.array([3.0]), Dual(np.array([1.0])))).tangent.value
        array([6.])
    """

    collects_captured = False
    """Whether its backward passes give gradients to the weights that a body closes over."""

    runs_late = False
    """Whether its compiler traces a call unseen, and runs the body after the caller moved on."""

    _fuse: Callable[[Op, list[Array]], Sequence[Array]] | None = None
    """Stands around `op.fuse` for a call with `route="fused"`, as `bind` does around `op.run`."""

    def bind(self, op: Op, arrays: list[Array]) -> Sequence[Array]:
        """Runs `op` on the caller's arrays, and returns its flat results.

        It finds out which arrays are tracked, and calls `results, node = op.run(arrays, active)`.
        Unless `node` is `None`, it records an operation in its own autodiff whose rules call
        `node.vjp(cotangents)` and `node.jvp(tangents)`.
        """
        return op.run(arrays)[0]

    def is_differentiating(self, array: Array) -> bool:
        """Whether the framework follows `array` for a derivative, other than as an idle weight."""
        return False

    def is_lost_abroad(self, array: Array) -> bool:
        """Whether `array` is tracked, and other frameworks would read it without complaint."""
        return False

    def records_captured(self) -> bool:
        """Whether a weight that a nested body of this framework closes over needs its gradient."""
        return False

    def may_borrow(self) -> bool:
        """Whether a call made now may be given arrays that belong to an enclosing run."""
        return True

    def known_value(self, array: Array) -> Array | None:
        """An argument's value, if that is known while the caller is traced."""
        return None

    def callback(self) -> contextlib.AbstractContextManager[object] | None:
        """A block in which the framework's XLA programs run a body, if they need one."""
        return None

    def _inliner(self) -> Inliner:
        """Its part in the fused route."""
        raise NotImplementedError
