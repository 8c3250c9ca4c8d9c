"""A wrapped model's other methods and its parts, against the same calls of the original."""

import copy
import io
import pickle

import equinox as eqx
import flax.linen as linen
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from flax import nnx
from torch.nn.utils import prune

import crossgrad as cg

_random = np.random.default_rng(1)
X, A, B, SEED = (_random.normal(size=(3, 3)).astype("float32") for _ in range(4))


class TorchCoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.width = 3
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(3, 3, bias=False) for _ in "ab")
        for block, weight in zip(self.blocks, (A, B)):
            block.weight.data = torch.tensor(weight.T.copy())

    def encode(self, x):
        return self.blocks[0](x).sin()

    def forward(self, x):
        return self.blocks[1](self.encode(x))


@keras.saving.register_keras_serializable("tests")
class KerasCoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.width = 3
        self.blocks = [keras.layers.Dense(3, use_bias=False) for _ in "ab"]
        self(X)
        self.set_weights([A, B])

    def encode(self, x):
        return keras.ops.sin(self.blocks[0](x))

    def call(self, x):
        return self.blocks[1](self.encode(x))


class NnxCoder(nnx.Module):
    def __init__(self):
        self.width = 3
        layers = (nnx.Linear(3, 3, use_bias=False, rngs=nnx.Rngs(0)) for _ in "ab")
        self.blocks = nnx.List(layers)
        for block, weight in zip(self.blocks, (A, B)):
            block.kernel[...] = weight

    def encode(self, x):
        return jnp.sin(self.blocks[0](x))

    def __call__(self, x):
        return self.blocks[1](self.encode(x))


class Product(eqx.Module):
    weight: jax.Array

    def __call__(self, x):
        return x @ self.weight


class EquinoxCoder(eqx.Module):
    blocks: list
    width: int = 3

    def encode(self, x):
        return jnp.sin(self.blocks[0](x))

    def __call__(self, x):
        return self.blocks[1](self.encode(x))


class LinenCoder(linen.Module):
    width: int = 3

    def setup(self):
        self.blocks = [linen.Dense(3, use_bias=False) for _ in "ab"]

    def encode(self, x):
        return jnp.sin(self.blocks[0](x))

    def __call__(self, x):
        return self.blocks[1](self.encode(x))


def linen_coder():
    return LinenCoder(), {"params": {"blocks_0": {"kernel": A}, "blocks_1": {"kernel": B}}}


MODELS = {
    "torch": ("torch", TorchCoder),
    "keras": ("tf", KerasCoder),
    "nnx": ("jax", NnxCoder),
    "equinox": ("jax", lambda: EquinoxCoder([Product(jnp.array(A)), Product(jnp.array(B))])),
    "linen": ("jax", linen_coder),
}


def from_torch(net, member, compiled):
    for weight in net.parameters():
        weight.data *= 2
    call = lambda x: member(net)(x)
    out = (torch.compile(call, backend="aot_eager") if compiled else call)(torch.tensor(X))
    out.backward(torch.tensor(SEED))
    return out.detach(), [w.grad for w in net.parameters()]


def from_tf(net, member, compiled):
    for weight in net.weights:
        weight.assign(2 * weight) if weight.trainable else None

    def step(x):
        with tf.GradientTape() as tape:
            out = member(net)(x)
        return out, tape.gradient(out, net.trainable_weights, tf.constant(SEED))

    return (tf.function(step) if compiled else step)(tf.constant(X))


def from_jax(net, name, compiled):
    def step(params):
        out, pull = jax.vjp(lambda p: net.method(name)(p, net.state, X)[0], params)
        return out, list(pull(SEED)[0].values())

    return (jax.jit(step) if compiled else step)({n: 2 * w for n, w in net.params.items()})


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("source", "kind"),
    [(s, k) for s in ("torch", "tf", "jax") for k in MODELS if MODELS[k][0] != s],
)
def test_members_run_on_the_weights_under_training(source, kind, compiled):
    cases = [
        ("encode", lambda net: net.encode, np.sin(2 * X @ A), 0, np.cos(2 * X @ A) * SEED),
        ("blocks.-1", lambda net: net.blocks[-1], 2 * X @ B, 1, SEED),
    ]
    for name, member, value, used, inner in cases:
        net = cg.wrap_module(MODELS[kind][1](), source)
        call = {"torch": from_torch, "tf": from_tf, "jax": from_jax}[source]
        out, gradients = call(net, name if source == "jax" else member, compiled)
        np.testing.assert_allclose(out, value, atol=1e-5)
        expected = (X.T @ inner).T if kind == "torch" else X.T @ inner
        np.testing.assert_allclose(gradients[used], expected, atol=1e-5)
        assert gradients[1 - used] is None or not np.any(np.asarray(gradients[1 - used]))


