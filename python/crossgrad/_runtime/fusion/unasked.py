"""The arguments that keep `route="auto"` from fusing, because a program could tell."""

from __future__ import annotations

from ..._core import Snapshot
from ..._protocol.fusion import FusionError
from .. import contents, reach
from .request import Request

_ASK = 'Ask for route="fused"'


def require_plain_arguments(request: Request) -> None:
    for path, value, is_fresh in request.body.statics:
        found = Snapshot([value], reach.FULL)
        is_editable = any(isinstance(x, list | dict | set) for x in found.objects)
        if not is_fresh and (is_editable or found.slots() or contents.is_numpys(value)):
            raise FusionError(f"{path} may change between steps, and a callback sees that. {_ASK}.")
    is_narrow = request.body.framework.adapter.arrays.disabled_64_bit() is not None
    if is_narrow and any(spec.dtype in ("int64", "uint64") for spec in request.specs):
        raise FusionError(f"only a callback can raise if an integer exceeds 32 bits. {_ASK}.")
