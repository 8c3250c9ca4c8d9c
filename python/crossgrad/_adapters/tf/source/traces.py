"""Tells the runtime when `tf.function` begins and ends a trace.

TF has no callback for the beginning, so the one function that traces is wrapped.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

from ...._runtime import late
from .. import private


def listen() -> None:
    late.note_tracer("func_graph_from_py_func")
    trace = private.trace_function
    if trace is None:
        return

    @functools.wraps(trace)
    def announced(*args: Any, **kwargs: Any) -> Any:
        late.trace_begins()
        try:
            return trace(*args, **kwargs)
        finally:
            late.trace_ends()

    setattr(sys.modules[trace.__module__], trace.__name__, announced)
