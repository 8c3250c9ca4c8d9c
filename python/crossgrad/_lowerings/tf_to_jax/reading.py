"""Reads a module of HLO as a program of StableHLO's operations, without calls and tuples.

A value's `layout` is the name of the operation that made it. A step's `line` is its location, and
its `regions` are programs, whose last inputs are its `closures`.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import re
from typing import Any

import jax.extend.mlir
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir
from jax.interpreters import mlir

from ..._core import Spec
from ..._protocol import Array
from ..._protocol.fusion import Program, Step, Value
from ..._runtime.fusion import programs

_DTYPES = {
    **{f"{a}{n}": f"{b}{n}" for a, b in (("i", "int"), ("ui", "uint")) for n in (8, 16, 32, 64)},
    **{f"f{n}": f"float{n}" for n in (16, 32, 64)},
    "i1": "bool",
    "bf16": "bfloat16",
    "f8E4M3FN": "float8_e4m3fn",
    "f8E5M2": "float8_e5m2",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
}
_IDLE = ("reshape", "convert", "set_dimension_size", "copy", "real", "optimization_barrier")
"""These do nothing if their result has their operand's type."""
_OF_MEMORY = ("layout", "layouts", "xla_shape")
_Scope = collections.ChainMap[Any, Any]


def program_of(module: bytes) -> Program:
    with mlir.make_ir_context():
        parsed = ir.Module.parse(jax.extend.mlir.hlo_to_stablehlo(module))
        functions = {
            ir.StringAttr(f.attributes["sym_name"]).value: f for f in parsed.body.operations
        }
        reader = _Reader(functions)
        program = reader.program(functions["main"].regions[0], collections.ChainMap())
    program.constants = reader.constants
    return programs.pruned(program)


class _Reader:
    def __init__(self, functions: dict[str, Any]) -> None:
        self._functions = functions
        self.constants: dict[Value, Array] = {}

    def program(self, region: Any, outer: _Scope) -> Program:
        inputs = [_value(argument.type, "argument") for argument in region.blocks[0].arguments]
        program = Program(programs.found_in(inputs), {}, [], [])
        program.outputs = programs.found_in(self._inline(region, inputs, outer, program.steps))
        return programs.pruned(program)

    def _inline(
        self, region: Any, inputs: list[Any], outer: _Scope, steps: list[Step]
    ) -> list[Any]:
        (block,) = region.blocks
        scope = outer.new_child(dict(zip(block.arguments, inputs, strict=True)))
        *operations, last = block.operations
        for operation in operations:
            results = self._read(operation.operation, scope, steps)
            scope.update(zip(operation.results, results, strict=True))
        return [scope[operand] for operand in last.operands]

    def _read(self, operation: Any, scope: _Scope, steps: list[Step]) -> list[Any]:
        name = operation.name.partition(".")[2]
        operands, given = [scope[x] for x in operation.operands], operation.attributes
        if name in ("call", "composite"):
            callee = given["callee" if name == "call" else "decomposition"].value
            return self._inline(self._functions[callee].regions[0], operands, scope, steps)
        if name in ("tuple", "get_tuple_element"):
            return [operands if name == "tuple" else operands[0][given["index"].value]]
        results = [_value(result.type, name) for result in operation.results]
        if name in _IDLE and results[0].spec == operands[0].spec:
            return operands[: len(results)]
        if name == "constant":
            return [self._constant(_array(operation, results[0].spec), results[0], steps)]
        known = self.constants.get(operands[0]) if name == "convert" else None
        # A reduction is known by its initial value.
        if known is not None and np.can_cast(known.dtype, results[0].spec.dtype):
            return [self._constant(known.astype(results[0].spec.dtype), results[0], steps)]
        attributes = {key: _plain(given[key]) for key in given if not key.endswith(_OF_MEMORY)}
        regions = [self.program(region, scope) for region in operation.regions]
        closures = [self._close(region) for region in regions]
        name = attributes["call_target_name"] if name == "custom_call" else name
        attributes |= {"regions": regions, "closures": closures} if regions else {}
        arguments, location = tuple(programs.found_in(operands)), str(operation.location)
        steps.append(Step(name, arguments, attributes, programs.found_in(results), location))
        return results

    def _constant(self, array: Array, value: Value, steps: list[Step]) -> Value:
        source = value if array.shape == value.spec.shape else Value(Spec((), array.dtype))
        self.constants[source] = array
        if source is not value:
            steps.append(
                Step("broadcast_in_dim", (source,), {"broadcast_dimensions": ()}, [value], "")
            )
        return value

    def _close(self, region: Program) -> list[Value]:
        """Makes inputs of the outer values that a region uses."""
        own = {*region.inputs, *(value for step in region.steps for value in step.results)}
        used = [
            *(value for step in region.steps for value in programs.operands(step)),
            *region.outputs,
        ]
        outer = [value for value in dict.fromkeys(used) if value not in own]
        region.constants = {
            value: self.constants[value] for value in outer if value in self.constants
        }
        closure = [value for value in outer if value not in self.constants]
        region.inputs += closure
        return closure


