"""PyTensor as a source, against the same mathematics in its own operations."""

import os
import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from pytensor.gradient import hessian, jacobian, pullback, pushforward
from pytensor.graph import clone_replace, vectorize_graph

import crossgrad as cg
from support import assert_close, error_text, held, ramp, run_function

X, W = ramp(3, dtype="float64"), ramp(3, start=1.1, step=-0.4, dtype="float64")
INTERPRETED = pytensor.compile.Mode("py", "fast_run")
wrap = cg.wrap("pytensor", "torch")


def curve(f, x, w):
    return f.sin(x * w) * (x * x).sum()


def wrapped(x, w):
    return wrap(curve)(torch, x, w)


def native(x, w):
    return curve(pt, x, w)


def compiled(inputs, outputs, mode=INTERPRETED):
    return pytensor.function(inputs, outputs, mode, on_unused_input="ignore")


def loss_and_gradient(fn, x, w):
    loss = fn(x, w) @ W
    return [loss, pt.grad(loss, x)]


def scanned(fn, x, w):
    steps = pytensor.scan(fn, outputs_info=x, non_sequences=w, n_steps=3, return_updates=False)
    return pt.grad(steps[-1] @ W, [x, w])


def vectorized(fn, x, w):
    rows = vectorize_graph(fn(x, w), {x: pt.stack([x, 2 * w])})
    return [rows, *pt.grad((rows @ W) @ X[:2], [x, w])]


GRAPHS = {
    "jacobian": lambda fn, x, w: jacobian(fn(x, w), [x, w]),
    "hessian": lambda fn, x, w: [hessian(fn(x, w) @ W, x)],
    "pushforward": lambda fn, x, w: [pushforward(fn(x, w), x, W, use_op_pushforward=True)],
    "scan": scanned,
    "vectorize": vectorized,
}


@pytest.mark.parametrize("graph", GRAPHS.values(), ids=GRAPHS)
def test_transforms(graph):
    x, w = pt.dvectors("x", "w")
    found, expected = (compiled([x, w], graph(fn, x, w))(X, W) for fn in (wrapped, native))
    assert_close(found, expected)


@pytest.mark.filterwarnings("ignore:Numba will use object mode")
@pytest.mark.parametrize("mode", [None, "FAST_COMPILE", pytensor.compile.Mode("py", None)])
def test_the_body_runs_once_a_step_on_each_backend(mode, quick_collections):
    runs = []
    counted = wrap(lambda x, w: runs.append(1) or curve(torch, x, w))
    x, w = pt.dvectors("x", "w")
    # No other operation, which Numba would have to compile.
    graph = lambda fn: [out := fn(x, w), pullback(out, x, w)]
    step, reference = compiled([x, w], graph(counted), mode), compiled([x, w], graph(native))
    before = held()["residuals"]
    for count in range(1, 5):
        assert_close(step(count * X, W), reference(count * X, W))
        assert len(runs) == count
    assert held()["residuals"] <= before + 1


def test_only_what_a_function_needs_is_tracked():
    seen = []
    watched = wrap(lambda x, w: seen.append((x.requires_grad, w.requires_grad)) or x * w)
    x, w = pt.dvectors("x", "w")
    loss, gradient = loss_and_gradient(watched, x, w)
    for output, tracked in (loss, (False, False)), (gradient, (True, False)):
        compiled([x, w], output)(X, W)
        assert seen[-1] == tracked


def test_a_rewritten_graph_can_be_differentiated():
    x, w = pt.dvectors("x", "w")
    expected = compiled([x, w], pt.grad(native(x, w) @ W, x))(X, W)
    graph = compiled([x, w], wrapped(x, w), INTERPRETED.excluding("inplace")).maker.fgraph
    gradient = pt.grad(graph.outputs[0] @ W, graph.inputs[0])
    for mode in INTERPRETED, pytensor.compile.Mode("py", None):
        assert_close(compiled(graph.inputs, gradient, mode)(X, W), expected)


def test_a_constant_that_becomes_a_variable_gets_its_gradient():
    constant, w = pt.constant(W), pt.tensor(shape=(3,), dtype="float64")
    gradients = [
        pt.grad(clone_replace(fn(X, constant), {constant: w}) @ X, w) for fn in (wrapped, native)
    ]
    assert_close(*compiled([w], gradients)(W))


