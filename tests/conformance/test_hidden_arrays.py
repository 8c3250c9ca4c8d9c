"""An array that does not cross as an argument keeps its gradient, or the user is told."""

import dataclasses
import warnings

import numpy as np
import pytest
from cells import PAIRS, directions, from_source, to_target

import crossgrad as cg
from support import DRJIT, JAX, PUBLIC_ONLY, TF, TORCH, assert_close, error_text, ramp

pytestmark = pytest.mark.usefixtures("quick_collections")
X = ramp(3)


class Cache:
    def __init__(self, keys=None):
        self.keys = keys


def raised(fn, *args):
    with pytest.raises(Exception) as caught:
        fn(*args)
    return error_text(caught.value)


@directions([pair for pair in PAIRS if pair[1] is not JAX])
def test_a_tracked_array_in_a_returned_object_is_refused_on_its_way_back(source, target):
    @cg.wrap(source.name, target.name)
    def attend(x, cache=None):
        keys = target.sin(x)
        return keys if cache is None else keys * cache.keys, Cache(keys)

    x = source.array(X)
    text = raised(source.grad, lambda x: attend(x, attend(x)[1])[0], x)
    assert 'attend: "keys" in args[1] (Cache)' in text
    assert_close(source.grad(lambda x: attend(x)[0], x), np.cos(X))
    constant = attend(x)[1]
    assert_close(source.grad(lambda x: attend(x, constant)[0], x), np.cos(X) * np.sin(X))


@directions(to_target(TORCH, TF, pairs=PAIRS))
def test_state_that_a_body_keeps_is_refused_only_where_a_gradient_would_be_lost(source, target):
    memory = Cache()

    @cg.wrap(source.name, target.name)
    def cell(x, remembers):
        memory.keys = target.sin(x) * (memory.keys if remembers else 1)
        return memory.keys + 1

    x = source.array(X)
    assert_close(source.grad(lambda x: cell(x, False) + cell(x, False), x), 2 * np.cos(X))
    assert '"keys" in its closure' in raised(source.grad, lambda x: cell(cell(x, False), True), x)


@directions(from_source(JAX, TF, pairs=to_target(TORCH, pairs=PAIRS)))
def test_a_cache_that_compiled_calls_fill_in_place_is_refused_too(source, target):
    @cg.wrap(source.name, "torch")
    def extend(x, cache):
        cache.keys.append(x * 2)
        return sum(cache.keys)

    def second_of_two(x):
        extend(x, cache := Cache([]))
        return extend(x, cache)

    gradient = source.compile(lambda x: source.vjp(second_of_two, x)[1](x)[0])
    assert '"keys" in args[1] (Cache)' in raised(lambda: source.numpy(gradient(source.array(X))))


@directions([pair for pair in PAIRS if pair[1] is not DRJIT])
def test_an_array_that_the_caller_tracks_inside_an_object_is_named(source, target):
    scaled = cg.wrap(source.name, target.name)(lambda x, box: x * target.array(np.array(box.keys)))
    text = raised(source.grad, lambda x: scaled(x, Cache(x * 2)), source.array(X))
    assert '<lambda>: "keys" in args[1] (Cache)' in text


@dataclasses.dataclass(frozen=True)
class Contact:
    position: object
    order: np.ndarray


@pytest.fixture(scope="module")
def registered():
    JAX.module.tree_util.register_pytree_node(
        Contact,
        lambda contact: ([contact.position], tuple(contact.order.tolist())),
        lambda order, children: Contact(children[0], np.array(order, "int32")),
    )


@pytest.mark.usefixtures("registered")
@directions(to_target(JAX, pairs=PAIRS))
def test_what_a_registration_leaves_out_of_a_dataclass_stays_static(source, target):
    step = JAX.compile(lambda c: Contact(JAX.sin(c.position)[c.order], c.order))
    wrapped, order = cg.wrap(source.name, "jax")(step), np.array([2, 0, 1], "int32")

    def twice(fn, x):
        contact = fn(fn(Contact(x, order)))
        assert type(contact.order) is np.ndarray
        return contact.position

    expected = JAX.derivative("reverse", lambda x: twice(step, x), JAX.array(X))
    assert_close(
        source.derivative("reverse", lambda x: twice(wrapped, x), source.array(X)), expected
    )


