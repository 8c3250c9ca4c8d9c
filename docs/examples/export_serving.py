"""Trains a torch model with Optax, exports it, and serves it from a process that has no torch."""

import os
import pathlib
import subprocess
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
import optax
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import crossgrad as cg

SERVER = """
import pathlib, sys
sys.modules["torch"] = sys.modules["crossgrad"] = None  # Importing either would fail.
import jax, numpy as np
folder = pathlib.Path(sys.argv[1])
classify = jax.export.deserialize(bytearray((folder / "digits.jax").read_bytes())).call
np.save(folder / "guesses.npy", classify(np.load(folder / "images.npy")).argmax(1))
"""


def build_model():
    torch.manual_seed(0)
    features = nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.1), nn.Linear(144, 10))


def train(net, images, labels, steps):
    """The whole run is one XLA program. `state` carries BatchNorm's statistics and a key."""
    optimizer = optax.adam(1e-2)

    def loss_of(params, state, images, labels):
        logits, state = net.apply(params, state, images, training=True)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), state

    def step(carry, batch):
        params, state, moments = carry
        gradients, state = jax.grad(loss_of, has_aux=True)(params, state, *batch)
        updates, moments = optimizer.update(gradients, moments, params)
        return (optax.apply_updates(params, updates), state, moments), None

    rows = np.random.default_rng(0).integers(len(images), size=(steps, 64))
    start = net.params, net.state, optimizer.init(net.params)
    return jax.lax.scan(step, start, (images[rows], labels[rows]))[0][:2]


def main(steps=300, folder=pathlib.Path("build/examples")):
    digits = load_digits()
    images = (digits.images[:, None] / 8 - 1).astype("float32")
    images, held_out, labels, truth = train_test_split(images, digits.target, random_state=0)
    net = cg.wrap_module(build_model(), source="jax", route="fused")
    params, state = train(net, images, labels, steps)

    classify = jax.jit(lambda images: net.apply(params, state, images, training=False)[0])
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 1, 8, 8"), "float32")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "digits.jax").write_bytes(jax.export.export(classify)(any_batch).serialize())

    np.save(folder / "images.npy", held_out)
    subprocess.run([sys.executable, "-c", SERVER, folder], check=True)
    accuracy = (np.load(folder / "guesses.npy") == truth).mean()
    print(f"Accuracy on {len(truth)} held-out digits, served without torch: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
