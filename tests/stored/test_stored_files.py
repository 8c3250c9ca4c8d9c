"""Files that users hold still open, and still work. `write_stored.py` wrote each folder."""

import base64
import io
import json
import pickle
import re
import zipfile
from pathlib import Path

import jax
import keras
import numpy as np
import pytest
import stored_subjects as subjects
import tensorflow as tf
import torch
from stored_subjects import ORIGINAL, TRAINED, X

import crossgrad as cg
from crossgrad import _stored
from support import DRIVERS, JAX, TORCH, assert_close, assert_same, error_text, ramp, run_script

HERE = Path(__file__).parent
CURRENT = HERE / f"format{_stored.VERSION}"
FOLDERS = [HERE / "unversioned", *(HERE / f"format{n + 1}" for n in range(_stored.VERSION))]
each_folder = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)

COTANGENT, RATE = ramp(2, 2, start=-0.4), 0.5


def native(w):
    """The result, and the gradients of `X` and `w`."""
    out, pullback = jax.vjp(subjects.in_jax, X, w)
    return out, *pullback(COTANGENT)


def names_in(contents):
    """The modules of crossgrad that a file names, in its archive and its pickles."""
    if contents.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(contents))
        contents = b"".join(map(archive.read, archive.namelist()))
        contents += b"".join(map(base64.b64decode, re.findall(rb'"model": "(.*?)"', contents)))
    return {name.decode() for name in re.findall(rb"crossgrad(?:\.\w+)+", contents)}


def stored_again(value):
    contents = pickle.dumps(value)
    assert names_in(contents) <= {"crossgrad._stored"}
    return pickle.loads(contents)


@each_folder
@pytest.mark.parametrize("name", ["decorated", "function", "object", "rules", "out"])
def test_a_wrapper_gives_values_and_derivatives(folder, name):
    wrapper = pickle.loads((folder / f"{name}.pickle").read_bytes())
    source = JAX if name == "out" else TORCH
    args = source.array(X), source.array(TRAINED)
    for fn in wrapper, stored_again(wrapper):
        out, pullback = source.vjp(jax.jit(fn) if name == "out" else fn, *args)
        assert_close((out, *pullback(source.array(COTANGENT))), native(TRAINED))
    expected = jax.jvp(subjects.in_jax, (X, TRAINED), (X[::-1], ORIGINAL))
    assert_close(source.jvp(fn, args, (source.array(X[::-1]), source.array(ORIGINAL))), expected)


def step(net, source):
    """Takes one step of gradient descent, and returns the result and the weight's gradient."""
    driver = DRIVERS[source]
    x, cotangent = driver.array(X), driver.array(COTANGENT)
    if source == "torch":
        out, (weight,) = net.train()(x), net.parameters()
        (gradient,) = torch.autograd.grad(out, weight, cotangent)
        weight.data -= RATE * gradient
    elif source == "tf":
        with tf.GradientTape() as tape:
            out, (weight,) = net(x, training=True), net.trainable_weights
        gradient = tape.gradient(out, weight, cotangent)
        weight.assign_sub(RATE * gradient)
    else:
        ((name, weight),) = net.params.items()
        _, state = net.apply(net.params, net.state, x, training=True)
        out, pullback = driver.vjp(lambda w: net.apply({name: w}, net.state, x)[0], weight)
        (gradient,) = pullback(cotangent)
        net.params, net.state = {name: weight - RATE * gradient}, state
    return out, gradient


def contents_of(model):
    """The weight of an original model, and its count of training calls."""
    if isinstance(model, tuple):
        return model[0].w, model[1].get(model[0].calls)
    return cg.convert((model.w[...], model.calls[...]), "numpy")


def assert_trains(net, source, calls=1):
    out, _, gradient = native(TRAINED)
    assert_close(step(net, source), (out, gradient))
    again = stored_again(net)
    is_stateless = source in ("jax", "drjit")
    model = again.write_back(again.params, again.state) if is_stateless else again.write_back()
    assert_close(contents_of(model), (TRAINED - RATE * gradient, [calls]))


