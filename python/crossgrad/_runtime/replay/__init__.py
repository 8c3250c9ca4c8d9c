"""The Python half of the replay route: which graphs serve a call, and the blocks that make them."""

from __future__ import annotations

import warnings

from ..._core import Body, Capture
from .. import footprint
from .recording import Recording

_MOST_UNUSED = 8


def find(body: Body, key: int, collects: bool) -> tuple[Recording, Capture | None] | None:
    """That of this signature, or a new one. `key` stands for the arrays, and which are tracked."""
    # What a graph writes could not be undone.
    if footprint.is_taking_notes():
        return None
    known: list[Recording] = body.plan.setdefault((__name__, key), [])
    for recording in known[::-1]:
        if (captured := recording.captured) and recording.signature.serves(body):
            recording.is_reused = True
            break
    else:
        _warn_of_churn(body, known)
        recording, captured = Recording(body, known), None
    if collects:
        recording.refuse_trainable()
    return recording, captured


def _warn_of_churn(body: Body, known: list[Recording]) -> None:
    latest = known[-_MOST_UNUSED:]
    if len(latest) == _MOST_UNUSED and not any(recording.is_reused for recording in latest):
        warnings.warn(
            f"{body.name} is captured anew on each call, because a number or an object that it "
            "takes or closes over keeps changing. Pass such a value as an array on the GPU.",
            RuntimeWarning,
            stacklevel=1,
        )
