"""The changes to Python objects that Dynamo has traced, and will make only after the graph's run.

A body must see those that come before its call, and the traced code must not miss the body's own.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import threading
import types
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch._dynamo import exc, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.utils.weak import WeakIdKeyDictionary

from ....._runtime.hidden import Withheld
from ....._runtime.reach import UNSET, Reach
from . import dynamo, outline
from .dynamo import Variable

_SEQUENCES = (list, set, collections.deque)
_SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_ANY_NEW_KEY = object()
_NUMBERS = (variables.ConstantVariable, variables.SymNodeVariable)
_NAMESPACES = (type, types.ModuleType)
# What the traced code can make, and no outline can describe.
_OPAQUE = (
    variables.NestedUserFunctionVariable,
    variables.SetVariable,
    variables.lists.DequeVariable,
    variables.IteratorVariable,
)
# By trace, a count of its calls and their turn. By log, the refusals that restarted its frame.
_notes: Any = WeakIdKeyDictionary()


class Change(NamedTuple):
    """An attribute, a key of a dict, or with the key `None`, all of a list or a set."""

    owner: Any
    key: Any
    is_attribute: bool
    stand_in: Any
    """What the body finds there, or `None` if the graph passes the real value on."""


class Unavailable(Withheld):
    """Stands in for a value that the graph does not give to the body."""

    __slots__ = ()

    def __init__(self, name: str, what: str) -> None:
        super().__init__(f"{name}: a compiled function cannot give the body {what}", type(self))

    def __repr__(self) -> str:
        return f"<{self._label}>"

    def explain(self) -> str:
        return f"{self._label}. Pass it as an argument, or drop fullgraph=True."

    __array__ = __iter__ = __index__ = Withheld._refuse


def holder_of(owner: Any, key: Any, is_attribute: bool) -> Any:
    """What holds the value itself: for most attributes, their owner's `__dict__`."""
    is_slot = isinstance(getattr(type(owner), key, None), _SLOTS) if is_attribute else False
    is_in_dict = is_attribute and not (is_slot or isinstance(owner, type))
    return getattr(owner, "__dict__", owner) if is_in_dict else owner


