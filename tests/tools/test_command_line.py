"""The arguments of `python -m crossgrad doctor`."""

import sys

import pytest

from crossgrad import __main__ as command_line


def test_tensorflow_has_both_of_its_names(monkeypatch):
    monkeypatch.setattr(command_line, "doctor", lambda chosen, timeout: chosen == ["tf", "jax"])
    monkeypatch.setattr(sys, "argv", ["crossgrad", "doctor", "tensorflow", "jax"])
    assert command_line.main() == 0


@pytest.mark.parametrize("seconds", ["-1", "0", "nan", "inf"])
def test_an_impossible_timeout_is_refused(seconds, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["crossgrad", "doctor", "--timeout", seconds])
    with pytest.raises(SystemExit):
        command_line.main()
    assert "positive number" in capsys.readouterr().err
