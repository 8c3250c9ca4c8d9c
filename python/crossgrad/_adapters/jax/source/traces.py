"""Tells the runtime when `jax.jit` begins and ends a trace."""

from __future__ import annotations

import jax

from ...._runtime import frames, late

_EVENT = "/jax/core/compile/jaxpr_trace_duration"


def _begins(event: str, *_: object, **__: object) -> None:
    if event == _EVENT:
        late.trace_begins()


def _ends(event: str, *_: object, **__: object) -> None:
    if event == _EVENT:
        late.trace_ends()


def listen() -> None:
    frames.note_tracer("trace_to_jaxpr")
    jax.monitoring.register_scalar_listener(_begins)
    jax.monitoring.register_event_duration_secs_listener(_ends)
