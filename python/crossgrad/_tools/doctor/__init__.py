"""Reports on the installed frameworks. This process imports none, so none can crash it."""

from __future__ import annotations

import collections
import importlib.util
import os
import platform
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from ..._core import __version__
from ..._runtime.environment import jax_preallocates
from ..._runtime.registry import BUILT_IN
from .worker import NO_ANSWER, Failure, Worker

Facts = Mapping[str, Mapping[str, Any]]

_SOURCES = ("torch", "jax", "tf", "drjit")
_LLVM = "Install LLVM 19, and set DRJIT_LIBLLVM_PATH to its shared library before importing drjit."
_IMPORT_ORDER = (
    "Dr.Jit fails in its first kernel if TensorFlow was imported before it: {}. Import drjit "
    "(or mitsuba) first, or upgrade both."
)


def doctor(chosen: Sequence[str], timeout: float) -> bool:
    """Prints the report, and returns whether every check passed."""
    print(f"crossgrad {__version__}, Python {platform.python_version()}, {platform.platform()}")
    with Worker(timeout) as worker:
        facts, problems = _frameworks(worker, chosen)
        problems += _gradients(worker, facts)
        _fast_paths(worker.fast_paths)
    remarks = advice(facts, os.environ)
    remarks += [
        f"{name} does not behave as expected ({fault}), so it is not used. Upgrade crossgrad."
        for name, fault in worker.changed.items()
    ]
    if "tf" in facts and facts.get("drjit", {}).get("devices"):
        with Worker(timeout) as worker:
            if isinstance(failure := worker.ask("tensorflow_before_drjit"), Failure):
                remarks.append(_IMPORT_ORDER.format(failure.partition(",")[0]))
    for heading, entries in ("Advice", remarks), ("Problems", problems):
        if entries:
            print(f"\n{heading}")
        for entry in entries:
            print(_paragraph(entry, "  - "))
    if not problems:
        print("\nEvery check passed.")
    return not problems


def _paragraph(text: str, start: str) -> str:
    indent = " " * len(start)
    return textwrap.fill(text, 100, initial_indent=start, subsequent_indent=indent)


def _frameworks(worker: Worker, chosen: Sequence[str]) -> tuple[Facts, list[str]]:
    print("\nFrameworks", flush=True)
    facts, problems = {}, []
    # Dr.Jit must be imported before TensorFlow.
    for name in sorted(dict.fromkeys(chosen or BUILT_IN), key=lambda name: name != "drjit"):
        package = BUILT_IN[name][0]
        if importlib.util.find_spec(package) is None:
            state = "not installed"
            if chosen:
                problems.append(f"{package} is not installed. Install it.")
        elif isinstance(found := worker.ask("describe", name), Failure):
            state = "FAILED"
            remedy = "Try a longer --timeout" if found.startswith(NO_ANSWER) else "Reinstall it"
            problems.append(f"{package} does not load: {found}. {remedy}.")
        else:
            facts[name] = found
            worker.first += [package] * (name == "drjit")
            state = f"{found['version']:<16}{', '.join(found['devices']) or 'no device'}"
        print(f"  {name:<10}{state}", flush=True)
    if "drjit" in facts and not facts["drjit"]["devices"]:
        problems.append(f"Dr.Jit found neither LLVM nor a GPU. {_LLVM}")
    return facts, problems


def directions(facts: Facts) -> list[tuple[str, str, str]]:
    """Each source, other target and device that the frameworks have in common."""
    return [
        (source, target, device)
        for source in _SOURCES
        for target in BUILT_IN
        for device in ("cpu", "cuda:0")
        if target not in (source, "pytensor")
        and all(device in facts.get(name, {}).get("devices", ()) for name in (source, target))
    ]


def _gradients(worker: Worker, facts: Facts) -> list[str]:
    print("\nGradients, against finite differences", flush=True)
    problems = []
    for source, target, device in directions(facts):
        found = worker.ask("gradient", source, target, device)
        direction = f"{source} -> {target}"
        if isinstance(found, Failure):
            problems.append(f"{direction} on {device}: {found}")
        state = "FAILED" if isinstance(found, Failure) else f"ok ({', '.join(found)})"
        print(f"  {direction:<20}{device:<8}{state}", flush=True)
    if not directions(facts):
        print("  none: a direction needs two frameworks")
    return problems


def _fast_paths(found: Mapping[str, bool]) -> None:
    print("\nFast paths (private entry points)")
    packages = collections.defaultdict(list)
    for name in sorted(found):
        packages[name.partition(".")[0]].append(name)
    for package, names in packages.items():
        active = [name.rpartition(".")[2] for name in names if found[name]]
        summary = f"{len(active)} of {len(names)} in use" + f": {', '.join(active)}" * bool(active)
        print(_paragraph(summary, f"  {package:<15}"))
        if active and (missing := [name for name in names if not found[name]]):
            print(_paragraph(f"missing: {', '.join(missing)}", " " * 17))
    if not found:
        print("  none were needed")


def advice(facts: Facts, environment: Mapping[str, str]) -> list[str]:
    """The remedies for settings that often cause trouble."""
    remarks = []
    jax, drjit = facts.get("jax"), facts.get("drjit")
    if jax and not jax["x64"]:
        remarks.append(
            "JAX's 64-bit mode is off, so float64 data cannot cross to JAX. Use float32, or set "
            'JAX_ENABLE_X64=1 or jax.config.update("jax_enable_x64", True).'
        )
    if jax and "cuda:0" in jax["devices"] and jax_preallocates(environment):
        remarks.append(
            "JAX reserves most of the GPU's memory as it starts, which leaves little for other "
            "frameworks. Set XLA_PYTHON_CLIENT_PREALLOCATE=false."
        )
    if drjit and drjit["devices"] and "cpu" not in drjit["devices"]:
        remarks.append(f"Dr.Jit found no LLVM, so it cannot take data on the host. {_LLVM}")
    elif drjit and drjit["llvm"] and drjit["llvm"] < 19:
        remarks.append(f"Dr.Jit uses LLVM {drjit['llvm']}, on which Mitsuba may abort. {_LLVM}")
    if environment.get("CROSSGRAD_PUBLIC_ONLY", "0") != "0":
        remarks.append("CROSSGRAD_PUBLIC_ONLY turns the fast paths off. Unset it for speed.")
    return remarks
