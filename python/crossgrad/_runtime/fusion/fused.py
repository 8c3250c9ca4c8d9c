"""A body that is traced for one signature, and the operations that are derived from it."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Sequence
from typing import Self

from ..._core import Body, Recipe, Snapshot, Tree
from ..._protocol import Array, FlatFunction, Mask
from ..._protocol.fusion import AnySpec, FusionError, Program
from .. import contents, hidden, reach
from ..derivatives import Mode, marked
from ..second_runs import Sandbox
from . import blame, check, sizes, unasked
from .request import Leg, Request

SEED = "random key"
"""The name of the weight from which a model's fused body draws."""

# A trace swaps values into the user's objects, and changes the frameworks' global settings.
_tracing = threading.RLock()


class _Entry:
    """The flat body, with the reach of the user's function."""

    _crossgrad_reaches = ("roots",)

    def __init__(self, body: Body) -> None:
        self._crossgrad_body, self.roots = body, body.roots

    def __call__(self, *arrays: Array) -> list[Array]:
        return blame.enter(self._crossgrad_body, *arrays)


class Fusion:
    def __init__(self, request: Request) -> None:
        self.request, self.body, self.tracer = request, request.body, request.tracer
        self._run = _Entry(self.body)
        self._known = check.known_values(request)
        whole = reach.Reach(request.roots).snapshot
        self._snapshots = whole, Snapshot([], reach.FULL, contents.of_arrays(whole.leaves))
        # The caller's tracers must not outlive their trace.
        request.arrays = []
        self._call = Recipe(len(request.specs))
        self.results: list[AnySpec] = []
        self._traced: dict[Recipe, Program] = {}
        self._lowered: dict[Recipe, FlatFunction] = {}
        seeds = (n for n, path in enumerate(self.body.paths()) if path.endswith(f'["{SEED}"]'))
        self._seed = next(seeds, None)
        self._changed: list[reach.Slot] = []
        with _tracing, self._as_called():
            self.results = [value.spec for value in self._trace(self._call).outputs]
            tree = self.body.result
            assert tree is not None
            self.tree: Tree = tree
            if check.is_on and self._changed:
                check.forgets(request, self._run, self._known, self._changed)

    def __call__(self, arrays: Sequence[Array]) -> Sequence[Array]:
        return self.request.inliner.bind(Operation(self, self._call), arrays)

    def specs(self, recipe: Recipe) -> tuple[list[AnySpec], list[AnySpec]]:
        """Of an operation's inputs and of its results."""
        inputs, results = list(self.request.specs), self.results
        for mode, wrt, of in recipe.derivatives:
            by_input, by_result = marked(inputs, wrt), marked(results, of)
            seeds, results = (by_result, by_input) if mode == "vjp" else (by_input, by_result)
            inputs = inputs[: len(wrt)] + seeds
        return inputs, results

    def lower_both_passes(self) -> None:
        """For `route="auto"`, which must know at once."""
        unasked.require_plain_arguments(self.request)
        self.tracer.is_unasked = True
        wrt, of = ([spec.inexact for spec in specs] for specs in self.specs(self._call))
        self.lowered(self._call)
        if any(wrt) and any(of):
            self.lowered(self._call.tracking(wrt).derive("vjp", wrt, of))

    def lowered(self, recipe: Recipe) -> FlatFunction:
        with _tracing:
            if recipe not in self._lowered:
                with self._as_called():
                    self._lowered[recipe] = self._named_errors()(self._lower(recipe))
            return self._lowered[recipe]

    def _lower(self, recipe: Recipe) -> FlatFunction:
        first, *others = self.request.legs
        program = self.tracer.purified(self._trace(recipe))
        del self._traced[recipe]
        self._require_results(program, recipe)
        function = first.lowering.lower(program, self.tracer, self._seed)
        inputs = self.specs(recipe)[0]
        fixed = sizes.sampled(inputs)
        if check.is_on:
            if fixed != inputs and self.tracer.assumes_long_axes:
                check.single_rows(self.request, self._run, recipe, program, self._known)
                program = sizes.program_at(program, sizes.SAMPLE)
            elif fixed != inputs:
                program = self.tracer.purified(self._trace_anew(recipe, fixed))
            check.body(self.request, self._run, recipe, program, self._known)
        for leg in others:
            earlier = function
            program = _retraced(leg, earlier, inputs)
            function = leg.lowering.lower(program, leg.tracer, None)
            if check.is_on:
                if fixed != inputs:
                    program = _retraced(leg, earlier, fixed)
                check.translation(self.body.name, leg, program)
        return function

    def _trace(self, recipe: Recipe) -> Program:
        if recipe not in self._traced:
            self._traced[recipe] = self._trace_anew(recipe, self.specs(recipe)[0])
        return self._traced[recipe]

    def _trace_anew(self, recipe: Recipe, specs: Sequence[AnySpec]) -> Program:
        def trace() -> Program:
            return self.tracer.trace(self._run, recipe, specs)

        try:
            with Sandbox(roots=self.body.roots, large="copy") as box:
                program, drew = trace(), box.drew_unbatched()
        except FusionError:
            raise
        except Exception as error:
            if recipe.derivatives or not check.runs_for_real(self.request, self._run, self._known):
                raise
            cause = f"it fails on arrays that have no data ({type(error).__name__}: {error})"
            raise blame.refusal(cause, blame.line_of(error)) from error
        hidden.withhold_made_up(self.body, box.undone)
        self._changed = box.undone
        if drew:
            with Sandbox(roots=self.body.roots, large="copy") as box:
                line = blame.first_line_after_which(box.drew_unbatched, trace)
            cause = "it draws from Python or NumPy, and every step would get the same numbers"
            raise blame.refusal(cause, line, "pass the numbers as an argument")
        return program

    @contextlib.contextmanager
    def _as_called(self) -> Iterator[None]:
        """A derivative is traced long after its call, and must see what that saw."""
        settings = self.body.settings
        under = contextlib.nullcontext() if settings is None else self.body.target.under(settings)
        changes = (slot for snapshot in self._snapshots for slot in snapshot.changes())
        swapped = reach.swapped([s for s in changes if not reach.is_bookkeeping(s)], _tracing)
        with self._named_errors(), self.request.inliner.outside(), swapped, under:
            yield

    @contextlib.contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except FusionError as error:
            error.args = (f"{self.body.name} cannot be fused: {error}",)
            raise

    def _require_results(self, program: Program, recipe: Recipe) -> None:
        if [value.spec for value in program.outputs] != self.specs(recipe)[1]:
            raise blame.refusal("its results have other shapes or types under a derivative", "")
        if self.request.disabled_64_bit is not None:
            self.request.legs[0].lowering.refuse_overflow(program, self.request.disabled_64_bit)


