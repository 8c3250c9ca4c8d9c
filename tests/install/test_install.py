"""Each form of the package installs outside the checkout, and runs the README's first example.

These tests build the extension several times and need the package index: `make test-install`.
"""

import json
import os
import pathlib
import re
import subprocess
import sys
import zipfile

import pytest

ROOT = pathlib.Path(__file__).parents[2]
LARGEST_WHEEL = 2 * 2**20

pytestmark = pytest.mark.timeout(1200)


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """A wheel and an sdist, as `make wheel` builds them but for its profile."""
    folder = tmp_path_factory.mktemp("dist")
    build = ["build", "--release", "--interpreter", sys.executable, "--out", folder]
    run(sys.executable, "-m", "maturin", *build, cwd=ROOT)
    run(sys.executable, "-m", "maturin", "sdist", "--out", folder, cwd=ROOT)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist}


def test_the_wheel_is_small_typed_and_for_every_python(dist):
    wheel = dist["wheel"]
    assert "-cp311-abi3-" in wheel.name
    assert wheel.stat().st_size < LARGEST_WHEEL
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        extension = archive.read("crossgrad/_core.abi3.so")
    assert {"crossgrad/py.typed", "crossgrad/_core.pyi"} <= set(names)
    assert not [name for name in names if name.endswith(".pyc")]
    assert b"\0.symtab\0" not in extension


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_the_readme_example_runs_with_torch_and_jax_alone(form, request, tmp_path):
    url = (
        f"git+{ROOT.as_uri()}" if form == "git" else request.getfixturevalue("dist")[form].as_uri()
    )
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    python = tmp_path / "venv" / "bin" / "python"
    pip = [sys.executable, "-m", "uv", "pip"]
    options = ["--system-certs", "--python", python, "--constraint", ROOT / "constraints.txt"]
    run(*pip, "install", *options, f"crossgrad[torch,jax] @ {url}", cwd=tmp_path)

    listed = json.loads(run(*pip, "list", "--python", python, "--format", "json", cwd=tmp_path))
    assert not {"tensorflow", "drjit", "warp-lang"} & {package["name"] for package in listed}

    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "example.py").write_text(
        f"{example}\nimport crossgrad\nprint(crossgrad.__file__)\n"
    )
    *printed, location = run(python, "example.py", cwd=tmp_path).splitlines()
    assert printed
    assert pathlib.Path(location).is_relative_to(tmp_path)
