"""Parametrises tests over directions, and records each case as a cell of the support table."""

import dataclasses
import functools
import itertools
import os
import re

import pytest

from support import DRJIT, FRAMEWORKS, PAIRS, RULE_TARGETS, TF, error_text
from support.drivers import TensorFlow

RULE_PAIRS = list(itertools.product(FRAMEWORKS, RULE_TARGETS))
ALL_PAIRS = PAIRS + RULE_PAIRS


def from_source(*sources, pairs=ALL_PAIRS):
    return [(source, target) for source, target in pairs if source in sources]


def to_target(*targets, pairs=ALL_PAIRS):
    return [(source, target) for source, target in pairs if target in targets]


class TensorFlowWithXla(TensorFlow):
    def __repr__(self):
        return "xla"

    def compile(self, fn, **options):
        return super().compile(fn, jit_compile=True, **options)


XLA = TensorFlowWithXla("cpu")
COMPILED_PAIRS = [pair for pair in ALL_PAIRS if pair[0] is not DRJIT]
COMPILED_PAIRS += [(XLA, target) for _, target in from_source(TF)]
"""The directions whose source has a compiler. TensorFlow's two count as two sources."""


FUSED_SECTION = "The fused route"
FUSES_ALL = os.environ.get("CROSSGRAD_TEST_OPERATORS") == "all"


def _can_fuse(pair):
    return all(side.name in ("torch", "jax", "tf") for side in pair)


def _on_routes(values, label, fuses):
    """A case, and the same on the fused route."""
    yield pytest.param(*values, id=label)
    if fuses and _can_fuse(values[:2]):
        yield pytest.param(*values, id=f"{label}-fused", marks=pytest.mark.fused)


@dataclasses.dataclass(frozen=True)
class Limit:
    """A framework's own limit. Where it `applies`, the test must raise an error that matches."""

    reason: str
    match: str
    applies: object


FIRST_ORDER = [
    Limit(
        "Dr.Jit has first derivatives only.",
        r"NotImplementedError.*(higher|second|first)",
        lambda target, **_: target is DRJIT,
    ),
    Limit(
        "Hand-written rules give first derivatives only.",
        r"NotImplementedError.*(higher|second|first)",
        lambda target, **_: target in RULE_TARGETS,
    ),
]


@dataclasses.dataclass(frozen=True)
class Cell:
    test: str
    section: str
    row: str
    source: str
    target: str
    limit: str | None


CELLS = []


def _parametrize(names, cases, **options):
    """A test with no direction on this device, as TensorFlow's on a GPU, is no test here."""
    return pytest.mark.parametrize(names, cases, **options) if cases else lambda test: None


def cells(section, row, pairs=PAIRS, *, limits=(), fused=None, **axes):
    """Runs a test for each (source, target) and each combination of the `axes`.

    `row` is formatted with the case. An axis that is a dict gives its keys to the row and to the
    limits, and its values to the test. The cases also take the fused route: with
    `fused="on request"` under `make test-operators`, and with "always" in every run, for a row.
    """

    def decorate(test):
        names = ["source", "target", *axes]
        cases = []
        for pair, *choices in itertools.product(pairs, *axes.values()):
            case = dict(zip(names, [*pair, *choices]))
            limit = next((limit for limit in limits if limit.applies(**case)), None)
            label = "-".join(re.sub(r"\W+", "_", str(part)).strip("_") for part in case.values())
            where = section, row.format(**case), *map(str, pair)
            CELLS.append(Cell(f"{test.__name__}[{label}]", *where, limit and limit.reason))
            fuses = fused == "always" or (fused is not None and FUSES_ALL)
            cases += _on_routes(list(case.values()), label, fuses)
            if fused == "always" and _can_fuse(pair):
                name = f"{test.__name__}[{label}-fused]"
                CELLS.append(Cell(name, FUSED_SECTION, *where[1:], limit and limit.reason))

        @functools.wraps(test)
        def run(**arguments):
            case = {name: arguments[name] for name in names}
            limit = next((limit for limit in limits if limit.applies(**case)), None)
            for name, axis in axes.items():
                if isinstance(axis, dict):
                    arguments[name] = axis[arguments[name]]
            if limit is None:
                test(**arguments)
                return
            with pytest.raises(Exception) as caught:
                test(**arguments)
            if caught.type is AssertionError or not re.search(
                limit.match, error_text(caught.value), re.DOTALL
            ):
                raise caught.value

        return _parametrize(names, cases)(run)

    return decorate


def directions(pairs=PAIRS, *, fused=None):
    """Runs a test for each (source, target), with no row in the table."""
    fuses = fused == "always" or (fused is not None and FUSES_ALL)
    cases = [case for pair in pairs for case in _on_routes(pair, "-".join(map(str, pair)), fuses)]
    return _parametrize(("source", "target"), cases)
