"""Warp bodies that overwrite arrays, leave them untracked, or take steps without an adjoint."""

import numpy as np
import pytest
import warp as wp

import crossgrad as cg
from support import DEVICE, FRAMEWORKS, JAX, TORCH, assert_close, assert_same, error_text, ramp

Floats = wp.array(dtype=float)
N = 3


@wp.struct
class Pair:
    before: Floats
    after: Floats


@wp.kernel
def sine(before: Floats, after: Floats):
    after[wp.tid()] = wp.sin(before[wp.tid()])


@wp.kernel
def product(a: Floats, b: Floats, out: Floats):
    i = wp.tid()
    out[i] = a[i] * b[i]


@wp.kernel
def add_sine(before: Floats, total: Floats):
    wp.atomic_add(total, wp.tid(), wp.sin(before[wp.tid()]))


@wp.func
def bend(values: Floats, i: int):
    values[i] = wp.sin(values[i])


@wp.func
def damp(values: Floats, i: int, rate: float):
    values[i] = values[i] * rate


@wp.kernel
def bend_in_a_function(values: Floats):
    bend(values, wp.tid())


@wp.kernel
def damp_in_a_function(values: Floats, rate: float):
    damp(values, wp.tid(), rate)


@wp.kernel
def bend_all(values: Floats):
    i = wp.tid()
    if values[i] > -9.0:
        values[i] = wp.sin(values[i])
    else:
        values[i] = wp.cos(values[i])


@wp.kernel
def sine_of_pair(pair: Pair):
    i = wp.tid()
    pair.after[i] = wp.sin(pair.before[i])


@wp.kernel
def next_row(rows: wp.array2d(dtype=float), t: int):
    i = wp.tid()
    rows[t + 1, i] = wp.sin(rows[t, i])


@wp.kernel
def by_way_of(x: Floats, middle: Floats, out: Floats):
    i = wp.tid()
    middle[i] = wp.sin(x[i])
    out[i] = wp.sin(middle[i])


@wp.kernel
def euler(x: Floats, v: Floats, dt: float):
    i = wp.tid()
    v[i] = v[i] * 0.5 + wp.sin(x[i]) * dt
    x[i] = x[i] + v[i] * v[i]


@wp.kernel
def bend_twice(values: Floats):
    i = wp.tid()
    for _ in range(2):
        values[i] = wp.sin(values[i])


@wp.kernel(enable_backward=False)
def forward_only(before: Floats, after: Floats):
    after[wp.tid()] = wp.sin(before[wp.tid()])


def launch(kernel, *arguments, **options):
    return wp.launch(kernel, N, inputs=list(arguments), **options)


def new(tracked=True):
    return wp.zeros(N, dtype=float, device=DEVICE, requires_grad=tracked)


def through(x, buffers):
    for after in buffers:
        launch(sine, x, after)
        x = after
    return x


def swapped(x):
    return through(x, [new(), new()] * 2)


def untracked(x):
    return through(x, [new(False), new(), new(False), new(False)])


def swapped_and_untracked(x):
    return through(x, [new(False), new(False)] * 2)


def in_place(x):
    for _ in range(4):
        launch(bend_all, x)
    return x


def scaled_in_a_function(x):
    for rate in 4.0, 0.25:
        x = through(x, [new(), new()])
        launch(damp_in_a_function, x, rate)
        launch(damp_in_a_function, x, 1 / rate)
    return x


def aliased(x):
    return through(x, [x] * 4)


def copied_back(x):
    state, scratch = new(False), new()
    state.assign(x)
    for _ in range(4):
        wp.copy(state, through(state, [scratch]))
    return state


def cleared_accumulator(x):
    total = new()
    for _ in range(4):
        total.zero_()
        launch(add_sine, x, total)
        x = wp.clone(total)
    return x


def swapped_in_a_struct(x):
    pair = Pair()
    pair.before, pair.after = x, new(False)
    for _ in range(4):
        launch(sine_of_pair, pair)
        pair.before, pair.after = pair.after, pair.before
    return pair.before


def rows_of_one_array(x):
    rows = wp.zeros((5, N), dtype=float)
    wp.copy(rows, x, count=N)
    for t in range(4):
        launch(next_row, rows, t)
    return rows[4]


def written_then_read(x):
    middle = new()
    for out in new(), new():
        launch(by_way_of, x, middle, out)
        x = out
    return x


def with_a_side_branch_without_adjoint(x):
    launch(forward_only, x, new())
    wp.utils.array_sum(x)
    x.numpy()
    return swapped(x)


def four_sines(source):
    return lambda x: source.sin(source.sin(source.sin(source.sin(x))))


def check(source, wrapped, native, *values):
    args = [source.array(v) for v in values or [ramp(N)]]
    (out, pullback), (expected, native_pullback) = (source.vjp(f, *args) for f in (wrapped, native))
    for _ in range(2):
        assert_close(pullback(source.seeds(out)), native_pullback(source.seeds(out)))
    assert_close(out, expected)


@pytest.mark.parametrize(
    "body",
    [
        swapped,
        untracked,
        swapped_and_untracked,
        in_place,
        scaled_in_a_function,
        aliased,
        copied_back,
        cleared_accumulator,
        swapped_in_a_struct,
        rows_of_one_array,
        written_then_read,
        with_a_side_branch_without_adjoint,
    ],
)
def test_four_steps_however_they_use_their_arrays(body):
    check(TORCH, cg.wrap("torch", "warp")(body), four_sines(TORCH))


