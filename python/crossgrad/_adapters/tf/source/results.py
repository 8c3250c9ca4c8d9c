"""What a graph knows about an operation's operands and results before it runs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from ...._core import describe
from ...._protocol import Array
from ...._runtime.sizes.static import OpenCall
from ..arrays import EagerTensor, as_tensor, check_dtype
from . import traces
from .folding import while_compiling

if TYPE_CHECKING:
    from ...._core import Body, Op


@dataclasses.dataclass(frozen=True)
class Result:
    dtype: Any
    shape: Any
    """The static shape."""
    dimensions: Callable[[], Array] | None = None
    """Emits the whole shape as an int32 vector, which XLA knows when it compiles."""

    @staticmethod
    def like(tensor: Array) -> Result:
        return Result(tensor.dtype, tensor.shape, lambda: tf.shape(tensor))


def tensors_of(call: Op | Body, arrays: Sequence[Array]) -> list[Array]:
    return [x if type(x) is EagerTensor else _tensor(call, n, x) for n, x in enumerate(arrays)]


def _tensor(call: Op | Body, index: int, array: Array) -> Array:
    try:
        if type(array).__module__.startswith("numpy"):
            # This refuses a masked array, whose mask TF would drcall.
            describe(array)
        tensor = as_tensor(array)
        check_dtype(tensor)
    except TypeError as error:
        raise TypeError(f"{call.name}: {call.paths()[index]} cannot cross: {error}") from None
    return tensor


def infer_results(op: Op, inputs: Sequence[Array]) -> list[Result]:
    """The results of a call. A dimension is static unless it changes with an unknown one."""
    traces.warn_if_deaf(op.name)
    for tensor, path in zip(inputs, op.paths()):
        if tensor.shape.rank is None:
            raise ValueError(
                f"{op.name}: {path} has unknown rank, so the shapes of the results cannot be "
                "found. Give it one with tf.ensure_shape; its dimensions may stay None."
            )
    with tf.init_scope():
        call = OpenCall(
            op, [(x.shape.as_list(), x.dtype.name) for x in inputs], probable_device(inputs)
        )
    unknown = [
        (n, axis)
        for n, (shape, _) in enumerate(call.results)
        for axis, size in enumerate(shape)
        if size is None
    ]

    def find(sizes: Sequence[int]) -> list[int]:
        shapes = call.shapes_at(sizes)
        return [shapes[n][axis] for n, axis in unknown]

    @functools.cache
    def found() -> dict[tuple[int, int], Array]:
        sizes = [tf.shape(inputs[n])[axis] for n, axis in call.places]
        return dict(zip(unknown, while_compiling(op.name, find, sizes, len(unknown))))

    def dimensions(n: int) -> Array:
        shape = call.results[n][0]
        return tf.stack([found()[n, axis] if d is None else d for axis, d in enumerate(shape)])

    return [
        Result(tf.as_dtype(dtype), tf.TensorShape(shape), functools.partial(dimensions, n))
        for n, (shape, dtype) in enumerate(call.results)
    ]


def probable_device(inputs: Sequence[Array]) -> int | None:
    """Where the call will probably run: the placer prefers a GPU unless told otherwise."""
    for tensor in inputs:
        placed = tf.DeviceSpec.from_string(tensor.device)
        if placed.device_type is not None and tensor.dtype != tf.int32:
            return (placed.device_index or 0) if placed.device_type == "GPU" else None
    return 0 if tf.config.list_logical_devices("GPU") else None
