"""Warp's private attributes. Nothing public stands in for them, so a change is refused."""

import contextlib
import functools
import importlib
from typing import Any

import warp as wp


def _describes_values() -> bool:
    @wp.struct
    class Sample:
        field: wp.float32

    array = wp.empty(4, dtype=wp.float32, device="cpu")
    return (
        wp.vec3._wp_scalar_type_ is wp.float32
        and tuple(wp.vec3._shape_) == (3,)
        and getattr(Sample(), "_cls", None) is Sample
        and array[1:]._ref is array
    )


@functools.cache
def require_attributes() -> None:
    """Warp must have been started."""
    with contextlib.suppress(AttributeError):
        if _describes_values():
            return
    raise NotImplementedError(
        "crossgrad: derivatives of Warp need its private attributes _ref, _cls, _shape_ and "
        "_wp_scalar_type_, which have changed. Install a release that this crossgrad supports."
    )


def open_tape() -> Any:
    """The tape that records now, or `None`."""
    try:
        runtime = importlib.import_module("warp._src.context").runtime
        return None if runtime is None else runtime.tape
    except (ImportError, AttributeError) as error:
        raise NotImplementedError(
            "crossgrad: a call from Warp needs its private attribute runtime.tape, which has "
            "changed. Install a release that this crossgrad supports."
        ) from error
