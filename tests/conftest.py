"""The environment of every test, set before any framework is imported."""

import contextlib
import gc
import glob
import importlib
import os
import re
import sys

import pytest

pytest.register_assert_rewrite("support")

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Idle threads of these pools spin, and so take the cores from the other test process.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# PyTensor would compile C for its own rewrites.
os.environ.setdefault("PYTENSOR_FLAGS", "cxx=")


def _newest_llvm():
    found = glob.glob("/usr/lib/*/libLLVM-[0-9]*.so") + glob.glob("/usr/lib64/libLLVM-[0-9]*.so")
    found += glob.glob(os.path.join(os.path.dirname(__file__), "../build/llvm/libLLVM-*.so"))
    return max(found, key=lambda path: int(re.search(r"LLVM-(\d+)", path)[1]), default=None)


# Left alone, Dr.Jit may pick an older LLVM, on which Mitsuba aborts.
if "DRJIT_LIBLLVM_PATH" not in os.environ and (llvm := _newest_llvm()):
    os.environ["DRJIT_LIBLLVM_PATH"] = llvm

# Dr.Jit 1.3 crashes in its first kernel if TensorFlow 2.21 was imported before it.
with contextlib.suppress(ImportError):
    importlib.import_module("drjit")


@pytest.fixture(autouse=True)
def on_its_route(request, monkeypatch):
    if request.node.get_closest_marker("fused"):
        monkeypatch.setattr("bodies.ROUTE", "fused")


@pytest.fixture
def x64():
    """JAX's 64-bit mode, on in every thread for the length of a test."""
    import jax

    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", before)


@pytest.fixture
def quick_collections():
    """Keeps the frameworks' millions of objects out of the test's garbage collections."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def fresh_dynamo():
    """Empties `torch.compile`'s caches, which allow only a few entries per code object."""
    yield
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset()


# The errors of the features that docs/start/limits.md lists as having no public route.
_REFUSALS = re.compile(
    # Keras puts two lines of its own before the message.
    r"NotImplementedError: (.*\n *\n)?.* private .* missing or switched off"
    r"|TypeError: .* is_grads_batched= .* Use torch\.func"
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """With the private entry points off, a feature that has no public route must say so."""
    try:
        return (yield)
    except (Exception, pytest.fail.Exception) as error:
        from support import PUBLIC_ONLY, error_text

        # `pytest.warns` replaces an error that comes before its warning.
        is_replaced = isinstance(error, pytest.fail.Exception)
        refusal = _REFUSALS.search(error_text(error.__context__ if is_replaced else error))
        if not PUBLIC_ONLY or not refusal:
            raise
        pytest.xfail(f"It has no public route: {refusal[0]}")
