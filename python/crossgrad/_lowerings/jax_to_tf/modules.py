"""Turns a JAX function into StableHLO that TensorFlow can read and run."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.mlir
import jax.numpy as jnp
import tensorflow as tf
from jax.extend.mlir.dialects import stablehlo
from jax.extend.mlir.passmanager import PassManager
from jax.interpreters import mlir

from ..._protocol import Array
from . import private

# That of the oldest supported TensorFlow. JAX itself writes for a reader that is four weeks old.
_STABLEHLO = "1.13.0"
# JAX has no rules for it, and so takes those that use nothing but XLA.
_NO_PLATFORM = "portable"
_XLAS_OWN = {
    *("Eigh", "Qr", "ProductOfElementaryHouseholderReflectors", "ApproxTopK", "AllocateBuffer"),
    *("Sharding", "shape_assertion"),
}
_MAX_SWEEPS = 100


class ForeignKernelError(Exception):
    """A module calls these kernels, which TensorFlow lacks."""


@dataclasses.dataclass(frozen=True)
class Module:
    attributes: dict[str, Any]

    def __call__(self, *tensors: Array) -> list[Array]:
        if not self.attributes["Tout"]:
            return []
        return list(private.call_module(list(tensors), **self.attributes))


def export(
    function: Callable[..., list[Array]],
    avals: Sequence[Any],
    device: int | None,
    may_replace: bool,
) -> Module:
    """With `may_replace`, XLA's own algorithms stand in for jaxlib's kernels."""
    jitted = jax.jit(function, keep_unused=True)
    try:
        return _module(jax.export.export, jitted, avals, "cpu" if device is None else "cuda")
    except Exception as error:
        # A platform's rules may also use operations that are too new.
        is_barred = isinstance(error, ForeignKernelError) and not may_replace
        if not is_barred and private.export_with_rules is not None:
            with_rules = functools.partial(
                private.export_with_rules, _override_lowering_rules=_RULES
            )
            with contextlib.suppress(Exception):
                return _module(with_rules, jitted, avals, _NO_PLATFORM)
        raise


def _module(export: Any, jitted: Any, avals: Sequence[Any], platform: str) -> Module:
    any_kernel = jax.export.DisabledSafetyCheck.custom_call("ALL")
    with jax.enable_x64(True):
        exported = export(jitted, platforms=[platform], disabled_checks=[any_kernel])(*avals)
    with mlir.make_ir_context() as context:
        read = jax.extend.mlir.deserialize_portable_artifact
        module = read(exported.mlir_module_serialized, context)
        if foreign := sorted(_kernels(module) - _XLAS_OWN):
            raise ForeignKernelError(", ".join(foreign))
        _propagate_nans(module)
        # Outside a compiled function, TF reads the whole module on each step.
        PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        stored = jax.extend.mlir.serialize_portable_artifact(module, _STABLEHLO)
    shapes = ([n if isinstance(n, int) else None for n in y.shape] for y in exported.out_avals)
    return Module(
        {
            "module": stored,
            "version": exported.calling_convention_version,
            "Tout": [tf.as_dtype(result.dtype) for result in exported.out_avals],
            "Sout": list(map(tf.TensorShape, shapes)),
            # With nothing but XLA's own operations, it runs wherever TF places it.
            "platforms": ["CPU"],
            "disabled_checks": ["platform"],
        }
    )


def _kernels(module: Any) -> set[str]:
    found = set()

    def note(operation: Any) -> Any:
        if operation.name == "stablehlo.custom_call":
            found.add(operation.attributes["call_target_name"].value)
        return mlir.ir.WalkResult.ADVANCE

    module.operation.walk(note)
    return {name for name in found if not name.startswith(("stablehlo.", "mhlo."))}


def _propagate_nans(module: Any) -> None:
    """TF has XLA take the CPU's own minimum and maximum, which may return the other operand."""
    extremes = []

    def note(operation: Any) -> Any:
        if operation.name in ("stablehlo.minimum", "stablehlo.maximum"):
            extremes.append(operation)
        return mlir.ir.WalkResult.ADVANCE

    module.operation.walk(note)
    for operation in extremes:
        if isinstance(operation.result.type.element_type, mlir.ir.FloatType):
            order = "LT" if operation.name == "stablehlo.minimum" else "GT"
            with mlir.ir.InsertionPoint(operation), operation.location:
                left, right = operation.operands
                wins = stablehlo.or_(_compared(left, order, right), _compared(left, "NE", left))
                operation.result.replace_all_uses_with(stablehlo.select(wins, left, right))
            operation.erase()


def _compared(left: Any, order: str, right: Any) -> Any:
    return stablehlo.compare(left, right, stablehlo.ComparisonDirectionAttr.get(order))


def _eigh(matrix: Array, *, lower: bool, subset_by_index: Any, **_: Any) -> Sequence[Array]:
    """By XLA's Jacobi method, which TensorFlow's own `eigh` uses when it is compiled."""
    if subset_by_index not in (None, (0, matrix.shape[-1])):
        raise NotImplementedError("eigh takes no subset_by_index here")
    limits = jnp.finfo(matrix.dtype)
    if 0 in matrix.shape:
        return matrix, jnp.zeros(matrix.shape[:-1], limits.dtype)
    read = jnp.tril(matrix) if lower else jnp.triu(matrix)
    # It stops by a sum of squares, which must neither overflow nor vanish.
    size = jnp.abs(read).max((-2, -1), keepdims=True)
    size = jnp.where(size > 0, size, 1)
    vectors, values = jax.ffi.ffi_call(
        "Eigh",
        [matrix, jax.ShapeDtypeStruct(matrix.shape[:-1], limits.dtype)],
        custom_call_api_version=1,
        legacy_backend_config=f"{int(lower)},1,{_MAX_SWEEPS},{float(limits.eps)}",
    )(read / size)
    return vectors, values * size[..., 0]


_RULES = ((jax.lax.linalg.eigh_p, mlir.lower_fun(_eigh)),)
