"""`trace`: what crossed, what was copied and why, and how long each pass took."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ._core import Listener


class Event(NamedTuple):
    """One pass, crossing, guard copy, gather, wait, or look-up of residuals."""

    kind: str
    """What happened.

    | Kind | Meaning |
    | --- | --- |
    | `"pass"` | The body ran, or a derivative was evaluated. |
    | `"crossing"` | One array reached a framework. |
    | `"guard"` | An argument was copied, because the body may write to it or its owner frees it. |
    | `"gather"` | An argument's shards were brought together from several devices. |
    | `"wait"` | The host waited for a GPU. |
    | `"residuals"` | A compiled derivative looked up the residuals of its call. |
    """
    start: float
    """When it began, in seconds from an arbitrary moment."""
    seconds: float
    """How long a pass or a wait took."""
    thread: int
    """A number that tells the threads apart."""
    function: str = ""
    """The name of the wrapped function."""
    direction: str = ""
    """The source and the target, as in `"torch -> jax"`."""
    phase: str = ""
    """The pass that the event is, or is part of.

    It is `"call"`, `"vjp"`, `"jvp"`, `"higher order"`, `"infer"` for a trial, `"recompute"` for a
    second run, or `"lookup"` for residuals. The tape adds `"watch"` and `"value"`.
    """
    leaf: str = ""
    """The array that crossed or was copied, as in `args[0]["w"]`."""
    receiver: str = ""
    """The framework that the array reached."""
    bytes: int = 0
    """The size of the array."""
    copied: str | None = None
    """Why the array was copied, or `None` if it was shared."""
    hit: bool | None = None
    """Whether the residuals were found. After a miss, the body runs again."""
    route: str = ""
    """How the body runs: `"callback"`, `"fused"` or `"replay"`."""
    why: str | None = None
    """Why `route="auto"` did not fuse, or `route="replay"` called back."""

    def __str__(self) -> str:
        heading = " ".join(filter(None, [self.function, self.direction, self.phase]))
        if self.kind == "residuals":
            return f"{heading}: residuals {'found' if self.hit else 'missed'}"
        if self.kind in ("pass", "wait"):
            verb = "took" if self.kind == "pass" else "waited for the GPU for"
            return f"{heading}: {verb} {self.seconds * 1e3:.3f} ms"
        way = f" to {self.receiver}" if self.receiver else ""
        fate = f"copied, because {self.copied}" if self.copied else "shared"
        return f"{heading}: {self.leaf}{way}, {_size(self.bytes)}, {fate}"


def _event(record: dict[str, Any]) -> Event:
    source, target = record.get("source"), record.get("target")
    record["direction"] = f"{source or 'any'} -> {target}" if target else ""
    record["phase"] = record.get("pass", "")
    leaf = record.get("leaf", "")
    # Outside a pass, only the leaf's label names the function.
    function = record.setdefault("function", leaf.partition(": ")[0] if ": " in leaf else "")
    record["leaf"] = leaf.removeprefix(f"{function}: ")
    return Event(**{name: record[name] for name in Event._fields if name in record})


def _events(records: Iterable[dict[str, Any]]) -> Iterator[Event]:
    """A result that crosses just after its pass, as a compiled call's does, counts towards it."""
    ended: dict[tuple[int, str], Event] = {}
    for event in map(_event, records):
        key = event.thread, event.function
        if event.kind == "pass":
            ended[key] = event
        elif not event.phase and key in ended:
            event = event._replace(direction=ended[key].direction, phase=ended[key].phase)
        yield event


def log(logger: Any, record: dict[str, Any]) -> None:
    event = _event(record)
    logger.debug("%s", str(event), extra={"event": event})


