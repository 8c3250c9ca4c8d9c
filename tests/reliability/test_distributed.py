"""Wrapped calls in several processes and on several devices. All peers are on loopback."""

import copy
import functools
import pickle
from pathlib import Path

import numpy as np
import pytest

import crossgrad as cg
from support import TORCH, assert_close, ramp, run_script

HERE = Path(__file__).parent
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "no_grpc_proxy": "127.0.0.1", "JAX_PLATFORMS": "cpu"}


def run_jobs(name, *args):
    run_script((HERE / name).read_text(), *args, timeout=280, env=LOOPBACK, folder=HERE)


def test_ddp_dtensors_fsdp_and_data_loader_workers(tmp_path):
    # The ranks meet through files, since torch's TCP store listens on every interface.
    options = "--nproc-per-node=2 --local-addr=127.0.0.1 --rdzv-backend=c10d"
    meeting = f"--rdzv-endpoint={tmp_path / 'agent'}", "--rdzv-conf=store_type=file"
    job = f"--log-dir={tmp_path}", HERE / "torch_jobs.py", tmp_path / "store"
    torchrun = "import runpy; runpy.run_module('torch.distributed.run', run_name='__main__')"
    env = {**LOOPBACK, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    run_script(torchrun, *options.split(), *meeting, *job, timeout=280, env=env)


def test_several_jax_devices_in_one_process_and_in_two():
    run_jobs("jax_jobs.py")


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("batch i", "one arrow"),
        ("batch ... -> batch", "may begin with"),
        ("(a b) -> a", "has the term"),
        ("batch i -> ", "can split nothing"),
        ("i i -> i", "can split nothing"),
        (("batch",), "must be a rule"),
    ],
)
def test_a_malformed_rule_is_refused_at_once(rule, message):
    with pytest.raises((ValueError, TypeError), match=message):
        cg.wrap("jax", "torch", sharding=rule)


def scaled(x, scale=3):
    return x * scale


def scaled_rule(args, out, seed):
    return 3 * seed, *[None] * (len(args) - 1)


@cg.wrap("torch", "numpy", vjp=scaled_rule)
def decorated(x):
    return 3 * x


class Scaler:
    def __init__(self):
        self.scale = 3

    def __call__(self, x):
        return x * self.scale

    @cg.wrap("torch", "jax")
    def method(self, x):
        return x * self.scale


WRAPPERS = {
    "decorated": lambda: decorated,
    "with options": lambda: cg.wrap(
        target="numpy", vjp=scaled_rule, out=cg.Spec((3,), "float32"), copy=True, sharding="i -> i"
    )(scaled),
    "partial": lambda: cg.wrap("torch", "jax")(functools.partial(scaled, scale=3)),
    "object": lambda: cg.wrap("torch", "jax")(Scaler()),
    "method": lambda: Scaler().method,
}


@pytest.mark.parametrize("duplicate", ["copy", "deepcopy", "pickle"])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_used_wrapper_can_be_duplicated(kind, duplicate):
    wrapped, x = WRAPPERS[kind](), TORCH.array(ramp(3))
    TORCH.grad(wrapped, x)
    twin = (
        pickle.loads(pickle.dumps(wrapped))
        if duplicate == "pickle"
        else getattr(copy, duplicate)(wrapped)
    )
    assert_close([twin(x), TORCH.grad(twin, x)], [3 * x, np.full(3, 3)])


def test_a_deep_copy_has_state_of_its_own():
    scaler, x = Scaler(), TORCH.array(ramp(3))
    originals = [cg.wrap("torch", "jax")(scaler), scaler.method]
    twins = copy.deepcopy(originals)
    scaler.scale = 5
    assert_close([fn(x) for fn in originals + twins], [5 * x, 5 * x, 3 * x, 3 * x])
