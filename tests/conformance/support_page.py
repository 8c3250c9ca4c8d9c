"""Writes docs/reference/support.md from a run of the conformance suite.

With `--expected` it runs nothing, and prints the page that a passing suite gives.
"""

import collections
import importlib
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
PAGE = HERE.parents[1] / "docs" / "reference" / "support.md"
# Rows come in the order of these files.
FILES = sorted(HERE.glob("test_*.py"))
FILES.sort(key=lambda file: ("hazards" in file.name) - ("derivatives" in file.name))
FILES.sort(key=lambda file: "further" in file.name)
NAMES = {"torch": "torch", "jax": "JAX", "tf": "TF", "xla": "TF", "drjit": "Dr.Jit"}
NAMES |= {"numpy": "NumPy", "cupy": "CuPy", "warp": "Warp", "autograd": "autograd"}
NAMES |= {"pytensor": "PyTensor"}
COMPILERS = {"torch": "`torch.compile`", "jax": "`jax.jit`", "tf": "`tf.function`"}
COMPILERS |= {"xla": "`jit_compile=True`"}

INTRO = """\
# Support table

These tables show what works from each source on the CPU, with torch, JAX, TensorFlow (TF), Dr.Jit
and NumPy as targets. Each cell stands for tests against native or analytic results. NumPy is
differentiated by `vjp=` and `jvp=` rules.

A ✓ means that the feature works, and a dash that it does not apply. A number points to a
[note](#notes) on a limit of the framework itself, where you get a clear error.
[Limits](../start/limits.md) has all the others.

This page is generated: `python tests/conformance/support_page.py` runs the conformance suite and
rewrites it.
"""
SECTIONS = {
    "Eager calls": "A column is a source, and a cell covers each target to which its row applies.",
    "Dtypes": "A column is a source.",
    "Compiled code": "A column is a source's compiler.",
    "Higher orders": "A column is a source. Dr.Jit itself takes first derivatives only.",
    "The fused route": "A column is a source. The targets are the other two of these three.",
    "torch as source": "A column is a target.",
    "JAX as source": "A column is a target. Transforms are tested eagerly and under `jit`.",
    "TensorFlow as source": "A column is a target. A tape may be inside or outside the function.",
    "Dr.Jit as source": "A column is a target.",
    "Further sources": "A column is a source.",
    "autograd as target": "A column is a source.",
}


def entry(cells, failed, limits):
    """One table entry: a mark, and the targets that are exceptions to it."""
    targets = collections.defaultdict(list)
    for cell in cells:
        if cell.test in failed:
            mark = "**fails**"
        elif cell.limit:
            mark = f"({limits.setdefault(cell.limit, len(limits) + 1)})"
        else:
            mark = "✓"
        targets[mark].append(NAMES[cell.target])
    if len(targets) <= 1:
        return next(iter(targets), "–")
    works = targets.pop("✓", None)
    others = ", ".join(f"{', '.join(dict.fromkeys(on))} {mark}" for mark, on in targets.items())
    return f"✓ except {others}" if works else others


def table(section, cells, failed, limits):
    side = "target" if section.endswith("as source") else "source"
    columns = [name for name in NAMES if any(getattr(cell, side) == name for cell in cells)]
    titles = COMPILERS if section == "Compiled code" else NAMES
    lines = [["", *(titles[column] for column in columns)], ["---"] * (len(columns) + 1)]
    for row in dict.fromkeys(cell.row for cell in cells):
        at = lambda column, row=row: [
            c for c in cells if (c.row, getattr(c, side)) == (row, column)
        ]
        lines.append([row, *(entry(at(column), failed, limits) for column in columns)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def render(failed):
    cells = importlib.import_module("cells").CELLS
    assert {cell.section for cell in cells} == set(SECTIONS)
    assert len({cell.test for cell in cells}) == len(cells)
    parts, limits = [INTRO], {}
    for section, note in SECTIONS.items():
        chosen = [cell for cell in cells if cell.section == section]
        parts.append(f"## {section}\n\n{note}\n\n{table(section, chosen, failed, limits)}")
    listed = "".join(f"{number}. {reason}\n" for reason, number in limits.items())
    return "\n".join([*parts, f"## Notes\n\n{listed}"])


class Outcomes:
    """A pytest plugin that runs only the cells, and notes those that pass."""

    def __init__(self):
        self.passed = set()
        self.cells = set()

    def pytest_collection_modifyitems(self, items):
        self.cells = {cell.test for cell in importlib.import_module("cells").CELLS}
        items[:] = [item for item in items if item.name in self.cells]

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            self.passed.add(report.nodeid.partition("::")[2])


def main(arguments):
    if arguments == ["--expected"]:
        sys.path.insert(1, str(HERE.parent))
        for file in FILES:
            importlib.import_module(file.stem)
        sys.stdout.buffer.write(render(failed=set()).encode())
        return 0
    outcomes = Outcomes()
    status = pytest.main([*map(str, FILES), "-q", "--tb=short"], plugins=[outcomes])
    if status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        PAGE.write_text(render(outcomes.cells - outcomes.passed), encoding="utf-8")
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
