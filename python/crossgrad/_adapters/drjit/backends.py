"""Dr.Jit's backends, and the types of differentiable tensors that each has."""

from __future__ import annotations

import functools
from typing import Any

import drjit as dr

BACKENDS = [
    backend for backend in (dr.JitBackend.LLVM, dr.JitBackend.CUDA) if dr.has_backend(backend)
]
TENSOR_NAMES = {
    "bool": "TensorXb",
    "int8": "TensorXi8",
    "uint8": "TensorXu8",
    "int32": "TensorXi",
    "uint32": "TensorXu",
    "int64": "TensorXi64",
    "uint64": "TensorXu64",
    "float16": "TensorXf16",
    "float32": "TensorXf",
    "float64": "TensorXf64",
}


def types_of(backend: Any) -> Any:
    return dr.cuda.ad if backend == dr.JitBackend.CUDA else dr.llvm.ad


@functools.cache
def cuda_type(dtype: str) -> Any:
    if not dr.has_backend(dr.JitBackend.CUDA):
        raise RuntimeError(
            "Dr.Jit's CUDA backend did not start, so it cannot take data on a GPU. "
            "Check the driver, or move the data to the host."
        )
    return getattr(dr.cuda.ad, TENSOR_NAMES[dtype])


@functools.cache
def host_type(dtype: str) -> Any:
    if not dr.has_backend(dr.JitBackend.LLVM):
        raise RuntimeError(
            "Dr.Jit found no LLVM, so it cannot take data on the host. Install LLVM, and set "
            "DRJIT_LIBLLVM_PATH to its shared library before importing drjit."
        )
    return getattr(dr.llvm.ad, TENSOR_NAMES[dtype])
