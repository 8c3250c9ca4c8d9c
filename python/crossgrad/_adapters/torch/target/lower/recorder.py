"""Records the operators that a torch function runs, below autograd.

What depends on the inputs is a fake tensor. All else is computed for real, so a body may branch on
its constants, and a table that it caches is a true one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from ....._protocol import Array
from ....._protocol.fusion import FusionError, Program, Size, Step, Value
from ....._runtime.fusion import blame, sizes
from ....._runtime.fusion.programs import found_in, mapped
from ... import private
from .. import inference, journal
from .symbols import NUMBERS, Symbols

aten = torch.ops.aten
_Mode: Any = private.dispatch_mode or object
_INDEXED = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)
_INDEXED += (aten._index_put_impl_.default,)  # type: ignore[assignment]
_NEEDS_DATA = {
    "DataDependentOutputException": "Python reads a value that depends on the data, as `if` does",
    "DynamicOutputShapeException": "the shape of the result of {} depends on the data",
    "UnsupportedOperatorException": "{} has no fake kernel, which would tell its result's shape",
}
_USE_MASKS = "compute both cases and choose with torch.where"


class Layout(NamedTuple):
    strides: tuple[Any, ...]
    offset: Any
    device: Any


class Recorder(_Mode):
    supports_higher_order_operators = True

    def __init__(
        self,
        inputs: Sequence[Value],
        note_captured: Callable[[Array], Array] = lambda tensor: tensor,
        is_open: bool = False,
    ) -> None:
        super().__init__()
        is_open |= any(found_in((x.spec.shape, x.layout), Size) for x in inputs)
        self._symbols = Symbols() if is_open else None
        environment = None if self._symbols is None else self._symbols.environment
        self.program = Program([], {}, [], [])
        self.line: str | None = None
        """Stands in for the line that is running, while an earlier trace is replayed."""
        self.draw: int | None = None
        """Likewise for the number of a draw."""
        self.writes = 0
        self._chooses_kernel = False
        self._note_captured, self._fakes = note_captured, inference.fake_mode(environment)
        self._values: dict[int, tuple[Array, Value]] = {}
        self._captured: set[int] = set()
        self._overwritten: set[int] = set()
        """The real storages to which something unknown has been written."""
        self._lines: dict[int, str] = {}
        self._refusal: FusionError | None = None
        self.inputs = list(map(self._input, inputs))

    def _input(self, value: Value) -> Array:
        dtype, device = getattr(torch, value.spec.dtype), value.layout.device
        shape, strides, offset = self.in_torch((value.spec.shape, *value.layout[:2]))
        end = offset + 1 + sum((n - 1) * step for n, step in zip(shape, strides))
        with self._fakes:
            whole = torch.empty(torch.sym_max(end, offset), dtype=dtype, device=device)
            tensor = whole.as_strided(shape, strides, offset).detach()
        self.program.inputs.append(self._new(tensor))
        return tensor

    def in_torch(self, nest: Any) -> Any:
        """With torch's symbols for the open lengths."""
        return nest if self._symbols is None else self._symbols.in_torch(nest)

    def _with_sizes(self, nest: Any) -> Any:
        if self._symbols is None:
            return nest
        if self._chooses_kernel:
            self._symbols.forget_limits()
        if (assumption := self._symbols.assumption()) is not None:
            self.refuse(*assumption)
        return self._symbols.described(nest)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """A refusal stands, even if the body has caught it."""
        # Many of torch's own kernels would fix each length at the one that stands in for it.
        kernels = contextlib.nullcontext if self._symbols is None else private.symbolic_kernels
        try:
            with self, kernels(), inference.quietly():
                yield
        except Exception:
            if self._refusal is None:
                raise
        if self._refusal is not None:
            raise self._refusal

    @contextlib.contextmanager
    def choosing_kernel(self) -> Iterator[None]:
        """A block in which a bound on a length is one of cuDNN's, and changes no result."""
        self._with_sizes(())
        self._chooses_kernel = True
        try:
            yield
        finally:
            self._chooses_kernel = False

    def finish(self, outputs: Sequence[Array]) -> Program:
        self.program.outputs = self._with_sizes([self._value(output) for output in outputs])
        return self.program

    def refuse(self, cause: str, remedy: str | None = None) -> NoReturn:
        self._refusal = self._refusal or blame.refusal(cause, self._current_line(), remedy)
        raise self._refusal

    def is_unknown(self, tensor: Array) -> bool:
        is_fake = getattr(tensor, "fake_mode", None) is not None
        return is_fake or (bool(self._overwritten) and _storage(tensor) in self._overwritten)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(func, "_schema"):
            self.refuse(f"it uses the operator {func.name()}, which takes functions", _USE_MASKS)
        if func.namespace == "profiler" or func is torch.ops.prim.device.default:
            return func(*args, **kwargs)
        if func is aten.lift_fresh.default:
            return self._literal(args[0])
        func, args = self._declared(func, args)
        given = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
        operands = self._with_sizes(mapped((args, kwargs), torch.Tensor, self._value))
        written = [
            tensor
            for argument in func._schema.arguments
            if argument.alias_info is not None and argument.alias_info.is_write
            for tensor in found_in(given.get(argument.name), torch.Tensor)
        ]
        if any(_storage(tensor) in self._captured for tensor in written):
            remedy = "use crossgrad.wrap_module, which passes a model's buffers in and out"
            self.refuse(f"{func} writes to a tensor that the body closes over", remedy)
        self.writes += len(written)
        draws = journal.draws(func, given)
        if draws and given.get("generator") is not None:
            self.refuse(f"{func} draws from a generator of its own", "pass the numbers in")
        is_open = self._symbols is not None and found_in((args, kwargs), NUMBERS)
        # A kernel from outside torch then fails at its result, before it reads a fake operand.
        is_blank = "empty" in func.__name__
        if (
            draws
            or is_open
            or is_blank
            or any(map(self.is_unknown, found_in((args, kwargs), torch.Tensor)))
        ):
            results = self._without_data(func, args, kwargs, written)
        else:
            results = func(*args, **kwargs)
            if torch.Tag.dynamic_output_shape in func.tags and func not in _INDEXED:
                return mapped(results, torch.Tensor, self._literal)
            if func._schema.returns and not found_in(results, torch.Tensor):
                return results
        values = mapped(results, torch.Tensor, self._new)
        line, draw = self._current_line(), self._next_draw() if draws else None
        self.program.steps.append(Step(func, operands[0], operands[1], values, line, draw))
        return results

    def _next_draw(self) -> int:
        """torch's seed does the counting, so that a checkpoint rewinds it with the generator."""
        if self.draw is not None:
            return self.draw
        number = int(torch.default_generator.initial_seed()) % (1 << 31)
        torch.default_generator.manual_seed(number + 1)
        return number

    def _declared(self, func: Any, args: Any) -> tuple[Any, Any]:
        """The same operation in a form that shows its writes and its shapes."""
        if func is aten.native_batch_norm.default and args[3] is not None and args[5]:
            return aten._native_batch_norm_legit.default, args
        if func in _INDEXED:
            indices = [part for index in args[1] for part in self._positions(index)]
            return func, (args[0], indices, *args[2:])
        return func, args

    def _positions(self, index: Array | None) -> Sequence[Array | None]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8) and index.ndim
        if not is_mask or self.is_unknown(index):
            return [index]
        return [self._literal(part.contiguous()) for part in torch.nonzero(index, as_tuple=True)]

    def _without_data(self, func: Any, args: Any, kwargs: Any, written: list[Array]) -> Any:
        real = [tensor for tensor in written if not hasattr(tensor, "fake_mode")]
        try:
            with self._fakes:
                results = func(*args, **kwargs)
        except Exception as error:
            if (cause := _NEEDS_DATA.get(type(error).__name__)) is None:
                raise
            self.refuse(cause.format(func), None if "kernel" in cause else _USE_MASKS)
        if self._symbols is not None and "convolution" in func.__name__:
            self._symbols.forget_limits()
        self._overwritten.update(map(_storage, real))
        if not real:
            return results
        # An operator that works in place must return the very tensor.
        originals = iter(real)

        def original(result: Array) -> Array:
            tensor = next(originals, result)
            if tensor.shape != result.shape:
                self.refuse(f"{func} resizes a tensor", "let the operator return its result")
            return tensor

        is_in_place = all(output.alias_info is not None for output in func._schema.returns)
        return mapped(results, torch.Tensor, original) if is_in_place else results

    def _literal(self, tensor: Array) -> Array:
        """A tensor that the body has just made from Python's data, and may go on to change."""
        constant = self._described(tensor)
        self.program.constants[constant] = tensor.detach().clone()
        self.program.steps.append(Step(aten.clone.default, (constant,), {}, self._new(tensor), ""))
        return tensor

    def _new(self, tensor: Array) -> Value:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            self.refuse("it uses a tensor that is not dense", "call to_dense() outside the body")
        if tensor.dtype is torch.complex32:
            self.refuse("it uses complex32, which XLA lacks", "use complex64")
        self._values[id(tensor)] = tensor, (value := self._described(tensor))
        return value

    def _value(self, tensor: Array) -> Value:
        if id(tensor) in self._values:
            return self._values[id(tensor)][1]
        value = self._new(tensor)
        if self.is_unknown(tensor):
            self.refuse("it uses a tensor from an earlier trace, or one that no operator made")
        if tensor.requires_grad:
            remedy = "use crossgrad.wrap_module, pass the tensor as an argument, or freeze it"
            self.refuse("it closes over a trainable tensor, which would become a constant", remedy)
        self._captured.add(_storage(tensor))
        self.program.constants[value] = self._note_captured(tensor)
        return value

    def _current_line(self) -> str:
        if self.line is not None:
            return self.line
        line = blame.current_line()
        if private.running_node is None or private.next_node is None:
            return line
        # The engine runs no line of the user's, so a node answers for the one that made it.
        if (node := private.running_node()) is not None:
            line = self._lines.get(node._sequence_nr(), line)
        self._lines.setdefault(private.next_node() - 1, line)
        return line

    def _described(self, tensor: Array) -> Value:
        lengths = tensor.shape, tensor.stride(), tensor.storage_offset()
        shape, strides, offset = self._with_sizes(lengths)
        return Value(sizes.spec_of(shape, tensor.dtype), Layout(strides, offset, tensor.device))


def _storage(tensor: Array) -> int:
    return int(tensor.untyped_storage()._cdata)
