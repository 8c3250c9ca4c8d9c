"""A tape of the adapter's own, and how to keep it clear of the caller's recording state."""

from __future__ import annotations

import concurrent.futures
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from ..._protocol import Array
from . import private

T = TypeVar("T")


class _Thread(threading.local):
    tracing = False
    """Whether the graph that is being traced is the target's own."""


this_thread = _Thread()


def isolated(fn: Callable[..., T], *args: Any) -> T:
    """Calls `fn` eagerly and with tapes working, whatever TF code is further up the stack.

    That code may be tracing a graph, may have stopped all recording, or may be an accumulator
    at work on a tangent, which hides operations from newer tapes.
    """
    if not tf.executing_eagerly() and not this_thread.tracing:
        with tf.init_scope():
            if not tf.executing_eagerly():
                return _on_fresh_thread(fn, args)
            return isolated(fn, *args)
    if private.is_stopped is None:
        return fn(*args) if _tapes_work() else _on_fresh_thread(fn, args)
    with Unpaused():
        return fn(*args)


class Unpaused:
    """The part of `isolated` that a block can have, given the private entry points."""

    __slots__ = ("stopped",)

    def __enter__(self) -> None:
        if private.is_stopped is not None:
            self.stopped = private.is_stopped()
            private.restart_recording()
            private.suspend_accumulators()

    def __exit__(self, *error: object) -> None:
        if private.is_stopped is not None:
            private.resume_accumulators()
            if self.stopped:
                private.stop_recording()


def _tapes_work() -> bool:
    if not tf.executing_eagerly():
        return True
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(witness := tf.zeros(()))
        echo = tf.identity(witness)
    return tape.gradient(echo, witness) is not None


def _on_fresh_thread(fn: Callable[..., T], args: Sequence[Any]) -> T:
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(fn, *args).result()


class _DirectTape:
    """A tape that watches no variable, and may be entered again while it records."""

    __slots__ = ("handle", "threads")

    def __init__(self, persistent: bool) -> None:
        self.handle = private.new_tape(persistent, False)
        private.remove_tape(self.handle)
        self.threads: list[int] = []

    def __enter__(self) -> None:
        if threading.get_ident() not in self.threads:
            private.add_tape(self.handle)
        self.threads.append(threading.get_ident())

    def __exit__(self, *error: object) -> None:
        self.threads.remove(threading.get_ident())
        if threading.get_ident() not in self.threads:
            private.remove_tape(self.handle)

    def watch(self, tensor: Array) -> None:
        private.watch(self.handle, tensor)

    def gradient(self, targets: list[Array], sources: list[Array], seeds: list[Array]) -> Any:
        return private.tape_gradient(self.handle, targets, sources, seeds, sources, "none")


class _PublicTape:
    """The same over `tf.GradientTape`, which only one thread may enter at a time."""

    def __init__(self, persistent: bool) -> None:
        self.tape = tf.GradientTape(persistent, watch_accessed_variables=False)
        self.lock = threading.RLock()
        self.depth = 0

    def __enter__(self) -> None:
        self.lock.acquire()
        if not self.depth:
            self.tape.__enter__()
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1
        if not self.depth:
            self.tape.__exit__(None, None, None)
        self.lock.release()

    def watch(self, tensor: Array) -> None:
        self.tape.watch(tensor)

    def gradient(self, targets: list[Array], sources: list[Array], seeds: list[Array]) -> Any:
        return self.tape.gradient(targets, sources, seeds)


Tape = _DirectTape | _PublicTape


def new_tape(persistent: bool) -> Tape:
    return _PublicTape(persistent) if private.new_tape is None else _DirectTape(persistent)
