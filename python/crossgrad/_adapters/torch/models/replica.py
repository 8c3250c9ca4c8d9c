"""Calls a module with other weights and modes than its own.

Each call gets a shallow replica of the module tree. So the original stays usable while compiled
code runs on another thread, and activation checkpointing finds the call's weights when it
recomputes. A module that refers to its parts in ways that a replica cannot follow runs in place.
"""

from __future__ import annotations

import contextlib
import gc
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...._core import Tree
from ...._protocol import Weights
from ...._protocol.models import Path
from ...._runtime.members import follow
from ...._runtime.reach import Slot
from ..target.run import graph_nodes
from .first_run import FirstRun
from .notes import Notes, Origins

_TABLES = ("_parameters", "_buffers", "_modules")
_SEARCH_DEPTH = 6


class Substitution:
    _switch = b"", b""
    """The modes before and after the latest call that changed the original's."""

    def __init__(self, module: Any, weights: Weights) -> None:
        self.name = type(module).__name__
        self.parts = list(module.modules())
        self.lock = threading.RLock()
        self.originals = {id(weight): name for name, weight in weights.items()}
        # Each place of a weight: the module's number, its table, its key, and the weight's name.
        self.places = [
            (number, table, key, self.originals[id(weight)])
            for number, part in enumerate(self.parts)
            for table in _TABLES[:2]
            for key, weight in getattr(part, table).items()
            if id(weight) in self.originals
        ]
        self.place_of = {place[3]: place[:3] for place in self.places}
        self.buffers = [place for place in self.places if place[1] == "_buffers"]
        self.methods = _stored_methods(self.parts)
        self.in_place = _refers_to_itself(self.parts, weights, self.methods)
        self.verified: set[Path] = set()
        self.notes = Notes(self.parts)

    def own(self, name: str) -> Any:
        number, table, key = self.place_of[name]
        return getattr(self.parts[number], table)[key]

    def flags(self, training: bool | None) -> bytes:
        """Each part's mode. A model that is in the wanted mode keeps its parts' exceptions."""
        with self.lock:
            own = _modes(self.parts)
            if training is None or training == own[0]:
                return own
            parts = self.parts if self.in_place else self._replicas()
            try:
                parts[0].train(training)
                return _modes(parts)
            finally:
                _set_modes(parts, own)

    def as_switched(self, flags: bytes, training: bool | None) -> bytes:
        """A compiled step has the modes of its trace, which its own first run may have changed."""
        before, after = self._switch
        is_wanted = flags == before and training in (None, after[0])
        return after if is_wanted and self.flags(None) == after else flags

    def call(
        self,
        path: Path,
        weights: Weights,
        flags: bytes,
        args: Any,
        kwargs: Any,
        check: Callable[[], None],
        is_first: bool,
    ) -> tuple[Any, Weights]:
        """The result, and the buffers as the call left them. `check` may refuse the call."""

        def trace(origins: Origins) -> dict[int, list[Slot]]:
            given = {name: weight.detach() for name, weight in weights.items()}
            given |= {name: given[name].clone() for *_, name in self.buffers}
            # The first run may have written to the arguments, and this one must not again.
            tree, arrays = Tree.flatten((args, kwargs))
            arrays = [x.clone() if isinstance(x, torch.Tensor) else x for x in arrays]
            with self._holding(given, flags) as parts:
                watch, (own_args, own_kwargs) = self.notes.watch(parts), tree.build(arrays)
                with origins.starting_from(given, arrays):
                    follow(parts[0], path)(*own_args, **own_kwargs)
                return self.notes.found_by(watch)

        with self._holding(weights, flags) as parts:
            watch = self.notes.watch(parts)
            first = FirstRun(parts) if is_first and not self.in_place else None
            out = follow(parts[0], path)(*args, **kwargs)
            check()
            if first is not None:
                first.refuse_lost_work(self.name, lambda hooks: _leads_to(hooks, parts, weights))
            self.notes.keep(watch, trace)
            if path not in self.verified and self._verify(out):
                self.verified.add(path)
            buffers, left = self._buffers(parts, weights), _modes(parts)
        if left != flags:
            with self.lock:
                # A call that was asked for another mode than the original's does not speak for it.
                if _modes(self.parts) == flags:
                    _set_modes(self.parts, left)
                    self._switch = flags, left
        return out, buffers

    @contextlib.contextmanager
    def _holding(self, weights: Weights, flags: bytes) -> Iterator[Sequence[Any]]:
        """The modules to run, with these weights and modes."""
        if not self.in_place:
            parts = self._replicas()
            self._install(parts, weights, flags)
            yield parts
            return
        refusal = (
            f"{self.name}: activation checkpointing would recompute with the original's weights, "
            "since the model holds closures or methods that refer to its own parts. Switch it off, "
            "or reach those parts through self."
        )
        with self.lock, torch.autograd.graph.disable_saved_tensors_hooks(refusal):
            own, own_flags = {name: self.own(name) for name in self.place_of}, self.flags(None)
            try:
                self._install(self.parts, weights, flags)
                yield self.parts
            finally:
                self._install(self.parts, own, own_flags)

    def _replicas(self) -> list[Any]:
        replicas: dict[int, Any] = {id(part): object.__new__(type(part)) for part in self.parts}
        for part in self.parts:
            attributes = vars(replicas[id(part)])
            attributes.update(vars(part))
            attributes["_parameters"] = dict(part._parameters)
            attributes["_buffers"] = dict(part._buffers)
            attributes["_modules"] = children = {}
            for key, child in part._modules.items():
                if child is not None and id(child) not in replicas:
                    raise RuntimeError(
                        f"{self.name}: the part {key!r} was added after wrap_module. Wrap the "
                        "model again."
                    )
                children[key] = replicas.get(id(child))
        for part, key in self.methods:
            method = vars(part).get(key)
            if type(method) is types.MethodType and id(method.__self__) in replicas:
                bound = types.MethodType(method.__func__, replicas[id(method.__self__)])
                vars(replicas[id(part)])[key] = bound
        return list(replicas.values())

    def _install(self, parts: Sequence[Any], weights: Weights, flags: bytes) -> None:
        for number, table, key, name in self.places:
            getattr(parts[number], table)[key] = weights[name]
        _set_modes(parts, flags)

    def _buffers(self, parts: Sequence[Any], given: Weights) -> Weights:
        found: Weights = {}
        for number, _, key, name in self.buffers:
            buffer = parts[number]._buffers[key]
            if name not in found or buffer is not given[name]:
                found[name] = buffer
        return found

    def _verify(self, out: object) -> bool:
        """Refuses a model that reached the original's weights, as through a global variable."""
        outputs = [y for y in Tree.flatten(out)[1] if getattr(y, "requires_grad", False)]
        for node in graph_nodes(outputs):
            if name := self.originals.get(id(getattr(node, "variable", None))):
                raise RuntimeError(
                    f'{self.name}: the model reads "{name}" from the original module, so that '
                    "weight would not be trained. Reach it through its own module, not through a "
                    "global variable or a stored reference."
                )
        return bool(outputs)