def test_a_fused_method():
    net = cg.wrap_module(TorchCoder(), "jax", route="fused")
    out, gradients = from_jax(net, "encode", True)
    np.testing.assert_allclose(out, np.sin(2 * X @ A), atol=1e-5)
    np.testing.assert_allclose(gradients[0].T, X.T @ (np.cos(2 * X @ A) * SEED), atol=1e-5)


def test_torch_compiles_members_into_one_graph():
    net = cg.wrap_module(NnxCoder(), "torch")
    step = torch.compile(lambda x: net.blocks[-1](net.encode(x)), fullgraph=True, backend="eager")
    np.testing.assert_allclose(step(torch.tensor(X)).detach(), np.sin(X @ A) @ B, atol=1e-5)


@pytest.mark.parametrize("kind", ["nnx", "equinox"])
def test_a_part_is_a_module_of_its_own(kind):
    net = cg.wrap_module(MODELS[kind][1](), "torch")
    assert net.width == 3 and len(net.blocks) == 2 and list(net.blocks)[1] is net.blocks[-1]
    last = pickle.loads(pickle.dumps(copy.deepcopy(net.blocks[1])))
    (weight,) = last.parameters()
    weight.data *= 3
    np.testing.assert_allclose(last(torch.tensor(X)).detach(), 3 * X @ B, atol=1e-5)
    np.testing.assert_allclose(net.blocks[1](torch.tensor(X)).detach(), X @ B, atol=1e-5)


def test_a_part_takes_a_parametrization():
    net = cg.wrap_module(NnxCoder(), "torch")
    torch.nn.utils.parametrize.register_parametrization(net.blocks[0], "kernel", torch.nn.Tanh())
    found = net.blocks[0](torch.tensor(X))
    np.testing.assert_allclose(found.detach(), X @ np.tanh(A), atol=1e-5)


def test_what_would_use_the_original_is_refused():
    layer, net = cg.wrap_module(TorchCoder(), "tf"), cg.wrap_module(NnxCoder(), "torch")
    with pytest.raises(AttributeError, match=r"TorchCoder\.eval is a method with which torch"):
        layer.eval()
    with pytest.raises(AttributeError, match=r"TorchCoder\.blocks\[0\]\.weight holds arrays"):
        _ = layer.blocks[0].weight
    with pytest.raises(AttributeError, match=r"blocks\.0\.use_bias cannot be set"):
        net.blocks[0].use_bias = True
    with pytest.raises(TypeError, match=r"TorchCoder\.width cannot be called"):
        cg.wrap_module(TorchCoder(), "jax").method("width")
    with pytest.raises(AttributeError, match=r"blocks\.append is a method"):
        layer.blocks.append(torch.nn.Tanh())
    assert not hasattr(net, "decode") and not hasattr(layer, "decode")


def test_keras_saves_and_clones_a_model_that_calls_a_method(tmp_path):
    inputs = keras.Input((3,))
    layer = cg.wrap_module(TorchCoder(), "tf")
    model = keras.Model(inputs, layer.blocks[-1](layer.encode(inputs)))
    model.save(tmp_path / "a.keras")
    loaded = keras.models.load_model(tmp_path / "a.keras", safe_mode=False)
    for other in model, loaded, keras.models.clone_model(model):
        np.testing.assert_allclose(other(X), np.sin(X @ A) @ B, atol=1e-5)
    config = layer.get_config()
    with pytest.raises(ValueError, match="safe_mode=False"):
        type(layer).from_config(config | {"model": config["model"] + "\n"})


