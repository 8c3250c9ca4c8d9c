"""Bodies under `nnx.jit`, which may change the models that they are given."""

import flax
import pytest
from flax import nnx

import crossgrad as cg
from support import JAX, TORCH, assert_close, ramp

X = ramp(4, 2) ** 2


def stateful():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))


@nnx.jit
def apply(model, x):
    return model(x)


def test_state_advances_as_in_native_calls():
    wrapped, model, native = cg.wrap("torch", "jax")(apply), stateful(), stateful()
    for _ in range(2):
        assert_close(wrapped(model, TORCH.array(X)), apply(native, JAX.array(X)))
    assert_close(model.layers[0].mean[...], native.layers[0].mean[...])
    with pytest.raises(flax.errors.TraceContextError):
        wrapped(model, TORCH.array(X).requires_grad_())


def test_a_model_without_state_is_differentiated_at_its_present_weights():
    wrapped, model = cg.wrap("torch", "jax")(apply), nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    for _ in range(2):
        found = TORCH.derivative("reverse", lambda x: wrapped(model, x), TORCH.array(X))
        assert_close(found, JAX.derivative("reverse", model, JAX.array(X)))
        model.kernel[...] *= 2
