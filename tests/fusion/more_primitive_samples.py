"""Functions and their arguments, for the primitives and the edges that JAX's harnesses lack."""

import collections
import functools

import jax
import jax.ad_checkpoint
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax import lax

MORE = collections.defaultdict(list)
_random = np.random.default_rng(0)


def add(group, function, *arrays):
    MORE[group].append((function, *arrays))


def floats(*shape):
    return _random.standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int32)


def pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


def extremes(dtype):
    limits = np.iinfo(dtype)
    small = [0, 1, 2, 7, limits.bits - 1, limits.bits, *([-1, -7] if limits.min else [])]
    return np.array([*small, limits.min, limits.max, limits.max // 2 + 1, limits.max // 3], dtype)


def present(names):
    """JAX gains primitives from release to release."""
    return [(name, getattr(lax, name)) for name in names.split() if hasattr(lax, name)]


def without_slope(function):
    return lambda *arrays: function(*map(lax.stop_gradient, arrays))


EDGES = np.array([np.nan, -np.inf, np.inf, -0.0, 0.0, -1, 1, -2.5, 0.5, 1.5, -3, 7.25], np.float32)
X, Y, SQUARE = floats(3, 4), floats(3, 4), floats(4, 4)
POSITIVE = SQUARE @ SQUARE.T + np.eye(4, dtype=np.float32)
INTEGERS = np.int8, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64

for name, function in present(
    "abs acos acosh acospi asin asinh asinpi atan atanh atanpi bessel_i0e bessel_i1e cbrt ceil cos "
    "cosh cospi digamma erf erf_inv erfc exp exp2 exp2m1 expm1 floor is_finite lgamma log log1p "
    "log2 log2p1 logistic neg one_minus_square round rsqrt sign sin sinh sinpi sqrt square tan "
    "tanh tanpi"
):
    add(name, function, np.tanh(X) + 2 * (name == "acosh"))
    add(name, without_slope(function), EDGES)
for name, function in present("add atan2 atan2pi div max min mul pow rem sub eq lt ge"):
    add(name, function, np.abs(X), Y)
    add(name, without_slope(function), *pairs(EDGES))
    add(name, without_slope(lambda x, f=function: [f(x, y) for y in EDGES]), EDGES)
    add(name, without_slope(lambda y, f=function: [f(x, y) for x in EDGES]), EDGES)
for name in "eq_to", "le_to", "lt_to":
    add(name, without_slope(getattr(lax, f"{name}_p").bind), *pairs(EDGES))
for name, function in present("fma fmuladd"):
    add(name, function, X, Y, X * Y)
for name, function in present("polynomial"):
    add(name, lambda x, y, f=function: f(x, [y, 2.0, x]), X, Y)
    add(name, lambda x, f=function: f(x, [1 / (n + 1) for n in range(12)]), np.tanh(X))
add("polygamma", lambda x: lax.polygamma(jnp.arange(4.0)[None], x), np.abs(X) + 0.1)
add("polygamma", lambda x: lax.polygamma(1.0, x), X)
add("zeta", lambda x: lax.zeta(np.abs(Y) + 1.5, x), np.abs(X) + 0.1)
add("igamma", lax.igamma, np.abs(X) + 0.1, np.abs(Y))
add("reduce_precision", lambda x: lax.reduce_precision(x, 3, 2), np.append(X * 9, EDGES))

for dtype in INTEGERS:
    values = extremes(dtype)
    for name, function in present(
        "add sub mul mulhi div rem max min lt ge shift_left shift_right_arithmetic "
        "shift_right_logical"
    ):
        add(name, function, *pairs(values))
        add(name, lambda x, f=function, ys=values: [f(x, y) for y in ys], values)
    for name, function in present("neg sign clz population_count bitwise_not cumsum cummax sort"):
        add(name, function, values)
    for name, function in present(
        "reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor"
    ):
        add(name, lambda x, f=function: f(x, (1,)), np.stack(pairs(values), 1))
    add("top_k", lambda x: lax.top_k(x, 5), np.tile(values, 2))
    add("argmax", lambda x: (lax.argmax(x, 0, np.int32), lax.argmin(x, 0, np.int32)), values)
    add("integer_pow", lambda x: x**3, values)
    add("convert", lambda x: [x.astype(to) for to in (*INTEGERS, np.float32, bool)], values)
    add(
        "convert",
        lambda x, to=dtype: x.astype(to),
        np.append(EDGES, np.float32([3e9, 1e19, -1e19])),
    )
    add("dynamic_slice", lambda x, i: [lax.dynamic_slice(x, (n,), (2,)) for n in i], X[0], values)
    if values.itemsize > 1:
        add("bitcast_convert_type", lambda x: lax.bitcast_convert_type(x, np.uint8), values)
    add("bitcast_convert_type", lambda x, to=dtype: x.view(to), np.arange(16, dtype=np.uint8) * 17)

for name, function in present("cumsum cumprod cummax cummin cumlogsumexp"):
    add(name, functools.partial(function, axis=1, reverse=True), X)
    add(name, without_slope(functools.partial(function, axis=1)), np.stack(pairs(EDGES), 1))
for name, function in present("reduce_max reduce_min reduce_sum reduce_prod"):
    add(name, without_slope(lambda x, f=function: f(x, (1,))), np.stack(pairs(EDGES), 1))
add("argmax", lambda x: (x.argmax(1), x.argmin(1)), np.stack(pairs(EDGES), 1))
add("sort", lambda x: (jnp.argsort(x), jnp.argsort(x, descending=True)), np.tile(EDGES, 2))
add("sort", lambda x: jnp.searchsorted(jnp.sort(x), x), EDGES)
add("top_k", lambda x: lax.top_k(x, 20)[1], np.tile(EDGES, 2))

INDICES = ints(2, -1, 7, 0, 2, -9)
for mode in "clip", "fill":
    add("gather", lambda x, i, m=mode: x.at[i].get(mode=m), X, INDICES)
    add("gather", lambda x, i, m=mode: x.at[i, i[::-1]].get(mode=m), X, INDICES)
    add("gather", lambda x, i, m=mode: jnp.take_along_axis(x, i.reshape(3, 2), 1, m), X, INDICES)
    for name in "set", "add", "subtract", "multiply", "min", "max":
        write = lambda x, i, y, m=mode, n=name: getattr(x.at[1:, i], n)(y, mode=m)
        add("scatter", write, X, INDICES, floats(2, 6))
        add("scatter", jax.vmap(write), floats(2, 3, 4), INDICES.reshape(2, 3), floats(2, 2, 3))
add("scatter", lambda x, i: x.at[i].apply(jnp.sin), X, INDICES)
add("gather", jax.vmap(lambda x, i: lax.dynamic_slice(x, (i,), (2,))), X, ints(1, 5, -1))
add("scatter", jax.vmap(lambda x, i: lax.dynamic_update_slice(x, x[:2], (i,))), X, ints(1, 5, -1))

POOLED = np.concatenate(
    [np.round(floats(3, 6)), EDGES.reshape(2, 6), np.full((2, 6), -np.inf, "f")]
)
for start, function in (-np.inf, lax.max), (np.inf, lax.min):
    pool = lambda x, s=start, f=function: lax.reduce_window(x, s, f, (2, 3), (1, 2), "SAME")
    add("select_and_scatter_add", pool, POOLED)
    add("select_and_gather_add", lambda x, t, f=pool: jax.jvp(f, (x,), (t,)), np.round(X), Y)

for name, function in present("stack"):
    add(name, lambda x, y, f=function: f([x, y], 1), X, Y)
for name, function in present("unstack"):
    add(name, lambda x, f=function: f(x, 1), X)
for name, function in present("tile"):
    add(name, lambda x, f=function: f(x, (2, 3)), X)
for name, function in present("stage optimization_barrier"):
    add(name, function, X)
add("split", lambda x: lax.split(x, (1, 0, 3), 1), X)
add("copy", jnp.copy, X)
add("name", lambda x: jax.ad_checkpoint.checkpoint_name(x, "x") * x, X)
add("remat2", jax.checkpoint(lambda x: jnp.sin(x) * x), X)
add("custom_jvp_call", lambda x: jax.nn.relu(x) + jax.nn.softplus(x), np.round(X))
add("empty2", lambda x: jnp.empty((3, 4)).at[:].set(x), X)

flipped = jax.custom_vjp(jnp.sin)
flipped.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (-g * jnp.cos(x),))
add("custom_vjp_call", flipped, X)

step = lambda carry, x: (jnp.tanh(carry @ SQUARE + x), carry * x)
add("scan", lambda c, xs: lax.scan(step, c, xs), X[0], Y)
add("scan", lambda c, xs: lax.scan(step, c, xs, reverse=True), X[0], floats(40, 4))
add("scan", lambda c, xs: lax.scan(step, c, xs[:0]), X[0], Y)
add("scan", lambda xs: lax.map(jnp.cumsum, xs), floats(70, 2))
add("scan", lambda x: lax.fori_loop(0, 50, lambda n, y: jnp.sin(y) + 0.01 * n, x), X)
halve = lambda x: lax.while_loop(lambda c: c[0].max() > 0.1, lambda c: (c[0] / 2, c[1] + 1), (x, 0))
add("while", halve, X)
add("while", jax.vmap(halve), X * ints(1, 9, 0)[:, None].astype("f"))
add("while", lambda x: jax.jvp(lambda y: halve(y)[0], (x,), (x * x,)), X)
for index in -1, 1, 2, 5:
    branches = [jnp.sin, lambda x: x, lambda x: x @ SQUARE]
    add("cond", lambda n, x, b=branches: lax.switch(n, b, x), np.int32(index), X)
add("cond", lambda x: lax.platform_dependent(x, tpu=jnp.cos, cpu=jnp.sin, default=jnp.tan), X)

linalg = lax.linalg
add("cholesky", linalg.cholesky, np.stack([POSITIVE, -POSITIVE]))
add("cholesky_update", linalg.cholesky_update, np.linalg.cholesky(POSITIVE).T, X[0])
add("custom_linear_solve", jnp.linalg.solve, SQUARE, X.T)
add("custom_linear_solve", lambda b: jax.scipy.sparse.linalg.cg(POSITIVE, b, tol=1e-7)[0], X[0])
add("lu", lambda x: (jnp.linalg.inv(x), jnp.linalg.slogdet(x)), floats(2, 4, 4))
add("lu_pivots_to_permutation", lambda p: linalg.lu_pivots_to_permutation(p, 5), ints(2, 4, 2))
add("eigh", without_slope(jnp.linalg.eigvalsh), np.stack([POSITIVE, POSITIVE * np.nan]))
add("svd", jnp.linalg.pinv, X)
add("householder_product", linalg.householder_product, X.T, Y[0, :3])
add(
    "symmetric_product",
    lambda a, c: linalg.symmetric_product(a, c, symmetrize_output=True),
    X.T,
    POSITIVE,
)
if hasattr(linalg, "ormqr"):
    add("ormqr", linalg.ormqr, X.T, Y[0, :3], SQUARE)
for name in "hessenberg", "schur", "tridiagonal":
    add(name, getattr(linalg, name), POSITIVE)

KEYS = np.array([[7, 0xFFFFFFFF], [0x80000001, 3]], np.uint32)
for draw in (
    lambda key: [jax.random.bits(key, (5,), dtype) for dtype in INTEGERS[3:]],
    lambda key: jax.random.split(jax.random.fold_in(jax.random.clone(key), 0xFFFFFFF0), (2, 3)),
    lambda key: jax.random.normal(key, (3, 4)),
    lambda key: jax.random.bernoulli(key, 0.3, (9,)),
    lambda key: jax.random.permutation(key, 9),
    lambda key: jax.random.poisson(key, jnp.array([2.0, 30.0])),
):
    add("random", lambda data, f=draw: jax.vmap(f)(jax.random.wrap_key_data(data)), KEYS)
for move in (
    lambda keys: lax.select(jnp.array([True, False]), keys, keys[::-1]),
    lambda keys: jnp.broadcast_to(keys, (3, 2)).T,
    lambda keys: keys.at[ints(1, 1, 0)].get(mode="clip"),
):
    add("keys", lambda data, f=move: f(jax.random.wrap_key_data(data)), KEYS)
add("random", lambda seed: jax.random.uniform(jax.random.key(seed), (3,)), np.int32(-5))
add("random", lambda seed: jax.random.uniform(jax.random.PRNGKey(seed), (3,)), np.int64(-(5 << 40)))

MESH = jax.sharding.Mesh(np.array(jax.devices("cpu")[:1]), ("i",))
ROWS = jax.sharding.PartitionSpec("i")
add(
    "sharding_constraint",
    lambda x: lax.with_sharding_constraint(x, jax.NamedSharding(MESH, ROWS)),
    X,
)
ONE = np.zeros(1, np.int32)
for name, function in {
    **{
        name: functools.partial(f, axis_name="i")
        for name, f in present("psum pmax pmin all_gather")
    },
    "all_to_all": lambda x: lax.all_to_all(x, "i", 0, 0, tiled=True),
    "ragged_all_to_all": lambda x: lax.ragged_all_to_all(x, x, ONE, ONE, ONE, ONE, axis_name="i"),
    "axis_index": lambda x: x + lax.axis_index("i"),
    "ppermute": lambda x: lax.ppermute(x, "i", [(0, 0)]),
}.items():
    add(name, jax.shard_map(function, mesh=MESH, in_specs=ROWS, out_specs=ROWS, check_vma=False), X)


def through_a_reference(x):
    reference = jax.new_ref(x)
    reference[0] = reference[1] * 2
    return reference[...]


add("swap", through_a_reference, X)
add("after_all", lambda x: (lax.after_all(lax.create_token()), x)[1], X)
