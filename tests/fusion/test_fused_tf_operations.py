"""TensorFlow's operations and Keras's layers in JAX. `make test-operators` runs all of them."""

import pytest
from tf_modes import on_request, some
from tf_operations import LAYERS, OPERATIONS, compare_layer, compare_operation


@pytest.mark.parametrize("name", some(OPERATIONS, "conv2d", "gather", "scan", "solve", "top_k"))
def test_an_operation_has_tensorflows_value_and_gradient(name):
    compare_operation(name)


@on_request
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_tensorflows_value_gradients_and_state(name):
    compare_layer(name)