def _retraced(leg: Leg, function: FlatFunction, specs: Sequence[AnySpec]) -> Program:
    """The hub's program of an earlier leg's result, with the target's own 64-bit types."""
    with leg.tracer.at_full_width():
        return leg.tracer.purified(leg.tracer.trace(function, Recipe(len(specs)), specs))


@dataclasses.dataclass(frozen=True)
class Operation:
    fusion: Fusion
    recipe: Recipe

    @property
    def name(self) -> str:
        return self.fusion.body.name

    @property
    def kept(self) -> int:
        return self.recipe.kept

    def paths(self) -> list[str]:
        return self.fusion.body.paths()

    def result_paths(self) -> list[str]:
        return self.fusion.tree.paths("result")

    def tracking(self, inputs: Mask) -> Self:
        return dataclasses.replace(self, recipe=self.recipe.tracking(inputs))

    def derive(self, mode: Mode, inputs: Mask, outputs: Mask) -> Self:
        return dataclasses.replace(self, recipe=self.recipe.derive(mode, inputs, outputs))

    def input_specs(self) -> list[AnySpec]:
        return self.fusion.specs(self.recipe)[0]

    def result_specs(self) -> list[AnySpec]:
        return self.fusion.specs(self.recipe)[1]

    def lowered(self) -> FlatFunction:
        return self.fusion.lowered(self.recipe)

    def __repr__(self) -> str:
        name = self.name
        for mode, _, _ in self.recipe.derivatives:
            name = f"{mode}({name})"
        return name
