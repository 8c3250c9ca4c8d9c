"""Takes nested values apart and rebuilds them, in Python that Dynamo can trace.

Dynamo cannot look into the runtime's own trees, and it must see each access to guard on it. An
outline is `(kind, detail, children)`, made of constants alone.
"""

from __future__ import annotations

import collections
import ctypes
import dataclasses
import enum
import functools
import inspect
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from ....._runtime import containers

Outline: TypeAlias = tuple[str, Any, tuple[Any, ...]]

# The leaves that live outside an outline. `detail` is their place in a list.
TENSOR, INTEGER, FLOAT, OBJECT = "tensor", "integer", "float", "object"
# Marks a container that the body may change. `build` adds its copy to a list of this name.
LENT = "lent"
# Whether numbers may vary from run to run, and other objects are held by address.
ARGUMENTS, RESULTS = True, False

MAX_DEPTH = 40
_NUMPY_ARRAY = getattr(sys.modules.get("numpy"), "ndarray", ())
# An older Dynamo can tell if an object has an attribute, but cannot list them.
_LISTS_ATTRIBUTES = torch.__version__ >= (2, 16)
_CONSTANTS = (
    *(bool, complex, str, bytes, range, frozenset, type, enum.Enum),
    *(types.NoneType, types.EllipsisType, types.ModuleType, types.BuiltinFunctionType),
    *(torch.dtype, torch.device),
)


class Leaves:
    """Collects the leaves of the values that it takes apart."""

    def __init__(self, of_arguments: bool) -> None:
        self.of_arguments = of_arguments
        self.tensors: list[Any] = []
        self.integers: list[int] = []
        self.floats: list[float] = []
        self.addresses: list[int] = []
        self.arrays: list[tuple[int, Any]] = []
        """The NumPy arrays. Those of arguments are in `tensors` too, at the places given."""
        self.lent: list[Any] = []
        """The mutable containers without tensors, innermost first."""

    def take(self, value: Any, depth: int = 0) -> Outline:
        if isinstance(value, torch.Tensor):
            return _leaf(TENSOR, self.tensors, value)
        if isinstance(value, _CONSTANTS):
            return "constant", value, ()
        if type(value) is int or type(value) is float:
            if not self.of_arguments or has_static_value(value):
                return "constant", guard_scalar(value), ()
            if type(value) is int:
                return _leaf(INTEGER, self.integers, value)
            return _leaf(FLOAT, self.floats, value)
        if isinstance(value, _NUMPY_ARRAY):
            self.arrays.append((len(self.tensors), value))
            if not self.of_arguments:
                return "array", _ByValue(value), ()
            # Dynamo holds NumPy arrays as tensors.
            return "numpy", None, (self.take(torch.as_tensor(value)),)
        if depth > MAX_DEPTH:
            raise ValueError(
                f"crossgrad: under torch.compile, a wrapped call's trees must not be cyclic, or "
                f"nested more than {MAX_DEPTH} deep. Flatten them."
            )
        kind, detail, children = self._split(value)
        if kind is None:
            return self._object(value, depth)
        found, arrays = len(self.tensors), len(self.arrays)
        parts = tuple([self.take(child, depth + 1) for child in children])
        if kind == "attributes" and len(self.tensors) == found and not _is_frozen(type(value)):
            # It may be a `self`, which the body can change.
            return self._object(value, depth)
        has_tensors = len(self.tensors) - found > len(self.arrays) - arrays
        if self.of_arguments and not has_tensors and _is_mutable(kind, detail):
            return self._lent(value, (kind, detail, parts))
        return kind, detail, parts

    def _lent(self, container: Any, inside: Outline) -> Outline:
        self.lent.append(container)
        return LENT, None, (inside,)

    def _split(self, value: Any) -> tuple[str | None, Any, Sequence[Any]]:
        cls = type(value)
        if isinstance(value, (tuple, list)):
            return "fields" if _is_named_tuple(cls) else "sequence", cls, list(value)
        if isinstance(value, collections.defaultdict):
            return "defaultdict", None, [value.default_factory, *flat_items(value)]
        if isinstance(value, dict):
            return "keywords" if _is_dataclass(cls) else "dict", cls, flat_items(value)
        if isinstance(value, slice):
            return "fields", slice, [value.start, value.stop, value.step]
        if self.of_arguments and isinstance(value, types.MethodType):
            return "fields", types.MethodType, [value.__func__, value.__self__]
        if self.of_arguments and isinstance(value, functools.partial):
            return "partial", None, [value.func, value.args, value.keywords]
        if self.of_arguments and cls is torch.nn.ParameterDict:
            return "parameters", cls, flat_items(value)
        if self.of_arguments and cls is torch.nn.ParameterList:
            return "parameters", cls, [x for n, entry in enumerate(value) for x in (str(n), entry)]
        if _is_container(cls):
            return attributes(value)
        return None, None, []

    def _object(self, value: Any, depth: int) -> Outline:
        if not self.of_arguments:
            return "constant", value, ()
        if isinstance(value, types.FunctionType):
            # Dynamo guards a function by its code alone, which closures share.
            if not _stamp(id(value)):
                torch._dynamo.graph_break(
                    msg="crossgrad: a graph cannot pass a wrapped call a function that was made "
                    "inside torch.compile. Define it outside, or drop fullgraph=True."
                )
            return _leaf(OBJECT, self.addresses, id(value), value._crossgrad_stamp)  # type: ignore[attr-defined]
        exists, is_blank = _existence(id(value), type(value))
        if is_blank:
            # An object made by the traced code does not exist yet: only its attributes do.
            kind, detail, children = attributes(value)
            if children or not exists:
                parts = tuple([self.take(child, depth + 1) for child in children])
                return self._lent(value, (kind, detail, parts))
        if isinstance(value, torch.nn.Module) and hasattr(value, "training"):
            # A model's result may differ in more than its values between the two modes.
            return _leaf(OBJECT, self.addresses, id(value), value.training)
        return _leaf(OBJECT, self.addresses, id(value))


