"""Runs code that could crash or hang in a process of its own."""

import inspect
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]


def run_script(script, *args, timeout=180, env=None, folder=None):
    """Returns the script's standard output, and fails unless it exits with status 0 in time.

    The script is dedented, gets `args` as `sys.argv[1:]`, and can import `support` and the modules
    in `folder`.
    """
    search_path = os.pathsep.join(
        filter(None, [str(TESTS), folder and str(folder), os.environ.get("PYTHONPATH")])
    )
    environment = {**os.environ, "PYTHONPATH": search_path, **(env or {})}
    with tempfile.TemporaryDirectory() as scratch:
        # A file rather than `-c`, for the compilers that read a function's source.
        path = Path(scratch, "script.py")
        path.write_text(textwrap.dedent(script))
        command = [sys.executable, "-u", "-X", "faulthandler", str(path), *map(str, args)]
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                out, err = process.communicate(timeout=timeout)
                ending = f"exited with status {process.returncode}"
            except subprocess.TimeoutExpired:
                process.kill()
                out, err = process.communicate()
                ending = f"was still running after {timeout} s"
            except BaseException:
                process.kill()
                raise
    if process.returncode != 0:
        raise AssertionError(f"The script {ending}.\n{out[-4000:]}\n{err[-8000:]}")
    return out


def run_function(function, *args, **options):
    """Calls a test module's function as `run_script` runs a script. `args` go by their `repr`."""
    module = Path(inspect.getfile(function))
    script = f"import {module.stem}\n{module.stem}.{function.__name__}(*{args!r})"
    return run_script(script, folder=module.parent, **options)
