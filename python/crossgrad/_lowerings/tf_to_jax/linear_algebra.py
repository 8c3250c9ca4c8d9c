"""Fourier transforms and factorizations. TensorFlow leaves some of these to XLA's custom calls."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import lax

from ..._protocol import Array
from .table import Out, rule


@rule("fft")
def _fft(_: Out, x: Array, *, fft_type: str, fft_length: tuple[int, ...]) -> Array:
    return lax.fft(x, getattr(lax.FftType, fft_type), fft_length)


@rule("cholesky")
def _cholesky(_: Out, x: Array, *, lower: bool = False) -> Any:
    return lax.linalg.cholesky(x, symmetrize_input=False) if lower else NotImplemented


@rule("triangular_solve")
def _solve(
    _: Out,
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    unit_diagonal: bool,
    transpose_a: str,
) -> Array:
    return lax.linalg.triangular_solve(
        a,
        b,
        left_side=left_side,
        lower=lower,
        transpose_a=transpose_a != "NO_TRANSPOSE",
        conjugate_a=transpose_a == "ADJOINT",
        unit_diagonal=unit_diagonal,
    )


@rule("Qr")
def _reflectors(_: Out, x: Array) -> tuple[Array, Array]:
    transposed, factors = jnp.linalg.qr(x, mode="raw")
    return transposed.mT, factors


@rule("ProductOfElementaryHouseholderReflectors")
def _product(_: Out, reflectors: Array, factors: Array) -> Array:
    return lax.linalg.householder_product(reflectors, factors)


@rule("Svd")
def _svd(out: Out, x: Array) -> Any:
    if len(out.step.results) == 1:
        return lax.linalg.svd(x, compute_uv=False).astype(x.dtype)
    is_full = all(v.spec.shape[-1] == v.spec.shape[-2] for v in out.step.results[1:])
    left, values, right = lax.linalg.svd(x, full_matrices=is_full)
    return values.astype(x.dtype), left, right.mT.conj()


@rule("Lu")
def _lu(out: Out, x: Array) -> tuple[Array, Array]:
    factors, _, order = lax.linalg.lu(x)
    return factors, order.astype(out.dtype)


@rule("Eigh")
def _eigh(_: Out, x: Array, *, backend_config: str) -> Any:
    return lax.linalg.eigh(x, lower=backend_config.startswith("1"), symmetrize_input=False)
