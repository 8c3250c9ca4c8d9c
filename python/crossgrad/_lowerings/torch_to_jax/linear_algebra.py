"""Products, factorisations and Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import linalg

from ..._protocol import Array
from .table import AMBIGUOUS, Out, cast, rule, working

AMBIGUOUS.update({"aten._linalg_eigh": (1,), "aten._linalg_svd": (0, 2), "aten.linalg_qr": (0, 1)})


@rule("mm", "bmm", "mv", "dot")
def _product(out: Out, left: Array, right: Array, *_: Any) -> Array:
    return jnp.matmul(left, right, precision=out.precision())


@rule("addmm", "baddbmm", "addmv")
def _added_product(
    out: Out, x: Array, left: Array, right: Array, beta: Any = 1, alpha: Any = 1
) -> Array:
    total = _product(out, left, right)
    total = total if alpha == 1 else total * cast(alpha, out.dtype)
    # With a `beta` of zero, not even a NaN comes through.
    return total if beta == 0 else total + (x if beta == 1 else x * cast(beta, out.dtype))


@rule("addbmm")
def _added_products(out: Out, x: Array, left: Array, right: Array, **factors: Any) -> Array:
    rows = jnp.moveaxis(left, 0, 1).reshape(left.shape[1], -1)
    return _added_product(out, x, rows, right.reshape(-1, right.shape[2]), **factors)


@rule("_trilinear")
def _trilinear(out: Out, *args: Any) -> Array:
    first, second, third = (jnp.expand_dims(x, axes) for x, axes in zip(args[:3], args[3:6]))
    return (first * second * third).sum(tuple(args[6])).reshape(out.shape)


@rule("_cdist_forward")
def _distances(_: Out, left: Array, right: Array, order: float, __: Any) -> Array:
    return jnp.linalg.vector_norm(left[..., None, :] - right[..., None, :, :], axis=-1, ord=order)


@rule("_cdist_backward")
def _distances_backward(
    _: Out, grad: Array, left: Array, right: Array, order: float, distances: Array
) -> Array:
    gaps, distances = left[..., None, :] - right[..., None, :, :], distances[..., None]
    if order == math.inf:
        shares = jnp.abs(gaps) == distances
    else:
        shares = jnp.where(gaps == 0, 0, (jnp.abs(gaps) / distances) ** (order - 1)) * (order != 0)
    return (grad[..., None] * jnp.sign(gaps) * shares).sum(-2)


@rule("_pdist_forward")
def _pairwise_distances(out: Out, x: Array, order: float = 2) -> Array:
    return _distances(out, x, x, order, None)[np.triu_indices(len(x), 1)]


@rule("_pdist_backward")
def _pairwise_backward(out: Out, grad: Array, x: Array, order: float, distances: Array) -> Array:
    def square(values: Array) -> Array:
        upper = jnp.zeros((len(x), len(x)), x.dtype).at[np.triu_indices(len(x), 1)].set(values)
        return upper + upper.T

    return _distances_backward(out, square(grad), x, x, order, square(distances))


@rule("_linalg_check_errors")
def _check_errors(out: Out, info: Array, *_: Any, **__: Any) -> None:
    out.require(info == 0)


def _failures(result: Array) -> Array:
    return ~jnp.isfinite(result).all((-2, -1))


def _pivot_of_zero(factors: Array) -> Array:
    """LAPACK's `info`: the first zero on the diagonal, counted from one."""
    is_zero = jnp.diagonal(factors, 0, -2, -1) == 0
    return (
        jnp.where(is_zero.any(-1), is_zero.argmax(-1) + 1, 0) if is_zero.size else is_zero.any(-1)
    )


def _adjoint(x: Array) -> Array:
    return jnp.conj(x).mT


@rule("linalg_cholesky_ex")
def _cholesky(out: Out, x: Array, upper: bool = False, check_errors: bool = False) -> Any:
    factor = lax.linalg.cholesky(_adjoint(x) if upper else x, symmetrize_input=False)
    if check_errors:
        out.require(~_failures(factor))
    return _adjoint(jnp.tril(factor)) if upper else jnp.tril(factor), _failures(factor)


@rule("cholesky")
def _checked_cholesky(out: Out, x: Array, upper: bool = False) -> Array:
    return _cholesky(out, x, upper, True)[0]


