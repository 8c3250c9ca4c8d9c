"""A call's place in a compiled graph, and what the graph knows of it."""

from __future__ import annotations

import contextlib
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ....._core import Op
from ....._protocol import Array
from ....._runtime.fusion.fused import Fusion
from ....._runtime.reach import Slot, swapped
from ....._runtime.sizes.expression import Expression, evaluate
from . import edits, outline
from .deferred import Deferred, Unavailable, holder_of
from .lent import Refills
from .outline import Outline


class _Sites:
    """Has each site as an attribute. Dynamo would keep its first view of a dict."""


SITES = _Sites()
_sites: dict[str, CallSite] = vars(SITES)
_AS_THEY_ARE = contextlib.nullcontext()


class CallSite:
    """Lives until one of `objects` dies: the wrapped function, or an object among its arguments.

    The graph's guards match those by identity, so it cannot run after that. `outlines` has that of
    the arguments, and then those of the values that the traced code has assigned before the call.
    `planning` sets the attributes below.
    """

    is_fused = False
    """Whether the graph holds the body's steps. It then needs `fusion`, `order` and the result."""
    fusion: Fusion
    device: Any
    shared: list[bool]
    """The tensors that are parameters, and so need no copy."""
    has_tangents: list[bool]
    """Later passes enter forward mode below Python, where it cannot be seen."""
    edited: list[Array]
    """The real tensors for which the graph's last ones stand. See `edits`."""
    lent: list[int]
    """Of the containers that the body gets a copy of, those that are read after the call."""
    refills: Refills = ()
    """Those of them that the body changes, and what it leaves in them."""
    order: list[int]
    """The tensors that are inputs of the call."""
    hidden: Sequence[int] = ()
    """Those that are not, and need gradients."""
    is_tracked: bool
    anchored: bool
    """Whether only weights that the body closes over need a backward pass."""
    result: Outline
    result_order: list[int]
    """For each tensor of `result`, which of the call's outputs it is."""
    results: list[tuple[Sequence[int | Expression], Any]]
    """Each output's shape, in the names of `symbols`, and its dtype."""

    def __init__(self, outlines: list[Outline], objects: list[Any], deferred: Deferred) -> None:
        # The token is in the graph, so no cached graph of another call or process can match.
        self.token = f"call_{uuid.uuid4().hex}"
        self.name: str = objects[0].__name__
        self.records: bool = torch.is_grad_enabled()
        self._arguments, *self._values = outlines
        self._references = [_reference(value, self.token) for value in objects]
        self._changes = [
            c._replace(owner=_reference(c.owner, self.token)) for c in deferred.changes
        ]
        self._turn = deferred.turn
        _sites[self.token] = self

    @staticmethod
    def find(token: str) -> CallSite:
        if token not in _sites:
            raise ValueError(
                "crossgrad: this program calls a wrapped function that does not exist in this "
                "process. A graph cannot be saved with its wrapped calls: trace it again."
            )
        return _sites[token]

    def discard(self) -> None:
        _sites.pop(self.token, None)

    @property
    def wrapped(self) -> Any:
        return self._references[0]()

    def result_types(self, tensors: list[Array], integers: list[Any]) -> Iterator[tuple[Any, Any]]:
        sizes = symbols(tensors, integers)
        for shape, dtype in self.results:
            yield [evaluate(d, sizes, min=torch.sym_min, max=torch.sym_max) for d in shape], dtype

    @contextlib.contextmanager
    def prepared(
        self, tensors: Sequence[Array], integers: Sequence[int], floats: Sequence[float]
    ) -> Iterator[tuple[Op, list[Array], dict[int, Any]]]:
        """The call, its inputs, and the copies of the `lent` containers.

        Within the block, objects are as the traced code had left them by the time of the call.
        """
        if self.hidden:
            hidden = Unavailable(self.name, "a tensor that needs a gradient, inside another object")
            tensors = [hidden if n in self.hidden else x for n, x in enumerate(tensors)]
        args, kwargs, lent, assigned = self.rebuilt(tensors, integers, floats)
        with self.holding(assigned):
            op, inputs = self.wrapped._function.prepare(args, kwargs)
            yield op, inputs, lent

    def rebuilt(
        self, tensors: Sequence[Array], integers: Sequence[int], floats: Sequence[float]
    ) -> tuple[tuple[Any, ...], dict[str, Any], dict[int, Any], list[Slot]]:
        """The arguments, the `lent` copies among them, and what the traced code has assigned."""
        leaves: dict[str, Any] = {
            outline.TENSOR: tensors,
            outline.INTEGER: integers,
            outline.FLOAT: floats,
            outline.OBJECT: [reference() for reference in self._references],
            outline.LENT: [],
        }
        args, keywords = outline.build(self._arguments, leaves)
        lent = {n: leaves[outline.LENT][n] for n in self.lent}
        return args, dict(keywords), lent, [*self._slots(leaves)] if self._changes else []

    def holding(self, assigned: list[Slot]) -> contextlib.AbstractContextManager[None]:
        return swapped(assigned, self._turn) if assigned else _AS_THEY_ARE

    @contextlib.contextmanager
    def with_edits(self, tensors: Sequence[Array]) -> Iterator[None]:
        with self._turn, edits.holding(self.edited, tensors[-len(self.edited) :]):
            yield

    def _slots(self, leaves: dict[str, Any]) -> Iterator[Slot]:
        values = iter(self._values)
        for owner, key, is_attribute, stand_in in self._changes:
            value = outline.build(next(values), leaves) if stand_in is None else stand_in
            yield holder_of(owner(), key, is_attribute), key, value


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


def _reference(value: Any, token: str) -> Callable[[], Any]:
    if getattr(value, "__dict__", None) == {}:
        # It holds nothing, and may be Dynamo's own stand-in for an object that the graph makes.
        return lambda: value
    # `pop` is bound now: at exit, the module's globals may go first.
    forget = _sites.pop
    try:
        return weakref.ref(value, lambda _: forget(token, None))
    except TypeError:
        return lambda: value
