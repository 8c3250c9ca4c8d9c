"""A `wp.struct` crosses as a container, and comes back as itself."""

import numpy as np
import pytest
import warp as wp

import crossgrad as cg
from support import DEVICE, FRAMEWORKS, JAX, TORCH, assert_close, ramp


@wp.struct
class Body:
    points: wp.array(dtype=wp.vec2)
    wind: wp.vec2


@wp.struct
class World:
    body: Body
    scale: wp.array(dtype=float)
    dt: float
    mass: wp.array(dtype=float)


@wp.kernel
def advance(before: World, after: World):
    i = wp.tid()
    point = before.body.points[i]
    moved = wp.cw_mul(point, point) * before.scale[0] + before.body.wind * before.dt
    after.body.points[i] = moved * before.mass[i]


def start(points, scale):
    world = World()
    world.body.points, world.body.wind = points.view(wp.vec2), wp.vec2(1.0, -2.0)
    world.scale, world.dt, world.mass = scale, 0.5, wp.ones(len(points))
    return world


def step(before):
    after = World()
    after.assign(before)
    after.body.points = wp.empty_like(before.body.points)
    wp.launch(advance, len(before.mass), inputs=[before], outputs=[after])
    return after


def two_steps(source):
    def native(points, scale):
        wind = source.array(np.tile([0.5, -1.0], (3, 1)), "float32")
        for _ in range(2):
            points = points * points * scale + wind
        return points

    return native


def arguments(source):
    return source.array(ramp(3, 2)), source.array([0.7])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("source", FRAMEWORKS, ids=str)
def test_a_nested_struct_carries_gradients_from_call_to_call(source, compiled):
    begin, proceed = map(cg.wrap(source.name, "warp"), (start, step))

    def chain(points, scale):
        return proceed(proceed(begin(points, scale))).body.points

    assert_close(
        source.derivative(
            "reverse", source.compile(chain) if compiled else chain, *arguments(source)
        ),
        source.derivative("reverse", two_steps(source), *arguments(source)),
    )


def test_a_struct_is_the_carry_of_a_scan_and_a_result_of_jit():
    import jax

    begin, proceed = map(cg.wrap("jax", "warp"), (start, step))

    def chain(points, scale):
        world = jax.jit(begin)(points, scale)
        assert (world.dt, list(world.body.wind)) == (0.5, [1, -2])
        return jax.lax.scan(lambda w, _: (proceed(w), None), world, length=2)[0].body.points

    assert_close(
        JAX.derivative("reverse", chain, *arguments(JAX)),
        JAX.derivative("reverse", two_steps(JAX), *arguments(JAX)),
    )


def test_a_field_can_be_replaced_between_calls():
    world = cg.wrap("torch", "warp")(start)(*arguments(TORCH))
    moved = cg.wrap("torch", "warp")(step)(world._replace(scale=TORCH.array([0])))
    assert_close(moved.body.points, np.tile([0.5, -1], (3, 1)))


def test_a_struct_of_warp_s_own_arrays_passes_untouched():
    with wp.ScopedDevice(DEVICE):
        world = start(wp.array(ramp(3, 2)), wp.ones(1))
    seen = []
    for source in "torch", None:
        cg.wrap(source, "warp")(lambda x, w: seen.append(w))(TORCH.array([1]), world)
    assert all(each is world for each in seen)


def test_a_struct_leaves_warp_as_an_argument_and_returns():
    with wp.ScopedDevice(DEVICE):
        world = start(wp.array(ramp(3, 2)), wp.ones(1))
    doubled = cg.wrap("warp", "torch")(lambda w: w._replace(scale=2 * w.scale))(world)
    assert type(doubled) is type(world)
    assert_close([doubled.scale.numpy(), doubled.body.points.numpy()], [np.array([2]), ramp(3, 2)])
