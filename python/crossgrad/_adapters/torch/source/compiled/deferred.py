"""The changes to Python objects that Dynamo has traced, and will make only after the graph's run.

A body must see those that come before its call, and the traced code must not miss the body's own.
"""

from __future__ import annotations

import collections
import functools
import operator
import threading
import types
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch._dynamo import exc, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator

from ....._runtime.reach import Reach
from . import dynamo

_SEQUENCES = (list, set, collections.deque)
_NAMESPACES = (type, types.ModuleType)


class Change(NamedTuple):
    """An attribute, a key of a dict, or with the key `None`, all of a list or a set."""

    owner: Any
    key: Any
    is_attribute: bool
    state: str
    """`"set"`, `"deleted"`, or `"withheld"` for a value that the graph does not pass on."""
    length: int | None
    """Of a list or a set."""


def holder_of(owner: Any, key: Any, is_attribute: bool) -> Any:
    """What holds the value itself: for most attributes, their owner's `__dict__`."""
    is_slot = isinstance(getattr(type(owner), key, None), _SLOTS) if is_attribute else False
    is_in_dict = is_attribute and not (is_slot or isinstance(owner, type))
    return getattr(owner, "__dict__", owner) if is_in_dict else owner


_SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)


class Deferred:
    """What is pending when one call is traced.

    Attributes:
        changes: Those in the body's reach.
        values: Dynamo's variables for the values that the last `find` added.
        turn: Lets one of the graph's calls at a time have its values in the user's objects.
    """

    def __init__(self) -> None:
        self._tracer: Any = InstructionTranslator.current_tx()
        self._effects = self._tracer.output.side_effects
        self.changes: list[Change] = []
        self.values: list[Any] = []
        self._found: set[Hashable] = set()
        # Dynamo keeps this log when it starts a frame again, and takes the same path through it.
        self._log = vars(self._tracer.speculation_log).setdefault("_crossgrad_conflicts", {})
        notes = vars(self._tracer)
        self._serial = notes["_crossgrad_calls"] = notes.get("_crossgrad_calls", 0) + 1
        self.turn = notes.setdefault("_crossgrad_turn", threading.RLock())

    @property
    def must_be_one_graph(self) -> bool:
        return bool(self._tracer.one_graph or self._tracer.error_on_graph_break)

    def find(self, roots: Sequence[object]) -> bool:
        """Adds the changes that `roots` lead to. Tells whether any of them has a value."""
        self.values = []
        pending = [entry for entry in self._pending() if _place(*entry[1:4]) not in self._found]
        if not pending:
            return False
        reach = Reach(roots)
        reached = {*map(id, reach.snapshot.objects), *(id(s[0]) for s in reach.snapshot.slots())}
        for variable, owner, key, is_attribute, value in pending:
            is_shared = isinstance(owner, _NAMESPACES) or owner is self._tracer.f_globals
            if not (key in reach.names if is_shared else id(owner) in reached):
                continue
            if not is_shared and isinstance(owner, dict):
                # Dynamo's own guard of identity cannot always join those on a dict's keys.
                is_same = functools.partial(operator.is_, owner)
                dynamo.guard_code(
                    variable.source.name, is_same, "a wrapped call reads another dict"
                )
            elif not is_shared and not isinstance(owner, types.CellType):
                install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
            name = key if is_attribute else getattr(variable.source, "member", None)
            is_named = (
                isinstance(owner, dict) or name in (None, "cell_contents") or name in reach.names
            )
            state = "deleted" if value is None else _state(value, is_named)
            length = len(value.items) if key is None and not isinstance(owner, dict) else None
            self._found.add(_place(owner, key, is_attribute))
            self.changes.append(Change(owner, key, is_attribute, state, length))
            self.values += [value] * (state == "set")
        return bool(self.values)

    def _tracked(self) -> Iterator[tuple[Any, Any]]:
        """Each object from outside the traced code that it has used, with its variable."""
        for value in self._effects.keepalive:
            variable = self._effects.id_to_variable.get(id(value))
            if type(getattr(variable, "mutation_type", None)).__name__.endswith("Existing"):
                yield value, variable

    def _pending(self) -> Iterator[tuple[Any, Any, Any, bool, Any]]:
        """The variable, owner, key and kind of each change, and its value's variable or `None`."""
        for owner, variable in self._tracked():
            is_global = isinstance(variable, variables.NewGlobalVariable)
            for name, value in self._effects.store_attr_mutations.get(variable, {}).items():
                given = None if isinstance(value, variables.DeletedVariable) else value
                holder = self._tracer.f_globals if is_global else owner
                yield variable, holder, name, not is_global, given
            # An older Dynamo keeps the contents of a subclass's instance in a variable apart.
            apart = (vars(variable).get(f"_{kind}_vt") for kind in ("dict", "list", "set"))
            contents = next((found for found in apart if found is not None), variable)
            if not getattr(contents.mutation_type, "is_modified", False):
                continue
            if isinstance(owner, dict):
                for key, value in _changed_entries(contents):
                    yield variable, owner, key, False, value
            elif isinstance(owner, _SEQUENCES):
                items = [x.vt if isinstance(owner, set) else x for x in contents.items]
                yield variable, owner, None, False, variables.TupleVariable(items)

    def conflict(self) -> str | None:
        """What an earlier trace of this frame found the body and the traced code to share."""
        found: str | None = self._log.get(self._serial)
        return found

    def watch(self, writes: Collection[Hashable]) -> None:
        """Has the frame traced again, with a `conflict`, if it uses what the body writes."""
        output, effects = self._tracer.output, self._effects
        used = [change[:3] for change in self.changes]
        is_pending = effects.has_pending_mutation_of_attr

        def note_read(variable: Any, name: str, *args: Any, **kwargs: Any) -> Any:
            # Dynamo asks this before it reads any attribute or cell.
            if not output.current_tx.f_globals.get("__name__", "").startswith(__package__):
                reads.append((variable, name))
            return is_pending(variable, name, *args, **kwargs)

        def check(_: object) -> None:
            tracked = list(self._tracked())
            owners = {id(variable): owner for owner, variable in tracked}
            used.extend((owners[id(v)], name, True) for v, name in reads if id(v) in owners)
            used.extend(self._entries_read(tracked))
            for owner, key, is_attribute in used:
                holder = id(holder_of(owner, key, is_attribute))
                is_added = holder in writes and not is_attribute and not _has(owner, key)
                if (holder, key) in writes or is_added:
                    self._log[self._serial] = _label(owner, key)
                    self._tracer.speculation_log.clear()
                    raise exc.RestartAnalysis(restart_reason="a wrapped call changes an object")

        reads: list[tuple[Any, str]] = []
        effects.has_pending_mutation_of_attr = note_read
        output.add_graph_finalizer(check)

    def _entries_read(self, tracked: list[tuple[Any, Any]]) -> Iterator[tuple[Any, Any, bool]]:
        """Dynamo tells of these reads only by its guards, and so not when it made them."""
        guarded = {guard.name for guard in self._tracer.output.guards}
        names = self._tracer.f_globals
        yield from ((names, key, False) for key in names if f"G[{key!r}]" in guarded)
        for owner, variable in tracked:
            if isinstance(owner, _SEQUENCES):
                yield owner, None, False
            elif isinstance(owner, dict) and variable.source is not None:
                prefix = variable.source.name
                yield from ((owner, key, False) for key in owner if f"{prefix}[{key!r}]" in guarded)
                # Its length, or a key that the body may add.
                yield owner, _ANY_NEW_KEY, False


