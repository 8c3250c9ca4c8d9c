"""Has a checkpoint's second pass repeat the calls of its first, or keep those that it cannot."""

from __future__ import annotations

import io
import math
import queue
import random
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import _core
from .._core import Node, Op, Samples
from .._protocol import Array, Mask
from . import contents, ordering
from .reach import Reach
from .spelling import may_draw, names_in
from .tickets import Ticket

_ENTROPY = frozenset(("urandom", "getrandom", "secrets", "uuid4", "default_rng", "RandomState"))
_GAUGES = frozenset(("time", "timeit", "datetime", "resource", "psutil", "tracemalloc"))
"""Modules that tell another time, or another use of memory, on each run."""
_SEEDING = frozenset(("seed", "manual_seed", "PRNGKey"))
_LARGEST_DIAGNOSTIC = 512

HIDDEN_DRAWS: list[Callable[[Reach], bool]] = []
"""Each tells whether a body may draw from generators of a framework's that no ticket holds."""


def can_be_repeated(op: Op, results: int) -> bool:
    """Whether a second run of a traced call would do what the first did."""
    found = (ticket := op.ticket()).reach
    if found is None or not ordering.can_be_repeated(op.footprint) or has_hidden_state(op, ticket):
        return False
    # What a gauge shows is mostly logged. It matters as a further result, or as a seed.
    modules = (x.__name__ for x in found.snapshot.objects if type(x) is types.ModuleType)
    may_matter = results > 1 or not _SEEDING.isdisjoint(found.users_names)
    return not may_matter or _GAUGES.isdisjoint(modules)


def has_hidden_state(op: Op, ticket: Ticket) -> bool:
    """Whether the body may read or write what no ticket can rewind."""
    found = ticket.reach
    if op.ordered or found is None or not _ENTROPY.isdisjoint(found.users_names):
        return True
    may_have_stream = any(map(_is_stream, found.snapshot.leaves))
    return may_have_stream and any(map(_is_stream, found.in_use().leaves))


def _is_stream(value: Any) -> bool:
    if issubclass(type(value), types.BuiltinMethodType | types.MethodWrapperType):
        value = value.__self__
    if contents.is_users_cache(value):
        # Only the run that fills it would draw.
        return not value.cache_info().currsize and may_draw(names_in(value.__wrapped__.__code__))
    if issubclass(cls := type(value), io.IOBase):
        return getattr(value, "mode", None) in ("r", "rb")
    kinds = queue.Queue, queue.SimpleQueue, random.SystemRandom
    return hasattr(cls, "__next__") or issubclass(cls, kinds)


class _Repeated(NamedTuple):
    ticket: Ticket
    samples: Samples
    small: dict[int, Array]
    """Copies of the small ones among several results, which may be timings or the like."""


class _Kept(NamedTuple):
    op: Op
    outputs: list[Array]
    node: Node | None


FirstRun = _Repeated | _Kept


def run(
    op: Op, arrays: list[Array], active: Mask | None, collect: bool, first: FirstRun | None
) -> tuple[list[Array], Node | None, FirstRun]:
    """An eager `op.run` and its record. Given the `first`, it repeats that run without a trace."""
    if isinstance(first, _Repeated):
        return *_repeat(op, arrays, active, collect, first), first
    if first is None:
        ticket = op.ticket()
        found: Any = ticket.reach
        if not has_hidden_state(op, ticket) and not any(ask(found) for ask in HIDDEN_DRAWS):
            outputs, node = op.run(arrays, active, collect)
            ticket.settle()
            ticket.note_end()
            small = _small(outputs) if len(outputs) > 1 else {}
            return outputs, node, _Repeated(ticket, Samples(outputs), small)
        first = _keep(op, arrays)
    op.adopt_result(first.op)
    # The region may edit what it gets, or tie it into a cycle with this record.
    return _copies(first.outputs), first.node, first


def _keep(op: Op, arrays: list[Array]) -> _Kept:
    """A first pass may record nothing, and so cannot tell which derivatives will be needed."""
    active = [_core.describe(array)[0].inexact for array in arrays]
    owners = filter(None, map(_core.framework_of, arrays))
    collect = any(owner.adapter.source.collects_captured for owner in owners)
    return _Kept(op, *op.run(_copies(arrays), active, collect))


def _repeat(
    op: Op, arrays: list[Array], active: Mask | None, collect: bool, first: _Repeated
) -> tuple[list[Array], Node | None]:
    # Copies of its state cost a body the views and pointers that it has of them, so they come
    # second. Last comes the present state, for a body that fails to do twice what it does once.
    ticket, errors = first.ticket, []
    for way in "rewound", "copied", "present":
        if way == "copied" and not ticket.has_written():
            continue
        ticket.replaces_written = way == "copied"
        if way == "present":
            ticket.forget_objects()
        try:
            with op.second_run(ticket):
                outputs, node = op.run(arrays, active, collect)
            for n, old in first.small.items():
                if not _core.same_values([old], [outputs[n]]) and _is_constant(node, outputs, n):
                    outputs[n] = _copies([old])[0]
            first.samples.check(Samples(outputs), op.name)
            return outputs, node
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _is_constant(node: Node | None, outputs: list[Array], n: int) -> bool:
    """Whether no gradient flows through one result, so that only its value counts."""
    if node is None or not node.differentiable[n]:
        return True
    owner: Any = _core.framework_of(outputs[n])
    seeds: list[Array | None] = [None] * len(outputs)
    seeds[n] = owner.sample(*_core.describe(outputs[n]))
    # A pass would add to the gradients of captured weights.
    gradients = None if node.reaches_weights else [x for x in node.vjp(seeds) if x is not None]
    zeros = [owner.zeros(*_core.describe(gradient)) for gradient in gradients or ()]
    return gradients is not None and _core.same_values(zeros, gradients)


def _small(outputs: list[Array]) -> dict[int, Array]:
    places = [n for n, y in enumerate(outputs) if math.prod(y.shape) <= _LARGEST_DIAGNOSTIC]
    return dict(zip(places, _copies([outputs[n] for n in places]), strict=True))


def _copies(arrays: Sequence[Any]) -> list[Array]:
    owners: list[Any] = list(map(_core.framework_of, arrays))
    return [_core.convert(x, owner, True) for x, owner in zip(arrays, owners, strict=True)]
