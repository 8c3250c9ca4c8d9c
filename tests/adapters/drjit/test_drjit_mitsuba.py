"""Mitsuba's types, and its renderer inside a body."""

import concurrent.futures

import drjit as dr
import numpy as np
import pytest

import crossgrad as cg
from support import DEVICE, JAX, TORCH, assert_close, ramp

mi = pytest.importorskip("mitsuba")
VARIANT = "llvm_ad_rgb" if DEVICE == "cpu" else "cuda_ad_rgb"
KEY = "wall.bsdf.reflectance.data"
TEXTURE = ramp(2, 2, 3, start=0.1, step=0.05)


@pytest.fixture(scope="module")
def scene():
    mi.set_variant(VARIANT)
    texture = {"type": "bitmap", "data": mi.TensorXf(TEXTURE), "raw": True}
    return mi.load_dict(
        {
            "type": "scene",
            "integrator": {"type": "prb", "max_depth": 2},
            "light": {"type": "constant"},
            "wall": {"type": "rectangle", "bsdf": {"type": "diffuse", "reflectance": texture}},
            "sensor": {
                "type": "perspective",
                "to_world": mi.ScalarTransform4f().look_at([0, 0, 3], [0, 0, 0], [0, 1, 0]),
                "film": {"type": "hdrfilm", "width": 4, "height": 4, "rfilter": {"type": "box"}},
            },
        }
    )


@pytest.fixture(scope="module")
def render(scene):
    params = mi.traverse(scene)

    def render(texture):
        params[KEY] = texture
        params.update()
        return mi.render(scene, params, spp=4, seed=1, seed_grad=2)

    return render


@pytest.fixture(scope="module")
def native(render):
    texture = mi.TensorXf(TEXTURE)
    dr.enable_grad(texture)
    image = render(texture)
    dr.backward(image * mi.TensorXf(ramp(4, 4, 3)))
    assert np.all(texture.grad.numpy() > 0)
    return image.numpy(), texture.grad.numpy()


@pytest.mark.parametrize("source", [TORCH, JAX], ids=str)
def test_a_render_and_its_gradient_on_another_thread(source, render, native):
    wrapped = cg.wrap(source.name, "drjit")(render)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            image, pullback = source.vjp(wrapped, source.array(TEXTURE))
            (gradient,) = pool.submit(pullback, source.array(ramp(4, 4, 3))).result()
            assert_close([image, gradient], list(native))


def test_a_pass_sees_the_variant_of_its_call(scene):
    seen = []

    def rule(args, out, cotangent):
        seen.append(mi.variant())
        return (cotangent,)

    y = cg.wrap("torch", "drjit", vjp=rule)(lambda x: x)(TORCH.array([1, 2]).requires_grad_())
    with mi.scoped_set_variant("scalar_rgb"):
        y.sum().backward()
        assert mi.variant() == "scalar_rgb"
    assert seen == [VARIANT]


def test_mitsuba_s_arrays_structs_and_pointers(scene):
    origin = mi.Point3f(ramp(3, 2))
    dr.enable_grad(origin)
    shapes = scene.shapes_dr()

    @cg.wrap("drjit", "torch")
    def scaled(color, pointers):
        assert pointers is shapes
        return color * color

    dr.backward(scaled(origin, shapes))
    assert type(origin.grad) is mi.Point3f
    assert_close(origin.grad, 2 * ramp(3, 2))
