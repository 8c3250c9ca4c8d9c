"""Carries a body's exception through compiled code."""

from __future__ import annotations

import sys
import traceback

from . import interrupts


def exception_text(error: BaseException) -> str:
    """All that compiled code can carry of an exception."""
    text = "".join(traceback.format_exception(error))
    # The frames hold arrays over memory that the compiled program is about to reuse.
    traceback.clear_frames(error.__traceback__)
    return f"a wrapped call raised {type(error).__name__}: {error}\n{text}"


def leave_handler(error: BaseException) -> str:
    """The text for XLA. Only its handler calls this, so the frame above launched the program."""
    text = exception_text(error)
    if not isinstance(error, Exception):
        interrupts.raise_on_return(error, sys._getframe().f_back)
    return text
