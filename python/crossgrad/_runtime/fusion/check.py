"""Holds a program to the real framework, before it becomes part of the caller's.

The target runs the program's own steps, which must give what the callback route gives. And the
rule of each step must give what the target does, on the arrays that this run hands it. Comparing
the two ends alone would miss a small fault, and blame rounding in a body that magnifies it.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ... import _core
from ..._core import Op, Recipe, Spec
from ..._protocol import Array, FlatFunction
from ..._protocol.fusion import FusionError, Program, Step
from .. import reach
from ..reach import Slot
from ..restorers import random_state, set_random_state
from ..second_runs import Sandbox
from . import blame, programs, rules, samples, sizes
from .request import Leg, Request

_CANCELLED = 1e-5
# Counts just before and at a multiple of most periods.
_LATE = 36_035_999, 36_036_000

is_on = True


def known_values(request: Request) -> dict[int, Array]:
    """Copies of the integers that the caller knows, and a model's own weights."""
    body, device = request.body, request.tracer.device
    find = getattr(body.function, "_crossgrad_stand_ins", None)
    places = body.arguments(range(len(request.specs)))[1]
    known: dict[int, Array] = find(places, request.specs, device) if find else {}
    for n, (array, spec) in enumerate(zip(request.arrays, request.specs)):
        is_whole = isinstance(spec, Spec) and not spec.inexact
        if is_whole and (value := body.source.adapter.source.known_value(array)) is not None:
            known[n] = samples.handed_to(request.legs[0], np.asarray(value))
    return known


def runs_for_real(request: Request, function: FlatFunction, known: dict[int, Array]) -> bool:
    """Whether the body runs on made-up data, so that a failed trace is no fault of its own."""
    for inputs in samples.inputs(request.legs[0], sizes.sampled(request.specs), known):
        try:
            _called_back(request, function, Recipe(len(inputs)), inputs)
        except Exception:
            continue
        return True
    return False


def body(
    request: Request,
    function: FlatFunction,
    recipe: Recipe,
    program: Program,
    known: dict[int, Array],
) -> None:
    """Checks the first leg, whose program is what `recipe` makes of `function`."""

    def expect(inputs: list[Array]) -> list[Array]:
        return samples.on_host(_called_back(request, function, recipe, inputs))

    for found, expected in _runs(request.body.name, request.legs[0], program, known, expect):
        if not _are_alike(found, expected, recipe):
            kind = "derivative" if recipe.derivatives else "result"
            cause = (
                f"its trace gives another {kind} than a real run, though each operator is right. "
                "It may use data behind its framework's back, or have a backward pass that is "
                "not linear in the gradient"
            )
            raise blame.refusal(cause, "")
        if samples.are_finite(expected):
            return


def forgets(
    request: Request, function: FlatFunction, known: dict[int, Array], changed: list[Slot]
) -> None:
    """A body that changes its reach may log or cache there, but no result may depend on it."""

    def last_of(*calls: list[Array], slots: Sequence[Slot] = ()) -> list[Array]:
        with Sandbox(roots=request.body.roots, large="copy"), request.tracer.for_real():
            start = random_state()
            for inputs in calls:
                set_random_state(start)
                reach.assign(slots if inputs is calls[-1] else ())
                results = samples.on_host(_prepared(request, function, inputs).run(inputs)[0])
            return results

    first, second, *_ = samples.inputs(request.legs[0], sizes.sampled(request.specs), known)
    try:
        alone = last_of(second)
    except Exception:  # It refuses this data.
        return
    histories: list[tuple[Any, ...]] = [((first, second), ()), ((second, second), ())]
    # A schedule may show only after many calls.
    if counts := _running_numbers(request, function, second, changed):
        histories += [
            ((second,), [(*slot[:2], type(slot[2])(n)) for slot in counts]) for n in _LATE
        ]
    for calls, slots in histories:
        try:
            later = last_of(*calls, slots=slots)
        except Exception:
            continue
        if len(later) != len(alone) or not all(map(samples.agree, later, alone)):
            cause = "its result depends on what its previous call has stored, and no Python runs"
            remedy = "pass that in and return it, keep it in a buffer of a wrapped model"
            raise blame.refusal(cause, "", remedy)


