"""Refuses the trainable weights that a body closes over. To JAX they are plain arrays."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import jax

from ....._runtime.fusion import blame
from ....._runtime.reach import Reach

REMEDY = "use crossgrad.wrap_module, pass the weight as an argument"


def refuse_trainable(roots: Iterable[object], constants: Iterable[object]) -> None:
    if not (captured := {id(x) for x in constants if isinstance(x, jax.Array)}):
        return
    snapshot = Reach(roots).snapshot
    for holder in (*snapshot.objects, *snapshot.leaves):
        if not captured.isdisjoint(map(id, _trainable_in(holder))):
            keys = (key for _, key, value in snapshot.slots() if value is holder)
            name = next((f' ("{k}")' for k in keys if type(k) is str and k != "cell_contents"), "")
            cause = f"it closes over a trainable weight{name}, which would become a constant"
            raise blame.refusal(cause, "", REMEDY)


def _trainable_in(holder: Any) -> list[object]:
    if _is_a(holder, "flax.nnx", "Param"):
        return list(jax.tree.leaves(holder))
    return [holder.value] if _is_a(holder, "keras", "Variable") and holder.trainable else []


def is_refused_write(error: Exception) -> bool:
    return _is_a(error, "flax.errors", "TraceContextError")


def _is_a(value: object, module: str, name: str) -> bool:
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))
