"""Several renders through one scene, against each render alone in Mitsuba."""

import contextlib
import itertools

import drjit as dr
import numpy as np
import pytest

import crossgrad as cg
from support import DEVICE, DRJIT, FRAMEWORKS, JAX, MODES, TORCH, assert_same, ramp

mi = pytest.importorskip("mitsuba")
TEXTURE, VERTICES = "wall.bsdf.reflectance.data", "box.vertex_positions"
SOURCES = [source for source in FRAMEWORKS if source is not DRJIT]
TEXTURES, SIZES = ramp(2, 2, 2, 3, start=0.1, step=0.03), ramp(2, 1, start=0.9, step=0.4)


def load(**objects):
    mi.set_variant("llvm_ad_rgb" if DEVICE == "cpu" else "cuda_ad_rgb")
    sensor = {
        "type": "perspective",
        "to_world": mi.ScalarTransform4f().look_at([0, 0, 3], [0, 0, 0], [0, 1, 0]),
        "film": {"type": "hdrfilm", "width": 4, "height": 4, "rfilter": {"type": "box"}},
    }
    integrator = {"type": "prb", "max_depth": 2}
    light = {"type": "point", "position": [0.3, 0, 2]}
    return mi.load_dict({"type": "scene", "i": integrator, "light": light, "s": sensor, **objects})


class Studio:
    def __init__(self):
        load()
        texture = {"type": "bitmap", "data": mi.TensorXf(TEXTURES[0] / 2), "raw": True}
        self.scene = load(
            wall={"type": "rectangle", "bsdf": {"type": "diffuse", "reflectance": texture}},
            box={
                "type": "cube",
                "to_world": mi.ScalarTransform4f().rotate([1, 1, 0], 30).scale(0.3),
            },
        )
        self.params = mi.traverse(self.scene)
        self.vertices = self.params[VERTICES].numpy().copy()

    def render(self, texture, size):
        self.params[TEXTURE] = texture
        self.params[VERTICES] = mi.Float(self.vertices) * size.array
        self.params.update()
        return mi.render(self.scene, self.params, spp=2, seed=1)


@pytest.fixture(scope="module")
def studio():
    return Studio()


@pytest.fixture(scope="module")
def alone(studio):
    """The batch's images and derivatives, for the seeds that the drivers choose."""
    rows = [tuple(map(DRJIT.array, row)) for row in zip(TEXTURES, SIZES)]
    cotangents = DRJIT.seeds(DRJIT.array(np.zeros((2, 4, 4, 3), "float32"))).numpy()
    tangents = [t.numpy() for t in DRJIT.seeds((DRJIT.array(TEXTURES), DRJIT.array(SIZES)))]
    images, gradients, slopes = [], [], []
    for n, row in enumerate(rows):
        image, pullback = DRJIT.vjp(studio.render, *row)
        images.append(image.numpy())
        gradients.append([g.numpy() for g in pullback(DRJIT.array(cotangents[n]))])
        seeds = [DRJIT.array(tangent[n]) for tangent in tangents]
        slopes.append(DRJIT.jvp(studio.render, row, seeds)[1].numpy())
    reverse = [np.stack(each) for each in zip(*gradients)]
    assert all(np.abs(each).reshape(2, -1).max(1).min() > 1e-3 for each in reverse)
    return np.stack(images), {"reverse": reverse, "forward": [np.stack(slopes)]}


