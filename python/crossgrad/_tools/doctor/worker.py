"""Runs checks in a child process, and starts another when one crashes or hangs."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from typing import IO, Any

# The checks take no more of a GPU than they need.
_ENVIRONMENT = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
NO_ANSWER = "it gave no answer"


class Failure(str):
    """Why a check gave no answer."""


class Worker:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.fast_paths: dict[str, bool] = {}
        self.changed: dict[str, str] = {}
        self.first: list[str] = []
        """The modules that a new child imports before any check."""
        self.child: _Child | None = None

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *error: object) -> None:
        if self.child is not None:
            self.child.end()

    def ask(self, check: str, *args: str) -> Any:
        """The result of a function in `checks`, or a `Failure`."""
        child = self.child = self.child or _Child(self.first)
        try:
            line = child.ask(json.dumps([check, *args]), self.timeout)
            cause = "" if line else _ending(child.process.wait(self.timeout))
        except (queue.Empty, subprocess.TimeoutExpired):
            cause = f"{NO_ANSWER} within {self.timeout:g} s"
        if cause:
            self.child = None
            said = child.end()
            return Failure(f"{cause}, after printing {said!r}" if said else cause)
        answer = json.loads(line)
        self.fast_paths |= answer["fast_paths"]
        self.changed |= answer["changed"]
        return Failure(answer["error"]) if "error" in answer else answer["result"]


def _ending(status: int) -> str:
    if status < 0:
        return f"the process crashed ({signal.strsignal(-status)})"
    return f"the process exited with status {status}"


class _Child:
    def __init__(self, first: list[str]) -> None:
        self.output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.checks", *first],
            env={**os.environ, **_ENVIRONMENT},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.output,
            bufsize=0,
        )
        self.lines: queue.Queue[bytes] = queue.Queue()
        threading.Thread(target=self._read, args=(self.process.stdout,), daemon=True).start()

    def _read(self, answers: IO[bytes]) -> None:
        with answers:
            for line in answers:
                self.lines.put(line)
        self.lines.put(b"")

    def ask(self, question: str, timeout: float) -> bytes:
        """The answer, which is empty if the process has ended."""
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(f"{question}\n".encode())
        return self.lines.get(timeout=timeout)

    def end(self) -> str:
        """Stops the process, and returns the last line that it printed."""
        assert self.process.stdin is not None
        self.process.kill()
        self.process.wait()
        with self.process.stdin, self.output:
            self.output.seek(0)
            return self.output.read().strip().rpartition("\n")[2]
