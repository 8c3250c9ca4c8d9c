"""Matrix products and convolutions, at TensorFlow's precision."""

from __future__ import annotations

import re
from typing import Any

from jax import lax

from ..._protocol import Array
from .table import Out, rule


def _options(out: Out, asked: tuple[str, ...]) -> dict[str, Any]:
    may_round = out.may_round and set(asked) <= {"DEFAULT"}
    precision = lax.Precision.DEFAULT if may_round else lax.Precision.HIGHEST
    return {"precision": precision, "preferred_element_type": out.dtype}


@rule("dot")
def _dot(out: Out, x: Array, y: Array, *, precision_config: Any = ()) -> Array:
    axes = ((x.ndim - 1,), (0,)), ((), ())
    return lax.dot_general(x, y, axes, **_options(out, precision_config))


@rule("dot_general")
def _dot_general(
    out: Out, x: Array, y: Array, *, dot_dimension_numbers: Any, precision_config: Any = ()
) -> Array:
    axes: Any = tuple(
        tuple(dot_dimension_numbers.get(f"{side}_{kind}_dimensions", ()) for side in ("lhs", "rhs"))
        for kind in ("contracting", "batching")
    )
    return lax.dot_general(x, y, axes, **_options(out, precision_config))


@rule("convolution")
def _convolution(
    out: Out,
    x: Array,
    kernel: Array,
    *,
    dimension_numbers: str,
    feature_group_count: int,
    batch_group_count: int,
    window_strides: Any = None,
    padding: Any = None,
    lhs_dilation: Any = None,
    rhs_dilation: Any = None,
    window_reversal: Any = (),
    precision_config: Any = (),
) -> Array:
    spatial = [str(n) for n in range(x.ndim - 2)]
    # Each layout reads as in `[b, 0, 1, f]`.
    layouts = (text.split(", ") for text in re.findall(r"\[(.*?)\]", dimension_numbers))
    orders = zip(layouts, ("bf", "oi", "bf"))
    axes = lax.ConvDimensionNumbers(
        *(tuple(map(a.index, [*first, *spatial])) for a, first in orders)
    )
    return lax.conv_general_dilated(
        x,
        lax.rev(kernel, [n for n, flag in zip(axes.rhs_spec[2:], window_reversal) if flag]),
        window_strides or [1] * len(spatial),
        padding or "VALID",
        lhs_dilation,
        rhs_dilation,
        axes,
        feature_group_count,
        batch_group_count,
        **_options(out, precision_config),
    )
