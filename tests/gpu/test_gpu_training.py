"""A steady loop never waits for the GPU, never copies through the host, and never grows."""

import contextlib
import copy
import os
import shutil
import subprocess
import sys
import time
import weakref
from pathlib import Path

import cupy
import jax
import pytest
import torch
from lanes import CALLS, LANES, pairs, stalled, stepper, wrap_linear

import crossgrad as cg
from support import MODES, assert_close, held, run_script

DEFAULT = pairs("torch jax jax.jit drjit", "torch jax drjit cupy")


def warm_step(source, target, mode="reverse", size=1024):
    step = stepper(source, mode, wrap_linear(source, target, lambda x: x + x + x))
    run = lambda: [source.launched(a) for a in step(source.full(size, 1), source.full(size, 2))]
    for _ in range(3):
        run()
    return run


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("source", "target"), CALLS, ids=str)
def test_a_step_returns_while_the_gpu_is_busy(source, target, mode):
    with source.scope(), target.scope():
        run = warm_step(source, target, mode)
        one, side = torch.ones(1, device="cuda"), LANES["torch.side"]
        with contextlib.ExitStack() as stack:
            with side.scope():
                passed = stack.enter_context(stalled())
                behind = cg.convert(one, source.name)
            if source.name == "torch":
                torch.cuda.current_stream().wait_event(passed)
            value, slope = run()
        assert_close([value, slope, behind], [[3] * 1024, [6] * 1024, [1]])


def labelled_step():
    @cg.wrap("torch", "jax")
    @jax.jit
    def loss(logits, labels):
        return jax.numpy.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).sum()

    weights = torch.randn(10, 32, device="cuda", requires_grad=True)
    labels = torch.arange(32, device="cuda") % 10
    step = lambda: loss(weights.T, labels).backward()
    for _ in range(3):
        step()
    return step


def test_labels_are_narrowed_while_the_gpu_is_busy():
    step = labelled_step()
    with stalled():
        step()


def test_a_compiled_model_step_matches_torch_and_never_waits():
    layers = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Tanh()
    model, x = torch.nn.Sequential(*layers).cuda(), torch.randn(16, 4, device="cuda")
    twin, net, batch = copy.deepcopy(model), cg.wrap_module(model, "jax"), cg.convert(x, "jax")

    @jax.jit
    def step(params, state, batch):
        def loss(params):
            out, advanced = net.apply(params, state, batch)
            return (out**2).mean(), advanced

        gradients, state = jax.grad(loss, has_aux=True)(params)
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients), state

    weights, optimizer = (net.params, net.state), torch.optim.SGD(twin.parameters(), 0.1)
    for turn in range(5):
        with stalled() if turn == 4 else contextlib.nullcontext():
            weights = step(*weights, batch)
        optimizer.zero_grad()
        (twin(x) ** 2).mean().backward()
        optimizer.step()
    net.write_back(*weights)
    assert_close(list(model.state_dict().values()), list(twin.state_dict().values()))


def test_buffers_of_each_type_reach_a_model_exactly():
    class Counters(torch.nn.Module):
        def forward(self, x):
            for buffer in self.buffers():
                buffer += 1
            return x

    model, starts = Counters(), {"int64": 2**30 + 1, "int32": 2**24 + 1, "uint8": 7, "bfloat16": 3}
    starts |= {"float32": 2**23 + 1, "float16": 0.5, "complex64": 1j}
    for dtype, start in starts.items():
        for n, shape in enumerate([(), (3, 2), (0,)]):
            buffer = torch.full(shape, start + n, dtype=getattr(torch, dtype), device="cuda")
            model.register_buffer(f"{dtype}_{n}", buffer)
    expected = {name: (buffer + 1).tolist() for name, buffer in model.named_buffers()}
    net = cg.wrap_module(model, "jax")
    _, state = net.apply(net.params, net.state, jax.numpy.ones(1))
    assert {name: value.tolist() for name, value in state.items()} == expected


def test_a_jax_array_can_be_donated_right_after_a_call():
    double = cg.wrap("jax", "torch")(lambda x: x + x)
    update = jax.jit(lambda x, y: x + y, donate_argnums=0)
    x = jax.numpy.ones(8)
    for _ in range(10):
        LANES["jax"].delay()
        x = update(x, double(x))
    assert_close(x, [3**10] * 8)