def _batched_alike(matrix: Array, other: Array) -> list[Array]:
    batch = jnp.broadcast_shapes(matrix.shape[:-2], other.shape[:-2])
    return [jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (matrix, other)]


@rule("linalg_solve_triangular")
def _solve_triangular(
    _: Out, a: Array, b: Array, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    return lax.linalg.triangular_solve(
        *_batched_alike(a, b), left_side=left, lower=not upper, unit_diagonal=unitriangular
    )


@rule("triangular_solve")
def _triangular_solve(
    out: Out, b: Array, a: Array, upper: bool = True, transpose: bool = False, unit: bool = False
) -> Any:
    solution = _solve_triangular(out, a.mT if transpose else a, b, upper != transpose, True, unit)
    return solution, _batched_alike(a, b)[0]


@rule("cholesky_solve")
def _cholesky_solve(out: Out, b: Array, factor: Array, upper: bool = False) -> Array:
    lower = _adjoint(factor) if upper else factor
    return _solve_triangular(out, _adjoint(lower), _solve_triangular(out, lower, b, False), True)


@rule("cholesky_inverse")
def _cholesky_inverse(out: Out, factor: Array, upper: bool = False) -> Array:
    return _cholesky_solve(out, jnp.eye(factor.shape[-1], dtype=out.dtype), factor, upper)


@rule("linalg_lu_factor_ex")
def _lu_factor(out: Out, x: Array, pivot: bool = True, check_errors: bool = False) -> Any:
    if not pivot:
        return NotImplemented
    factors, pivots, _ = lax.linalg.lu(x)
    if check_errors:
        out.require(_pivot_of_zero(factors) == 0)
    return factors, pivots + 1, _pivot_of_zero(factors)


def _permutation(pivots: Array, size: int, dtype: Any) -> Array:
    if not pivots.size:
        return jnp.broadcast_to(jnp.eye(size, dtype=dtype), (*pivots.shape[:-1], size, size))
    rows = lax.linalg.lu_pivots_to_permutation(pivots - 1, size)
    return jax.nn.one_hot(rows, size, dtype=dtype).mT


@rule("lu_unpack")
def _lu_unpack(
    out: Out, factors: Array, pivots: Array, data: bool = True, moves: bool = True
) -> Any:
    (rows, columns), nothing = factors.shape[-2:], jnp.zeros(0)
    rank = min(rows, columns)
    lower = jnp.tril(factors[..., :rank], -1) + jnp.eye(rows, rank, dtype=factors.dtype)
    triangles = (lower, jnp.triu(factors[..., :rank, :])) if data else (nothing, nothing)
    return _permutation(pivots, rows, factors.dtype) if moves else nothing, *triangles


@rule("linalg_lu")
def _lu(out: Out, x: Array, pivot: bool = True) -> Any:
    return _lu_unpack(out, *_lu_factor(out, x)[:2]) if pivot else NotImplemented


@rule("linalg_lu_solve")
def _lu_solve(
    out: Out, factors: Array, pivots: Array, b: Array, left: bool = True, adjoint: bool = False
) -> Array:
    if not left:
        return _adjoint(_lu_solve(out, factors, pivots, _adjoint(b), True, not adjoint))
    moves = _permutation(pivots, factors.shape[-1], factors.dtype)
    if adjoint:
        b = _solve_triangular(out, _adjoint(factors), b, False)
        b = _solve_triangular(out, _adjoint(factors), b, True, True, True)
        return jnp.matmul(moves, b, precision="highest")
    b = _solve_triangular(
        out, factors, jnp.matmul(moves.mT, b, precision="highest"), False, True, True
    )
    return _solve_triangular(out, factors, b, True)


@rule("_linalg_solve_ex")
def _solve(out: Out, a: Array, b: Array, left: bool = True, check_errors: bool = False) -> Any:
    factors, pivots, info = _lu_factor(out, a, check_errors=check_errors)
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    solution = _lu_solve(out, factors, pivots, b[..., None] if is_vector else b, left)
    return solution.reshape(out.shape), factors, pivots, info


@rule("linalg_inv_ex")
def _inverse(out: Out, x: Array, check_errors: bool = False) -> Any:
    factors, pivots, info = _lu_factor(out, x, check_errors=check_errors)
    return _lu_solve(out, factors, pivots, jnp.eye(x.shape[-1], dtype=x.dtype)), info


def _signed_diagonal(out: Out, x: Array) -> Any:
    # torch factors the transpose of a real matrix that lies row by row, and its gradient knows.
    is_transposed = out.is_contiguous() and not jnp.iscomplexobj(x)
    factors, pivots, _ = _lu_factor(out, x.mT if is_transposed else x)
    swaps = (pivots != jnp.arange(1, x.shape[-1] + 1)).sum(-1)
    return (1 - 2 * (swaps % 2)).astype(x.dtype), jnp.diagonal(factors, 0, -2, -1), factors, pivots


@rule("_linalg_det")
def _determinant(out: Out, x: Array) -> Any:
    sign, diagonal, *factorisation = _signed_diagonal(out, x)
    return sign * diagonal.prod(-1), *factorisation


@rule("_linalg_slogdet")
def _log_determinant(out: Out, x: Array) -> Any:
    sign, diagonal, *factorisation = _signed_diagonal(out, x)
    return sign * jnp.sign(diagonal).prod(-1), jnp.log(jnp.abs(diagonal)).sum(-1), *factorisation


@rule("_linalg_eigh")
def _eigh(_: Out, x: Array, triangle: str = "L", compute_v: bool = True) -> Any:
    values, vectors = jnp.linalg.eigh(x, triangle.upper(), symmetrize_input=False)
    return values, vectors if compute_v else jnp.zeros(0)


@rule("_linalg_svd")
def _svd(_: Out, x: Array, full: bool = False, compute_uv: bool = True, **__: Any) -> Any:
    if compute_uv:
        return tuple(jnp.linalg.svd(x, full))
    return jnp.zeros(0), jnp.linalg.svdvals(x), jnp.zeros(0)


@rule("linalg_pinv.atol_rtol_tensor")
def _pseudo_inverse(
    out: Out, x: Array, atol: Any = None, rtol: Any = None, hermitian: bool = False
) -> Array:
    x = jnp.tril(x) + _adjoint(jnp.tril(x, -1)) if hermitian else x
    left, values, right = jnp.linalg.svd(x, full_matrices=False)
    atol = jnp.asarray(0 if atol is None else atol)
    usual = jnp.where(atol > 0, 0, jnp.finfo(x.dtype).eps * max(x.shape[-2:]))
    limit = jnp.maximum(atol, (usual if rtol is None else rtol) * values[..., 0])
    scales = jnp.where(values > limit[..., None], 1 / values, 0)
    return _product(out, _adjoint(right) * scales[..., None, :], _adjoint(left))


@rule("linalg_qr")
def _qr(_: Out, x: Array, mode: str = "reduced") -> Any:
    q, r = jnp.linalg.qr(x, "complete" if mode == "complete" else "reduced")
    return jnp.zeros(0) if mode == "r" else q, r


@rule("linalg_householder_product")
def _householder_product(_: Out, reflectors: Array, scales: Array) -> Array:
    return lax.linalg.householder_product(reflectors, scales)


@rule("linalg_matrix_exp")
def _matrix_exp(out: Out, x: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        return linalg.expm(cast(x, working(out.dtype)), max_squarings=32)


def _normalised(result: Array, sizes: Sequence[int], how: int) -> Array:
    """`how` is 0 for no factor, 1 for the root of the length, and 2 for the length."""
    return result / math.prod(sizes) ** (how / 2) if how else result


@rule("_fft_c2c")
def _complex_fft(_: Out, x: Array, dims: Sequence[int], how: int, forward: bool) -> Array:
    result = x
    for dim in dims:
        result = (
            jnp.fft.fft(result, axis=dim) if forward else jnp.fft.ifft(result, None, dim, "forward")
        )
    return _normalised(result, [x.shape[dim] for dim in dims], how)


@rule("_fft_r2c")
def _real_fft(out: Out, x: Array, dims: Sequence[int], how: int, onesided: bool) -> Array:
    last = (jnp.fft.rfft if onesided else jnp.fft.fft)(x, axis=dims[-1])
    return _normalised(_complex_fft(out, last, dims[:-1], 0, True), [x.shape[d] for d in dims], how)


@rule("_fft_c2r")
def _inverse_real_fft(out: Out, x: Array, dims: Sequence[int], how: int, length: int) -> Array:
    result = jnp.fft.irfft(_complex_fft(out, x, dims[:-1], 0, False), length, dims[-1], "forward")
    return _normalised(result, [out.shape[dim] for dim in dims], how)
