"""Honours `jax_debug_nans` and `jax_debug_infs` for results that no compiled program has made.

JAX looks at a jitted function's results itself, and then runs it eagerly to find the cause.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np

from ...._core import Op
from ...._protocol import Array
from ...._protocol.fusion import Fused
from ..arrays import is_inexact

_config = jax.config


def is_watching() -> bool:
    return bool(_config.jax_debug_nans or _config.jax_debug_infs)


def checked(op: Op | Fused, results: Sequence[Array]) -> Sequence[Array]:
    if not is_watching():
        return results
    for index, result in enumerate(results):
        if is_inexact(result) and (kind := _invalid_value(result)):
            place = "a derivative" if op.recipe.derivatives else op.result_paths()[index]
            raise FloatingPointError(
                f"{op.name}: invalid value ({kind}) encountered in {place}, while "
                f"jax_debug_{kind}s is on. Look for it in the arguments, and then in the body."
            )
    return results


def _invalid_value(array: Array) -> str | None:
    """NumPy looks, because this thread may be one on which JAX must launch nothing."""
    for values in (np.asarray(shard.data) for shard in array.addressable_shards):
        if _config.jax_debug_nans and np.isnan(values).any():
            return "nan"
        if _config.jax_debug_infs and np.isinf(values).any():
            return "inf"
    return None
