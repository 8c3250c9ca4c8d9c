"""The private entry points that this lowering uses. Each may be `None`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from ..._runtime.probes import on_first_use, probe


def _calls_modules(call: Callable[..., Any]) -> bool:
    options = "version", "module", "Tout", "Sout", "platforms", "disabled_checks"
    return bool(inspect.signature(call).bind([], **dict.fromkeys(options)))


def _overrides_rules(export: Callable[..., Any]) -> bool:
    rules = ((jax.lax.sin_p, mlir.lower_fun(lambda x, **_: -x, multiple_results=False)),)
    exported = export(jax.jit(jax.lax.sin), platforms=["cpu"], _override_lowering_rules=rules)
    return "negate" in exported(np.float32(0)).mlir_module()


call_module = probe("tensorflow.compiler.tf2xla.python.xla", "call_module", _calls_modules)

__getattr__ = on_first_use(
    globals(),
    export_with_rules=lambda: probe("jax._src.export._export", "export", _overrides_rules),
)
