"""Compilers that trace Python itself, and so must be met before a call enters the runtime.

A call may be traced before any adapter is loaded, so this file imports a framework only late.
"""

from __future__ import annotations

import sys
from typing import Any


def _has_dynamo() -> bool:
    return "torch._dynamo" in sys.modules


# What `torch.compiler.assume_constant_result` does. Dynamo must not walk `sys.modules`.
vars(_has_dynamo)["_dynamo_marked_constant"] = True


def is_tracing() -> bool:
    if not _has_dynamo():
        return False
    import torch

    return bool(torch.compiler.is_dynamo_compiling())


def trace(wrapped: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from .torch.source import compiled

    return compiled.call(wrapped, args, kwargs)


def tf_type(wrapped: object) -> object:
    from .tf.source.identity import Identity

    return Identity(wrapped)
