"""A call cannot be traced at the symbolic sizes of `jax.export`."""

import jax
import pytest

import crossgrad as cg


def test_the_error_names_the_argument():
    @cg.wrap("jax", "numpy")
    def product(x, w):
        return x * w

    x, w = (jax.ShapeDtypeStruct(s, "float32") for s in ((3,), jax.export.symbolic_shape("n, 3")))
    with pytest.raises(TypeError, match=r"product: args\[1\] has the symbolic shape \(n, 3\)"):
        jax.eval_shape(product, x, w)
