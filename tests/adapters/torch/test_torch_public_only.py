"""The torch source with every private entry point switched off."""

from pathlib import Path

from support import run_script

CHOSEN = (
    "(test_transforms and plain) or (legacy and forward) or checkpoint or tracked "
    "or second_backward or cannot_be_traced or (inside_the_graph and grad) or closes_over"
)


def test_without_private_entry_points():
    script = f"""
        import sys, pytest
        sys.exit(pytest.main([{str(Path(__file__).parent)!r}, "-q", "-k", {CHOSEN!r}]))
    """
    assert "passed" in run_script(script, timeout=280, env={"CROSSGRAD_PUBLIC_ONLY": "1"})
