"""A SavedModel cannot hold a call that is called back."""

import pytest
import tensorflow as tf
import torch

import crossgrad as cg


@pytest.mark.parametrize("custom_gradients", [True, False])
@pytest.mark.parametrize("place", ["function", "inner function", "branch", "loop"])
def test_saving_names_the_call(place, custom_gradients, tmp_path):
    sine = cg.wrap("tf", "torch")(torch.sin)
    call = {
        "function": sine,
        "inner function": tf.function(sine),
        "branch": lambda x: tf.cond(x[0] > 0, lambda: sine(x), lambda: x),
        "loop": lambda x: tf.map_fn(sine, x),
    }[place]
    module = tf.Module()
    module.call = tf.function(lambda x: call(x), [tf.TensorSpec([2])], autograph=False)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=custom_gradients)
    with pytest.raises(ValueError, match='sin: a wrapped call.*route="fused".*save the weights'):
        tf.saved_model.save(module, str(tmp_path), options=options)
