"""`jax.export` of fused torch bodies, at one size and at any."""

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fused_bodies import X, fuse, rounded
from test_fused_models import UNet

import crossgrad as cg
from support import assert_close, ramp, run_script

(BATCH,) = jax.export.symbolic_shape("batch")
ROWS = jax.ShapeDtypeStruct((BATCH, 4), "float32")
WITHOUT_TORCH = """
    import sys
    sys.modules["torch"] = sys.modules["crossgrad"] = None
    import jax, numpy as np
    program = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read()))
    x = np.array(eval(sys.argv[2]), "float32")
    value, pull = jax.vjp(program.call, x)
    print([value.tolist(), pull(x)[0].tolist()])
"""


def in_torch(body, x):
    """The value, and the gradient for a cotangent that is made of it."""
    x = torch.tensor(x, requires_grad=True)
    value = body(x)
    return value.detach(), torch.autograd.grad(value, x, value.detach().sin())[0]


def reloaded(function, *specs):
    exported = jax.export.export(jax.jit(function))(*specs)
    return jax.export.deserialize(exported.serialize(vjp_order=1)).call


def in_jax(function, x):
    value, pull = jax.vjp(function, x)
    return value, pull(jax.numpy.sin(value))[0]


def test_an_export_has_the_bodys_own_gradient_and_needs_no_torch(tmp_path):
    fused = jax.jit(fuse(lambda x: rounded(x).cumsum(1) * x))
    (tmp_path / "program").write_bytes(jax.export.export(fused)(ROWS).serialize(vjp_order=1))
    found = eval(run_script(WITHOUT_TORCH, tmp_path / "program", [X.tolist()] * 5))
    sums = X.round().cumsum()
    expected = [sums * X], [sums * X + (X * X)[::-1].cumsum()[::-1]]
    assert_close(np.array(found, "float32"), np.repeat(expected, 5, 1))


def written(x):
    y = x.new_zeros(x.shape[0], 6)
    y[:, 1:5] = x.sin()
    weights = torch.arange(12 * x.shape[0], device=x.device).cos()
    return torch.cat([y, y[-1:] * y]).flatten() * weights


OPEN_BODIES = {
    "mean": lambda x: (x - x.mean(0)).tanh() * x / x.shape[0] + x.softmax(0),
    "pairs": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None]).flatten(),
    "norm": lambda x: F.layer_norm(x.view(-1, 2, 2), (2, 2)).gather(1, x.view(-1, 2, 2).argsort(1)),
    "written": written,
    "variance": lambda x: x * torch.cat([x, x * x]).var(0) + x.var(0).nan_to_num().detach(),
}


@pytest.mark.parametrize("name", OPEN_BODIES)
def test_one_export_serves_every_batch_size(name):
    program = reloaded(fuse(OPEN_BODIES[name]), ROWS)
    for size in 1, 6:
        x = np.sin(ramp(size, 4, step=0.7))
        assert_close(in_jax(program, x), in_torch(OPEN_BODIES[name], x))


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_a_model_with_an_open_batch_size(training):
    torch.manual_seed(0)
    model = UNet().train(training)
    net = cg.wrap_module(model, "jax", route="fused")
    images = jax.ShapeDtypeStruct((BATCH, 3, 4, 4), "float32")
    x = np.random.default_rng(0).standard_normal((5, 3, 4, 4), "float32")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        program = reloaded(lambda x: net.apply(net.params, net.state, x)[0], images)
        assert_close(in_jax(program, x), in_torch(model, x))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda x: x * 2 if x.shape[0] > 100 else x, "holds only if batch > 100"),
        (lambda x: x * len(x), "holds only if"),
        (lambda x: x[:, :1].squeeze(), "axis of length 1"),
        (lambda x: x * (2 if x.shape[0] == 1 else 3), "axis of length 1"),
    ],
)
def test_a_body_that_depends_on_the_batch_size_is_refused(body, words):
    with pytest.raises(cg.FusionError, match=words):
        reloaded(fuse(body), ROWS)


def test_a_callback_cannot_be_exported():
    with pytest.raises(NotImplementedError, match='route="fused"'):
        jax.export.export(jax.jit(cg.wrap("jax", "torch")(torch.sin)))(X)


def test_a_second_process_finds_the_program_in_the_persistent_cache(tmp_path):
    script = """
        import sys, crossgrad as cg, jax, numpy as np, torch
        jax.config.update("jax_compilation_cache_dir", sys.argv[1])
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        fused = cg.wrap("jax", "torch", route="fused")(lambda x: x.sin() @ x)
        slope = jax.jit(jax.grad(fused))(np.ones(1, "float32"))
        print([sum(e.endswith("cache_misses") for e in events), round(float(slope[0]), 3)])
    """
    first, second = (eval(run_script(script, tmp_path)) for _ in range(2))
    assert first[0] > 0 and second == [0, 1.382]
