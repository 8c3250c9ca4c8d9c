"""Cases that crash or hang a faulty bridge. pytest then ends its worker, and names the case."""

import gc
import threading
from pathlib import Path

import pytest
from bodies import W, X, native_curve, scaling_rules, wrap, wrapped_curve
from cells import ALL_PAIRS, COMPILED_PAIRS, Limit, cells, directions, from_source, to_target

import crossgrad as cg
from support import (
    DRJIT,
    MODES,
    NUMPY,
    RULE_TARGETS,
    TF,
    TORCH,
    assert_close,
    error_text,
    ramp,
    run_script,
)
from support.dlpack import aligned

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
HERE = Path(__file__).parent
SECTION = "Dr.Jit as source"
FROM_DRJIT = from_source(DRJIT)


@directions(from_source(TORCH))
def test_misaligned_arguments_and_cotangents(source, target):
    wrapped = wrap(source, target, **scaling_rules(target, 3))(lambda x: 3 * x)
    base = TORCH.array(ramp(80))
    for offset in range(1, 16):
        view = base[offset : offset + 64]
        out, pullback = TORCH.vjp(wrapped, view)
        assert_close([out, pullback(view)], [3 * view, [3 * view]])


@directions(to_target(NUMPY))
def test_misaligned_results(source, target):
    wrapped = wrap(source, target)(lambda x: [aligned(ramp(64), offset) for offset in range(1, 16)])
    assert_close([out * 2 for out in wrapped(source.array(X))], [2 * ramp(64)] * 15)


@directions(from_source(TF) + to_target(TF))
def test_tf_strings_are_refused(source, target):
    text = TF.module.constant(["text"])

    @wrap(source, target)
    def wordy(x, tree):
        return {"text": text}

    with pytest.raises(Exception) as caught:
        wordy(source.array(X), {"text": text} if source is TF else None)
    assert all(word in error_text(caught.value) for word in ("wordy", '["text"]', "string"))
    with pytest.raises(TypeError, match="string"):
        cg.convert(text, "numpy")


def check_a_call_back(source, target):
    inner = wrapped_curve(target, source)
    rules = {}
    if target in RULE_TARGETS:

        def vjp(args, out, cotangent):
            pullback = source.vjp(native_curve(source), *cg.convert(args, source.name))[1]
            return cg.convert(pullback(cg.convert(cotangent, source.name)), target.name)

        rules = {"vjp": vjp}
    wrapped = wrap(source, target, **rules)(lambda x, w: inner(x, w))
    # With dynamic shapes, torch refuses the driver's `retain_graph=True`.
    static = {"dynamic": False} if source is TORCH else {}
    # Small programs run on the caller's thread, and larger ones on the source's thread pool.
    for size in (3, 30_000):
        primals = [source.array(ramp(size, step=step / size) / size**0.5) for step in (1, -1)]
        out, pullback = source.vjp(source.compile(lambda x, w: wrapped(x, w), **static), *primals)
        expected, native = source.vjp(native_curve(source), *primals)
        assert_close([out, pullback(primals[0])], [expected, native(primals[0])])


@cells("Compiled code", "A body that calls back into its source", COMPILED_PAIRS)
def test_a_body_that_calls_back_into_its_source(source, target):
    check_a_call_back(source, target)


def test_calls_back_into_the_source_on_one_core():
    script = """
        import os

        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        from cells import COMPILED_PAIRS, to_target
        from support import TORCH
        from test_hazards import check_a_call_back

        for source, target in to_target(TORCH, pairs=COMPILED_PAIRS):
            check_a_call_back(source, target)
            print(source)
    """
    assert "jax" in run_script(script, folder=HERE).split()


def homebound(target):
    home = threading.get_ident()

    def triple_at_home(x):
        if threading.get_ident() != home:
            raise RuntimeError("called on another thread")
        return 3 * x

    return triple_at_home


@directions(ALL_PAIRS)
def test_eager_bodies_run_on_the_calling_thread(source, target):
    wrapped = wrap(source, target, **scaling_rules(target, 3))(homebound(target))
    for mode in MODES:
        assert_close(source.derivative(mode, wrapped, source.array(X))[0], 3 * X)


