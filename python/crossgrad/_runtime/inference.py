"""Finds what a call returns and what else it does, before a compiled program runs it."""

from __future__ import annotations

import contextlib
import math
import queue
import types
import warnings
from collections.abc import Hashable, Iterator, Sequence
from typing import Literal, NamedTuple

from .. import _core
from .._core import Body, Spec
from .._protocol import Array, Mask, Target
from . import ambient, contents, footprint, hidden, reach
from .audit import Audit
from .footprint import Footprint
from .late import Moment
from .reach import Reach
from .restorers import target_of
from .second_runs import Sandbox
from .spelling import may_draw, may_write

# A trace does without the value of a larger constant, which would have to be copied.
_LARGEST_CONSTANT = 1 << 20
_LARGEST_SETTING = 1 << 10


class Findings(NamedTuple):
    specs: Sequence[Spec] | None
    footprint: Footprint
    moment: Moment


@contextlib.contextmanager
def trial(body: Body) -> Iterator[Body]:
    """A block in which to trace `body`, under its call's settings. It leaves no trace."""
    settings = (
        contextlib.nullcontext() if body.settings is None else body.target.under(body.settings)
    )
    with settings, Sandbox(roots=body.roots):
        yield body


def infer(body: Body, specs: list[Spec], device: int | None, active: Mask) -> Findings:
    """Traces the body or, failing that, runs it. Only data that is not known is made up."""
    target: Target = body.target
    hidden.refuse_withheld(body)
    weights = _own_weights(body, specs, device)
    active = [flag and spec.inexact for flag, spec in zip(active, specs)]

    def known(n: int) -> Array | None:
        # A small buffer may decide a shape, so the value that was passed comes first.
        is_wanted = n not in weights or math.prod(specs[n].shape) <= _LARGEST_SETTING
        given = body.constant(n, specs[n], device) if is_wanted else None
        return weights.get(n) if given is None else given

    boxes: list[Sandbox] = []

    def find(large: Literal["lock", "copy"]) -> tuple[Sequence[Spec], Sandbox, bool]:
        """The results, the block that found them, and whether the body needed values."""
        given = [known(n) if n in weights or _is_small(s) else None for n, s in enumerate(specs)]
        boxes.append(Sandbox(roots=body.roots, large=large))
        with boxes[-1] as box:
            if (traced := target.infer_call(body, specs, device, given, active)) is not None:
                return traced, box, False
        inputs = [
            body.framework.sample(spec, device) if (array := known(n)) is None else array
            for n, spec in enumerate(specs)
        ]
        boxes.append(Sandbox(roots=body.roots, large=large))
        with boxes[-1] as box:
            outputs = target.run_trial(body, inputs, active)
            return [_core.describe(output)[0] for output in outputs], box, True

    try:
        try:
            results, box, reads_values = ambient.apart(find, "lock")
        except Exception:
            if not any(box.has_locked for box in boxes):
                raise
            results, box, reads_values = ambient.apart(find, "copy")
    except Exception as error:
        hidden.explain(body, error)
        error.add_note(
            f"{body.name}: this was raised while the shapes of the result were inferred from "
            "made-up arguments. If the body needs real ones, declare its result with out=."
        )
        raise
    hidden.withhold_made_up(body, box.undone)
    found = _footprint(box, body.ordered)
    _warn_of_streams(body, box.reach, any(box.spent for box in boxes))
    only_read = [x for x in _arrays(box.reach) if _place(x) not in found.writes]
    audit = Audit(body, box.reach, found, reads_values) if results else None
    moment = Moment(body, box.reach, only_read, box.undone, audit, found.draws)
    return Findings(results, found, moment)


def declared(body: Body) -> Findings:
    """For a call whose result is declared, and whose body need not accept made-up data."""
    found = Reach(body.roots)
    if not body.ordered:
        _warn_of_streams(body, found, False)
    writes, places = may_write(found.names, found.users_names), _places(found)
    guess = Footprint(
        draws=may_draw(found.names) or _is_training(found),
        reads=places,
        writes=places if writes else frozenset(),
        writes_arrays=writes and bool(found.snapshot.leaves),
        ordered=body.ordered,
    )
    audit = Audit(body, found, guess, reads_values=False)
    return Findings(None, guess, Moment(body, found, _arrays(found), [], audit, draws=False))


def _warn_of_streams(body: Body, found: Reach, has_spent: bool) -> None:
    def is_read(value: object) -> bool:
        cls, names = type(value), found.users_names
        if cls is types.MethodWrapperType:
            return getattr(value, "__name__", None) == "__next__"
        if cls is queue.SimpleQueue or cls.__module__ == "multiprocessing.queues":
            return not names.isdisjoint(("get", "get_nowait"))
        return "next" in names and hasattr(cls, "__next__") and not hasattr(cls, "fileno")

    may_read = any(map(is_read, found.snapshot.leaves))
    if has_spent or (may_read and any(map(is_read, found.in_use().leaves))):
        warnings.warn(
            f"{body.name} may take items from an iterator, or use a queue. Inferring its shapes "
            "does so too, and its calls may look pure to a compiler. Wrap it with both out= and "
            "ordered=True.",
            RuntimeWarning,
            stacklevel=1,
        )


def _is_small(spec: Spec) -> bool:
    return math.prod(spec.shape) <= _LARGEST_CONSTANT


def _is_training(found: Reach) -> bool:
    return any(key == "training" and value is True for _, key, value in found.snapshot.slots())


def _own_weights(body: Body, specs: list[Spec], device: int | None) -> dict[int, Array]:
    """A model's own weights, to stand in for those that it will be given."""
    find = getattr(body.function, "_crossgrad_stand_ins", None)
    return find(body.arguments(range(len(specs)))[1], specs, device) if find else {}


def _place(array: Array) -> Hashable:
    target = target_of(array)
    return id(array) if target is None else target.memory_id(array)


def _arrays(found: Reach) -> list[Array]:
    return [leaf for leaf in found.snapshot.leaves if _core.framework_of(leaf)]


def _places(found: Reach) -> frozenset[Hashable]:
    slots = found.snapshot.slots()
    arrays = _arrays(found)
    return frozenset(
        (*map(reach.place, slots), *map(id, found.snapshot.objects), *map(_place, arrays))
    )


def _footprint(box: Sandbox, ordered: bool) -> Footprint:
    arrays = {_place(value) for value in box.restored if _core.framework_of(value)}
    arrays |= box.notes.written
    # A body that looks for a key which is not there yet reads the whole of its holder.
    slots = {reach.place(s)[0] if s[2] is reach.UNSET else reach.place(s) for s in box.undone}
    arrays |= {reach.place(s) for s in box.undone if isinstance(s[0], contents.Contents)}
    draws = box.notes.draws or not all(map(_core.framework_of, box.restored))
    # An enclosing body that is being traced does all this too.
    for place in arrays:
        footprint.note_write(place)
    if draws:
        footprint.note_draw()
    return Footprint(
        draws, _places(box.reach), frozenset(arrays | slots), bool(arrays), box.has_stashed, ordered
    )
