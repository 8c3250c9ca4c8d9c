"""Finds the user's line behind a refusal, and words the refusal."""

from __future__ import annotations

import functools
import itertools
import linecache
import sys
import traceback
import types
from collections.abc import Callable, Iterable
from typing import Any

from ..._protocol.fusion import FusionError
from ..spelling import is_machinery, is_users

CALL_BACK = 'use route="callback"'


def refusal(cause: str, line: str, remedy: str | None = None) -> FusionError:
    """`fused.py` adds the function's name."""
    remedies = f"{remedy}, or {CALL_BACK}" if remedy else CALL_BACK
    where = f"\n{line}" if line else ""
    return FusionError(f"{cause}. {remedies[0].upper()}{remedies[1:]}.{where}")


def enter(function: Callable[..., list[Any]], *arrays: Any) -> list[Any]:
    """Calls a body. The frames outside this one are not its own."""
    return function(*arrays)


def current_line() -> str:
    """The innermost line of the body that is running, or nothing outside one."""
    frames = []
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not enter.__code__:
        frames.append((frame, frame.f_lineno))
        frame = frame.f_back
    return _described(frames) if frame is not None else ""


def line_of(error: BaseException) -> str:
    return _described(reversed(list(traceback.walk_tb(error.__traceback__))))


def first_line_after_which(has_happened: Callable[[], bool], run: Callable[[], object]) -> str:
    """Runs a body line by line, which is slow."""
    lines = [""]
    found: list[str] = []

    def follow(frame: types.FrameType, event: str, _: object) -> Any:
        if is_machinery(frame.f_globals) or found:
            return None
        if has_happened():
            found.append(lines[-1])
        lines.append(_described([(frame, frame.f_lineno)]))
        return follow

    debugger = sys.gettrace()
    sys.settrace(follow)
    try:
        run()
    finally:
        sys.settrace(debugger)
    return found[0] if found else ""


def line_in_files(frames: Iterable[tuple[str, int, str]]) -> str:
    """For a stack that has only each frame's file, line and function, innermost first."""
    inside = itertools.takewhile(lambda frame: frame[::2] != (__file__, "enter"), frames)
    return _shown((_namespace(frame[0]), *frame) for frame in inside)


def within(outer: str, inner: str) -> str:
    """The lines of a step in a nested program, whose stack may end before the user's code."""
    if not outer or not inner or is_users(_namespace(inner.split('"')[1])):
        return inner or outer
    start = '\n  File "'
    return outer.partition(start)[0] + start + f"\n{inner}".rpartition(start)[2]


@functools.cache
def _namespace(file: str) -> dict[str, Any]:
    modules = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    return next((names for names in modules if names.get("__file__") == file), {})


def _described(frames: Iterable[tuple[types.FrameType, int]]) -> str:
    return _shown((f.f_globals, f.f_code.co_filename, n, f.f_code.co_name) for f, n in frames)


def _shown(frames: Iterable[tuple[dict[str, Any], str, int, str]]) -> str:
    """The innermost line outside the frameworks, and the user's own if that is a library's."""
    lines: list[str] = []
    for namespace, file, number, function in frames:
        is_own = is_users(namespace)
        if is_own or not (lines or is_machinery(namespace)):
            text = linecache.getline(file, number).strip()
            lines.append(f'  File "{file}", line {number}, in {function}\n    {text}')
        if is_own:
            break
    return "\n".join(reversed(lines)).rstrip()