def test_unknown_sizes_may_change():
    x = pt.dvector("x")
    doubled = wrap(lambda x: torch.cat([x, x * x]))(x)
    step = compiled([x], [doubled, pt.grad(doubled.sum(), x)])
    for values in X, X[:1], np.tile(X, 2):
        assert_close(step(values), [np.concatenate([values, values**2]), 1 + 2 * values])


def test_sizes_come_from_types_shared_values_and_other_arguments():
    matrix = ramp(2, 5, dtype="float64")
    project = wrap(lambda x: torch.tensor(matrix) @ x)
    assert project(pt.tensor(shape=(5,), dtype="float64")).type.shape == (2,)
    assert project(2 * pytensor.shared(np.ones(5))).type.shape == (None,)
    assert wrap(torch.mv)(matrix, pt.dvector()).type.ndim == 1
    with pytest.raises(RuntimeError) as caught:
        project(pt.dvector())
    assert "the shape of args[0]" in error_text(caught.value)
    declared = cg.wrap("pytensor", "torch", out=cg.Spec([2], "float64"))(project.__wrapped__)
    x = pt.dvector()
    assert_close(compiled([x], declared(x))(np.ones(5)), matrix.sum(1))


def test_a_result_whose_rank_changes_is_an_error():
    x = pt.dvector("x")
    with pytest.raises(ValueError, match="squeeze: result 0.*out="):
        compiled([x], wrap(torch.squeeze)(x))(X[:1])


def test_an_exception_of_a_step_keeps_its_type():
    def checked(x):
        if x[0] < 0:
            raise ArithmeticError("negative")
        return 2 * x

    x = pt.dvector("x")
    step = compiled([x], wrap(checked)(x))
    with pytest.raises(ArithmeticError, match="negative"):
        step(-X)
    assert_close(step(X), 2 * X)


def test_the_source_is_found_from_the_arguments():
    x = pt.dscalar("x")
    total = cg.wrap(target="torch")(lambda data, x: (data * x).sum())(X, x)
    assert_close(compiled([x], pt.grad(total, x))(2.0), X.sum())


def test_captured_weights_are_constants_with_their_present_values():
    weight, x = torch.nn.Parameter(torch.tensor(W)), pt.dvector("x")
    with pytest.warns(cg.ConstantWeightWarning):
        step = compiled([x], pt.grad(wrap(lambda x: x @ weight)(x), x))
    for factor in (1, 2):
        assert_close(step(X), factor * W)
        weight.data *= 2


def test_what_cannot_work_says_so():
    x, z = pt.dvector("x"), pt.zvector("z")
    with pytest.raises(NotImplementedError, match="sin: .*ordered=True"):
        cg.wrap("pytensor", "torch", ordered=True)(torch.sin)(x)
    with pytest.raises(NotImplementedError, match="abs: .*complex"):
        pt.grad(wrap(torch.abs)(z).sum(), z)
    with pytest.raises(TypeError, match=r"sin: args\[0\].*dense"):
        wrap(torch.sin)(pt.random.type.random_generator_type())
    with pytest.raises(TypeError, match="symbolic"):
        cg.convert(x, "torch")
    with pytest.raises(NotImplementedError, match="only be the source"):
        cg.wrap("torch", "pytensor")(lambda x: x)(torch.ones(2))


def run_here_and_in_a_child():
    x = pt.dvector("x")
    step = compiled([x], cg.wrap("pytensor", "numpy")(np.sin)(x))
    assert_close(pickle.loads(pickle.dumps(step))(X), np.sin(X))
    if os.fork() == 0:
        try:
            step(X)
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()


def test_a_forked_process_is_refused():
    assert "cores=1" in run_function(run_here_and_in_a_child)


def test_a_graph_of_another_process_does_not_load(monkeypatch):
    stored = pickle.dumps(wrapped(X, W))
    monkeypatch.setattr("crossgrad._adapters.pytensor.source.operations._operations", {})
    with pytest.raises(RuntimeError, match="curve: .*process that built it"):
        pickle.loads(stored)
