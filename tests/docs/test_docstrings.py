"""Every public name is in the reference, and has an example that runs."""

import doctest
import re
from pathlib import Path

import pytest

import crossgrad as cg

NAMES = [name for name in cg.__all__ if name != "__version__"]
REFERENCE = Path(__file__).parents[2] / "docs" / "reference"


@pytest.mark.parametrize("name", NAMES)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # With no module and no globals, an example must import all that it uses.
    docstrings = doctest.DocTestFinder().find(getattr(cg, name), name, module=False, globs={})
    assert any(found.examples for found in docstrings if found.name == name), "It has no example."
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    report = []
    for found in docstrings:
        # An adapter that an example registers outlives it, and needs its globals.
        runner.run(found, out=report.append, clear_globs=False)
    assert runner.failures == 0, "".join(report)


def test_the_reference_has_each_public_name_once():
    pages = "".join(page.read_text(encoding="utf-8") for page in REFERENCE.glob("*.md"))
    assert sorted(re.findall(r"^::: crossgrad\.(\w+)$", pages, re.MULTILINE)) == sorted(NAMES)
