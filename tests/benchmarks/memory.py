"""Peak memory, on Linux with glibc."""

import ctypes
import gc
import pathlib
import re
import sys
import time

import crossgrad as cg

MB = 2**20
ENVIRONMENT = (
    # The resident size then follows the buffers that are alive.
    ("MALLOC_MMAP_THRESHOLD_", "65536"),
    # XLA's search for kernels allocates more than a step does.
    ("XLA_FLAGS", "--xla_gpu_autotune_level=0"),
)


def _status(field):
    return int(re.search(rf"{field}:\s+(\d+)", pathlib.Path("/proc/self/status").read_text())[1])


def _settle():
    """Frees what earlier work has left queued or cached, which would offset the growth."""
    # One framework's release can queue another's, which takes a further collection.
    for _ in range(2):
        gc.collect()
        cg.stats()
        if dr := sys.modules.get("drjit"):
            dr.flush_malloc_cache()
        time.sleep(0.02)
    ctypes.CDLL(None).malloc_trim(0)


def host_growth(run):
    """`host_peak` of a second run."""
    run()
    return host_peak(run)


def host_peak(run):
    """How many megabytes above its start the process's resident size goes during `run`."""
    _settle()
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _status("VmRSS")
    run()
    return max(0, _status("VmHWM") - before) / 1024


def reset_device_peak():
    """JAX cannot reset its own."""
    if torch := sys.modules.get("torch"):
        torch.cuda.reset_peak_memory_stats()
    if dr := sys.modules.get("drjit"):
        dr.flush_malloc_cache()
        dr.detail.malloc_clear_statistics()


def device_peak():
    """The sum of each framework's GPU peak, in megabytes."""
    total = 0
    if torch := sys.modules.get("torch"):
        total += torch.cuda.max_memory_allocated()
    if jax := sys.modules.get("jax"):
        total += jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    if dr := sys.modules.get("drjit"):
        total += dr.detail.malloc_watermark(dr.JitBackend.CUDA)
    return total / MB
