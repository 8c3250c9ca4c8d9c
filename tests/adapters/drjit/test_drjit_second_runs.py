"""A run on made-up data leaves nothing in the Dr.Jit objects that a body closes over."""

import drjit as dr
import numpy as np
import pytest

import crossgrad as cg
from support import DRJIT, FRAMEWORKS, assert_close, ramp

T = DRJIT.types


class State:
    def __init__(self):
        self.arrays = T.Float(1), dr.zeros(T.Float, 3), T.TensorXf([1, 2, 3]), T.Array2f(1, 2)
        self.pcg, self.rng = T.PCG32(3), dr.rng(seed=4)
        self.texture = T.Texture1f(T.TensorXf(ramp(3, 1)))

    def step(self, x):
        grown, scattered, tensor, vector = self.arrays
        grown += x.array + 1
        dr.scatter_add(scattered, x.array + 1, T.UInt(2, 0, 1))
        tensor *= x + 2
        vector.x += x.array + 1
        self.texture.set_tensor(self.texture.tensor() * 2)
        return x.array + self.pcg.next_float32() + self.rng.random(T.Float, 3)


@pytest.mark.parametrize("source", [s for s in FRAMEWORKS if s is not DRJIT], ids=str)
def test_one_compiled_call_has_the_effects_of_one_call(source):
    state, twin = State(), State()
    step = cg.wrap(source.name, "drjit")(state.step)
    found = source.numpy(source.compile(lambda x: step(x) + 0)(source.array(ramp(3))))
    assert_close(found, twin.step(DRJIT.array(ramp(3))))
    assert_close([*state.arrays, state.texture.tensor()], [*twin.arrays, twin.texture.tensor()])


def test_a_tracked_variable_keeps_its_node_and_its_gradient():
    import jax

    weight = T.Float(2, 3)
    dr.enable_grad(weight)
    held, square = [weight], weight * weight

    def body(x):
        dr.backward(weight * (x.array + 1))
        held[0] *= 5
        return x

    jax.eval_shape(lambda x: cg.wrap("jax", "drjit")(body)(x), np.ones(2, "float32"))
    dr.backward(square)
    assert_close([weight, weight.grad], [np.array([2, 3]), np.array([4, 6])])
