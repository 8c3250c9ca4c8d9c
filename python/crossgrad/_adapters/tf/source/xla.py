"""Runs a site from a function with `jit_compile=True`, as a custom call of XLA."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ...._core import NEW_RUN, register_xla_handler
from ...._protocol import Array
from .. import private
from .results import Result

_TARGET = "crossgrad"
_MODULE_VERSION = 9
_ELEMENTS = {
    "bool": "i1",
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"ui{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    "bfloat16": "bf16",
    "complex64": "complex<f32>",
    "complex128": "complex<f64>",
    "float8_e4m3fn": "f8E4M3FN",
    "float8_e5m2": "f8E5M2",
}


def is_compiling() -> bool:
    """Whether XLA will compile the graph that is being traced."""
    return private.xla_context() is not None


def emit(
    site: int, name: str, operands: list[Array], results: Sequence[Result], effect: bool
) -> list[Array]:
    """One operation that runs the site with this id. XLA may drop or merge it without an `effect`.

    After the operands it takes a template for each result with unknown dimensions: an empty
    tensor of shape `(0, *shape)`. XLA knows every shape when it compiles, and reads them there.
    """
    if not _register():
        raise NotImplementedError(
            f"{name}: jit_compile=True needs private entry points of TensorFlow, which are missing "
            "or switched off. Use tf.function without it."
        )
    templates = []
    for result in results:
        if result.shape.is_fully_defined():
            continue
        assert result.dimensions is not None
        template = tf.zeros(tf.concat([[0], result.dimensions()], 0), tf.bool)
        template.set_shape([0, *result.shape])
        templates.append(template)
    outputs = private.call_module(
        operands + templates,
        version=_MODULE_VERSION,
        module=_module(site, operands, templates, results, effect),
        Tout=[result.dtype for result in results],
        Sout=[result.shape for result in results],
        platforms=["CPU"],
        disabled_checks=["platform"],
    )
    return list(outputs)


def mark_new_run(name: str) -> None:
    """TF gives every run of a program the same id, by which no residual would ever grow old."""
    emit(NEW_RUN, name, [], [Result(tf.int32, tf.TensorShape([0]))], True)


def without_effect(module: bytes) -> bytes:
    return module.replace(b"has_side_effect = true", b"has_side_effect = false")


@functools.cache
def _register() -> bool:
    if private.call_module is None:
        return False
    library, symbol = private.XLA_FFI_API
    try:
        get_api = ctypes.CDLL(library, mode=os.RTLD_NOLOAD)[symbol]
    except (OSError, AttributeError):
        return False
    get_api.restype = ctypes.c_void_p
    for platform in ("Host", "CUDA") if tf.config.list_physical_devices("GPU") else ("Host",):
        register_xla_handler(get_api(), _TARGET, platform)
    return True


def _module(
    site: int,
    operands: list[Array],
    templates: list[Array],
    results: Sequence[Result],
    effect: bool,
) -> str:
    """StableHLO whose main function is the custom call."""
    parameters = [(f"%in{n}", _type(tensor)) for n, tensor in enumerate(operands + templates)]
    arguments, lines = parameters[: len(operands)], []
    ranks = [operand.shape.rank for operand in operands]
    attributes = []
    if templates:
        # Every result then takes its shape from an operand, which XLA folds and removes.
        unread = iter(parameters[len(operands) :])
        for n, result in enumerate(results):
            template = None if result.shape.is_fully_defined() else next(unread)
            lines += _shape_vector(f"%shape{n}", result.shape, template)
            arguments.append((f"%shape{n}", f"tensor<{result.shape.rank}xi32>"))
            ranks.append(1)
        indices = _integers(range(len(operands), len(arguments)), "i64")
        attributes.append(f"indices_of_shape_operands = {indices}")
    attributes += [
        "api_version = 4 : i32",
        f"backend_config = {{site = {site} : i64}}",
        f"has_side_effect = {str(effect).lower()}",
        f"operand_layouts = {_row_major(ranks)}",
        f"result_layouts = {_row_major([result.shape.rank for result in results])}",
    ]
    outputs = ", ".join(f"%out{n}" for n in range(len(results)))
    types = ", ".join(map(_type, results))
    lines += [
        f"{outputs} = stablehlo.custom_call @{_TARGET}({', '.join(name for name, _ in arguments)})",
        f"{{{', '.join(attributes)}}} : ({', '.join(kind for _, kind in arguments)}) -> ({types})",
        f"return {outputs} : {types}",
    ]
    signature = ", ".join(f"{name}: {kind}" for name, kind in parameters)
    return "\n".join(
        [
            "module @crossgrad attributes {jax.uses_shape_polymorphism = true} {",
            f"func.func public @main({signature}) -> ({types}) {{",
            *lines,
            "}}",
        ]
    )


def _shape_vector(name: str, shape: Any, template: tuple[str, str] | None) -> list[str]:
    if template is None:
        return [f"{name} = stablehlo.constant {_integers(shape, 'i32')}"]
    source, kind = template
    lines, parts = [], [f"{name}_{axis}" for axis in range(shape.rank)]
    for axis, part in enumerate(parts, start=1):
        lines += [
            f"{part}_size = stablehlo.get_dimension_size {source}, dim = {axis}"
            f" : ({kind}) -> tensor<i32>",
            f"{part} = stablehlo.reshape {part}_size : (tensor<i32>) -> tensor<1xi32>",
        ]
    kinds = ", ".join(["tensor<1xi32>"] * shape.rank)
    joined = f"stablehlo.concatenate {', '.join(parts)}, dim = 0"
    return [*lines, f"{name} = {joined} : ({kinds}) -> tensor<{shape.rank}xi32>"]


def _type(value: Array | Result) -> str:
    sizes = ["?" if size is None else str(size) for size in value.shape]
    return f"tensor<{'x'.join([*sizes, _ELEMENTS[value.dtype.name]])}>"


def _integers(values: Any, element: str) -> str:
    items = list(values)
    return f"dense<{items or ''}> : tensor<{len(items)}x{element}>"


def _row_major(ranks: Sequence[int]) -> str:
    return f"[{', '.join(_integers(reversed(range(rank)), 'index') for rank in ranks)}]"
