"""Compares each step's rule with its operator, on the arrays that a real run hands it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..._core import Spec
from ..._protocol import Array
from ..._protocol.fusion import Program, Step
from . import blame, programs, samples
from .request import Leg

_BYTES_AT_ONCE = 1 << 28
_MAX_PASSED = 1 << 14

passed: set[Hashable] = set()
"""The signatures of the steps whose rules have been compared."""


class Blind:
    """A `Witness` of nothing."""

    def wants(self, step: Step) -> bool:
        return False

    def see(self, step: Step, operands: list[Array], results: list[Array]) -> None:
        pass


class Comparison:
    """A `Witness` that runs the rules a batch at a time."""

    def __init__(self, leg: Leg) -> None:
        self._leg = leg
        self._wanted: set[Hashable] = set()
        self._pending: list[tuple[Step, list[Any], list[Any]]] = []
        self._bytes = 0

    def wants(self, step: Step) -> bool:
        if step.draw is not None or not programs.found_in(step.results):
            return False
        key = self._key(step)
        is_new = key not in passed and key not in self._wanted
        self._wanted.add(key)
        return is_new

    def see(self, step: Step, operands: list[Array], results: list[Array]) -> None:
        # No step of such a program writes to an array.
        copy = self._leg.tracer.device is not None or None
        operands, results = samples.on_host(operands, copy), samples.on_host(results, copy)
        self._pending.append((step, operands, results))
        self._bytes += sum(array.nbytes for array in operands + results if array is not None)
        if self._bytes > _BYTES_AT_ONCE:
            self.finish()

    def finish(self) -> None:
        pending, self._pending, self._bytes = self._pending, [], 0
        if len(passed) > _MAX_PASSED:
            passed.clear()
        by_rules = self._by_rules([entry[:2] for entry in pending])
        for (step, arrays, expected), found in zip(pending, by_rules):
            differs = not all(map(samples.agree, found, expected))
            if differs and any(map(samples.has_subnormals, arrays)):
                cause = f"{step.operator} depends on subnormal numbers, which XLA takes for zero"
                raise blame.refusal(cause, step.line, "scale the numbers up")
            if differs and not self._agrees_afresh(step, arrays):
                cause = f"the rule for {step.operator} gives another result than the operator"
                takes_rules = hasattr(self._leg.lowering, "register")
                remedy = "correct it with crossgrad.register_lowering" if takes_rules else None
                raise blame.refusal(cause, step.line, remedy)
            if samples.are_finite(expected, any):
                passed.add(self._key(step))

    def _key(self, step: Step) -> Hashable:
        return id(self._leg.lowering), self._leg.tracer.device, programs.signature(step)

    def _by_rules(self, steps: Sequence[tuple[Step, list[Any]]]) -> list[list[Any]]:
        return self._leg.lowering.run_steps(steps, self._leg.tracer) if steps else []

    def _agrees_afresh(self, step: Step, arrays: list[Any]) -> bool:
        """A sum that cancels, or a tie, may differ by rounding alone. New data has neither."""
        random, operands = np.random.default_rng(1), programs.operands(step)
        alone = Program([*dict.fromkeys(operands)], {}, [step], programs.found_in(step.results))
        for is_tame in False, True:
            fresh = {
                value: samples.sample(spec, random, is_tame) if spec.inexact else array
                for value, array in zip(operands, arrays)
                for spec in [Spec(array.shape, array.dtype)]
            }
            given = [samples.handed_to(self._leg, array) for array in fresh.values()]
            try:
                with self._leg.tracer.for_real():
                    expected = samples.on_host(self._leg.tracer.run(alone, given, Blind()))
            except Exception:  # The operator refuses this data.
                continue
            (found,) = self._by_rules([(step, [fresh[value] for value in operands])])
            if not all(map(samples.agree, found, expected)):
                return False
            if samples.are_finite(expected):
                return True
        return False
