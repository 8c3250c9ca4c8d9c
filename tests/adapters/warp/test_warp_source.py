"""Warp as a source: wrapped calls among kernels on a `wp.Tape`."""

import concurrent.futures

import numpy as np
import pytest
import torch
import warp as wp

import crossgrad as cg
from support import JAX, TORCH, WARP, assert_close, ramp

X, SEED = ramp(3), ramp(3, start=1, step=-0.8)


@pytest.fixture(autouse=True)
def on_the_host():
    with wp.ScopedDevice("cpu"):
        yield


@wp.kernel
def flip_kernel(x: wp.array(dtype=float), out: wp.array(dtype=float)):
    i = wp.tid()
    out[i] = x[i] * x[x.shape[0] - 1 - i] + x[0]


@wp.struct
class Particles:
    points: wp.array(dtype=wp.vec3)
    kinds: wp.array(dtype=int)
    dt: float


@wp.kernel
def height_kernel(particles: Particles, total: wp.array(dtype=float)):
    wp.atomic_add(total, 0, particles.points[wp.tid()][2] * particles.dt)


def flip(x, requires_grad=True):
    out = wp.empty(len(x), dtype=float, requires_grad=requires_grad)
    wp.launch(flip_kernel, len(x), inputs=[x], outputs=[out])
    return out


def torch_flip(x):
    return x * x.flip(0) + x[0]


def torch_step(x):
    return (x.cumsum(0) * x).tanh()


step = cg.wrap("warp", "torch")(torch_step)


def tracked(values, dtype=float):
    return wp.array(values, dtype=dtype, requires_grad=True)


def slope(fn, x=X, seed=SEED):
    return TORCH.numpy(TORCH.vjp(fn, torch.tensor(x))[1](torch.tensor(seed))[0])


def test_calls_between_kernels_accumulate_and_are_zeroed():
    sine = cg.wrap("warp", "jax")(JAX.sin)
    x = tracked(X)
    with wp.Tape() as tape:
        out = flip(sine(step(flip(step(x)))))
    expected = slope(lambda x: torch_flip(torch_step(torch_flip(torch_step(x))).sin()))
    for passes in (1, 2):
        tape.backward(grads={out: wp.array(SEED)})
        assert_close(x.grad, passes * expected)
    tape.zero()
    assert_close(x.grad, np.zeros(3))
    tape.backward(grads={out: wp.array(SEED)})
    assert_close(x.grad, expected)


def test_a_scalar_result_is_a_loss_and_an_argument():
    total = cg.wrap("warp", "torch")(lambda x, y: (x * y).sum())
    square = cg.wrap("warp", "torch")(lambda s: s.reshape(s.shape[:0]) ** 2)
    x = tracked(X)
    with wp.Tape() as tape:
        loss = square(total(x, x))
    tape.backward(loss)
    assert_close(x.grad, 4 * (X @ X) * X)


@pytest.mark.parametrize(
    ("dtype", "shape"), [(wp.vec3, (2, 3)), (wp.mat22, (3, 2, 2)), (wp.quatd, (2, 4))]
)
def test_vectors_and_matrices(dtype, shape):
    values = ramp(*shape, dtype="float64" if dtype is wp.quatd else "float32")
    x, seed = tracked(values, dtype), 1 - values
    with wp.Tape() as tape:
        out = step(x).view(dtype)
    tape.backward(grads={out: wp.array(seed, dtype=dtype)})
    assert_close(x.grad, slope(torch_step, values, seed))


def test_structs():
    @cg.wrap("warp", "torch")
    def advance(particles):
        points = particles.points
        return particles._replace(points=points * points[:, :1] * particles.kinds[:, None])

    start, total = Particles(), tracked([0.0])
    start.points, start.dt = tracked(ramp(2, 3), wp.vec3), 0.5
    start.kinds = wp.array([2, 3], dtype=int)
    with wp.Tape() as tape:
        wp.launch(height_kernel, 2, inputs=[advance(start)], outputs=[total])
    tape.backward(total)
    (x0, _, z0), (x1, _, z1) = ramp(2, 3)
    assert_close(start.points.grad, np.array([[z0, 0, x0], [1.5 * z1, 0, 1.5 * x1]]))


