"""Runs a program for the check, whose made-up data may never end a loop, or magnify rounding.

A loop's rule is shown two turns, and the rules inside it the first, since more would only add up
their rounding.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ....._protocol import Array
from ....._protocol.fusion import Program, Step, Value, Witness
from ....._runtime.fusion import programs, samples, sizes
from .equations import all_steps, nested_program

Sighting: TypeAlias = tuple[list[Array], list[Array]]
Runner: TypeAlias = Callable[[Sequence[Array], bool], tuple[list[Array], Array]]

_STEPS_PER_COMPILE = 5
"""About how many steps of a large program take as long to compile as one on its own."""
_MAX_TURNS = 10_000
"""Of all `while` loops together."""
_MAX_STEPS_SHOWN_WHOLE = 100
_NUDGE = 4
"""In units of the last place."""
# It runs twice, so compiling it is nearly all of the cost.
_QUICKLY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


def run(program: Program, inputs: Sequence[Array], witness: Witness) -> list[Array]:
    """Raises `ArithmeticError`, after showing the steps, where the results would prove nothing."""
    # A long program repeats itself, and JAX then compiles less if it runs a step at a time.
    steps = [step for step, _ in all_steps(program.steps)]
    is_repetitive = len(steps) > _STEPS_PER_COMPILE * len(set(map(programs.signature, steps)))
    runner = _by_steps(program, witness) if is_repetitive else _at_once(program, witness, inputs)
    outputs, turns = runner(inputs, True)
    if turns == 0:
        raise ArithmeticError("a loop does not end")
    found, nudged = jax.device_get((outputs, runner(list(map(_nudged, inputs)), False)[0]))
    floor = 1e-5 * max(map(samples.largest, found), default=0)
    if not all(samples.agree(*pair, floor) for pair in zip(nudged, found)):
        raise ArithmeticError("its results depend on rounding")
    return list(outputs)


def _at_once(program: Program, witness: Witness, examples: Sequence[Array]) -> Runner:
    shown: list[Step] = []

    def observed(*arrays: Array) -> tuple[list[Array], Array, list[Sighting]]:
        trial = _Trial(witness, np.int32(_MAX_TURNS))
        outputs = trial.evaluate(program, arrays)
        shown.extend(trial.seen)
        return outputs, trial.turns, list(trial.seen.values())

    compiled = jax.jit(observed).lower(*examples).compile(_QUICKLY)

    def runner(inputs: Sequence[Array], is_watched: bool) -> tuple[list[Array], Array]:
        outputs, turns, seen = compiled(*inputs)
        for step, sighting in zip(shown, seen) if is_watched else ():
            witness.see(step, *sighting)
        return outputs, turns

    return runner


def _by_steps(program: Program, witness: Witness) -> Runner:
    loops: dict[Step, Any] = {}

    def runner(inputs: Sequence[Array], is_watched: bool) -> tuple[list[Array], Array]:
        trial = _Trial(witness if is_watched else None, np.int32(_MAX_TURNS), loops)
        outputs = trial.evaluate(program, inputs)
        for step, sighting in trial.seen.items():
            witness.see(step, *sighting)
        return list(map(jnp.asarray, outputs)), trial.turns

    return runner


def _nudged(array: Array) -> Array:
    """Equal entries stay equal, and short floats as they are."""
    if not jnp.issubdtype(array.dtype, jnp.inexact) or array.dtype.itemsize < 4:
        return array
    values = np.asarray(array)
    with np.errstate(all="ignore"):
        factors = 1 + _NUDGE * np.finfo(values.dtype).eps * np.sin(1e3 * np.abs(values))
    return jax.device_put(np.asarray(values * factors, values.dtype), array.sharding)


class _Trial:
    """Outside a trace, `loops` keeps the compiled steps that hold programs."""

    def __init__(
        self, witness: Witness | None, turns: Array, loops: dict[Step, Any] | None = None
    ) -> None:
        self._witness, self.turns, self._loops = witness, turns, loops
        self.seen: dict[Step, Sighting] = {}

    def evaluate(self, program: Program, arrays: Sequence[Array]) -> list[Array]:
        return programs.evaluate(program, arrays, self._apply)

    def _apply(self, step: Step, operands: list[Array]) -> list[Array]:
        operands = list(map(jnp.asarray, operands))
        if (kind := _KINDS.get(str(step.operator))) is None:
            results = step.operator.bind(step, operands)
            if str(step.operator) == "cholesky":  # The other triangle holds anything.
                results = [jnp.tril(results[0])]
            if self._witness is not None and self._witness.wants(step):
                self.seen[step] = operands, results
            return list(results)
        flow, inner = kind(step, operands), [str(each.operator) for each, _ in all_steps([step])]
        if self._witness is not None:
            turns = self.turns
            for program, arrays in flow.first_turns():
                self.evaluate(program, arrays)
            self.turns = turns
            if "while" not in inner and len(inner) <= _MAX_STEPS_SHOWN_WHOLE:
                short, given = flow.shortened()
                if self._witness.wants(short):
                    self.seen[short] = given, short.operator.bind(short, given)

        def whole(turns: Array, arrays: list[Array]) -> tuple[Array, list[Array]]:
            if "while" in inner:
                return kind(step, arrays).counted(turns)
            return turns, step.operator.bind(step, arrays)

        function = whole
        if self._loops is not None:
            function = self._loops.setdefault(step, jax.jit(whole, compiler_options=_QUICKLY))
        self.turns, results = function(self.turns, operands)
        return list(results)


def _counted(program: Program, turns: Array, arrays: Sequence[Array]) -> tuple[Array, list[Array]]:
    trial = _Trial(None, turns)
    results = trial.evaluate(program, arrays)
    return trial.turns, list(map(jnp.asarray, results))


class _Flow:
    def __init__(self, step: Step, operands: list[Array]) -> None:
        self.step, self.operands, self.params = step, operands, step.operator.params

    def first_turns(self) -> list[tuple[Program, list[Array]]]:
        raise NotImplementedError

    def counted(self, turns: Array) -> tuple[Array, list[Array]]:
        """The turns that remain, and the step's results."""
        raise NotImplementedError

    def shortened(self) -> tuple[Step, list[Array]]:
        return self.step, self.operands


