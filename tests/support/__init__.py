"""Helpers shared by all tests. Importing them imports no framework.

`CROSSGRAD_TEST_DEVICE=cuda` puts the drivers' arrays on the GPU, and leaves TensorFlow out of the
lists that tests are parametrised over.
"""

import itertools
import os

from .checks import assert_close, assert_released, assert_same, error_text, held, ramp, still_held
from .drivers import Autograd, CuPy, Driver, DrJit, Jax, NumPy, PyTensor, TensorFlow, Torch, Warp
from .process import run_function, run_script

DEVICE = os.environ.get("CROSSGRAD_TEST_DEVICE", "cpu")
if DEVICE not in ("cpu", "cuda"):
    raise ValueError(f"CROSSGRAD_TEST_DEVICE must be cpu or cuda, not {DEVICE!r}")

PUBLIC_ONLY = os.environ.get("CROSSGRAD_PUBLIC_ONLY", "0") != "0"

TORCH, JAX, DRJIT = Torch(DEVICE), Jax(DEVICE), DrJit(DEVICE)
TF, NUMPY, CUPY = TensorFlow("cpu"), NumPy("cpu"), CuPy("cuda")
WARP, AUTOGRAD, PYTENSOR = Warp("cpu"), Autograd("cpu"), PyTensor("cpu")
DRIVERS = {driver.name: driver for driver in (TORCH, JAX, TF, DRJIT, NUMPY, CUPY, WARP)}

FRAMEWORKS = [TORCH, JAX, TF, DRJIT] if DEVICE == "cpu" else [TORCH, JAX, DRJIT]
"""The frameworks with an autodiff of their own."""

CALLERS = [WARP, AUTOGRAD, PYTENSOR] if DEVICE == "cpu" else []
"""The further sources, which are tested on the host."""

RULE_TARGETS = [NUMPY] if DEVICE == "cpu" else [NUMPY, CUPY]
"""The targets that only hand-written rules differentiate."""

PAIRS = list(itertools.permutations(FRAMEWORKS, 2))
"""Every (source, target). Parametrise with `ids=str`."""

MODES = ["reverse", "forward"]

__all__ = [
    "AUTOGRAD",
    "CALLERS",
    "CUPY",
    "DEVICE",
    "DRIVERS",
    "DRJIT",
    "FRAMEWORKS",
    "JAX",
    "MODES",
    "NUMPY",
    "PAIRS",
    "PUBLIC_ONLY",
    "PYTENSOR",
    "RULE_TARGETS",
    "TF",
    "TORCH",
    "WARP",
    "Driver",
    "assert_close",
    "assert_released",
    "assert_same",
    "error_text",
    "held",
    "ramp",
    "run_function",
    "run_script",
    "still_held",
]