def _modes(parts: Sequence[Any]) -> bytes:
    return bytes([part.training for part in parts])


def _set_modes(parts: Sequence[Any], flags: bytes) -> None:
    for part, flag in zip(parts, flags):
        if part.training != flag:
            part.training = bool(flag)


def _stored_methods(parts: Sequence[Any]) -> list[tuple[Any, str]]:
    """The attributes that hold a method of a part, which a replica can bind to its own."""
    own = set(map(id, parts))
    return [
        (part, key)
        for part in parts
        for key, value in vars(part).items()
        if type(value) is types.MethodType and id(value.__self__) in own
    ]


def _refers_to_itself(
    parts: Sequence[Any], weights: Weights, methods: list[tuple[Any, str]]
) -> bool:
    """Whether an attribute, hook or closure leads to a part or a weight outside the tables."""
    if any(isinstance(part, torch.jit.ScriptModule) for part in parts):
        return True
    rebound = {(id(part), key) for part, key in methods}
    values = [
        value.__func__ if (id(part), key) in rebound else value
        for part in parts
        for key, value in vars(part).items()
        if key not in _TABLES
    ]
    return _leads_to(values, parts, weights)


def _leads_to(level: list[object], parts: Sequence[Any], weights: Weights) -> bool:
    own = {*map(id, parts), *map(id, weights.values())}
    seen: set[int] = set()
    for _ in range(_SEARCH_DEPTH):
        if any(id(value) in own for value in level):
            return True
        fresh = {id(value): value for value in level if id(value) not in seen}
        seen.update(fresh)
        level = [inner for value in fresh.values() for inner in _contents(value)]
    return False


def _contents(value: object) -> Sequence[object]:
    if isinstance(value, types.FunctionType):
        return [*(value.__closure__ or ()), *(value.__defaults__ or ())]
    if isinstance(value, type | types.ModuleType | torch.Tensor):
        return ()
    return gc.get_referents(value)