class _ByValue:
    """A NumPy array among a result's constants, as a static field of a registered class is."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByValue) and same_array(self.array, other.array)

    __hash__ = None  # type: ignore[assignment]


def same_array(left: Any, right: Any) -> bool:
    is_alike = left.shape == right.shape and left.dtype == right.dtype
    return left is right or bool(is_alike and left.tobytes() == right.tobytes())


def build(outline: Outline, leaves: Mapping[str, Any]) -> Any:
    kind, detail, children = outline
    if kind == "constant":
        return detail
    if kind == "array":
        return detail.array
    if kind in (TENSOR, INTEGER, FLOAT, OBJECT):
        return leaves[kind][detail[0]]
    parts = [build(child, leaves) for child in children]
    if kind == LENT:
        leaves[LENT].append(parts[0])
        return parts[0]
    if kind == "sequence":
        return detail(parts)
    if kind == "fields":
        return detail(*parts)
    if kind == "dict":
        return detail(dict(zip(parts[::2], parts[1::2])))
    if kind == "keywords":
        return detail(**dict(zip(parts[::2], parts[1::2])))
    if kind == "defaultdict":
        return collections.defaultdict(parts[0], zip(parts[1::2], parts[2::2]))
    if kind == "partial":
        return functools.partial(parts[0], *parts[1], **parts[2])
    if kind == "parameters":
        # Its own setters would make each tensor a new parameter, and sort a plain dict's keys.
        entries = dict(zip(parts[::2], parts[1::2]))
        holder = detail(collections.OrderedDict.fromkeys(entries))
        vars(holder).update(entries)
        return holder
    if kind == "numpy":
        return parts[0].numpy()
    cls, names = detail
    rebuilt = object.__new__(cls)
    for name, part in zip(names, parts):
        object.__setattr__(rebuilt, name, part)
    return rebuilt


def object_at(address: int) -> Any:
    """The object whose `id` the traced code took, and which the trace still holds.

    An `id` is the one form in which every supported Dynamo hands an object over, and guards on it.
    """
    return ctypes.cast(address, ctypes.py_object).value


def _leaf(kind: str, found: list[Any], value: Any, *guarded: object) -> Outline:
    found.append(value)
    return kind, (len(found) - 1, *guarded), ()


def _is_mutable(kind: str, detail: Any) -> bool:
    if kind == "attributes":
        return not _is_frozen(detail[0])
    return issubclass(detail, list) if kind == "sequence" else kind in ("dict", "defaultdict")


def flat_items(mapping: Mapping[Any, Any]) -> list[Any]:
    return [part for key, value in mapping.items() for part in (key, value)]


def attributes(value: Any) -> tuple[str, Any, list[Any]]:
    slots, has_dict = _storage(type(value))
    names = [name for name in slots if hasattr(value, name)]
    if has_dict and not _LISTS_ATTRIBUTES and torch.compiler.is_dynamo_compiling():
        names += [name for name in _mentioned(type(value)) if name in value.__dict__]
    elif has_dict:
        names += list(value.__dict__.keys())
    return "attributes", (type(value), tuple(names)), [getattr(value, name) for name in names]


# Dynamo runs the functions below as they are, and traces none of them.


@torch.compiler.assume_constant_result
def _storage(cls: type) -> tuple[tuple[str, ...], bool]:
    members = (item for base in cls.__mro__ for item in vars(base).items())
    slots = (name for name, member in members if isinstance(member, types.MemberDescriptorType))
    return tuple(slots), cls.__dictoffset__ != 0


@torch.compiler.assume_constant_result
def _mentioned(cls: type) -> tuple[str, ...]:
    """Every name that the class declares, or that its methods use."""
    names: list[str] = []
    for base in cls.__mro__[:-1]:
        names += inspect.get_annotations(base)
        for name, member in vars(base).items():
            method = inspect.unwrap(getattr(member, "__func__", member))
            names += [name, *(method.__code__.co_names if inspect.isfunction(method) else ())]
    return tuple(dict.fromkeys(names))


@torch.compiler.assume_constant_result
def _is_named_tuple(cls: type) -> bool:
    return hasattr(cls, "_fields") and hasattr(cls, "_make")


@torch.compiler.assume_constant_result
def _is_dataclass(cls: type) -> bool:
    return dataclasses.is_dataclass(cls)


@torch.compiler.assume_constant_result
def _is_frozen(cls: Any) -> bool:
    return dataclasses.is_dataclass(cls) and bool(cls.__dataclass_params__.frozen)  # type: ignore[union-attr]


@torch.compiler.assume_constant_result
def _is_container(cls: type) -> bool:
    """Whether the runtime looks inside instances. Asking of a real one would guard on its `id`."""
    if hasattr(cls, "__del__"):
        return dataclasses.is_dataclass(cls)
    try:
        blank: object = object.__new__(cls)
    except TypeError:
        return False
    try:
        return containers.split(blank) is not None
    except Exception:
        # Only a registered function, missing its attributes, can have raised.
        return True


@torch.compiler.assume_constant_result
def _existence(address: int, cls: Any) -> tuple[bool, bool]:
    """Whether the real object has this class, and whether it may be a blank that Dynamo fills."""
    value = object_at(address)
    if type(value) is not cls:
        return False, True
    slots, has_dict = _storage(cls)
    is_filled = any(hasattr(value, name) for name in slots) or (has_dict and vars(value))
    constructor: object = cls.__new__
    return True, constructor is object.__new__ and not is_filled


@torch.compiler.assume_constant_result
def _stamp(address: int) -> bool:
    function = object_at(address)
    if exists := isinstance(function, types.FunctionType):
        vars(function)["_crossgrad_stamp"] = str(address)
    return exists
