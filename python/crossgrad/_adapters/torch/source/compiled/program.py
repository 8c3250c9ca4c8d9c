"""What a compiled graph knows of one wrapped call."""

from __future__ import annotations

import contextlib
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ....._core import Function, Op
from ....._protocol import Array, Mask
from ....._runtime import late
from ....._runtime.hidden import Withheld
from ....._runtime.reach import UNSET, Slot
from ....._runtime.sizes.expression import Expression, evaluate
from . import outline
from .deferred import Change, Deferred, holder_of
from .outline import Outline


class _Programs:
    """Has each program as an attribute. Dynamo would keep its first view of a dict."""


PROGRAMS = _Programs()
_programs: dict[str, Program] = vars(PROGRAMS)


class Result(NamedTuple):
    """A result's type. The names in its shape are keys of `symbols(...)`."""

    shape: tuple[int | Expression, ...]
    dtype: Any


class Program:
    """Lives until the wrapped function or an object among its arguments dies.

    The graph's guards match those by identity, so it cannot run after that.
    """

    def __init__(
        self, arguments: Outline, objects: Sequence[Any], records: bool, shared: Mask
    ) -> None:
        # The token is in the graph, so no cached graph of another call or process can match.
        self.token = f"call_{uuid.uuid4().hex}"
        self.name: str = objects[0].__name__
        self.arguments = arguments
        self.references = [_reference(value, self.token) for value in objects]
        self.records, self.shared = records, shared
        # The rest is filled in by `staging`.
        self.order: list[int] = []
        self.result: Outline = ("constant", None, ())
        self.result_order: list[int] = []
        """For each tensor of `result`, which of the call's outputs it is."""
        self.results: list[Result] = []
        self.device: Any = None
        self.anchored = False
        # Later passes enter forward mode below Python, where it cannot be seen.
        self.has_tangents: list[bool] = []
        self.hidden: list[int] = []
        """The tensors that need gradients, and are no inputs of the call."""
        self.refills: tuple[tuple[int, Outline], ...] = ()
        """The lent containers that the body changes, and what it leaves in them."""
        self._changes: list[Change] = []
        self._values: Sequence[Outline] = ()
        self._turn: late.Turn = contextlib.nullcontext()
        _programs[self.token] = self

    @staticmethod
    def find(token: str) -> Program:
        if token not in _programs:
            raise ValueError(
                "crossgrad: this program calls a wrapped function that does not exist in this "
                "process. A graph cannot be saved with its wrapped calls: trace it again."
            )
        return _programs[token]

    def discard(self) -> None:
        _programs.pop(self.token, None)

    @property
    def wrapped(self) -> Any:
        return self.references[0]()

    def expect(self, deferred: Deferred, values: Sequence[Outline]) -> None:
        """Notes what the traced code has assigned before the call, with each value that is set."""
        changes, self._turn = deferred.changes, deferred.turn
        self._changes = [c._replace(owner=_reference(c.owner, self.token)) for c in changes]
        self._values = values

    @contextlib.contextmanager
    def prepared(
        self, tensors: Sequence[Array], integers: Sequence[int], floats: Sequence[float]
    ) -> Iterator[Prepared]:
        """The call, for a block in which objects are as the traced code had left them by then."""
        if self.hidden:
            tensors = [self._hide() if n in self.hidden else x for n, x in enumerate(tensors)]
        leaves: dict[str, Any] = {
            outline.TENSOR: tensors,
            outline.INTEGER: integers,
            outline.FLOAT: floats,
            outline.OBJECT: [reference() for reference in self.references[1:]],
            outline.LENT: [],
        }
        args, keywords = outline.build(self.arguments, leaves)
        lent = leaves[outline.LENT]
        function: Function = self.wrapped._function
        if not self._changes:
            yield Prepared(*function.prepare(args, dict(keywords)), lent)
            return
        with late.pinned(list(self._slots(leaves | {outline.LENT: []})), self._turn):
            yield Prepared(*function.prepare(args, dict(keywords)), lent)

    def _slots(self, leaves: dict[str, Any]) -> Iterator[Slot]:
        values = iter(self._values)
        for reference, key, is_attribute, state, length in self._changes:
            value = outline.build(next(values), leaves) if state == "set" else UNSET
            if state == "withheld" and length is None:
                value = _Unavailable(self.name, f"what it has assigned to {key!r}")
            elif state == "withheld" and length is not None:
                what = "the items of a list that it has changed"
                value = [_Unavailable(self.name, what) for _ in range(length)]
            yield holder_of(reference(), key, is_attribute), key, value

    def _hide(self) -> _Unavailable:
        return _Unavailable(self.name, "a tensor that needs a gradient, inside another object")


class Prepared(NamedTuple):
    op: Op
    inputs: list[Array]
    """Those of the tensors that no opaque object hides."""
    lent: list[Any]
    """The copies of the arguments' containers that the body gets as they are."""


class _Unavailable(Withheld):
    """Stands in for a value that the graph does not give to the body."""

    __slots__ = ()

    def __init__(self, name: str, what: str) -> None:
        super().__init__(f"{name}: a compiled function cannot give the body {what}", type(self))

    def __repr__(self) -> str:
        return f"<{self._label}>"

    def explain(self) -> str:
        return f"{self._label}. Pass it as an argument, or drop fullgraph=True."

    __array__ = __iter__ = __index__ = Withheld._refuse


def symbols(tensors: Sequence[Array], integers: Sequence[Any]) -> dict[str, Any]:
    """Every size that a result's shape may depend on, by name."""
    sizes = {integer_name(n): integer for n, integer in enumerate(integers)}
    for n, tensor in enumerate(tensors):
        sizes.update((size_name(n, axis), size) for axis, size in enumerate(tensor.shape))
    return sizes


def integer_name(integer: int) -> str:
    return f"i{integer}"


def size_name(tensor: int, axis: int) -> str:
    return f"t{tensor}_{axis}"


def shape_of(result: Result, sizes: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(evaluate(d, sizes, min=torch.sym_min, max=torch.sym_max) for d in result.shape)


def _reference(value: Any, token: str) -> Callable[[], Any]:
    if getattr(value, "__dict__", None) == {}:
        # It holds nothing, and may be Dynamo's own stand-in for an object that the graph makes.
        return lambda: value
    # `pop` is bound now: at exit, the module's globals may go first.
    forget = _programs.pop
    try:
        return weakref.ref(value, lambda _: forget(token, None))
    except TypeError:
        return lambda: value
