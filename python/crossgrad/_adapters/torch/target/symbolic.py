"""Runs a torch body on fake tensors with symbolic sizes."""

from __future__ import annotations

from typing import Any

import torch

from ...._core import Body
from ...._protocol import Symbolic, SymbolicShape
from .. import private
from .inference import fake_mode, quietly, run_trial

_FAR = 1 << 28


def infer(body: Body, inputs: Symbolic) -> list[SymbolicShape] | None:
    """`None` if the body took a branch that longer inputs would not take."""
    make, kinds, source = private.symbolic_sizes
    if None in (make, kinds, source) or (mode := fake_mode(shape_env := make())) is None:
        return None
    symbols = {
        name: shape_env.create_symbol(hint, source(name), kinds.DYNAMIC)
        for name, hint in inputs.hints.items()
    }
    sizes = {
        name: shape_env.create_symintnode(symbol, hint=inputs.hints[name])
        for name, symbol in symbols.items()
    }
    place = "cpu" if inputs.device is None else f"cuda:{inputs.device}"
    with mode:
        tensors = [
            torch.empty([sizes.get(d, d) for d in shape], dtype=getattr(torch, dtype), device=place)  # type: ignore[arg-type]
            for shape, dtype in inputs.types
        ]
    with quietly():
        outputs = run_trial(body, tensors, [False] * len(tensors))
    far = {symbol: inputs.hints[name] * _FAR for name, symbol in symbols.items()}
    if not all(guard.expr.xreplace(far) for guard in shape_env.guards):
        return None
    names = {symbol: name for name, symbol in symbols.items()}
    return [tuple(_dimension(size, names) for size in output.shape) for output in outputs]


def _dimension(size: Any, names: dict[Any, str]) -> int | str | None:
    if isinstance(size, int) or size.node.expr.is_number:
        return int(size)
    return names.get(size.node.expr)