def assert_near(source, actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(source.numpy(got), wanted, rtol=1e-4, atol=1e-5)


def batched(source, render, way):
    if way == "loop":
        return lambda a, b: source.math.stack([render(a[n], b[n]) for n in range(2)])
    if source.name == "tf":
        return lambda a, b: source.module.vectorized_map(lambda row: render(*row), (a, b))
    return source.module.vmap(render)


# TF's forward accumulator cannot enter the loop that `vectorized_map` falls back to.
CASES = [
    case
    for case in itertools.product(SOURCES, ["loop", "vmap"], MODES)
    if (case[0].name, *case[1:]) != ("tf", "vmap", "forward")
]


@pytest.mark.parametrize(("source", "way", "mode"), CASES, ids=str)
def test_a_batch_of_renders(source, way, mode, studio, alone):
    batch = batched(source, cg.wrap(source.name, "drjit")(studio.render), way)

    def derivative(*args):
        if source is TORCH and mode == "forward":
            return source.module.func.jvp(batch, args, seeds)
        if mode == "forward":
            return source.jvp(batch, args, seeds)
        images, pullback = source.vjp(batch, *args)
        return images, pullback(cotangents)

    args = source.array(TEXTURES), source.array(SIZES)
    seeds, cotangents = source.seeds(args), source.seeds(source.array(alone[0]))
    images, found = (source.compile(derivative) if source is JAX else derivative)(*args)
    assert_near(source, [images], [alone[0]])
    assert_near(source, found if mode == "reverse" else [found], alone[1][mode])


def test_passes_repeat_and_leave_the_scene_as_the_user_set_it(studio, alone):
    batch = batched(TORCH, cg.wrap("torch", "drjit")(studio.render), "vmap")
    images, pullback = TORCH.vjp(batch, TORCH.array(TEXTURES), TORCH.array(SIZES))
    studio.params.update({TEXTURE: mi.TensorXf(TEXTURES[1] / 3)})
    for _ in range(3):
        assert_near(TORCH, pullback(TORCH.seeds(images)), alone[1]["reverse"])
    assert_same(studio.params[TEXTURE], TEXTURES[1] / 3)


def test_a_later_render_adds_nothing_to_the_call_that_set_a_parameter(studio, alone):
    @cg.wrap("torch", "drjit")
    def resize(size):
        studio.params.update({VERTICES: mi.Float(studio.vertices) * size.array})
        return mi.render(studio.scene, studio.params, spp=2, seed=1)

    texture, size = (TORCH.array(each[0]).requires_grad_() for each in (TEXTURES, SIZES))
    first = cg.wrap("torch", "drjit")(studio.render)(texture, size)
    resize(TORCH.array(SIZES[1]).requires_grad_()).sum().backward()
    first.backward(TORCH.seeds(TORCH.array(alone[0]))[0])
    assert_near(TORCH, [texture.grad, size.grad], [each[0] for each in alone[1]["reverse"]])


def test_a_stored_argument_does_not_follow_the_callers_array(studio):
    texture = TORCH.array(TEXTURES[1])
    cg.wrap("torch", "drjit")(lambda t: len(studio.params.update({TEXTURE: t})))(texture)
    texture.zero_()
    assert_same(studio.params[TEXTURE], TEXTURES[1])


def test_shape_inference_leaves_the_scene_alone(studio):
    before = studio.render(*map(DRJIT.array, (TEXTURES[0], SIZES[0]))).numpy()
    render = cg.wrap("jax", "drjit")(studio.render)
    JAX.module.eval_shape(lambda *a: render(*a), JAX.array(TEXTURES[1]), JAX.array(SIZES[1]))
    assert_same(studio.params[TEXTURE], TEXTURES[0])
    assert_near(DRJIT, [mi.render(studio.scene, spp=2, seed=1)], [before])


def test_an_operation_of_the_users_own_over_the_scene(studio, alone):
    class Render(dr.CustomOp):
        def eval(self, texture, gain):
            self.image = mi.render(studio.scene, spp=2, seed=1)
            return self.image * gain

        def backward(self):
            seed = mi.sample_tea_32(1, 1)[0]
            studio.scene.integrator().render_backward(
                studio.scene, None, self.grad_out(), 0, seed, 2
            )
            self.set_grad_in("gain", dr.sum((self.image * self.grad_out()).array))

    @cg.wrap("torch", "drjit")
    def render(texture, size):
        studio.render(texture, size)
        return dr.custom(Render, texture, gain=mi.Float(1) + 0 * size.array)

    images, pullback = TORCH.vjp(
        batched(TORCH, render, "loop"), *map(TORCH.array, (TEXTURES, SIZES))
    )
    assert_near(TORCH, pullback(TORCH.seeds(images)), alone[1]["reverse"])


@pytest.mark.parametrize("source", [TORCH, JAX], ids=str)
def test_a_torch_weight_inside_a_plugin(source, studio):
    weight = TORCH.array(0.5).requires_grad_()
    albedo = cg.wrap("drjit", "torch")(lambda cosine: weight * cosine)

    class Learned(mi.BSDF):
        def __init__(self, props):
            super().__init__(props)
            self.m_flags = mi.BSDFFlags.DiffuseReflection | mi.BSDFFlags.FrontSide
            self.m_components, self.tint = [self.m_flags], mi.Float(1)

        def eval(self, ctx, si, wo, active):
            return mi.Color3f(albedo(wo.z).array * self.tint)

        def pdf(self, ctx, si, wo, active):
            return mi.Float(0)

        def sample(self, ctx, si, first, second, active):
            return dr.zeros(mi.BSDFSample3f), mi.Color3f(0)

    mi.register_bsdf("learned", Learned)
    scene = load(wall={"type": "rectangle", "bsdf": {"type": "learned"}})

    @cg.wrap(source.name, "drjit")
    def render(exposure, tint):
        scene.shapes()[0].bsdf().tint = mi.Float(tint)
        # The same samples in both passes make the gradient exact.
        image = dr.custom(
            mi.util._RenderOp,
            scene,
            scene.sensors()[0],
            {},
            None,
            scene.integrator(),
            (1, 1),
            (2, 2),
        )
        return image * exposure

    flags = dr.JitFlag.SymbolicCalls, dr.JitFlag.SymbolicLoops, dr.JitFlag.SymbolicConditionals
    with contextlib.ExitStack() as stack:
        for flag in flags:
            stack.enter_context(dr.scoped_set_flag(flag, False))
        exposure = source.array([1])
        twice = lambda x: render(x, 1.0) + render(x, 3.0)
        if source is TORCH:
            image = twice(exposure.requires_grad_())
        else:
            image, pullback = source.vjp(twice, exposure)
    total = (source.numpy(image) * source.numpy(source.seeds(image))).sum()
    if source is TORCH:
        image.backward(source.seeds(image))
        assert_near(TORCH, [exposure.grad, weight.grad], [[total], total / 0.5])
    else:
        assert_near(source, pullback(source.seeds(image)), [[total]])
        assert weight.grad is None