def _running_numbers(
    request: Request, function: FlatFunction, inputs: list[Array], changed: list[Slot]
) -> list[Slot]:
    """Those of the slots whose numbers a second call changes again, unlike a cache's size."""
    if not (numbers := [slot for slot in changed if type(slot[2]) in (int, float)]):
        return []
    with Sandbox(roots=request.body.roots, large="copy"), request.tracer.for_real():
        _prepared(request, function, inputs).run(inputs)
        with Sandbox(roots=request.body.roots, large="copy") as again:
            _prepared(request, function, inputs).run(inputs)
    places = set(map(reach.place, again.undone))
    return [slot for slot in numbers if reach.place(slot) in places]


def single_rows(
    request: Request,
    function: FlatFunction,
    recipe: Recipe,
    program: Program,
    known: dict[int, Array],
) -> None:
    """Checks a program with open lengths where they are 1, if the body accepts that."""
    program = sizes.program_at(program, 1)
    inputs = next(samples.inputs(request.legs[0], [x.spec for x in program.inputs], known))
    try:
        expected = samples.on_host(_called_back(request, function, recipe, inputs))
    except Exception:
        return
    shapes = _Shapes()
    with contextlib.suppress(Exception), Sandbox(), request.tracer.for_real():
        found = samples.on_host(request.tracer.run(program, inputs, shapes))
        if shapes.are_as_traced and _are_alike(found, expected, recipe):
            return
    cause = "it treats an axis of length 1 apart, as squeeze() does, and that length is open"
    raise blame.refusal(cause, "", "name the axes to squeeze")


class _Shapes(rules.Blind):
    are_as_traced = True

    def wants(self, step: Step) -> bool:
        return True

    def see(self, step: Step, operands: list[Array], results: list[Array]) -> None:
        pairs = zip(programs.found_in(step.results), results)
        self.are_as_traced &= all(y is None or x.spec.shape == y.shape for x, y in pairs)


def _are_alike(found: list[Array], expected: list[Array], recipe: Recipe) -> bool:
    # A gradient that cancels is all rounding, which only the others can measure.
    scale = max(map(samples.largest, expected), default=0) * bool(recipe.derivatives)
    return all(samples.agree(*pair, _CANCELLED * scale) for pair in zip(found, expected))


def translation(name: str, leg: Leg, program: Program) -> None:
    """Checks a later leg, which has only rules to get wrong."""
    for found, _ in _runs(name, leg, program, {}, list):
        if samples.are_finite(found):
            return


def _runs(
    name: str,
    leg: Leg,
    program: Program,
    known: dict[int, Array],
    expect: Callable[[list[Array]], list[Array]],
) -> Iterator[tuple[list[Array], list[Array]]]:
    """The results of each real run, whose rules have been compared, and those to `expect`."""
    has_run, refusal = False, None
    for inputs in samples.inputs(leg, [value.spec for value in program.inputs], known):
        comparison = rules.Comparison(leg)
        try:
            with Sandbox(), leg.tracer.for_real():
                found = leg.tracer.run(program, inputs, comparison)
            expected = expect(inputs)
        except (FusionError, NotImplementedError):
            raise
        except ArithmeticError:
            has_run = True
            comparison.finish()
            continue
        except Exception as error:
            refusal = f"{type(error).__name__}: {error}"
            continue
        has_run = True
        comparison.finish()
        yield samples.on_host(found), expected
    if not has_run:
        warnings.warn(
            f"{name}: the fused body could not be checked, since it refuses made-up data "
            f"({refusal}). To silence this, call crossgrad.set_fusion_check(False).",
            stacklevel=2,
        )


def _prepared(request: Request, function: FlatFunction, inputs: Sequence[Array]) -> Op:
    body = request.body
    ends = body.framework, body.framework, body.target
    twin = _core.Function(function, body.name, *ends, None, True, route="callback")
    return twin.prepare(tuple(inputs), {})[0]


def _called_back(
    request: Request, function: FlatFunction, recipe: Recipe, inputs: list[Array]
) -> list[Array]:
    """The operation on the callback route, from the target to itself."""
    body = request.body
    with Sandbox(roots=body.roots, large="copy"), request.tracer.for_real():
        op = _prepared(request, function, inputs[: recipe.primals])
        results, node = op.run(inputs[: recipe.primals], recipe.active)
        if not recipe.derivatives:
            return results
        op = op.following(recipe)
        if node is not None:
            return op.apply(node, inputs)
    specs = ([_core.describe(array)[0] for array in arrays] for arrays in (inputs, results))
    return [body.framework.zeros(spec) for spec in op.result_specs(*specs)]
