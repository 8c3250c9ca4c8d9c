"""`python -m crossgrad doctor`, on this environment and on broken ones."""

import itertools
import os
import re
import subprocess
import sys

import pytest

from crossgrad import __main__ as command_line
from crossgrad._tools import doctor as package
from crossgrad._tools.doctor import advice, checks, directions
from crossgrad._tools.doctor.worker import Failure, Worker

SOURCES = ("torch", "jax", "tf", "drjit")


def doctor(*args, **environment):
    done = subprocess.run(
        [sys.executable, "-m", "crossgrad", "doctor", *args],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=280,
    )
    return done.returncode, " ".join((done.stdout + done.stderr).split())


def test_a_sound_environment_passes():
    status, report = doctor("jax", "drjit", JAX_ENABLE_X64="0")
    assert status == 0, report
    assert "Traceback" not in report
    assert "jax -> drjit cpu ok (forward, reverse)" in report
    assert re.search(r"jaxlib \d+ of \d+ in use", report)
    assert "jax_enable_x64" in report


def test_every_direction_is_checked_and_the_import_order_explained(monkeypatch, capsys):
    # In this process, whose frameworks are loaded already.
    def ask(worker, check, *args):
        if check == "tensorflow_before_drjit" or args == ("tf", "numpy", "cpu"):
            return Failure("the process crashed")
        return getattr(checks, check)(*args)

    monkeypatch.setattr(Worker, "ask", ask)
    assert not package.doctor([*SOURCES, "numpy"], 60)
    report = " ".join(capsys.readouterr().out.split())
    for source, target in itertools.product(SOURCES, (*SOURCES, "numpy")):
        passes = source != target and (source, target) != ("tf", "numpy")
        assert (f"{source} -> {target} cpu ok" in report) == passes
    for name in SOURCES:
        assert re.search(rf" {name} \d+\.\d+\S* cpu", report)
    assert "Import drjit (or mitsuba) first" in report
    assert report.endswith("Problems - tf -> numpy on cpu: the process crashed")


def test_it_outlives_frameworks_that_crash_hang_or_raise(tmp_path):
    (tmp_path / "torch.py").write_text(
        "import os; os.write(1, b'no luck'); os.kill(os.getpid(), 9)"
    )
    (tmp_path / "tensorflow.py").write_text("raise OSError('no library')")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    status, report = doctor("torch", "tf", "numpy", PYTHONPATH=path)
    assert status == 1
    assert "torch does not load: the process crashed (Killed), after printing 'no luck'" in report
    assert "tensorflow does not load: OSError: no library" in report
    assert re.search(r"numpy \d\S+ cpu", report)

    (tmp_path / "jax.py").write_text("import time; time.sleep(600)")
    status, report = doctor("jax", "--timeout", "0.5", PYTHONPATH=path)
    assert status == 1
    assert "jax does not load: it gave no answer within 0.5 s. Try a longer --timeout" in report


def test_a_missing_llvm_gets_its_remedy(tmp_path):
    missing = str(tmp_path / "libLLVM.so")
    status, report = doctor("drjit", DRJIT_LIBLLVM_PATH=missing, CUDA_VISIBLE_DEVICES="")
    assert status == 1
    assert "set DRJIT_LIBLLVM_PATH" in report


def test_an_unknown_framework_is_refused():
    status, report = doctor("caffe")
    assert status == 2
    assert "unknown framework 'caffe'" in report


def test_advice_and_directions_follow_the_devices():
    facts = {
        "jax": {"devices": ["cpu", "cuda:0"], "x64": True},
        "drjit": {"devices": ["cpu"], "llvm": 19},
        "cupy": {"devices": ["cuda:0"]},
    }
    assert directions(facts) == [
        ("jax", "drjit", "cpu"),
        ("jax", "cupy", "cuda:0"),
        ("drjit", "jax", "cpu"),
    ]
    (remark,) = advice(facts, {})
    assert "XLA_PYTHON_CLIENT_PREALLOCATE=false" in remark
    assert advice(facts, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}) == []
    assert advice(facts, {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}) == []
    assert advice(facts, {"XLA_PYTHON_CLIENT_PREALLOCATE": "FALSE"}) == [remark]
    (remark,) = advice({"drjit": {"devices": ["cpu"], "llvm": 15}}, {})
    assert "LLVM 15" in remark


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
