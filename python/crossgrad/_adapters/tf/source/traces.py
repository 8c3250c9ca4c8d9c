"""Tells the runtime when `tf.function` begins and ends a trace.

TF has no callback for the beginning, so the one function that traces is patched.
"""

from __future__ import annotations

import functools
import sys
import warnings
from typing import Any

from ...._runtime import frames, late
from .. import private
from . import variables


def listen() -> None:
    frames.note_tracer("func_graph_from_py_func")
    trace = private.trace_function
    if trace is None:
        return

    @functools.wraps(trace)
    def announced(*args: Any, **kwargs: Any) -> Any:
        late.trace_begins()
        try:
            graph = trace(*args, **kwargs)
        finally:
            late.trace_ends()
        variables.refuse_deadlock(graph)
        return graph

    setattr(sys.modules[trace.__module__], trace.__name__, announced)


def warn_if_deaf(name: str) -> None:
    if private.trace_function is None:
        warnings.warn(
            f"{name}: this release of TensorFlow does not tell when a trace begins, so the call "
            "may miss options that the traced function sets. Pass them as arguments.",
            RuntimeWarning,
            stacklevel=1,
        )