class NnxNoisy(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
        self.drop = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.drop(jnp.tile(self.norm(x), 32))


def test_a_part_has_a_mode_of_its_own():
    original = NnxNoisy()
    original.norm.eval()
    net, x = cg.wrap_module(original, "torch"), torch.tensor(X)
    assert not net(x).all() and not net.norm.mean.any()
    net.drop.eval()
    np.testing.assert_allclose(net(x).detach()[:, :3], X, atol=1e-4)
    net.norm.train()
    np.testing.assert_allclose(net(x).detach().mean(0), 0, atol=1e-5)
    np.testing.assert_allclose(net.norm.mean, 0.01 * X.mean(0), atol=1e-6)
    assert net.eval()(x).all() and not net.train()(x).all()

    layers = [Product(jnp.ones((3, 64))).__call__, eqx.nn.Dropout(0.5)]
    net = cg.wrap_module(eqx.nn.Sequential([eqx.nn.Lambda(layers[0]), layers[1]]), "torch")
    assert not net(x).all()
    net[1].eval()
    assert net(x).all()


class LinenNoisy(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train, momentum=0.9, name="norm")(x)
        return linen.Dropout(0.5, deterministic=not train)(jnp.tile(x, 32))


def haiku_noisy(x, is_training):
    x = jnp.tile(hk.BatchNorm(True, True, 0.9, name="norm")(x, is_training), 32)
    return hk.dropout(hk.next_rng_key(), 0.5, x) if is_training else x


def with_variables(model):
    return model, model.init(jax.random.key(0), X, True)


@pytest.mark.parametrize(
    "model", [LinenNoisy(), hk.transform_with_state(haiku_noisy)], ids=["linen", "haiku"]
)
def test_a_model_and_its_variables(model):
    _, variables = pair = with_variables(model)
    net, x = cg.wrap_module(pair, "torch"), torch.tensor(X, requires_grad=True)
    first, second = net(x), net(x)
    assert not first.all() and ((first == 0) != (second == 0)).any()

    for _ in range(2):
        if isinstance(model, linen.Module):
            moved = model.apply(variables, X, True, rngs=jax.random.key(0), mutable="batch_stats")
            variables = {**variables, **moved[1]}
        else:
            variables = variables[0], model.apply(*variables, jax.random.key(0), X, True)[1]
    written = net.write_back()[1]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), written, variables)

    def native(x):
        if isinstance(model, linen.Module):
            return model.apply(variables, x, False)
        return model.apply(*variables, None, x, False)[0]

    seed = np.tile(SEED, 32)
    out, pull = jax.vjp(native, X)
    found = net.eval()(x)
    found.backward(torch.tensor(seed))
    np.testing.assert_allclose(found.detach(), out, atol=1e-5)
    np.testing.assert_allclose(x.grad, pull(seed)[0], rtol=1e-4)
    net.norm.train()
    with pytest.raises(NotImplementedError, match='"norm" has no mode of its own'):
        net(x)


def test_the_functions_of_a_haiku_multi_transform():
    def functions():
        layer = hk.Linear(3, with_bias=False)
        return layer, {"encode": lambda x: jnp.sin(layer(x))}

    net = cg.wrap_module((hk.multi_transform(functions), {"linear": {"w": A}}), "torch")
    np.testing.assert_allclose(net.encode(torch.tensor(X)).detach(), np.sin(X @ A), atol=1e-5)
    assert not hasattr(net, "decode")


