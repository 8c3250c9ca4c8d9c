"""One call on the fused route: who takes part, and what decides whether it is traced anew."""

from __future__ import annotations

import hashlib
import importlib
import itertools
import os
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ... import _core
from ..._core import Body, Framework
from ..._protocol import Array
from ..._protocol.fusion import FusionError, Inliner, Lowering, Tracer
from .. import contents, reach, registry
from ..reach import Reach
from ..spelling import steps_of, with_nested
from .blame import CALL_BACK

HUB = "jax"
"""Every pair goes through it, so that a framework needs rules to and from this one alone."""

_FUSABLE = ("torch", HUB, "tf")
_ATOMS = (type(None), bool, int, float, complex, str, bytes)


class Leg(NamedTuple):
    """One translation: whose programs it takes, how they are traced, and its rules."""

    framework: Framework
    tracer: Tracer
    lowering: Lowering


def lowering(start: str, end: str) -> Lowering:
    module: Any = importlib.import_module(f"crossgrad._lowerings.{start}_to_{end}")
    return module  # type: ignore[no-any-return]


def unfusable_caller(name: str) -> FusionError:
    return FusionError(
        f'{name}: route="fused" works only between torch, JAX and TensorFlow, and not on the tape '
        f"of crossgrad.grad. Here, {CALL_BACK}."
    )


def _legs(target: str, source: str, device: int | None) -> Iterator[Leg]:
    for start, end in itertools.pairwise(dict.fromkeys([target, HUB, source])):
        framework = registry.resolve(start, "target")
        yield Leg(framework, framework.adapter.target._tracer(device), lowering(start, end))


class Request:
    def __init__(self, body: Body, arrays: Sequence[Array]) -> None:
        source, target = body.source.adapter, body.framework.adapter
        if source.name not in _FUSABLE or target.name not in _FUSABLE:
            raise unfusable_caller(body.name)
        self.body = body
        self.inliner: Inliner = source.source._inliner()
        self.arrays, self.specs, device = self.inliner.describe(body, arrays)
        self.legs = list(_legs(target.name, source.name, device))
        self.tracer = self.legs[0].tracer
        args, kwargs = body.arguments(range(len(arrays)))
        self.roots = [body.function, args, kwargs]
        self.disabled_64_bit = source.arrays.disabled_64_bit()
        settings = self.specs, device, body.settings, self.tracer.settings, self.disabled_64_bit
        found = _readable(body.function, args, kwargs, source.models.is_native)
        text = repr([settings, *_contents(found)]).encode(errors="backslashreplace")
        self.fingerprint = int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())


def _readable(function: Any, args: Any, kwargs: Any, is_callers: Callable[[Any], bool]) -> Reach:
    """The caller's own model changes on each step, but its methods read only a part of it."""
    if type(function) is types.MethodType:
        function, args = function.__func__, (function.__self__, *args)
    if args and is_callers(args[0]) and (names := _attributes_read(function)) is not None:
        args = {name: getattr(args[0], name, None) for name in names}, *args[1:]
    return Reach([function, args, kwargs])


def _attributes_read(function: Any) -> list[str] | None:
    """Of its first argument, if that is all that the function does with it."""
    code = function.__code__ if type(function) is types.FunctionType else None
    if code is None or not code.co_argcount or "super" in code.co_names:
        return None
    names, first = [], code.co_varnames[0]
    for step, following in (p for c in with_nested(code) for p in itertools.pairwise(steps_of(c))):
        loaded = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if ("FAST" in step.opname or "DEREF" in step.opname) and first in loaded:
            if first in loaded[:-1] or following.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                return None
            names.append(following.argval)
    return names


def _contents(found: Reach) -> Iterator[object]:
    """All that the body can read, by value where it can be opened and otherwise by identity."""
    snapshot = found.in_use()
    numbers = {id(value): n for n, value in enumerate(snapshot.objects)}
    unnamed = {reach.place(slot) for slot in found.unnamed()}

    def describe(value: Any) -> object:
        if type(value) in _ATOMS:
            return value
        if id(value) in numbers:
            return [numbers[id(value)]]
        return [*map(describe, value)] if type(value) is tuple else [type(value), id(value)]

    if found.users_names & {"environ", "getenv"}:
        yield dict(os.environ)
    holders = {id(slot[0]) for slot in snapshot.slots()}
    for value in snapshot.objects:
        if isinstance(value, tuple | frozenset):
            yield id(type(value)), [*map(describe, value)]
        elif id(value) in holders or isinstance(value, dict):
            yield id(type(value))
        else:
            yield _identity(value)
    for slot in snapshot.slots():
        if reach.place(slot) not in unnamed and not reach.is_bookkeeping(slot):
            yield numbers.get(id(slot[0])), describe(slot[1]), describe(slot[2])


def _identity(value: Any) -> object:
    if (owner := _core.framework_of(value)) is None:
        # A container of ours is made anew for each call.
        return getattr(type(value), "_crossgrad_fingerprint", id)(value)
    version = owner.adapter.target.version(value)
    if not owner.mutable:
        return id(value), version
    if version is not None:
        # A write through `.data` or NumPy is not counted, so a small array is read too.
        memory = _digest(value) if contents.of_arrays([value]) else None
        return id(value), version, owner.adapter.target.memory_id(value), memory
    return value.shape, str(value.dtype), getattr(value, "strides", None), _digest(value)


def _digest(array: Array) -> bytes:
    return hashlib.blake2b(_core.read_bytes(array) or b"").digest()
