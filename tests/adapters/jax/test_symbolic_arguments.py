"""A callback has shapes at symbolic sizes, though it cannot be exported."""

import jax
import pytest
import torch

import crossgrad as cg

(N,) = jax.export.symbolic_shape("n")
X, W = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((3,), (N, 3)))


@cg.wrap("jax", "torch")
def product(x, w):
    return x * w, torch.cat([w, w]), w.sum(0), w[:4]


def test_shapes_follow_the_symbols():
    same, doubled, summed, cropped = jax.eval_shape(product, X, W)
    assert (same.shape, doubled.shape, summed.shape) == ((N, 3), (2 * N, 3), (3,))
    assert jax.export.is_symbolic_dim(cropped.shape[0]) and cropped.shape[0] != N


def test_an_export_names_the_fused_route():
    with pytest.raises(NotImplementedError, match='route="fused"'):
        jax.export.export(jax.jit(product))(X, W)