def unrolled(field, y):
    for _ in range(3):
        y = y + 0.3 * field(y)
    return y


def scanned(field, y):
    return JAX.module.lax.fori_loop(0, 3, lambda _, y: y + 0.3 * field(y), y)


SOLVERS = {
    "plain": lambda field: lambda y: unrolled(field, y),
    "jitted": lambda field: JAX.compile(lambda y: scanned(field, y)),
    "around jit": lambda field: (lambda inner: lambda y: inner(y))(SOLVERS["jitted"](field)),
    "batched": lambda field: lambda y: JAX.module.vmap(lambda y: unrolled(field, y))(y[None])[0],
}


@pytest.mark.filterwarnings("error::crossgrad.ConstantWeightWarning")
@pytest.mark.parametrize("solver", [*SOLVERS, *["tf"] * (TORCH.device == "cpu")])
def test_weights_that_a_nested_body_closes_over_are_trained(solver):
    torch = TORCH.module
    torch.manual_seed(0)
    net, context = torch.nn.Linear(3, 3, device=TORCH.device), [None]
    middle = "tf" if solver == "tf" else "jax"

    def native(y):
        return net(y).tanh() * context[0]

    field = cg.wrap(middle, "torch")(native)
    solve = cg.wrap("torch", middle)(SOLVERS.get(solver, SOLVERS["plain"])(field))
    start, seed = TORCH.array(X), TORCH.array(ramp(3, start=-1, step=0.9))
    for step in range(3):
        gradients = []
        for run in solve, lambda y: unrolled(native, y):
            context[0] = net(start).sum()
            with torch.no_grad():
                value = run(start)
            y = run(start if step else net(start))
            gradients.append([value, *torch.autograd.grad(y, list(net.parameters()), seed)])
        assert_close(*gradients)
        with torch.no_grad():
            net.weight -= 0.1 * gradients[0][1]


def test_weights_that_a_nested_fused_body_closes_over_are_trained():
    torch = TORCH.module
    torch.manual_seed(0)
    net = torch.nn.Linear(3, 3, device=TORCH.device)
    field = cg.wrap("jax", "torch", route="fused")(lambda y: net(y).tanh())
    solve = cg.wrap("torch", "jax")(SOLVERS["jitted"](field))
    start, seed = TORCH.array(X), TORCH.array(ramp(3, start=-1, step=0.9))
    for _ in range(2):
        results = solve(start), unrolled(lambda y: net(y).tanh(), start)
        found = [[y, *torch.autograd.grad(y, list(net.parameters()), seed)] for y in results]
        assert_close(*found)
        with torch.no_grad():
            net.weight -= 0.1 * found[0][1]


def test_a_nested_gradient_reaches_the_weights_at_second_order_alone():
    torch = TORCH.module
    weight = TORCH.array(X + 1).requires_grad_()
    energy = cg.wrap("jax", "torch")(lambda x: (weight * x).sin().sum())
    force = cg.wrap("torch", "jax")(JAX.compile(JAX.module.grad(energy)))
    force(TORCH.array(X)).backward(TORCH.array(X - 1))
    phase = (X + 1) * X
    assert_close(weight.grad, (X - 1) * (np.cos(phase) - phase * np.sin(phase)))
    assert isinstance(weight.grad, torch.Tensor)


@directions(from_source(JAX, TF, pairs=to_target(TORCH, TF, pairs=PAIRS)))
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_trainable_weight_that_is_taken_for_a_constant_draws_one_warning(
    source, target, is_compiled
):
    def warnings_for(trainable):
        if target is TF:
            weight = TF.module.Variable(X, trainable=trainable)
        else:
            weight = TORCH.module.nn.Parameter(TORCH.array(X), trainable)
        wrapped = cg.wrap(source.name, target.name)(lambda x: x * weight)
        gradient = lambda x: source.vjp(wrapped, x)[1](x)[0]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                assert_close(
                    (source.compile(gradient) if is_compiled else gradient)(source.array(X)), X * X
                )
        return [str(w.message) for w in caught if w.category is cg.ConstantWeightWarning]

    (message,) = warnings_for(True)
    assert all(part in message for part in ("<lambda>", "wrap_module", "ConstantWeightWarning"))
    assert not warnings_for(False)


