"""Rewrites a graph with unknown sizes at a few fixed ones, from which all others will be inferred.

That is right only if the graph treats every size alike. Whatever may have a threshold is refused.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ....._protocol import Array
from ....._protocol.fusion import AnySpec, FusionError
from ....._runtime.fusion import blame, sizes
from ....._runtime.fusion.fitting import FIX_LENGTHS, Fit, UnfitError
from .. import tracing
from .graphs import Node
from .guards import GUARDS
from .nests import is_known
from .rewriting import Rewriting
from .runs import Whole
from .substitutes import sliced_axes

_ARITHMETIC = (
    "Add AddV2 AddN Sub Mul Neg Prod Sum RealDiv Reciprocal Pack Unpack ConcatV2 ConcatOffset "
    "DynamicStitch Reshape ExpandDims Squeeze Transpose Tile Fill BroadcastTo BroadcastArgs "
    "BroadcastGradientArgs Range ZerosLike OnesLike Shape ShapeN Size Rank EnsureShape Assert "
    "OptionalFromValue"
)
_ONLY_FIRST = "StridedSlice Slice GatherV2 ReverseV2 TensorListReserve EmptyTensorList"
"""Only the first input of these may depend on an open length."""


class Logged(Rewriting):
    """Folds whatever it can, so that the log shows all that is computed from sizes."""

    most_folded = np.inf, np.inf

    def __init__(self, is_unasked: bool) -> None:
        super().__init__(is_unasked)
        self.log: list[tuple[Node, list[Any]]] = []

    def kernel(self, node: Node, inputs: list[Any]) -> list[Any]:
        self.log.append((node, inputs))
        return super().kernel(node, inputs)


def result_specs(whole: Whole, specs: Sequence[AnySpec]) -> list[AnySpec]:
    fit = Fit(specs)
    walks = [Logged(False) for _ in fit.samples]
    results = [_results(whole, *pair) for pair in zip(walks, fit.samples)]
    for entries in zip(*(walk.log for walk in walks)):
        node = entries[0][0]
        if any(other is not node for other, _ in entries):
            raise _refusal(node)
        if not _treats_alike(node, [inputs for _, inputs in entries]):
            raise _refusal(node)
    try:
        return [_fitted(fit, versions) for versions in zip(*results)]
    except UnfitError:
        cause = "the length of a result is no product of the open ones"
        raise blame.refusal(cause, "", FIX_LENGTHS) from None


def _results(whole: Whole, walk: Logged, specs: Sequence[AnySpec]) -> list[Array]:
    signature = [tf.TensorSpec(spec.shape, spec.dtype) for spec in specs]
    try:
        return list(
            tracing.trace(lambda *x: whole.apply(walk, list(x)), signature).structured_outputs
        )
    except ValueError as error:
        raise _refusal(walk.log[-1][0]) from error


def _fitted(fit: Fit, versions: Sequence[Array]) -> AnySpec:
    shape = map(fit.size, zip(*(x.shape for x in versions), strict=True))
    return sizes.spec_of((getattr(n, "text", n) for n in shape), versions[0].dtype.name)


def _treats_alike(node: Node, samples: list[list[Any]]) -> bool:
    first = samples[0]
    if node.op == "Squeeze" and not node["squeeze_dims"]:
        return not any(_open_axes(samples))
    if node.op == "StridedSlice" and not all(
        _is_unclamped(node, _open_axes(samples), *x) for x in samples
    ):
        return False
    if all(map(is_known, first)):
        values = (map(np.unique, versions) for versions in zip(*samples))
        varying = [len({x.tobytes() for x in versions}) > 1 for versions in values]
        return not any(varying) or all(_has_no_threshold(node, varying, x) for x in samples)
    if node.op.startswith(("Gather", "TensorScatter")) and is_known(first[1]):
        # The guard of fixed indices is folded, so they must fit the shortest array.
        shortest = [1 if flag else n for flag, n in zip(_open_axes(samples), first[0].shape)]
        return bool(np.all(GUARDS[node.op](node, np.broadcast_to(0, shortest), *first[1:])))
    return True


def _has_no_threshold(node: Node, varying: list[bool], inputs: list[Array]) -> bool:
    """For an operation on sizes, whose `varying` inputs differ between the samples."""
    x, y = inputs[0], inputs[-1]
    match node.op:
        case "Equal" | "NotEqual":
            return bool(np.all(x == y))
        case "Cast":
            return bool(node["SrcT"].is_integer or node["DstT"].is_floating)
        case "FloorDiv":
            return bool(np.all(x % y == 0))
        case "Maximum":
            return bool(np.all(y == 1) and np.all(x >= 1))
    return node.op in _ARITHMETIC.split() + ([] if any(varying[1:]) else _ONLY_FIRST.split())


def _open_axes(samples: list[list[Any]]) -> list[bool]:
    """Of the first input."""
    return [len(set(lengths)) > 1 for lengths in zip(*(inputs[0].shape for inputs in samples))]


def _is_unclamped(node: Node, is_open: list[bool], x: Array, begin: Any, end: Any, _: Any) -> bool:
    return not any(
        is_known(bound) and not node[mask] >> n & 1 and abs(bound[n]) > x.shape[axis]
        for n, axis in sliced_axes(node, len(x.shape), begin.shape[0])
        for bound, mask in ((begin, "begin_mask"), (end, "end_mask"))
        if is_open[axis]
    )


def _refusal(node: Node) -> FusionError:
    return node.refusal(f"{node.op} may not treat every value of an open length alike", FIX_LENGTHS)