@directions(to_target(NUMPY, pairs=COMPILED_PAIRS))
def test_a_compiled_bodys_refusal_of_its_thread_reaches_the_caller(source, target):
    wrapped, x = wrap(source, target)(homebound(target)), ramp(300, 300)
    try:
        out = source.numpy(source.compile(lambda x: wrapped(x @ x * 0 + x))(source.array(x)))
    except Exception as error:
        assert "called on another thread" in error_text(error)
    else:
        assert_close(out, 3 * x)


def loop(dr, fn, x, w, mode):
    def step(count, x):
        return count + 1, fn(DRJIT.types.TensorXf(x), w).array

    start = dr.zeros(DRJIT.types.UInt32, 3), x.array
    _, out = dr.while_loop(start, lambda count, x: count < 2, step, mode=mode, max_iterations=2)
    return DRJIT.types.TensorXf(out)


def conditional(dr, fn, x, w, mode):
    taken = lambda x: fn(DRJIT.types.TensorXf(x), w).array
    return DRJIT.types.TensorXf(
        dr.if_stmt((x.array,), x.array > 0.4, taken, lambda x: -x, mode=mode)
    )


def switch(dr, fn, x, w, mode):
    branches = [lambda x: fn(DRJIT.types.TensorXf(x), w).array, lambda x: -x]
    with dr.scoped_set_flag(dr.JitFlag.SymbolicCalls, mode == "symbolic"):
        return DRJIT.types.TensorXf(dr.switch(DRJIT.types.UInt32(0, 0, 0), branches, x.array))


CONTROL_FLOW = {"loops": loop, "conditionals": conditional, "calls": switch}
UNEVALUATED = Limit(
    "Symbolic and frozen code has no values to hand over. Use evaluated mode.",
    "curve_body.*evaluated",
    lambda **_: True,
)


def check_control_flow(source, target, construct, mode):
    def run(fn, mode):
        call = lambda x: construct(DRJIT.module, fn, x, DRJIT.array(W), mode)
        return DRJIT.derivative("reverse", call, DRJIT.array(X))

    assert_close(run(wrapped_curve(source, target), mode), run(native_curve(DRJIT), "evaluated"))


@cells(SECTION, "Evaluated loops, conditionals and calls", FROM_DRJIT, construct=CONTROL_FLOW)
def test_evaluated_control_flow(source, target, construct):
    check_control_flow(source, target, construct, "evaluated")


@cells(
    SECTION,
    "Symbolic loops, conditionals and calls",
    FROM_DRJIT,
    construct=CONTROL_FLOW,
    limits=[UNEVALUATED],
)
def test_symbolic_control_flow(source, target, construct):
    check_control_flow(source, target, construct, "symbolic")


@pytest.fixture
def no_collections():
    """Dr.Jit aborts if an array over borrowed memory is collected while it records."""
    gc.disable()
    yield
    gc.enable()


@cells(SECTION, "`dr.freeze`", FROM_DRJIT, limits=[UNEVALUATED])
def test_frozen_functions(source, target, no_collections):
    wrapped = wrapped_curve(source, target)
    frozen = DRJIT.module.freeze(lambda x, w: wrapped(x, w))
    for x in (X, 2 * X):
        assert_close(frozen(DRJIT.array(x), DRJIT.array(W)), native_curve(NUMPY)(x, W))


def test_an_exit_with_live_graphs():
    script = """
        import drjit
        import crossgrad as cg
        from bodies import W, X, wrap, wrapped_curve
        from cells import ALL_PAIRS
        from support import JAX, TORCH, ramp

        graphs = [f.vjp(wrapped_curve(f, g), f.array(X), f.array(W)) for f, g in ALL_PAIRS]
        echoes = [f.vjp(wrap(f, g)(lambda x: (x, x)), f.array(X)) for f, g in ALL_PAIRS]
        capsules = [cg.convert(f.array(X), "torch").__dlpack__() for f, _ in ALL_PAIRS]
        wrapped = wrapped_curve(JAX, TORCH)
        step, x = JAX.compile(lambda x: wrapped(x @ x, x)), JAX.array(ramp(600, 600))
        pending = [step(x) for _ in range(20)]
        print("exiting")
    """
    assert run_script(script, folder=HERE).endswith("exiting\n")
