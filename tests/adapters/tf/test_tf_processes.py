"""What needs a TensorFlow of its own: few threads, logical devices, no private entry points."""

import pytest

from support import PUBLIC_ONLY, run_script

# The public route needs a free thread for a body's own tf.function.
THREADS = {"TF_NUM_INTEROP_THREADS": "8"} if PUBLIC_ONLY else {}

ON_FEW_CORES = """
import os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import numpy as np
import tensorflow as tf
import crossgrad as cg
from support import PUBLIC_ONLY
"""

CALLS_BACK = """
@tf.function(autograph=False)
def power(x):
    return tf.while_loop(lambda n, _: n < 2, lambda n, y: (n + 1, y @ x), (0, x))[1]

@cg.wrap("tf", "numpy")
def calls_back(x):
    return np.asarray(power(tf.constant(x)) @ x)

x = 2 * tf.eye(256)
for jit_compile in (False,) if PUBLIC_ONLY else (False, True):
    twice = lambda x: calls_back(x) + calls_back(-x)
    step = tf.function(twice, jit_compile=jit_compile, autograph=False)
    outer = tf.function(lambda x: step(x) + 1, autograph=False)
    np.testing.assert_allclose(step(x), 16 * x)
    np.testing.assert_allclose(outer(x), 16 * x + 1)
for out in tf.data.Dataset.from_tensors(x).repeat(8).map(calls_back, num_parallel_calls=4):
    np.testing.assert_allclose(out, 8 * x)

# A function that takes and returns nothing, and one whose random stream must go on.
count = tf.Variable(0)
advance = tf.function(lambda: (count.assign_add(1), None)[1], autograph=False)
draw = tf.function(lambda: tf.random.uniform([], seed=1), autograph=False)
one = cg.Spec((), "float32")
body = cg.wrap("tf", "numpy", out=one)(lambda x: (advance(), np.asarray(draw()))[1])
step = tf.function(lambda x: body(x), autograph=False)
try:
    assert step(x) != step(x) and count == 2
except tf.errors.OpError as error:
    assert "set_inter_op_parallelism_threads" in str(error) and count == 1
print("finished")
"""


def test_a_body_that_calls_back_into_tf_finishes_on_one_core():
    assert "finished" in run_script(ON_FEW_CORES + CALLS_BACK, 1, env=THREADS)


def test_the_public_route_raises_where_it_would_wait_for_its_own_thread():
    with pytest.raises(AssertionError, match=r"NotImplementedError.*inter_op_parallelism_threads"):
        run_script(ON_FEW_CORES + CALLS_BACK, 1, env={"CROSSGRAD_PUBLIC_ONLY": "1"})


MIRRORED = """
import torch
from support import assert_close, ramp

(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
shapes = set()

def rule(args, out, cotangent):
    inner = cotangent * (1 - out * out)
    return inner @ args[1].T, args[0].T @ inner

@cg.wrap("tf", "numpy", vjp=rule)
def in_numpy(x, w):
    shapes.add(x.shape)
    return np.tanh(x @ w)

in_torch = cg.wrap("tf", "torch")(lambda x, w: torch.tanh(x @ w))

def gradient(layer, x, w):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer(x, w) * x[:, :2])
    return tape.gradient(loss, w)

data, start = ramp(8, 3, step=0.02), ramp(3, 2, step=-0.1)
expected = gradient(lambda x, w: tf.tanh(x @ w), tf.constant(data), tf.Variable(start))
with strategy.scope():
    w = tf.Variable(start)
(batch,) = strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensors(data))

for layer in (in_numpy, in_torch):
    def step(batch):
        return strategy.reduce("sum", strategy.run(lambda x: gradient(layer, x, w), (batch,)), None)

    compiled = tf.function(step)
    assert_close([compiled(batch), compiled(batch), step(batch)], [expected] * 3)
assert (4, 3) in shapes and (8, 3) not in shapes, shapes
try:
    in_torch(batch, w)
except TypeError as error:
    print(error)
"""


def test_two_cores_with_mirrored_strategy_and_calls_back():
    output = run_script(ON_FEW_CORES + MIRRORED + CALLS_BACK, 2, env=THREADS)
    assert "strategy.run" in output
    assert "finished" in output


PUBLIC_ROUTES = """
import itertools
import numpy as np
import pytest
import torch
import tensorflow as tf
import crossgrad as cg
from crossgrad._adapters.tf import ADAPTER, private
from support import MODES, TF, TORCH, assert_close, ramp

assert private.record_operation is None and private.new_tape is None
x = tf.constant(ramp(3))
native = lambda x: tf.sin(x) * tf.cumsum(x)
curve = cg.wrap("tf", "torch")(lambda x: x.sin() * x.cumsum(0))
there_and_back = cg.wrap("tf", "torch")(cg.wrap("torch", "tf")(native))
function = lambda fn, **options: tf.function(lambda x: fn(x), autograph=False, **options)

def nested(modes, fn):
    for mode in modes:
        fn = lambda x, mode=mode, fn=fn: tf.nest.flatten(TF.derivative(mode, fn, x)[1])[0]
    return fn

for modes in [*itertools.product(MODES), *itertools.product(MODES, MODES), MODES + MODES[:1]]:
    assert_close(nested(modes, curve)(x), nested(modes, native)(x))
for mode in MODES:
    expected = nested([mode], native)(x)
    assert_close(nested([mode], there_and_back)(x), expected)
    assert_close(nested([mode], function(curve))(x), expected)
pulled = lambda fn: lambda x: TF.vjp(fn, x)[1](x)
assert_close(function(pulled(curve))(x), pulled(native)(x))

def jacobian(fn):
    with tf.GradientTape() as tape:
        tape.watch(x)
        out = fn(x)
    return tape.jacobian(out, x)

assert_close(jacobian(curve), jacobian(native))
rows = lambda fn: lambda x: tf.vectorized_map(fn, tf.stack([x, 2 * x]), warn=False)

tracked = []

@cg.wrap("tf", "torch")
def look(a, b):
    tracked.append((a.requires_grad, b.requires_grad))
    return a * b

TF.grad(lambda a: look(a, x + 1), 2 * x)
assert tracked == [(True, False)]

with pytest.raises(NotImplementedError, match="accumulator outside"):
    function(lambda x: TF.jvp(curve, [x], [x]))(x)
with pytest.raises(NotImplementedError, match="map_fn"):
    function(rows(curve))(x)
with pytest.raises(NotImplementedError, match="map_fn"):
    rows(curve)(x)
with pytest.raises(NotImplementedError, match="jit_compile"):
    function(curve, jit_compile=True)(x)

count = tf.Variable(0)
with ADAPTER.target.journal():
    count.assign_add(1)
assert count.numpy() == 0
print("finished")
"""


def test_the_public_routes():
    assert "finished" in run_script(PUBLIC_ROUTES, env={"CROSSGRAD_PUBLIC_ONLY": "1"})
