"""Derivatives for `gradcheck`, by traversing Dr.Jit's AD graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import drjit as dr

from ..._protocol import Array, Autodiff, Derivatives, FlatFunction, Values

_DTYPES = {
    dr.VarType.Float16: "float16",
    dr.VarType.Float32: "float32",
    dr.VarType.Float64: "float64",
}
# Nothing is cleared, since an argument or an inner value may be a result too.
_FLAGS = dr.ADFlag.ClearNone


class DrJitAutodiff(Autodiff):
    def dtype(self, array: Array) -> str | None:
        return _DTYPES.get(dr.type_v(array)) if dr.is_diff_v(array) else None

    def read(self, array: Array) -> Values:
        # Dr.Jit does not need NumPy, and nor does a wrapped call.
        import numpy as np

        flat = _flat(dr.detach(array))
        return (np.array(flat) if len(flat) else np.zeros(0)).reshape(array.shape)

    def make(self, values: Values, like: Array) -> Array:
        flat = dr.leaf_t(like)(values.ravel().astype(_DTYPES[dr.type_v(like)]))
        if dr.is_tensor_v(like):
            return type(like)(flat, values.shape)
        return dr.reshape(type(like), flat, values.shape, order="C")

    def copy(self, array: Array) -> Array:
        return type(array)(array)

    def call(self, fn: FlatFunction, inputs: Sequence[Array]) -> Sequence[Array]:
        with dr.suspend_grad():
            return fn(*inputs)

    def jvp(
        self, fn: FlatFunction, inputs: Sequence[Array], tangents: Sequence[Array]
    ) -> Derivatives:
        with _tracking_only(inputs):
            outputs = fn(*inputs)
            for x, tangent in zip(inputs, tangents):
                dr.set_grad(x, tangent)
            dr.enqueue(dr.ADMode.Forward, list(inputs))
            dr.traverse(dr.ADMode.Forward, _FLAGS)
            return _gradients(outputs)

    def vjp(
        self, fn: FlatFunction, inputs: Sequence[Array], cotangents: Sequence[Array]
    ) -> Derivatives:
        with _tracking_only(inputs):
            outputs = fn(*inputs)
            # A result may be an argument, or be returned twice, so its cotangents add up.
            for output, cotangent in zip(outputs, cotangents):
                dr.accum_grad(output, cotangent)
            dr.enqueue(dr.ADMode.Backward, outputs)
            dr.traverse(dr.ADMode.Backward, _FLAGS)
            return _gradients(inputs)

    def nested(self, mode: str) -> tuple[Autodiff, Autodiff]:
        raise NotImplementedError(
            "gradcheck: Dr.Jit has no second derivatives; use order=1, or call the function from "
            "another framework"
        )


def _gradients(arrays: Sequence[Array]) -> list[Array | None]:
    return [dr.grad(array) if dr.grad_enabled(array) else None for array in arrays]


def _flat(array: Array) -> Array:
    return array.array if dr.is_tensor_v(array) else dr.ravel(array, order="C")


@contextlib.contextmanager
def _tracking_only(inputs: Sequence[Array]) -> Iterator[None]:
    """Keeps arrays that the function closes over, and their gradients, out of the graph."""
    with dr.resume_grad():
        dr.enable_grad(*inputs)
        with dr.suspend_grad(), dr.resume_grad(*inputs):
            yield