def test_a_kernel_that_passes_old_values_on_and_reads_new_ones():
    def body(x, v):
        for _ in range(2):
            launch(euler, x, v, 0.25)
        return x, v

    def native(x, v):
        for _ in range(2):
            v = v * 0.5 + x.sin() * 0.25
            x = x + v * v
        return x, v

    check(TORCH, cg.wrap("torch", "warp")(body), native, ramp(N), ramp(N, start=-1))


@pytest.mark.parametrize("source", FRAMEWORKS, ids=str)
def test_buffers_that_every_call_reuses(source):
    buffers = [new(), new(False)]
    step = cg.wrap(source.name, "warp")(lambda x: through(x, buffers))
    check(source, source.compile(lambda x: step(step(x))), four_sines(source))
    assert_close(buffers[1].numpy(), four_sines(TORCH)(TORCH.array(ramp(N))))


def test_rows_of_a_batch_that_share_their_buffers():
    import jax

    buffers = [new(), new()] * 2
    body = cg.wrap("jax", "warp")(lambda x: wp.clone(through(x, buffers)))
    check(JAX, jax.vmap(body), four_sines(JAX), ramp(2, N))


@pytest.mark.parametrize("size", [N, 1 << 19])
@pytest.mark.parametrize(
    "overwrite",
    [
        lambda weight: weight.fill_(7.0),
        lambda weight: weight[1:].zero_(),
        lambda weight: weight.assign(np.zeros(len(weight), "float32")),
        lambda weight: launch(bend_all, weight, device=DEVICE),
    ],
    ids=["fill", "zero", "assign", "kernel"],
)
def test_a_captured_array_that_changes_before_the_backward_pass(overwrite, size):
    weight = wp.array(ramp(size), device=DEVICE)
    body = cg.wrap("torch", "warp")(lambda x: (launch(product, x, weight, out := new()), out)[1])
    _, pullback = TORCH.vjp(body, TORCH.array(ramp(N)))
    overwrite(weight)
    later = weight.numpy().copy()
    assert_close(pullback(TORCH.array([1, -2, 3])), [ramp(N) * [1, -2, 3]])
    assert_same(weight.numpy(), later)


def test_a_captured_array_that_another_library_changes():
    weight = TORCH.array(ramp(N))
    shared = wp.from_torch(weight)
    body = cg.wrap("torch", "warp")(lambda x: (launch(product, x, shared, out := new()), out)[1])
    _, pullback = TORCH.vjp(body, TORCH.array(ramp(N)))
    weight.zero_()
    assert_close([*pullback(TORCH.array([1, 1, 1])), weight], [ramp(N), np.zeros(N)])


def test_a_captured_array_that_another_library_changes_between_launches():
    weight = TORCH.array(ramp(N), "float32").cpu()
    shared = wp.from_torch(weight)

    @cg.wrap("torch", "warp")
    def body(x):
        for value in 2, 3:
            weight.fill_(value)
            launch(product, x, shared, x := wp.zeros_like(x, requires_grad=True))
        return x

    x = TORCH.array(ramp(N)).cpu()
    assert_close(TORCH.vjp(body, x)[1](x), [6 * ramp(N)])


def test_an_untracked_clone_stops_the_gradient():
    def body(x):
        launch(forward_only, wp.clone(x, requires_grad=False), constant := new())
        launch(product, x, constant, out := new())
        return out

    check(TORCH, cg.wrap("torch", "warp")(body), lambda x: x * x.detach().sin())


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x, y: launch(forward_only, x, y), "forward_only.*enable_backward"),
        (lambda x, y: launch(sine, x, y, record_tape=False), "sine.*record_tape"),
        (lambda x, y: launch(sine, x, y, record_cmd=True).launch(), "sine"),
        (lambda x, y: wp.utils.array_sum(x, out=y[:1]), "array_sum"),
        (lambda x, y: wp.utils.array_scan(x, y), "array_scan"),
        (lambda x, y: (wp.copy(y, x), launch(bend_twice, y)), "bend_twice.*values"),
        (lambda x, y: (wp.copy(y, x), launch(bend_in_a_function, y)), "bend_in_a_function"),
        (lambda x, y: launch(euler, y, new(), wp.utils.array_sum(x)), "euler.*array_sum"),
        (lambda x, y: y.assign(np.sin(x.numpy())), "through the host"),
    ],
)
def test_a_step_that_cannot_be_differentiated_is_named(step, message):
    @cg.wrap("torch", "warp")
    def simulate(x):
        step(x, y := new())
        return through(y, [new()])

    out = simulate(TORCH.array(ramp(N)).requires_grad_())
    with pytest.raises((RuntimeError, ValueError), match=f"simulate.*{message}"):
        out.sum().backward()


def test_a_step_without_adjoint_is_named_under_jit():
    body = cg.wrap("jax", "warp")(lambda x: (launch(forward_only, x, y := new()), y)[1])
    with pytest.raises(Exception, match="forward_only") as raised:
        JAX.numpy(JAX.compile(JAX.module.grad(lambda x: body(x).sum()))(JAX.array(ramp(N))))
    assert "enable_backward" in error_text(raised.value)


@pytest.mark.parametrize("source", [s for s in FRAMEWORKS if s.name != "drjit"], ids=str)
def test_shape_inference_leaves_nothing_in_captured_arrays(source):
    total, pair = new(False), Pair()
    pair.before, pair.after = wp.array(ramp(N), device=DEVICE), new(False)

    @cg.wrap(source.name, "warp")
    def body(x):
        launch(add_sine, x, total)
        launch(sine_of_pair, pair)
        pair.before, pair.after = pair.after, pair.before
        return x

    source.numpy(source.compile(lambda x: body(x) * 2)(source.array(ramp(N))))
    assert_close([total.numpy(), pair.before.numpy()], [np.sin(ramp(N))] * 2)