class LinenAsking(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dropout(0.5)(x, not self.has_rng("dropout"))


def haiku_asking(x):
    key = hk.maybe_next_rng_key()
    return x if key is None else hk.dropout(key, 0.5, x)


def test_a_model_that_asks_for_a_key_has_one():
    x = torch.ones(64)
    assert not cg.wrap_module((hk.transform(haiku_asking), {}), "torch")(x).all()
    net = cg.wrap_module((LinenAsking(), {}), "torch")
    assert not net(x).all() and net.eval()(x).all() and not hasattr(net, "decode")


class LinenDropout(linen.Module):
    @linen.compact
    def __call__(self, x, deterministic=True):
        return linen.Dropout(0.5)(x, deterministic)


DROPOUTS = {
    "nnx": lambda: nnx.Dropout(0.5, rngs=nnx.Rngs(0)),
    "equinox": lambda: eqx.nn.Sequential([eqx.nn.Dropout(0.5)]),
    "linen": lambda: (LinenDropout(), {}),
    "keras": lambda: keras.Sequential([keras.Input((64,)), keras.layers.Dropout(0.5)]),
}


@pytest.mark.parametrize("kind", DROPOUTS)
def test_dropout_under_torch_func(kind):
    net, x = cg.wrap_module(DROPOUTS[kind](), "torch").train(), torch.rand(4, 1, 64) + 1
    masks = lambda randomness: torch.vmap(net, randomness=randomness)(x) == 0
    assert len(masks("different").unique(dim=0)) == 4
    assert len(masks("same").unique(dim=0)) == 1
    assert (masks("same") != masks("same")).any()
    with pytest.raises(RuntimeError, match="randomness"):
        masks("error")
    gradient, out = torch.func.grad_and_value(lambda x: net(x).square().sum())(x[0])
    torch.testing.assert_close((gradient * x[0]).sum(), 2 * out)
    torch.testing.assert_close(torch.vmap(net.eval())(x), x)


@pytest.mark.parametrize("kind", ["equinox", "linen"])
def test_torchs_seed_chooses_a_key_that_the_model_lacks(kind):
    def run(seed):
        torch.manual_seed(seed)
        return cg.wrap_module(DROPOUTS[kind](), "torch")(torch.ones(64))

    assert torch.equal(run(0), run(0)) and not torch.equal(run(0), run(1))


class Tempered(nnx.Module):
    def __call__(self, x, temperature):
        return jnp.sin(x / temperature)

    def branching(self, x, rate):
        return x * rate if rate > 0.5 else -x

    def returning(self, x, rate):
        return x * rate, rate


def test_a_changing_float_is_not_compiled_again():
    net, x, compiled = cg.wrap_module(Tempered(), "torch"), torch.tensor(X), []
    listen = lambda event, *_, **__: compiled.append(event) if "backend_compile" in event else None
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        counts = []
        for t in np.linspace(1, 2, 6).tolist():
            (gradient,) = torch.autograd.grad(net(x.requires_grad_(), t), x, torch.tensor(SEED))
            np.testing.assert_allclose(gradient, SEED * np.cos(X / t) / t, atol=1e-5)
            counts.append(len(compiled))
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert 0 < counts[1] == counts[-1]
    for rate in 0.9, 0.1, 0.7:
        expected = X * rate if rate > 0.5 else -X
        np.testing.assert_allclose(net.branching(x, rate).detach(), expected, atol=1e-6)
        assert net.returning(x, rate)[1] == rate and type(net.returning(x, rate)[1]) is float


class Selecting(torch.nn.BatchNorm1d):
    def forward(self, x, count):
        return super().forward(x)[: int(count.sum())]


def test_out_and_copy():
    out = lambda x, count: cg.Spec((2, x.shape[1]), x.dtype)
    net, native = cg.wrap_module(Selecting(3), "jax", out=out), Selecting(3)
    found, state = jax.jit(net.apply)(net.params, net.state, X, jnp.ones(2))
    np.testing.assert_allclose(found, native(torch.tensor(X), torch.ones(2)).detach(), atol=1e-5)
    np.testing.assert_allclose(state["running_mean"], native.running_mean, atol=1e-6)

    net = cg.wrap_module(NnxCoder(), "torch", copy=False)
    torch.save(net, stored := io.BytesIO())
    for model in net, torch.load(io.BytesIO(stored.getvalue()), weights_only=False):
        with pytest.raises(Exception, match="copy=False"):
            model(torch.ones(3, 6)[:, ::2])


def test_a_keras_model_refuses_more_precision_than_it_has():
    with pytest.raises(TypeError, match='dtype="float64"'):
        cg.wrap_module(KerasCoder(), "torch").double()(torch.tensor(X).double())


def test_an_equinox_model_with_state_in_bfloat16():
    pair = eqx.nn.make_with_state(eqx.nn.Sequential)([eqx.nn.BatchNorm(3, "rows", mode="batch")])
    model, state = eqx.nn.inference_mode(pair)
    cast = lambda a: a.astype("bfloat16") if eqx.is_inexact_array(a) else a
    low_model, low_state = jax.tree.map(cast, (model, state))
    expected = low_model(jnp.array(X[0], "bfloat16"), low_state)[0]
    found = cg.wrap_module((model, state), "torch").bfloat16()(torch.tensor(X[0]).bfloat16())
    np.testing.assert_allclose(found.detach().float(), expected.astype("float32"), rtol=2e-2)


def test_a_change_to_a_part_that_the_model_would_ignore_is_reported():
    net = cg.wrap_module(NnxCoder(), "torch")
    with pytest.raises(AttributeError, match="blocks cannot be replaced"):
        net.blocks = torch.nn.Identity()
    with pytest.warns(UserWarning, match="only when you call the part itself"):
        net.blocks[0].register_forward_hook(lambda *_: torch.zeros(()))
    assert net.blocks[0](torch.tensor(X)) == 0


def test_a_pruned_part_follows_its_weight():
    net, mask = cg.wrap_module(NnxCoder(), "torch"), torch.tensor(A > 0)
    part = prune.custom_from_mask(net.blocks[0], "kernel", mask)
    for scale in 1, 2:
        part.kernel_orig.data = torch.tensor(scale * A)
        out = net.encode(torch.tensor(X))
        out.sum().backward()
        np.testing.assert_allclose(out.detach(), np.sin(X @ (scale * A * (A > 0))), atol=1e-5)