@directions(from_source(TF, DRJIT, pairs=PAIRS))
def test_a_tracked_array_in_an_object_that_the_body_closes_over_draws_the_warning(source, target):
    box = Cache(source.array(X))
    scaled = cg.wrap(source.name, target.name)(lambda x: x * target.array(np.array(box.keys)))

    def recurrence(x):
        box.keys = scaled(x)
        return scaled(x)

    with warnings.catch_warnings():
        warnings.simplefilter("error", cg.ConstantWeightWarning)
        assert_close(source.grad(scaled, source.array(X)), X)
    with pytest.warns(cg.ConstantWeightWarning, match='<lambda>.*"keys".*as an argument'):
        source.grad(recurrence, source.array(X))


@pytest.mark.parametrize("middle", [t for s, t in PAIRS if s is TF], ids=str)
def test_variables_that_a_nested_tf_body_closes_over_draw_the_warning(middle):
    weight = TF.module.Variable(X)
    inner = cg.wrap(middle.name, "tf")(lambda x: x * weight)
    outer = cg.wrap("tf", middle.name)(lambda x: middle.sin(inner(x)))
    with pytest.warns(cg.ConstantWeightWarning, match="wrap_module"):
        assert_close(TF.grad(outer, TF.array(X)), X * np.cos(X * X))


@directions(to_target(JAX, pairs=PAIRS))
def test_captured_nnx_parameters_draw_the_warning(source, target):
    nnx = pytest.importorskip("flax.nnx")
    model = nnx.Module()
    model.scale, model.mean = nnx.Param(JAX.array(X)), nnx.BatchStat(JAX.array(X))
    with pytest.warns(cg.ConstantWeightWarning, match="wrap_module"):
        scaled = cg.wrap(source.name, "jax")(lambda x: x * model.scale[...])
        assert_close(source.grad(scaled, source.array(X)), X)
    del model.scale
    with warnings.catch_warnings():
        warnings.simplefilter("error", cg.ConstantWeightWarning)
        source.grad(cg.wrap(source.name, "jax")(lambda x: x - model.mean[...]), source.array(X))


@pytest.mark.filterwarnings("error::crossgrad.ConstantWeightWarning")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_weights_behind_a_drjit_body_get_their_gradients_from_torchs_own_pass(dtype):
    torch, weight, seen = TORCH.module, TORCH.array(X + 1, dtype).requires_grad_(), []
    weight.register_hook(seen.append)
    inner = cg.wrap("drjit", "torch")(lambda x: x * weight)
    outer = cg.wrap("torch", "drjit")(lambda x: inner(DRJIT.sin(inner(x))))
    x, seed = TORCH.array(X, dtype).requires_grad_(), TORCH.array(X - 1, dtype)
    expected = torch.autograd.grad((x * weight).sin() * weight, [x, weight], seed)
    for _ in range(2):
        assert_close(torch.autograd.grad(outer(x), [x, weight], seed), expected)
        assert_close(torch.autograd.grad(outer(x), [x], seed), expected[:1])
        assert weight.grad is None
        seen.clear()
        outer(x.detach()).backward(seed)
        assert_close([weight.grad, *seen], [expected[1]] * 2)
        weight.grad = None


@pytest.mark.skipif(PUBLIC_ONLY, reason="Nothing public tells torch's two kinds of pass apart.")
def test_weights_that_a_drjit_body_cannot_pass_on_collect_in_a_plain_backward_alone():
    weights = (TORCH.array(X + 1).requires_grad_(),)
    inner = cg.wrap("drjit", "torch")(lambda x: x * weights[0])
    outer = cg.wrap("torch", "drjit")(lambda x: inner(x))
    with pytest.warns(cg.ConstantWeightWarning, match="torch.autograd.grad"):
        assert_close(TORCH.grad(outer, TORCH.array(X)), X + 1)
    assert weights[0].grad is None
    outer(TORCH.array(X)).backward(TORCH.array(X - 1))
    assert_close(weights[0].grad, X * (X - 1))
