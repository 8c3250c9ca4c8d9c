"""Undoes one thread's use of a `queue.Queue`, while other threads go on using it."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from . import reach


class QueueJournal:
    def __init__(self, waiting: Any) -> None:
        self.queue, self._thread = waiting, threading.get_ident()
        self._own: list[str] = []
        self._others: list[tuple[str, tuple[Any, ...]]] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """A queue calls the two methods, which are meant to be overridden, under its mutex."""
        with self.queue.mutex:
            self._items, self._tasks = list(self.queue.queue), self.queue.unfinished_tasks
            shadowed = reach.assign(
                (vars(self.queue), name, functools.partial(self._note, getattr(self.queue, name)))
                for name in ("_get", "_put")
            )
        try:
            yield
        finally:
            reach.assign(shadowed)

    def _note(self, method: Any, *item: Any) -> Any:
        kind = "put" if item else "get"
        if threading.get_ident() == self._thread:
            self._own.append(kind)
        else:
            self._others.append((kind, item))
        return method(*item)

    def undo(self) -> bool | None:
        """Whether the thread has used the queue. `None` if that cannot be taken back."""
        with self.queue.mutex:
            if not self._own:
                return False
            # A later item could be the answer to something that this thread has asked for.
            took_old_items = "put" not in self._own and len(self._own) <= len(self._items)
            added = [item for kind, item in self._others if kind == "put"]
            if self._others and not (took_old_items and len(added) == len(self._others)):
                return None
            reach.put(self.queue.queue, None, self._items)
            for item in added:
                self.queue._put(*item)
            self.queue.unfinished_tasks = self._tasks + len(added)
            self.queue.not_empty.notify_all()
            self.queue.not_full.notify_all()
            return True


def is_plain_queue(value: object) -> bool:
    return type(value).__module__ == "queue" and hasattr(value, "unfinished_tasks")