class _Cond(_Flow):
    def _branches(self) -> list[Program]:
        """A branch for another platform gives way to this one's."""
        branches, platforms = self.params["branches"], self.params.get("branches_platforms")
        if platforms is not None:
            here = _platform()
            own = next(b for b, names in zip(branches, platforms) if not names or here in names)
            branches = [own]
        return list(map(nested_program, branches))

    def first_turns(self) -> list[tuple[Program, list[Array]]]:
        return [(branch, self.operands[1:]) for branch in self._branches()]

    def counted(self, turns: Array) -> tuple[Array, list[Array]]:
        branches = [functools.partial(_counted, branch) for branch in self._branches()]
        return lax.switch(self.operands[0], branches, turns, self.operands[1:])  # type: ignore[no-any-return]


def _platform() -> str:
    return "cpu" if jax.config.jax_default_device.platform == "cpu" else "cuda"


class _While(_Flow):
    def __init__(self, step: Step, operands: list[Array]) -> None:
        super().__init__(step, operands)
        self.holds, self.body = (
            nested_program(self.params[f"{n}_jaxpr"]) for n in ("cond", "body")
        )
        first = self.params["cond_nconsts"]
        second = first + self.params["body_nconsts"]
        self.of_holds, self.of_body = operands[:first], operands[first:second]
        self.carry = operands[second:]

    def first_turns(self) -> list[tuple[Program, list[Array]]]:
        return [(self.holds, self.of_holds + self.carry), (self.body, self.of_body + self.carry)]

    def counted(self, turns: Array) -> tuple[Array, list[Array]]:
        def holds(state: Any) -> Array:
            return (state[0] > 0) & _counted(self.holds, state[0], self.of_holds + state[1])[1][0]

        def advance(state: Any) -> Any:
            return _counted(self.body, state[0] - 1, self.of_body + state[1])

        return lax.while_loop(holds, advance, (turns, self.carry))  # type: ignore[no-any-return]


class _Scan(_Flow):
    def __init__(self, step: Step, operands: list[Array]) -> None:
        super().__init__(step, operands)
        self.body, self.length = nested_program(self.params["jaxpr"]), self.params["length"]
        # A carry keeps its rank, and what is scanned loses an axis.
        pairs = zip(step.args, self.body.inputs), zip(step.results, self.body.outputs)
        end, self.count = (sum(len(a.spec.shape) == len(b.spec.shape) for a, b in p) for p in pairs)
        self.consts, self.carry = operands[: end - self.count], operands[end - self.count : end]
        self.xs = operands[end:]

    def first_turns(self) -> list[tuple[Program, list[Array]]]:
        first = -1 if self.params["reverse"] else 0
        if not self.length:
            return []
        return [(self.body, self.consts + self.carry + [x[first] for x in self.xs])]

    def counted(self, turns: Array) -> tuple[Array, list[Array]]:
        def advance(state: Any, row: list[Array]) -> Any:
            turns, results = _counted(self.body, state[0], self.consts + state[1] + row)
            return (turns, results[: self.count]), results[self.count :]

        state, ys = lax.scan(
            advance, (turns, self.carry), self.xs, self.length, self.params["reverse"]
        )
        return state[0], state[1] + ys

    def shortened(self) -> tuple[Step, list[Array]]:
        def cut(values: Sequence[Value], whole: int) -> list[Value]:
            return [*values[:whole], *(_with_length(value, length) for value in values[whole:])]

        step, length, whole = self.step, min(self.length, 2), self.consts + self.carry
        items = tuple((self.params | {"length": length, "unroll": 1}).items())
        operator = dataclasses.replace(step.operator, items=items)
        args, results = tuple(cut(step.args, len(whole))), cut(step.results, self.count)
        return Step(operator, args, {}, results, step.line), whole + [x[:length] for x in self.xs]


def _with_length(value: Value, length: int) -> Value:
    spec = sizes.spec_of((length, *value.spec.shape[1:]), value.spec.dtype)
    return Value(spec, value.layout.update(shape=(length, *value.layout.shape[1:])))


_KINDS: dict[str, Callable[[Step, list[Array]], _Flow]] = {
    "cond": _Cond,
    "while": _While,
    "scan": _Scan,
}
