"""Factorizations, solves and Fourier transforms. Where torch would raise, they give NaN."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._protocol import Array
from .table import UNIQUE, Out, cast, rule


def _nan_where(is_bad: Array, y: Array) -> Array:
    nan = complex(math.nan, math.nan) if y.is_complex() else math.nan
    return torch.where(is_bad[(..., *[None] * (y.ndim - is_bad.ndim))], nan, y)


def _widened(x: Array) -> Array:
    return cast(x, torch.promote_types(x.dtype, torch.float32))


def _of_finite(factor: Callable[[Array], Sequence[Array]], x: Array) -> list[Array]:
    is_bad = ~x.isfinite().flatten(-2).all(-1)
    results = factor(torch.where(is_bad[..., None, None], 0, _widened(x)))
    return [_nan_where(is_bad, y) for y in results]


def _require_all(out: Out, subset: Any, count: Any) -> None:
    if subset is not None and tuple(subset) != (0, count):
        raise out.refusal("with subset_by_index")


@rule("cholesky")
def _cholesky(out: Out, x: Array) -> Array:
    factor, info = torch.linalg.cholesky_ex(_widened(x))
    return _nan_where(info != 0, factor).tril()


@rule("triangular_solve")
def _triangular_solve(
    out: Out,
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:
    a = _widened(a.mT if transpose_a else a)
    a = torch.complex(a.real, -a.imag) if conjugate_a and a.is_complex() else a
    return torch.linalg.solve_triangular(
        a, _widened(b), upper=lower == transpose_a, left=left_side, unitriangular=unit_diagonal
    )


@rule("lu")
def _lu(out: Out, x: Array) -> tuple[Array, Array, Array]:
    if 0 in out.step.args[0].spec.shape:
        return x, x.new_zeros(out.shapes[1], dtype=torch.int32), _rows(out, out.shapes[2])
    factors, pivots, _ = torch.linalg.lu_factor_ex(_widened(x))
    return factors, pivots - 1, _permutation(out, pivots - 1, permutation_size=x.shape[-2])


def _rows(out: Out, shape: Sequence[Any]) -> Array:
    return out.arange(shape[-1]).expand(shape)


@rule("lu_pivots_to_permutation")
def _permutation(out: Out, pivots: Array, *, permutation_size: Any) -> Array:
    shape = (*pivots.shape[:-1], permutation_size, pivots.shape[-1])
    swaps = (pivots.clamp(0, permutation_size - 1) + 1).int().contiguous()
    matrix = torch.lu_unpack(pivots.new_zeros(shape, dtype=torch.float32), swaps, False)[0]
    return matrix.argmax(-2)


@rule("eigh")
def _eigh(out: Out, x: Array, *, lower: bool, subset_by_index: Any, **_: Any) -> list[Array]:
    _require_all(out, subset_by_index, x.shape[-1])
    half, side = (x.tril(), "L") if lower else (x.triu(), "U")
    return _of_finite(lambda a: torch.linalg.eigh(a, side), half)[::-1]


@rule("eig")
def _eig(
    out: Out,
    x: Array,
    *,
    compute_left_eigenvectors: bool,
    compute_right_eigenvectors: bool,
    **_: Any,
) -> list[Array]:
    def factor(a: Array) -> list[Array]:
        values, right = torch.linalg.eig(a)
        results = [values]
        if compute_left_eigenvectors:
            left = torch.linalg.inv_ex(right)[0].mH
            # LAPACK gives each one a length of 1, and makes its largest entry real.
            largest = left.gather(-2, left.abs().argmax(-2, True))
            results.append(left / largest.sgn() / torch.linalg.vector_norm(left, 2, -2, True))
        return [*results, right] if compute_right_eigenvectors else results

    return _of_finite(factor, x)


@rule("svd")
def _svd(
    out: Out, x: Array, *, full_matrices: bool, compute_uv: bool, subset_by_index: Any, **_: Any
) -> list[Array]:
    _require_all(out, subset_by_index, torch.sym_min(*x.shape[-2:]))
    if not compute_uv:
        return _of_finite(lambda a: [torch.linalg.svdvals(a)], x)
    left, values, right = _of_finite(lambda a: torch.linalg.svd(a, full_matrices), x)
    return [values, left, right]


@rule("qr", unless=lambda step: step.operator.params.get("pivoting", False))
def _qr(out: Out, x: Array, *, full_matrices: bool, **_: Any) -> Any:
    return torch.linalg.qr(_widened(x), "complete" if full_matrices else "reduced")


@rule("householder_product")
def _householder_product(out: Out, x: Array, scales: Array) -> Array:
    return torch.linalg.householder_product(x, scales)


def _up_to_phase(*vectors: int) -> Callable[..., list[Any]]:
    return lambda out, operands, ys: [None if n in vectors else y for n, y in enumerate(ys)]


UNIQUE["eigh"] = _up_to_phase(0)
UNIQUE["svd"] = _up_to_phase(1, 2)
# The eigenvalues come in no order.
UNIQUE["eig"] = _up_to_phase(0, 1, 2)


@rule("fft")
def _fft(out: Out, x: Array, *, fft_type: Any, fft_lengths: Any) -> Array:
    if not fft_lengths:
        return x
    if 0 in out.step.args[0].spec.shape:
        return x.new_zeros(out.shape, dtype=out.dtype)
    axes = tuple(range(-len(fft_lengths), 0))
    if fft_type.name != "IRFFT":
        return getattr(torch.fft, f"{fft_type.name.lower()}n")(x, tuple(fft_lengths), axes)
    # XLA ignores what no real signal could have made, and torch's kernels need not.
    x = torch.fft.ifftn(x, dim=axes[:-1]) if axes[:-1] else x
    is_real = (2 * out.arange(x.shape[-1])) % fft_lengths[-1] == 0
    return torch.fft.irfft(torch.complex(x.real, x.imag.masked_fill(is_real, 0)), fft_lengths[-1])