def test_a_step_copies_nothing_between_host_and_device():
    steps = [warm_step(*pair) for pair in DEFAULT if pair[0].name != "jax"] + [labelled_step()]
    x = jax.numpy.ones(1024)
    for target in ("torch", "drjit", "cupy"):
        for source in (LANES["jax"], LANES["jax.jit"]):
            step = stepper(source, "reverse", wrap_linear(source, LANES[target], lambda x: x + x))
            steps.append(lambda step=step: step(x, x))

    def copies(*steps):
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for step in steps:
                step()
            torch.cuda.synchronize()
        return [e.name for e in profile.events() if "HtoD" in e.name or "DtoH" in e.name]

    copies(*steps, *steps)
    assert copies(*steps) == []
    # The profiler does see a copy that torch did not make.
    assert len(copies(lambda: cg.convert(x, "numpy"))) == 1


def memory_in_use():
    torch.cuda.synchronize()
    return {
        **held(),
        "runtime": cg.stats()["cuda_allocated"],
        "torch": torch.cuda.memory_allocated(),
        "jax": jax.devices()[0].memory_stats()["bytes_in_use"],
        "cupy": cupy.get_default_memory_pool().used_bytes(),
    }


def settled_memory():
    for _ in range(2):
        memory_in_use()
        time.sleep(0.05)
    return memory_in_use()


@pytest.mark.parametrize(("source", "target"), DEFAULT, ids=str)
def test_memory_is_flat_over_2000_steps(source, target):
    run = warm_step(source, target, size=1 << 16)
    for _ in range(50):
        run()
    before = settled_memory()
    for _ in range(2000):
        run()
    after = settled_memory()
    assert {key: after[key] - before[key] for key in before if after[key] > before[key]} == {}


def test_a_host_that_runs_ahead_does_not_pile_up_memory():
    size, target = 8 << 20, LANES["cupy.side"]
    with target.scope():
        run = warm_step(LANES["torch"], target, size=size)
        start = settled_memory()["torch"]
        torch.cuda.reset_peak_memory_stats()
        with stalled():
            for _ in range(10):
                run()
    assert torch.cuda.max_memory_allocated() - start <= 3 * 4 * size


def test_a_deferred_release_needs_no_further_call():
    class Owner:
        def __init__(self, array):
            self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    lane, owner = LANES["torch.side"], Owner(cupy.ones(8))
    alive = weakref.ref(owner)
    with lane.scope(), stalled():
        cg.convert(owner, "torch")
        del owner
        time.sleep(0.05)
        assert alive() is not None
    deadline = time.monotonic() + 30
    while alive() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert alive() is None


def test_the_process_exits_cleanly_with_work_pending():
    script = """
        import sys
        sys.path.insert(0, sys.argv[1])
        import torch
        import crossgrad as cg
        from lanes import LANES, pairs, stepper, wrap_linear

        kept = []
        for source, target in pairs("torch.side jax.jit drjit", "torch jax drjit cupy"):
            step = stepper(source, "reverse", wrap_linear(source, target, lambda x: 3 * x))
            with source.scope():
                source.delay(20)
                kept.append(step(source.full(64, 1), source.full(64, 2)))
        large = torch.tensor([2**40], device="cuda")
        cg.convert(large * 0, "jax")
        LANES["torch"].delay(300)
        sys.stderr = sys.stdout
        cg.convert(large, "jax")
    """
    assert "jax_enable_x64" in run_script(script, Path(__file__).parent)


@pytest.mark.parametrize("script", ["short_run.py", "short_replay.py"])
def test_compute_sanitizer_finds_nothing(script):
    sanitizer = shutil.which("compute-sanitizer")
    if sanitizer is None:
        pytest.skip("compute-sanitizer is not on the path")
    folder = Path(__file__).parent
    options = ["--error-exitcode=9", "--report-api-errors=no", "--track-stream-ordered-races=all"]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(folder.parent), os.environ.get("PYTHONPATH", "")]),
        # Each tensor is then an allocation of its own, whose bounds and lifetime are checked.
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
    }
    if "replay" in script:
        # torch captures no graph without its pools.
        del environment["PYTORCH_NO_CUDA_MEMORY_CACHING"]
    command = [sanitizer, *options, sys.executable, folder / script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    report = [line for line in done.stdout.splitlines() if "[0x" not in line]
    assert done.returncode == 0, "\n".join([*report[:150], done.stderr[-3000:]])
    assert "ERROR SUMMARY: 0 errors" in done.stdout
