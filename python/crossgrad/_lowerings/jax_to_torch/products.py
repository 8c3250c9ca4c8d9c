"""Matrix products and convolutions."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..._protocol import Array
from .shapes import padded
from .table import Out, cast, inverse, is_same, other_axes, permuted, reshaped, rule
from .windows import windows_of

# torch's settings for a GPU and for the CPU.
_BACKENDS: dict[str, tuple[Any, Any]] = {
    "product": (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul),
    "convolution": (torch.backends.cudnn.conv, torch.backends.mkldnn.conv),
}


def _working_dtype(out: Out, operands: tuple[Array, Array], precision: Any, kind: str) -> Any:
    """The widest of the types, or float64 where torch would round what JAX must not."""
    dtype = torch.promote_types(torch.promote_types(*(x.dtype for x in operands)), out.dtype)
    is_cpu = out.device.type == "cpu"
    # XLA rounds no operand on the CPU.
    is_strict = is_cpu or any(word in str(precision) for word in ("HIGH", "F32_F32_F32", "_X"))
    if is_strict and _BACKENDS[kind][is_cpu].fp32_precision in ("tf32", "bf16"):
        return {torch.float32: torch.float64, torch.complex64: torch.complex128}.get(dtype, dtype)
    return torch.int64 if dtype == torch.bool else dtype


def _is_exact(x: Array) -> bool:
    return not (x.is_floating_point() or x.is_complex())


def _multiply(x: Array, y: Array) -> Array:
    """Of two matrices or two stacks of them. A GPU has no such kernel for integers."""
    if is_same(x.shape[-1], 1):
        return x * y
    if _is_exact(x):
        return (x.unsqueeze(-1) * y.unsqueeze(-3)).sum(-2)
    return torch.mm(x, y) if x.ndim == 2 else torch.bmm(x, y)


@rule("dot_general", overflows=True)
def _dot_general(
    out: Out, x: Array, y: Array, *, dimension_numbers: Any, precision: Any, **_: Any
) -> Array:
    def grouped(z: Array, *groups: Any) -> Array:
        groups = groups if groups[0] else groups[1:]
        lengths = [math.prod(z.shape[axis] for axis in group) for group in groups]
        return reshaped(permuted(cast(z, dtype), [n for group in groups for n in group]), lengths)

    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    dtype = _working_dtype(out, (x, y), precision, "product")
    x_free, y_free = (
        other_axes(x.ndim, *x_summed, *x_batch),
        other_axes(y.ndim, *y_summed, *y_batch),
    )
    x, y = grouped(x, x_batch, x_free, x_summed), grouped(y, y_batch, y_summed, y_free)
    # A compiler fuses a sum of products with its neighbours.
    product = _multiply(x, y) if x_free or y_free else (x.squeeze(-2) * y.squeeze(-1)).sum(-1)
    return reshaped(product, out.shape)


@rule("conv_general_dilated", overflows=True)
def _convolution(
    out: Out,
    x: Array,
    kernel: Array,
    *,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    precision: Any,
    **_: Any,
) -> Array:
    if any(0 in value.spec.shape for value in out.step.args):
        return x.new_zeros(out.shape)
    dtype = _working_dtype(out, (x, kernel), precision, "convolution")
    x_axes, kernel_axes, y_axes = dimension_numbers
    x, kernel = permuted(cast(x, dtype), x_axes), permuted(cast(kernel, dtype), kernel_axes)
    if batch_group_count > 1:
        x = x.unflatten(0, (batch_group_count, -1)).transpose(0, 1).flatten(1, 2)
    groups, rank = feature_group_count * batch_group_count, x.ndim - 2
    has_kernel = 1 <= rank <= 3 and not _is_exact(x)
    # torch pads both sides alike, and then needs no copy.
    shared = [max(min(sides), 0) if has_kernel and _are_fixed(sides) else 0 for sides in padding]
    rest = [(lo - n, hi - n, d - 1) for (lo, hi), n, d in zip(padding, shared, lhs_dilation)]
    x = padded(x, 0, [(0, 0, 0), (0, 0, 0), *rest])
    if has_kernel:
        convolve = (torch.conv1d, torch.conv2d, torch.conv3d)[rank - 1]
        y = convolve(x, kernel, None, tuple(window_strides), shared, tuple(rhs_dilation), groups)
    else:
        y = _by_patches(x, kernel, window_strides, rhs_dilation, groups)
    return permuted(y, inverse(y_axes))


def _are_fixed(lengths: Any) -> bool:
    return not any(isinstance(length, torch.SymInt) for length in lengths)


def _by_patches(x: Array, kernel: Array, strides: Any, dilation: Any, groups: int) -> Array:
    patches = windows_of(x, (1, 1, *kernel.shape[2:]), (1, 1, *strides), (1, 1, *dilation))
    count, _, *places, _ = patches.shape
    rows = patches.unflatten(1, (groups, -1)).movedim(2, -2).transpose(0, 1)
    columns = kernel.reshape(groups, kernel.shape[0] // groups, -1).mT
    y = _multiply(rows.reshape(groups, -1, columns.shape[1]), columns)
    return y.reshape(groups, count, *places, -1).transpose(0, 1).movedim(-1, 2).flatten(1, 2)
