"""The doctor's checks. As a program, this answers one line of JSON with another."""

from __future__ import annotations

import importlib
import importlib.metadata
import json
import os
import sys
from typing import Any

from ... import Spec, gradcheck, wrap
from ..._runtime import probes, registry


def describe(name: str) -> dict[str, Any]:
    module = importlib.import_module(registry.BUILT_IN[name][0])
    registry.resolve(name, "target")
    release = getattr(module, "__version__", None) or importlib.metadata.version(module.__name__)
    facts: dict[str, Any] = {"version": str(release)}
    has_host, gpus = True, 0
    if name == "torch":
        gpus = module.cuda.device_count()
    elif name == "jax":
        gpus = sum(device.platform == "gpu" for device in module.local_devices())
        facts["x64"] = module.config.jax_enable_x64
    elif name == "tf":
        gpus = len(module.config.list_physical_devices("GPU"))
    elif name == "drjit":
        has_host = module.has_backend(module.JitBackend.LLVM)
        gpus = int(module.has_backend(module.JitBackend.CUDA))
        version = getattr(module.detail, "llvm_version", None)
        facts["llvm"] = version()[0] if version and has_host else None
    elif name == "cupy":
        has_host, gpus = False, module.is_available() and module.cuda.runtime.getDeviceCount()
    elif name == "warp":
        gpus = module.get_cuda_device_count()
    return facts | {"devices": ["cpu"] * has_host + [f"cuda:{i}" for i in range(gpus)]}


def gradient(source: str, target: str, device: str) -> list[str]:
    """Checks the derivatives of a product, and returns the modes that it checked."""
    rules: dict[str, Any] = {}
    if not registry.overrides(registry.resolve(target, "target").adapter.target, "linearize"):
        rules = {"vjp": _slope, "jvp": lambda args, out, tangents: _slope(args, out, *tangents)}
    modes = ["reverse"] if target == "warp" else ["forward", "reverse"]
    framework = registry.resolve(source, "source")
    x = framework.sample(Spec((3, 3), "float32"), None if device == "cpu" else 0)
    gradcheck(wrap(source, target, **rules)(square), x, modes=modes)
    return modes


def square(x: Any) -> Any:
    return x * x


def _slope(args: tuple[Any, ...], out: Any, seed: Any) -> Any:
    return 2 * args[0] * seed


def tensorflow_before_drjit() -> None:
    importlib.import_module("tensorflow")
    drjit = importlib.import_module("drjit")
    drjit.eval(drjit.sin(drjit.arange(importlib.import_module("drjit.auto").Float, 8)))


def _serve() -> None:
    # Frameworks print from Python and from C, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for module in sys.argv[1:]:
        importlib.import_module(module)
    checks: dict[str, Any] = {f.__name__: f for f in (describe, gradient, tensorflow_before_drjit)}
    for line in sys.stdin:
        check, *args = json.loads(line)
        try:
            answer = {"result": checks[check](*args)}
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        answer |= {"fast_paths": probes.FOUND, "changed": probes.CHANGED}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