def _value(kind: Any, maker: str) -> Any:
    if isinstance(kind, ir.TupleType):
        return [_value(kind.get_type(n), maker) for n in range(kind.num_types)]
    if not isinstance(kind, ir.RankedTensorType) or not kind.has_static_shape:
        raise NotImplementedError(f"XLA gives a value the type {kind}, which is no fixed array")
    return Value(Spec(kind.shape, _DTYPES[str(kind.element_type)]), maker)


def _array(constant: Any, spec: Any) -> Array:
    """A scalar, if all entries are the same."""
    dtype = jnp.dtype(spec.dtype)
    if dtype.kind in "iuf" and not (attribute := constant.attributes["value"]).is_splat:
        with contextlib.suppress(TypeError, ValueError, BufferError):
            return np.array(memoryview(attribute)).view(dtype).reshape(spec.shape)
    # The bindings lend no memory of the other types.
    text = re.findall(r"dense<(.*)> :", constant.get_asm(use_local_scope=True))[0]
    if text.startswith('"'):
        octets = np.frombuffer(bytes.fromhex(text[3:-1]), np.uint8)
        is_packed = dtype.kind == "b" and octets.size < np.prod(spec.shape)
        octets = (
            np.unpackbits(octets, bitorder="little")[: np.prod(spec.shape)] if is_packed else octets
        )
        return (octets != 0 if dtype.kind == "b" else octets.view(dtype)).reshape(spec.shape)
    part = np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype
    entries = np.array([_number(word, part) for word in re.findall(r"[\w.+-]+", text)], part)
    return entries.view(dtype).reshape(spec.shape if text.startswith("[") else ())


def _number(word: str, dtype: Any) -> Any:
    if word.startswith("0x"):
        return np.array(int(word, 16), f"u{dtype.itemsize}").view(dtype)
    return word == "true" if dtype.kind == "b" else int(word) if dtype.kind in "iu" else float(word)


def _plain(attribute: Any) -> Any:
    """An enum is its name, and a record a dict."""
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.StringAttr):
        return attribute.value
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
        return tuple(attribute)
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(map(_plain, attribute))
    if isinstance(attribute, ir.DenseIntElementsAttr):
        return np.reshape(list(attribute), attribute.type.shape).tolist()
    text = str(attribute)
    if enum := re.fullmatch(r"#\w+(?:<\w+ |\.\w+<)(\w+)>", text):
        return enum[1]
    if re.match(r"#\w+\.(dot|gather|scatter)<", text):
        fields = re.findall(r"(\w+) = (\[.*?\]|\d+)", text)
        return {key: ast.literal_eval(value) for key, value in fields}
    return text
