"""Rewrites a program until each step has a rule, before torch sees any of it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable
from typing import Any

import jax.extend.core
import numpy as np
import torch

from ..._core import Spec
from ..._protocol.fusion import FusionError, Program, Step, Value
from ..._runtime.fusion import blame, programs
from .control import branch_for
from .dtypes import CARRIERS
from .run import Run
from .table import ADD_A_RULE, EXPANSIONS, NESTING, RULES, Rule

USERS_RULES: dict[object, Rule] = {}

_MAX_FOLDED = 1 << 12
_REFILLING = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "rev", "copy"}
_JAXPRS = jax.extend.core.Jaxpr, jax.extend.core.ClosedJaxpr


@dataclasses.dataclass(eq=False)
class Ready:
    """The operator of a prepared step."""

    name: str
    rule: Rule
    params: dict[str, Any]
    custom: str = ""

    def __str__(self) -> str:
        return self.name


def prepared(program: Program, tracer: Any, line: str = "") -> Program:
    """Its constants are arrays, or scalars that fill their values' shapes."""
    builder = _Builder(tracer, line)
    outputs = builder.inline(program, program.inputs, ())
    _require_types(program.inputs + outputs, line)
    return programs.pruned(Program(program.inputs, builder.constants, builder.steps, outputs))


class _Builder:
    def __init__(self, tracer: Any, line: str) -> None:
        self._tracer, self._line = tracer, line
        self.constants: dict[Value, Any] = {}
        self.steps: list[Step] = []
        self._makers: dict[Value, Step] = {}
        self._expansions: dict[Hashable, Program | None] = {}

    def inline(self, program: Program, inputs: list[Value], outer: tuple[Step, ...]) -> list[Value]:
        """`outer` has the steps that are being expanded, outermost first."""
        values = dict(zip(program.inputs, inputs, strict=True))
        values |= {value: self._constant(value, x) for value, x in program.constants.items()}
        for step in program.steps:
            results = self._add(step, [values[value] for value in step.args], outer)
            values.update(zip(step.results, results, strict=True))
        return [values[value] for value in program.outputs]

    def _constant(self, like: Value, array: Any) -> Value:
        self.constants[value := Value(like.spec, like.layout)] = array
        return value

    def _add(self, step: Step, operands: list[Value], outer: tuple[Step, ...]) -> list[Value]:
        name, params = str(step.operator), step.operator.params
        line = blame.within(self._line, (*outer, step)[0].line)
        _require_types([*operands, *step.results], line)
        rule, captured = USERS_RULES.get(step.operator.primitive), list[Value]()
        if rule is None:
            if all(0 in value.spec.shape for value in step.results):
                return [self._constant(y, np.zeros((), y.spec.dtype)) for y in step.results]
            if (rule := RULES.get(name)) is None or rule.unless(step):
                return self.inline(self._expanded(step, outer, line), operands, (*outer, step))
            if name == "cond" and (taken := self._known_branch(operands[0], params)) is not None:
                return self.inline(self._tracer.program_of(taken), operands[1:], outer)
            if name in NESTING:
                params, captured = self._with_programs(params, line)
        results = [Value(value.spec, value.layout) for value in step.results]
        operator = Ready(name, rule, params, step.operator.custom)
        kwargs = {"captured": captured} if captured else {}
        ready = self._simplified(Step(operator, tuple(operands), kwargs, results, line))
        if rule is RULES.get(name) and (folded := self._folded(ready)):
            return folded
        self.steps.append(ready)
        self._makers.update(dict.fromkeys(results, ready))
        return results

    def _known_branch(self, index: Value, params: dict[str, Any]) -> Any:
        """The other branches need no rules."""
        branches = params["branches"]
        if (platforms := params.get("branches_platforms")) is not None:
            return branches[branch_for("cpu" if self._tracer.device is None else "cuda", platforms)]
        if index in self.constants:
            return branches[np.clip(self.constants[index], 0, len(branches) - 1)]
        return None

    def _folded(self, step: Step) -> list[Value] | None:
        """Works out scalars and small tables of indices now, which JAX leaves to its compiler."""
        given: list[Any] = [self.constants.get(value) for value in step.args]
        if not given or any(x is None for x in given) or step.operator.name in NESTING:
            return None
        args, results = list(step.args), step.results
        are_scalars = not any(x.ndim for x in given)
        if are_scalars and step.operator.name in _REFILLING:
            return [self._constant(results[0], given[0])]
        if are_scalars and step.operator.rule.is_pointwise:
            args, results = ([Value(Spec((), v.spec.dtype)) for v in vs] for vs in (args, results))
        specs = [value.spec for value in (*args, *results)]
        if not all(isinstance(s, Spec) and math.prod(s.shape) <= _MAX_FOLDED for s in specs):
            return None
        if any(value.spec.inexact and value.spec.shape for value in results):
            return None
        own = Step(step.operator, tuple(args), {}, results, step.line)
        found = Run(torch.device("cpu"), {}).on_numpy(
            Program([], dict(zip(args, given)), [own], results), []
        )
        return [*map(self._constant, step.results, found)]

    def _simplified(self, step: Step) -> Step:
        """JAX makes a weight's gradient transposed, which torch would have to copy."""
        if step.operator.rule is not RULES["transpose"]:
            return step
        maker = self._makers.get(step.args[0])
        if maker is None or maker.operator.rule is not RULES["dot_general"]:
            return step
        params = maker.operator.params
        summed, batch = params["dimension_numbers"]
        ranks = {len(value.spec.shape) - len(summed[0]) for value in maker.args}
        if batch[0] or ranks != {1} or tuple(step.operator.params["permutation"]) != (1, 0):
            return step
        swapped = params | {"dimension_numbers": (summed[::-1], batch)}
        operator = dataclasses.replace(maker.operator, params=swapped)
        return Step(operator, maker.args[::-1], {}, step.results, maker.line)

    def _expanded(self, step: Step, outer: tuple[Step, ...], line: str) -> Program:
        key, cause = programs.signature(step), None
        if key not in self._expansions:
            try:
                function = EXPANSIONS.get(str(step.operator))
                self._expansions[key] = self._tracer.expand(step, function)
            except FusionError:
                raise
            except Exception as error:
                cause = error
        program = self._expansions.get(key)
        if program is None or key in map(programs.signature, outer):
            first = (*outer, step)[0]
            within = "" if first is step else f", which {first.operator} needs"
            words = f"there is no rule for {step.operator}{within}"
            raise blame.refusal(words, line, ADD_A_RULE) from cause
        return program

    def _with_programs(
        self, params: dict[str, Any], line: str
    ) -> tuple[dict[str, Any], list[Value]]:
        """torch's loops take no constant tensors, so those become every program's last inputs."""
        params = programs.mapped(
            params,
            _JAXPRS,
            lambda jaxpr: prepared(self._tracer.program_of(jaxpr), self._tracer, line),
        )
        inner = programs.found_in(params, Program)
        captured = {v: x for program in inner for v, x in program.constants.items() if x.ndim}
        for program in inner:
            program.inputs = [*program.inputs, *captured]
            program.constants = {v: x for v, x in program.constants.items() if not x.ndim}
        self.constants |= captured
        return params, list(captured)


def _require_types(values: list[Value], line: str) -> None:
    for value in values:
        if value.spec.dtype not in CARRIERS:
            cause = f"torch cannot compute with {value.spec.dtype}"
            raise blame.refusal(cause, line, "use a wider type")