class Trace:
    """What happened, on any thread, during a `with` block. It prints as a table."""

    def __init__(self) -> None:
        self._listener: Listener | None = None

    def __enter__(self) -> Trace:
        if self._listener is not None:
            raise ValueError("A trace records one block. Call crossgrad.trace() again.")
        self._listener = Listener()
        return self

    def __exit__(self, *error: object) -> None:
        if self._listener is not None:
            self._listener.stop()

    @property
    def events(self) -> list[Event]:
        """The events so far, in the order in which they began."""
        records = self._listener.records() if self._listener else []
        return sorted(_events(records), key=lambda event: event.start)

    def __str__(self) -> str:
        events = self.events
        if not events:
            return "Nothing crossed."
        parts = [_passes(events), _copies(events), _routes(events)]
        if self._listener and self._listener.dropped:
            parts.append(f"The trace was full, and lacks {self._listener.dropped:,} later events.")
        return "\n\n".join(filter(None, parts))

    __repr__ = __str__

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a Chrome trace, which Perfetto opens."""
        import json

        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": [_chrome(event) for event in self.events]}, file)


def trace() -> Trace:
    """Records each pass and crossing of a `with` block, on every thread.

    Printing the trace shows what was shared, what was copied and why, how long each pass took and
    which route it had. It keeps its first 500,000 events.

    Examples:
        >>> import crossgrad as cg, jax.numpy as jnp, torch
        >>> sine = cg.wrap("torch", "jax")(jnp.sin)
        >>> with cg.trace() as t:
        ...     y = sine(torch.ones(4, 8).T)
        >>> [(event.leaf, event.copied) for event in t.events if event.copied]
        [('args[0]', 'the receiver cannot take its strides')]
    """
    return Trace()


def _chrome(event: Event) -> dict[str, Any]:
    fate = "copy" if event.copied else "share"
    names = {
        "pass": f"{event.function} {event.phase}",
        "wait": "wait",
        "residuals": "hit" if event.hit else "miss",
    }
    lasts = event.kind in ("pass", "wait")
    details = list(event._asdict().items())[Event._fields.index("function") :]
    return {
        "name": names.get(event.kind, f"{fate} {event.leaf}"),
        "cat": event.kind,
        "ts": event.start * 1e6,
        "pid": os.getpid(),
        "tid": event.thread + 1,
        **({"ph": "X", "dur": event.seconds * 1e6} if lasts else {"ph": "i", "s": "t"}),
        "args": {name: value for name, value in details if value or value is False},
    }


def _passes(events: Iterable[Event]) -> str:
    groups = collections.defaultdict(list)
    for event in events:
        if event.kind != "gather":
            groups[event.function, event.direction, event.phase].append(event)
    rows = [
        [
            *key,
            sum(event.kind == "pass" for event in group),
            f"{sum(event.seconds for event in group if event.kind == 'pass') * 1e3:.3f}",
            _size(sum(event.bytes for event in group if not event.copied)),
            _size(sum(event.bytes for event in group if event.copied)),
            sum(event.kind == "wait" for event in group),
            sum(event.hit is True for event in group),
            sum(event.hit is False for event in group),
        ]
        for key, group in groups.items()
    ]
    heading = "function direction pass count ms shared copied waits hits misses"
    return table(heading.split(), rows, right=range(3, 10))


def _routes(events: Iterable[Event]) -> str:
    calls = (e for e in events if e.kind == "pass" and e.route and e.function != "convert")
    rows = dict.fromkeys((e.function, e.direction, e.route, e.why or "") for e in calls)
    heading = ["function", "direction", "route", "why not fused"]
    return table(heading, [*map(list, rows)], right=()) if rows else ""


def _copies(events: Iterable[Event]) -> str:
    sizes = collections.defaultdict(list)
    for event in events:
        if event.copied:
            sizes[event.function, event.leaf, event.copied].append(event.bytes)
    rows = [[name, leaf, len(n), _size(sum(n)), why] for (name, leaf, why), n in sizes.items()]
    return table(["function", "leaf", "count", "copied", "why"], rows, right=(2, 3)) if rows else ""


def table(
    heading: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[int] = ()
) -> str:
    """Columns of text, of which the numbered ones are aligned to the `right`."""
    cells = [[str(cell) for cell in row] for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join(
        "  ".join(
            cell.rjust(widths[i]) if i in right else cell.ljust(widths[i])
            for i, cell in enumerate(row)
        ).rstrip()
        for row in cells
    )


def _size(count: int) -> str:
    power = min((max(count, 1).bit_length() - 1) // 10, 3)
    return f"{count / 1024**power:.1f} {' KMG'[power]}iB" if power else f"{count} B"
