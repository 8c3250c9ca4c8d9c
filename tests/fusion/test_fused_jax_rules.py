"""What the rules from JAX to torch keep, refuse and let a user add."""

import itertools

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.interpreters import ad, mlir
from jax_bodies_for_torch import Calls, assert_as_jax, fuse, placed, slow, tensor

import crossgrad as cg
from crossgrad._lowerings.jax_to_torch.table import RULES
from crossgrad._runtime.fusion import rules
from support import DEVICE, FRAMEWORKS, TF, assert_close, ramp

NUMBERS = itertools.count()
FAULTS = {
    "sign": lambda x: -x.cumsum(0),
    "axis": lambda x: x.cumsum(1),
    "one percent": lambda x: 1.01 * x.cumsum(0),
}


def new_primitive():
    """A running sum down the rows, which only XLA can run, as a library's kernel."""
    primitive = jax.extend.core.Primitive(f"running_sum{next(NUMBERS)}")
    primitive.def_abstract_eval(lambda x, *, scale: x)
    primitive.def_impl(jax.jit(primitive.bind, static_argnames="scale"))
    emit = mlir.lower_fun(lambda x, *, scale: scale * x.cumsum(0), multiple_results=False)
    mlir.register_lowering(primitive, lambda *args, **params: emit(*args, **params))
    ad.deflinear2(primitive, lambda g, _, *, scale: [primitive.bind(g[::-1], scale=scale)[::-1]])
    return primitive


def body_with(primitive):
    # The primitive's share of the result is too small to show at the ends.
    return lambda x: jnp.sin(x) + 1e-3 * primitive.bind(x * x, scale=2.0) * x


def test_a_primitive_fuses_once_it_has_a_rule():
    body = body_with(primitive := new_primitive())
    words = rf"(?s)no rule for {primitive}.*register_lowering.*callback.*rules.py.*1e-3 \* prim"
    with pytest.raises(cg.FusionError, match=words):
        fuse(body)(tensor(3, 3))
    cg.register_lowering(primitive, lambda x, *, scale: scale * x.cumsum(0))
    assert_as_jax(fuse(body), body, tensor(3, 3))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_rule_of_the_users_is_named(fault):
    body = body_with(primitive := new_primitive())
    cg.register_lowering(primitive, lambda x, *, scale: scale * FAULTS[fault](x))
    with pytest.raises(cg.FusionError, match=rf"(?s)rule for {primitive} gives.*1e-3 \* prim"):
        fuse(body)(tensor(3, 3))


def test_a_wrong_rule_that_only_the_backward_pass_of_a_loop_uses_is_named(monkeypatch):
    monkeypatch.setitem(
        RULES, "cos", RULES["cos"]._replace(function=lambda _, x, **p: x.cos() * 1.01)
    )
    monkeypatch.setattr(rules, "passed", set())
    y = fuse(lambda x: jax.lax.fori_loop(0, 3, lambda _, y: jnp.sin(y), x))(tensor(3))
    with pytest.raises(cg.FusionError, match=r"(?s)rule for cos gives.*jnp.sin\(y\)"):
        y.sum().backward()


@pytest.mark.filterwarnings("error")
def test_an_index_out_of_range_does_what_it_does_in_jax():
    def body(x, places):
        read = x[places], x.at[places].get(mode="fill", fill_value=-7), jnp.take(x, places)
        written = x.at[places].add(x[:1]), jax.lax.dynamic_update_slice(x, x[:2], places[1:2])
        return jnp.nan_to_num(jnp.concatenate([*read, *written]), nan=-9) ** 2

    places = np.array([2, 9, -1, -11])
    function, given = fuse(body), placed(places).long()
    assert_as_jax(lambda x: function(x, given), lambda x: body(jnp.asarray(x), places), tensor(4))


@pytest.mark.parametrize("setting", ["high", "medium"])
def test_a_product_has_the_precision_that_jax_asks_for(setting):
    x = np.random.default_rng(0).standard_normal((64, 64)).astype("float32")
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(setting)
    try:
        found = fuse(lambda x: jnp.dot(x, x, precision="highest"))(placed(x))
    finally:
        torch.set_float32_matmul_precision(before)
    assert_close(found, x.astype("float64") @ x)


def test_a_product_of_short_floats_keeps_its_wider_result():
    body = lambda x: jnp.dot(x, x, preferred_element_type="float32")
    x = tensor(8, 8).detach().bfloat16()
    assert_close(fuse(body)(x), x.double() @ x.double())


@slow
@pytest.mark.skipif(TF not in FRAMEWORKS, reason=f"TensorFlow is not tested on {DEVICE}.")
@pytest.mark.usefixtures("fresh_dynamo")
def test_a_tensorflow_body_takes_the_same_rules():
    tf = TF.module

    @tf.custom_gradient
    def flip(x):
        return tf.identity(x), lambda gradient: -gradient

    function = cg.wrap("torch", "tf", route="fused")(lambda x, w: tf.nn.softmax(flip(x) @ w) * x)
    step = torch.compile(lambda x, w: function(x, w), backend="aot_eager", fullgraph=True)
    body = lambda x, w: jax.nn.softmax((2 * jax.lax.stop_gradient(x) - x) @ w) * x
    assert_as_jax(step, body, tensor(2, 3), tensor(3, 3))
    with torch.no_grad():
        program = torch.export.export(Calls(function), (tensor(2, 3), tensor(3, 3))).module()
    assert_close(program(tensor(2, 3), tensor(3, 3)), body(ramp(2, 3), ramp(3, 3)))
