"""A fused TensorFlow body keeps its meaning, or is refused."""

import jax
import numpy as np
import pytest
import tensorflow as tf
from jax import lax
from tf_modes import on_request, some

import crossgrad as cg
from crossgrad._lowerings.tf_to_jax import pointwise
from crossgrad._runtime.fusion import rules
from support import PUBLIC_ONLY, assert_close, assert_same, ramp, run_function

X = np.array([0.25, -1.5, 2.75, 0.875], "float32")
fuse = cg.wrap("jax", "tf", route="fused")
compiled = tf.function(jit_compile=True)


def asserting(x, n):
    tf.debugging.assert_less(n, 4, "too far")
    return x * 2


def searching(x, n):
    """Under XLA's clamping, it would never end."""
    return x * tf.cast(tf.while_loop(lambda k: x[k] < 2, lambda k: [k + 1], [n])[0], x.dtype)


def in_a_branch_of_a_loop(x, n):
    step = lambda a, b: tf.cond(b > 2, lambda: a + x[n], lambda: a + b)
    return tf.foldl(step, x)


GUARDED = {
    "gather": (lambda x, n: tf.gather(x, [n]), -1),
    "gather_nd": (lambda x, n: tf.gather_nd(x, [[n]]), 4),
    "index": (lambda x, n: x[n], -5),
    "slice": (lambda x, n: tf.slice(x, [n], [2]), 3),
    "scatter": (lambda x, n: tf.tensor_scatter_nd_add(x, [[n]], x[:1]), 4),
    "segments": (lambda x, n: tf.math.unsorted_segment_sum(x, [n, 0, 0, 1], 3), 3),
    "TensorArray": (lambda x, n: tf.TensorArray(x.dtype, 4).unstack(x).read(n), 4),
    "division": (lambda x, n: x * tf.cast(7 // (n - 5), x.dtype), 5),
    "check_numerics": (
        lambda x, n: tf.debugging.check_numerics(x / tf.cast(n - 5, x.dtype), ""),
        5,
    ),
    "assertion": (asserting, 4),
    "search": (searching, 3),
    "nested": (in_a_branch_of_a_loop, 4),
}


@pytest.mark.filterwarnings("ignore:searching.*could not be checked")
@pytest.mark.parametrize("name", some(GUARDED, "gather", "index", "assertion"))
def test_what_tensorflow_refuses_gives_nan(name):
    body, wrong = GUARDED[name]
    with pytest.raises((tf.errors.InvalidArgumentError, tf.errors.OutOfRangeError)):
        body(tf.constant(X), tf.constant(wrong))
    found = jax.jit(jax.vmap(fuse(body), (None, 0)))(X, np.array([1, wrong], "int32"))
    assert_close(found[0], body(tf.constant(X), tf.constant(1)))
    assert np.isnan(found[1]).all()


def test_the_gradient_is_nan_too():
    slope = jax.jit(jax.grad(fuse(lambda x, n: tf.gather(x, n) ** 2)))
    assert_close(slope(X, np.int32(1)), [0, -3, 0, 0] * np.ones(4, "float32"))
    assert np.isnan(slope(X, np.int32(4))).all()


def branch_on_data(x):
    if tf.reduce_sum(x) > 0:
        return x
    return -x


def printing(x):
    tf.print(x)
    return x


def endless(x):
    return tf.while_loop(lambda y: y[0] < 9, lambda y: [y * y + 1], [x])[0]


REFUSED = {
    "if": (branch_on_data, "Python reads a value.*tf.cond.*if tf.reduce_sum"),
    "numpy": (lambda x: x * x.numpy(), r"no data.*x \* x.numpy"),
    "mask": (lambda x: tf.reduce_mean(x[x > 0]), r"Where depends on the data.*tf.where.*x\[x > 0"),
    "bounds": (lambda x: x[tf.argmax(x) :], r"bounds of a slice.*tf.gather.*x\[tf.argmax"),
    "draw": (lambda x: x + tf.random.normal([4]), "no seed.*stateless.*tf.random.normal"),
    "other numbers": (lambda x: x + tf.random.stateless_gamma([4], [1, 2], 2.0), "other numbers"),
    "NumPy's draw": (lambda x: x + np.random.rand(), "draws from Python or NumPy.*np.random"),
    "py_function": (lambda x: tf.py_function(tf.sin, [x], x.dtype), "runs Python.*tf.py_function"),
    "print": (printing, r"PrintV2 has an effect.*tf.print\(x\)"),
    "no kernel": (lambda x: tf.linalg.sqrtm(x[:, None] * x), "MatrixSquareRoot.*tf.linalg.sqrtm"),
    "strings": (lambda x: tf.strings.to_number(tf.as_string(x)), "strings.*to_number"),
    "overflow": (lambda x: tf.cast(x, tf.int64) ** 30, r"32 bits.*jax_enable_x64.*\*\* 30"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_cause_a_remedy_and_the_line(name):
    body, words = REFUSED[name]
    with pytest.raises(cg.FusionError, match=f"(?s){words}"):
        jax.jit(fuse(body))(X)


@pytest.mark.skipif(PUBLIC_ONLY, reason="only a private entry point leads to the inner graph")
def test_the_line_may_be_inside_a_tf_function():
    inner = tf.function(printing)
    with pytest.raises(cg.FusionError, match=r"tf.print\(x\)"):
        fuse(tf.function(lambda x: inner(x) + 1))(X)


def test_a_loop_without_a_limit_runs_but_has_no_gradient():
    assert_close(fuse(endless)(X / 4), endless(tf.constant(X / 4)))
    with pytest.raises(cg.FusionError, match="(?s)maximum_iterations.*tf.while_loop"):
        jax.grad(lambda x: fuse(endless)(x).sum())(X)


def run_a_loop_that_few_numbers_end():
    doubled = lambda x: tf.while_loop(lambda y: y < 9, lambda y: [(y - 3) * 2], [x])[0]
    assert jax.jit(fuse(doubled))(np.float32(7)) == 10


@on_request
def test_the_check_cuts_off_a_loop():
    run_function(run_a_loop_that_few_numbers_end)


@on_request
@pytest.mark.filterwarnings("error:.*could not be checked")
def test_the_check_does_not_blame_a_rule_for_chaos():
    step = lambda n, y: (n + 1, 3.9 * y * (1 - y))
    orbit = compiled(lambda x: tf.while_loop(lambda n, _: n < 60, step, (0, tf.sigmoid(x)))[1])
    value, slope = jax.value_and_grad(lambda x: fuse(orbit)(x).mean())(X)
    assert 0 < value < 1 and np.isfinite(slope).all()


def test_a_branch_that_the_body_catches_is_noticed():
    def body(x):
        try:
            return x * 2 if tf.reduce_sum(x * x) > 0 else x
        except Exception:
            return x

    with pytest.raises(cg.FusionError):
        fuse(body)(X)


@pytest.mark.filterwarnings("ignore::crossgrad.ConstantWeightWarning")
@pytest.mark.parametrize("trainable", [False, True])
def test_a_captured_variable_is_read_anew_or_refused(trainable):
    scale = tf.Variable(2.0, trainable=trainable)
    body = compiled(lambda x: x * scale)
    automatic = jax.jit(cg.wrap("jax", "tf")(body))
    assert_close(automatic(X), 2 * X)
    scale.assign(3.0)
    assert_close(automatic(X), 3 * X)
    with pytest.raises(cg.FusionError, match="wrap_module"):
        jax.jit(fuse(body))(X)


def test_a_written_variable_is_refused_and_left_alone():
    count = tf.Variable(0.0, trainable=False)
    with pytest.raises(cg.FusionError, match="(?s)wrap_module.*assign_add"):
        fuse(lambda x: x * count.assign_add(1.0))(X)
    assert count.numpy() == 0


def is_fused(body, *arguments):
    text = jax.jit(cg.wrap("jax", "tf")(body)).lower(*arguments).as_text()
    return "custom_call" not in text


def test_the_trace_tells_why_auto_called_back():
    def reasons(body):
        with cg.trace() as trace:
            jax.block_until_ready(jax.jit(cg.wrap("jax", "tf")(body))(X))
        calls = (event for event in trace.events if event.kind == "pass" and event.phase == "call")
        return {(event.route, event.why) for event in calls if event.direction == "jax -> tf"}

    scale = tf.Variable(2.0, trainable=False)
    assert reasons(compiled(lambda x: x * 2)) == {("fused", None)}
    ((route, why),) = reasons(compiled(lambda x: x * scale))
    assert route == "callback" and "closes over a variable" in why


def test_exporting_a_callback_names_the_fused_route():
    with pytest.raises(Exception, match='route="fused"'):
        jax.export.export(jax.jit(cg.wrap("jax", "tf")(lambda x: x * 2)))(X)


def test_auto_fuses_only_a_compiled_body_without_state():
    plain = lambda x: tf.sin(x) * x
    assert is_fused(compiled(plain), X)
    assert not is_fused(plain, X) and not is_fused(tf.function(plain), X)
    assert not is_fused(compiled(lambda x: x + tf.random.normal([4])), X)


@on_request
def test_auto_keeps_xlas_meaning_and_fused_keeps_the_guards():
    def body(x, n):
        return tf.gather(asserting(x, n), n) + tf.random.stateless_uniform([], [n, 1])

    body, far = compiled(body), np.array(7, "int32")
    assert is_fused(body, X, far)
    assert_close(jax.jit(cg.wrap("jax", "tf")(body))(X, far), body(X, far))
    assert np.isnan(jax.jit(fuse(body))(X, far))


def test_a_changed_constant_is_not_stale():
    held = {"scale": tf.constant(ramp(300))}
    fused = fuse(lambda x: x * held["scale"])
    assert_close(fused(ramp(300)), ramp(300) ** 2)
    held["scale"] = 2 * held["scale"]
    assert_close(fused(ramp(300)), 2 * ramp(300) ** 2)


def test_tracing_leaves_no_symbol_and_takes_no_draw():
    cache = {}

    def body(x):
        if "table" not in cache:
            cache["table"] = tf.cos(tf.range(4.0))
        return x * cache["table"]

    tf.random.set_seed(1)
    expected = tf.random.normal([2])
    tf.random.set_seed(1)
    found = jax.value_and_grad(lambda x: fuse(body)(x) @ X)(X)
    assert_same(tf.random.normal([2]), expected)
    tf.random.set_seed(None)
    table = np.cos(np.arange(4, dtype="float32"))
    assert_close(found, ((X * table) @ X, X * table))
    assert_close(body(tf.constant(X)), X * table)


def test_a_body_that_remembers_its_last_argument_is_refused():
    last = {}

    def body(x):
        before, last["x"] = last.get("x", x), x * 2
        return x + before

    with pytest.raises(cg.FusionError, match="its previous call has stored"):
        fuse(body)(X)


def test_products_keep_their_precision():
    with jax.default_matmul_precision("bfloat16"):
        text = jax.jit(fuse(lambda x: x @ x)).lower(ramp(3, 3)).as_text()
    assert "HIGHEST" in text


@pytest.mark.parametrize(
    "fault",
    [lambda x: -lax.cos(x), lambda x: lax.cos(x).T, lambda x: 1.01 * lax.cos(x)],
    ids=["sign", "axis", "one percent"],
)
def test_the_check_names_the_operation_whose_rule_is_wrong(fault, monkeypatch):
    monkeypatch.setitem(pointwise.FUNCTIONS, "cosine", fault)
    monkeypatch.setattr(rules, "passed", set())
    # Only the backward pass has a cosine, whose share is too small to show at the ends.
    fused = fuse(lambda x: tf.reduce_sum(x * x + 1e-4 * tf.sin(x)))
    with pytest.raises(
        cg.FusionError, match=r"(?s)rule for Cos .*operator\. Use route.*1e-4 \* tf.sin"
    ):
        jax.grad(fused)(ramp(3, 3))