class Deferred:
    """What is pending when one call is traced.

    Attributes:
        changes: Those in the body's reach.
        withholds: Whether the graph keeps back a value whose name the body spells.
        refusal: Why the body and the traced code cannot share their objects, if they cannot.
        turn: Lets one of the graph's calls at a time have its values in the user's objects.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._tracer: Any = InstructionTranslator.current_tx()
        self._effects = self._tracer.output.side_effects
        self.changes: list[Change] = []
        self.withholds = False
        # Dynamo keeps this log when it starts a frame again, and takes the same path through it.
        self._log = _notes.setdefault(self._tracer.speculation_log, {})
        calls, self.turn = _notes.setdefault(self._tracer, (itertools.count(), threading.RLock()))
        self._serial = next(calls)
        self.refusal: str | None = self._log.get(self._serial)

    def find(self, roots: Sequence[object]) -> list[Variable]:
        """Adds the changes that `roots` lead to. Returns the values that the graph passes on."""
        found = {(id(change.owner), *change[1:3]) for change in self.changes}
        pending = [entry for entry in self._pending() if (id(entry[1]), *entry[2:4]) not in found]
        if not pending:
            return []
        reach, values = Reach(roots), []
        reached = {*map(id, reach.snapshot.objects), *(id(s[0]) for s in reach.snapshot.slots())}
        for variable, owner, key, is_attribute, value in pending:
            is_shared = isinstance(owner, _NAMESPACES) or owner is self._tracer.f_globals
            if not (key in reach.names if is_shared else id(owner) in reached):
                continue
            if isinstance(key, variables.VariableTracker):
                self.refusal = (
                    "the compiled function changes a dict that the body reads, at a key that is no "
                    "constant. Use another dict, or drop fullgraph=True."
                )
                return []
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
            # Passing a value on costs copies and guards, which are wasted if no code names it.
            stand_in: Any = None
            if value is None:
                stand_in = UNSET
            elif (is_named or isinstance(value, _NUMBERS)) and _has_outline(value):
                values.append(value)
            else:
                self.withholds |= is_named
                stand_in = Unavailable(self._name, f"what it has put into {_label(owner, key)}")
                if isinstance(owner, _SEQUENCES) and not is_attribute:
                    stand_in = [stand_in] * len(value.items)
            self.changes.append(Change(owner, key, is_attribute, stand_in))
        return values

    def _tracked(self) -> Iterator[tuple[Any, Any]]:
        """Each object from outside the traced code that it has used, with its variable."""
        for value in self._effects.keepalive:
            variable = self._effects.id_to_variable.get(id(value))
            if dynamo.is_from_outside(variable):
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

    def watch(self, writes: Collection[Hashable]) -> None:
        """Has the frame traced again, with a `refusal`, if it uses what the body writes."""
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
                is_added = holder in writes and not is_attribute and key in (None, _ANY_NEW_KEY)
                if (holder, key) in writes or is_added:
                    self._log[self._serial] = (
                        f"the body changes {_label(owner, key)}, which the compiled function uses "
                        "too. Return the new value instead, or drop fullgraph=True."
                    )
                    self._tracer.speculation_log.clear()
                    raise exc.RestartAnalysis(restart_reason="a wrapped call changes an object")

        reads: list[tuple[Any, str]] = []
        effects.has_pending_mutation_of_attr = note_read
        output.add_graph_finalizer(check)

    def _entries_read(self, tracked: list[tuple[Any, Any]]) -> Iterator[tuple[Any, Any, bool]]:
        """Dynamo tells of these reads only by its guards, and so not when it made them."""
        guards = self._tracer.output.guards
        guarded = {g.name for g in guards}
        surveyed = {g.name for g in guards if g.create_fn_name() not in ("TYPE_MATCH", "ID_MATCH")}
        names = self._tracer.f_globals
        yield from ((names, key, False) for key in names if f"G[{key!r}]" in guarded)
        for owner, variable in tracked:
            if isinstance(owner, _SEQUENCES):
                yield owner, None, False
            elif isinstance(owner, dict) and variable.source is not None:
                prefix = variable.source.name
                yield from ((owner, key, False) for key in owner if f"{prefix}[{key!r}]" in guarded)
                # Its length, or a key that the body may add.
                is_plain = type(owner) is dict and not self._effects.is_modified(variable)
                if prefix in surveyed or not is_plain:
                    yield owner, _ANY_NEW_KEY, False


def _label(owner: Any, key: Any) -> str:
    if isinstance(owner, types.CellType):
        return "a variable of its closure"
    whole = f"a {type(owner).__name__}"
    return whole if key is None or key is _ANY_NEW_KEY else f"{key!r} of {whole}"


def _changed_entries(mapping: Any) -> Iterator[tuple[Any, Any]]:
    def key_of(variable: Any) -> Any:
        if variable.is_python_constant():
            return variable.as_python_constant()
        return getattr(variable, "value", variable.realize())

    before = {key_of(getattr(key, "vt", key)): x for key, x in mapping.original_items.items()}
    after = {key_of(key.vt): value for key, value in mapping.items.items()}
    yield from ((key, None) for key in before if key not in after)
    yield from ((k, x) for k, x in after.items() if mapping.is_new_item(before.get(k), x))


def _has_outline(value: Variable, depth: int = 0) -> bool:
    if value.source is not None or not value.is_realized():
        return True
    if isinstance(value := value.realize(), _OPAQUE) or depth > outline.MAX_DEPTH:
        return False
    items = vars(value).get("items", ())
    parts = items.values() if isinstance(items, dict) else items
    return all(_has_outline(part, depth + 1) for part in parts)