def test_slices_and_empty_arrays():
    whole, empty = tracked(ramp(6)), wp.zeros(0, requires_grad=True)
    both = cg.wrap("warp", "torch")(lambda x, y: (torch_step(x), 2 * y))
    with wp.Tape() as tape:
        out, _ = both(whole[::2], empty)
    tape.backward(grads={out: wp.array(SEED)})
    assert_close(whole.grad, slope(lambda x: torch_step(x[::2]), ramp(6)))


def test_arguments_and_results_may_be_overwritten():
    # The second call would share its memory.
    for _ in range(2):
        x = tracked(X)
        with wp.Tape() as tape:
            out = step(x)
        x.fill_(7.0)
        out.fill_(7.0)
        tape.backward(grads={out: wp.array(SEED)})
        assert_close(x.grad, slope(torch_step))


def test_a_result_may_retain_its_gradient():
    with wp.Tape() as tape:
        middle = step(tracked(X))
        out = step(middle)
    middle.retain_grad = True
    tape.backward(grads={out: wp.array(SEED)})
    assert_close([middle.grad, out.grad], [slope(torch_step, middle.numpy()), np.zeros(3)])


def test_nothing_is_kept_outside_a_tape_or_without_a_gradient():
    nodes = cg.stats()["nodes"]
    results = [step(tracked(X))]
    with wp.Tape() as tape:
        results.append(step(wp.array(X)))
    assert_close(results, [torch_step(torch.tensor(X))] * 2)
    assert not any(result.requires_grad for result in results)
    assert not tape.launches
    assert cg.stats()["nodes"] <= nodes


@pytest.mark.filterwarnings("error::crossgrad.ConstantWeightWarning")
def test_a_captured_parameter_collects_its_gradient():
    weight = torch.nn.Parameter(torch.ones(3))
    with wp.Tape() as tape:
        out = cg.wrap("warp", "torch")(lambda x: x * weight)(wp.array(X))
    tape.backward(grads={out: wp.array(SEED)})
    assert_close(weight.grad, X * SEED)


def test_a_tracked_array_that_does_not_cross_is_reported():
    class Holder:
        gains = None

    holder = Holder()
    gains = holder.gains = tracked(X)
    read = cg.wrap("warp", "torch")(lambda x, holder: x * torch.tensor(holder.gains.numpy()))
    closure = cg.wrap("warp", "torch")(lambda x: x * torch.tensor(gains.numpy()))
    assert_close(read(gains, holder), X * X)
    with wp.Tape():
        with pytest.raises(TypeError, match='"gains".*would be lost'):
            read(gains, holder)
        with pytest.warns(cg.ConstantWeightWarning, match="warp tracks"):
            closure(gains)


def test_a_body_may_call_back_into_warp():
    inner = cg.wrap("torch", "warp")(flip)
    outer = cg.wrap("warp", "torch")(lambda x: torch_step(inner(x)))
    gradient = WARP.vjp(lambda x: flip(outer(x)), wp.array(X))[1](wp.array(SEED))[0]
    assert_close(gradient, slope(lambda x: torch_flip(torch_step(torch_flip(x)))))


@pytest.mark.parametrize("requires_grad", [True, False])
def test_a_warp_body_may_make_a_call(requires_grad):
    @cg.wrap("torch", "warp")
    def body(x):
        middle = flip(x, requires_grad)
        out = flip(step(middle), requires_grad)
        middle.zero_()
        return out

    for _ in range(2):
        assert_close(slope(body), slope(lambda x: torch_flip(torch_step(torch_flip(x)))))


def test_a_captured_parameter_collects_from_within_a_warp_body():
    weight = torch.nn.Parameter(torch.tensor(X))
    read = cg.wrap("warp", "torch")(lambda: 1 * weight)
    body = cg.wrap("jax", "warp")(lambda x: flip(flip(read(), False)))
    JAX.vjp(body, JAX.array(X))[1](JAX.array(SEED))
    assert_close(weight.grad, slope(lambda x: torch_flip(torch_flip(x))))


def test_a_call_stays_off_the_tape_of_another_threads_body():
    @cg.wrap("torch", "warp")
    def body(x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            assert not pool.submit(step, tracked(X)).result(60).requires_grad
        return flip(x)

    assert_close(slope(body), slope(torch_flip))


def test_a_rule_replaces_the_adjoints_of_warp_code():
    wrapped = cg.wrap("warp", "warp", vjp=lambda args, out, seed: (wp.clone(seed),))(flip)
    assert_close(WARP.vjp(wrapped, wp.array(X))[1](wp.array(SEED)), [SEED])