_ANY_NEW_KEY = object()


def _has(owner: Any, key: Any) -> bool:
    return isinstance(owner, dict) and key in owner


def _place(owner: Any, key: Any, is_attribute: bool) -> Hashable:
    return id(owner), key, is_attribute


def _label(owner: Any, key: Any) -> str:
    if isinstance(owner, types.CellType):
        return "a variable of its closure"
    whole = f"a {type(owner).__name__}"
    return whole if key is None or key is _ANY_NEW_KEY else f"{key!r} of {whole}"


def _changed_entries(mapping: Any) -> Iterator[tuple[Any, Any]]:
    def key_of(variable: Any) -> Any:
        return variable.value if hasattr(variable, "value") else variable.as_python_constant()

    before = {key_of(getattr(key, "vt", key)): x for key, x in mapping.original_items.items()}
    after = {key_of(key.vt): value for key, value in mapping.items.items()}
    yield from ((key, None) for key in before if key not in after)
    yield from ((k, x) for k, x in after.items() if mapping.is_new_item(before.get(k), x))


def _state(value: Any, is_named: bool) -> str:
    """Passing a value on costs copies and guards, which are wasted if no code spells its name."""
    if value.is_realized() and isinstance(value.realize(), variables.NestedUserFunctionVariable):
        return "withheld"
    numbers = variables.ConstantVariable, variables.SymNodeVariable
    return "set" if is_named or isinstance(value, numbers) else "withheld"
