"""Writes to the caller's memory: uncounted ones by a body, and any by a derivative."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from .._core import Body
from .._protocol import Array, Derivatives
from .reach import Reach


def may_hide_writes(body: Body) -> bool:
    """If so, a spare copy of a large argument is kept whole, and one on a GPU is never shared."""
    # A model's weights are too large for either, and its form checks them itself.
    if hasattr(body.function, "_crossgrad_stand_ins"):
        return False
    found = Reach(body.roots)
    kinds = (type(leaf).__name__ for leaf in found.snapshot.leaves)
    return not body.target.uncounted_writers().isdisjoint((*found.users_names, *kinds))


class _Writes(NamedTuple):
    """The lesson of a kind of pass that needs a guard. That of any other is `False`."""

    seeds: bool
    primals: list[int] | None
    """`None` until a pass has had the memory that the caller has."""


def distrust(lessons: dict[Any, Any], kind: str) -> None:
    lessons[kind] = _Writes(True, None)


class GuardedPass:
    """A pass that may get copies of its seeds, and whose writes to a run's primals are undone."""

    def __init__(self, body: Body, kind: str, primals: Sequence[Array], is_first_run: bool) -> None:
        self.body, self.kind, self.primals = body, kind, primals
        self.target: Any = body.target
        self.known: _Writes | None = body.lessons.get(kind) or None
        self.seeds: list[tuple[Array, Array, object]] = []
        # Rules get copies of their seeds anyway, and the run's own primals.
        self.is_rule = not hasattr(self.target, "_may_write_seeds")
        self.written = None if self.known is None else self.known.primals
        runs_rules = getattr(self.target, "_runs_users_rules", None)
        if self.written is None and runs_rules is not None and not runs_rules(primals):
            self.written = []
        self.is_telling = self.is_rule or not is_first_run
        self.spares = {
            n: (self.target.clone(array), self.target.version(array))
            for n, array in enumerate(primals)
            if self.written is None or n in self.written
        }

    def copies_of(self, seeds: Derivatives) -> Derivatives:
        if self.is_rule or (self.known is not None and not self.known.seeds):
            return seeds
        copies = [None if seed is None else self.target.clone(seed) for seed in seeds]
        pairs = (pair for pair in zip(copies, seeds, strict=True) if pair[0] is not None)
        self.seeds = [(copy, seed, self.target.version(copy)) for copy, seed in pairs]
        return copies

    def finish(self, results: Derivatives | None) -> tuple[Derivatives | None, list[int]]:
        """The results of a pass that has not failed, and the primals that it wrote to."""
        written = self.written
        if written is None:
            written = [n for n, x in self.spares.items() if self._differs(self.primals[n], *x)]
        if results is not None:
            seeds = self._needs_own_seeds(results) if self.known is None else self.known.seeds
            primals = written if self.is_telling else self.written
            self.body.lessons[self.kind] = (seeds or primals != []) and _Writes(seeds, primals)
            if written:
                results = [None if x is None else self.target.clone(x) for x in results]
        for n, (before, _) in self.spares.items():
            if n in written:
                self.target.restore(self.primals[n], before)
        return results, written

    def _differs(self, array: Array, before: Array, version: object) -> bool:
        return bool(self.target.version(array) != version or self.target.differs(array, before))

    def _needs_own_seeds(self, results: Derivatives) -> bool:
        if self.is_rule:
            return False
        if any(self._differs(*seed) for seed in self.seeds):
            return True
        return bool(self.target._may_write_seeds(self.body, [x[0] for x in self.seeds], results))
