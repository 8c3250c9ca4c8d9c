"""Carries Ctrl-C, and any other exception that is no `Exception`, past a compiled program.

XLA takes only a text from a handler, and raises an ordinary error of its own, which
`except Exception` would swallow. So the frame that launched the program gets a trace function. That
raises the original as soon as the frame goes on, which replaces XLA's error and ends the tracing.
"""

from __future__ import annotations

import sys
import types
from typing import NoReturn


def raise_on_return(error: BaseException, launcher: types.FrameType | None) -> None:
    # XLA's own threads have no such frame, and get no signals. A debugger must keep its tracing.
    if launcher is None or sys.gettrace() not in (None, _ignore):
        return
    pending = [error]

    def interrupt(frame: types.FrameType, event: str, argument: object) -> NoReturn:
        frame.f_trace_opcodes = False
        # The traceback will hold this frame, which must not hold the exception in turn.
        raise pending.pop()

    # A program that fails only when its results are read raises nothing in this frame.
    launcher.f_trace_opcodes = True
    launcher.f_trace = interrupt
    sys.settrace(_ignore)


def _ignore(frame: types.FrameType, event: str, argument: object) -> None:
    """Traces no new frame. A frame's own function is called only while the thread has one."""
