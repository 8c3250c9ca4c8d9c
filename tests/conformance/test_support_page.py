"""The support table says what the suite proves."""

import os
import subprocess
import sys

import support_page
from cells import Cell


def test_the_page_is_up_to_date():
    command = [sys.executable, support_page.__file__, "--expected"]
    environment = os.environ | {"CROSSGRAD_TEST_DEVICE": "cpu"}
    expected = subprocess.check_output(command, env=environment, encoding="utf-8", timeout=120)
    page = support_page.PAGE.read_text(encoding="utf-8")
    assert page == expected, "Run `python tests/conformance/support_page.py`."


def test_failures_and_limits_show_in_an_entry():
    cases = [("jax", None), ("tf", None), ("drjit", "It cannot.")]
    cells = [Cell(target, "section", "row", "torch", target, limit) for target, limit in cases]
    assert support_page.entry(cells, {"tf"}, {}) == "✓ except TF **fails**, Dr.Jit (1)"
    assert support_page.entry(cells[:2], set(), {}) == "✓"