@each_folder
@pytest.mark.parametrize(("kind", "source"), subjects.PAIRS)
def test_a_wrapped_model_trains_and_writes_back(folder, kind, source):
    assert_trains(pickle.loads((folder / f"{kind}_for_{source}.pickle").read_bytes()), source)


@each_folder
def test_a_module_that_torch_saved_whole_trains_and_checks_checkpoints(folder):
    model, file = torch.load(folder / "whole.pt", weights_only=False), io.BytesIO()
    torch.save(model, file)
    assert names_in(file.getvalue()) == {"crossgrad._stored"}
    with pytest.raises(RuntimeError, match='"w" in the state_dict is int64'):
        model.load_state_dict(model.state_dict() | {"0.w": torch.zeros(3, 2, dtype=torch.int64)})
    assert_trains(model[0], "torch")


@each_folder
def test_a_state_dict_loads(folder):
    net = cg.wrap_module(subjects.NnxNet(), "torch")
    net.load_state_dict(torch.load(folder / "state_dict.pt"))
    assert_trains(net, "torch")


@each_folder
def test_keras_files_load(folder, tmp_path):
    built = subjects.around(cg.wrap_module(subjects.TorchNet(), "tf"))
    built.load_weights(folder / "model.weights.h5")
    loaded = keras.saving.load_model(folder / "model.keras", safe_mode=False)
    loaded.save(tmp_path / "again.keras")
    assert names_in((tmp_path / "again.keras").read_bytes()) == {"crossgrad._stored"}
    for model in built, loaded:
        assert_close(model(X), native(TRAINED)[0])
        assert_trains(model.layers[1], "tf")


@pytest.mark.parametrize("folder", FOLDERS[1:], ids=lambda folder: folder.name)
def test_a_rule_a_part_and_a_key_open(folder):
    files = (folder / f"{name}.pickle" for name in ("ruled", "part", "key"))
    ruled, part, key = (stored_again(pickle.loads(file.read_bytes())) for file in files)
    assert_close(ruled(JAX.array(X), JAX.array(TRAINED)), native(TRAINED)[0])
    assert_close(part(TORCH.array(X)), native(ORIGINAL)[0])
    assert_same(jax.random.bits(cg.convert(key, "jax")), jax.random.bits(jax.random.key(7)))


def test_the_current_format_names_one_module():
    found = [names_in(file.read_bytes()) for file in CURRENT.iterdir()]
    assert set().union(*found) == {"crossgrad._stored"}


@pytest.mark.parametrize("name", ["function", "torch_for_jax", "torch_for_tf", "nnx_for_torch"])
def test_a_later_format_is_refused_before_its_contents_are_read(name, monkeypatch):
    value = pickle.loads((CURRENT / f"{name}.pickle").read_bytes())
    with monkeypatch.context() as later:
        later.setattr(_stored, "VERSION", 99)
        contents = pickle.dumps(value).replace(b"stored_subjects", b"unknown_subject")
    with pytest.raises(ValueError, match="later release of crossgrad, in format 99.*Upgrade"):
        pickle.loads(contents)


def test_a_later_keras_file_is_refused():
    layer = cg.wrap_module(subjects.TorchNet(), "tf")
    config = json.loads(json.dumps(keras.saving.serialize_keras_object(layer)))
    config["config"]["version"] += 1
    with pytest.raises((TypeError, ValueError)) as caught:
        keras.saving.deserialize_keras_object(config, safe_mode=False)
    assert "later release of crossgrad" in error_text(caught.value)


def test_a_file_opens_before_crossgrad_is_imported(tmp_path):
    (tmp_path / "sine.pickle").write_bytes(pickle.dumps(cg.wrap(target="numpy")(np.sin)))
    script = """
        import pickle, sys
        import numpy as np
        print(pickle.load(open(sys.argv[1], "rb"))(np.array([0.5])).item())
    """
    assert_same(np.float64(run_script(script, tmp_path / "sine.pickle")), np.sin(0.5))
