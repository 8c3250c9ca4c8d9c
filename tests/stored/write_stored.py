"""Writes one file of each kind that users store: `python write_stored.py FOLDER`.

Run it once for each format, with the crossgrad that writes that format, and never again for the
same folder. `unversioned` is from the release f744941.

Use Python 3.11 and the packages in constraints-oldest.txt. A pickled model holds its framework's
private objects (JAX's arrays, Flax's variables, a Keras archive), which only the same or a later
release of that framework can be expected to read. The wrappers and checkpoints hold none.
"""

import pickle
import sys
from pathlib import Path

import drjit  # noqa: F401  # It must be imported before TensorFlow.
import jax
import stored_subjects as subjects
import torch

import crossgrad as cg

WRAPPERS = {
    "decorated": subjects.decorated,
    "function": cg.wrap("torch", "jax", copy=True)(subjects.in_jax),
    "object": cg.wrap(target="tf")(subjects.Scaled(4.0)),
    "rules": cg.wrap("torch", "numpy", vjp=subjects.pull, jvp=subjects.push)(subjects.in_numpy),
    "out": cg.wrap("jax", "torch", out=cg.Spec((2, 2), "float32"))(subjects.in_torch),
}


def trained(kind, source):
    """A wrapped model whose weight is no longer the original's."""
    net = cg.wrap_module(subjects.MODELS[kind][0](), source)
    if source == "torch":
        (weight,) = net.parameters()
        weight.data.copy_(torch.tensor(subjects.TRAINED))
    elif source == "tf":
        net.trainable_weights[0].assign(subjects.TRAINED)
    else:
        net.params = dict.fromkeys(net.params, cg.convert(subjects.TRAINED, source, copy=True))
    return net


def write_newer_kinds(folder):
    """These are younger than the folder `unversioned`."""
    ruled = cg.wrap("jax", "torch", route="replay", sharding="batch i, i j -> batch j")
    nested = cg.wrap_module(subjects.NnxNested(), "torch")
    key = cg.convert(jax.random.key(7), "numpy")
    for name, value in ("ruled", ruled(subjects.in_torch)), ("part", nested.inner), ("key", key):
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))


def write(folder):
    folder.mkdir()
    for name, wrapper in WRAPPERS.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(wrapper))
    for kind, source in subjects.PAIRS:
        (folder / f"{kind}_for_{source}.pickle").write_bytes(pickle.dumps(trained(kind, source)))
    net = trained("nnx", "torch")
    torch.save(torch.nn.Sequential(net), folder / "whole.pt")
    torch.save(net.state_dict(), folder / "state_dict.pt")
    model = subjects.around(trained("torch", "tf"))
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    write_newer_kinds(folder)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
