"""A framework that is added with public names alone gets all that a built-in one gets."""

import copy
import dataclasses
import itertools
import pickle

import jax
import numpy as np
import pytest
import torch

import crossgrad as cg
from support import assert_close, ramp, run_script

X, W, COTANGENT = ramp(2, 3, start=-0.5), ramp(3, 2, start=-0.3), ramp(2, 2, start=-0.2)


class Var:
    """An array with its parents, each with the functions that carry derivatives to and from it."""

    def __init__(self, data, parents=()):
        self.data, self.parents = np.asarray(data), parents
        self.shape, self.dtype = self.data.shape, self.data.dtype

    def __matmul__(self, other):
        a, b = self.data, other.data
        left = self, lambda seed: seed @ b.T, lambda tangent: tangent @ b
        right = other, lambda seed: a.T @ seed, lambda tangent: a @ tangent
        return type(self)(a @ b, [left, right])

    def tanh(self, error=0):
        slope = 1 - np.tanh(self.data) ** 2 + error
        return type(self)(np.tanh(self.data), [(self, slope.__mul__, slope.__mul__)])

    def gradient(self, wrt, seed):
        if self is wrt:
            return seed
        parts = (parent.gradient(wrt, pull(seed)) for parent, pull, _ in self.parents)
        return sum(parts, np.zeros_like(wrt.data))

    def tangent(self, given):
        if self in given:
            return given[self]
        parts = (push(parent.tangent(given)) for parent, _, push in self.parents)
        return sum(parts, np.zeros_like(self.data))


class Layer:
    """The framework's kind of model."""

    def __init__(self, w, calls):
        self.weights = {"w": w, "calls": calls}

    def __call__(self, x, training=False):
        self.weights["calls"] = type(x)(self.weights["calls"].data + training)
        return (x @ self.weights["w"]).tanh()


class VarArrays(cg.Arrays):
    profile = cg.Profile(["float32", "float64"], layouts="any", mutable=False)

    def __init__(self, var):
        self.var = var

    def owns(self, cls):
        return cls is self.var

    def export(self, array, stream):
        return array.data

    def load(self, buffer, stream):
        return self.var(np.from_dlpack(buffer))


class VarRun(cg.Linearization):
    def __init__(self, inputs, outputs):
        self.inputs, self.outputs, self.differentiable = inputs, outputs, [True] * len(outputs)

    def vjp(self, cotangents, wrt):
        seeded = [(y, seed.data) for y, seed in zip(self.outputs, cotangents) if seed is not None]
        parts = ([y.gradient(x, seed) for y, seed in seeded] for x in self.inputs)
        return [type(x)(sum(part, 0 * x.data)) for x, part in zip(self.inputs, parts)]

    def jvp(self, tangents):
        given = {x: seed.data for x, seed in zip(self.inputs, tangents) if seed is not None}
        return [type(y)(y.tangent(given)) for y in self.outputs]


class VarTarget(cg.Target):
    def linearize(self, body, inputs, active, collect):
        outputs = body(*inputs)
        return outputs, VarRun(inputs, outputs)


class VarSource(cg.Source):
    def bind(self, op, arrays):
        results, node = op.run(arrays, [True] * len(arrays))

        for j, y in enumerate(results if node else ()):
            y.parents = [
                (x, _rule(node.vjp, len(results), j, i, x), _rule(node.jvp, len(arrays), i, j, y))
                for i, x in enumerate(arrays)
            ]
        return results


def _rule(take, count, start, end, like):
    """Carries a seed from the place `start` of `count` to the place `end`."""

    def carry(seed):
        found = take([type(like)(seed) if n == start else None for n in range(count)])[end]
        return 0 * like.data if found is None else found.data

    return carry


class VarAutodiff(cg.Autodiff):
    def dtype(self, array):
        return array.dtype.name

    def read(self, array):
        return array.data

    def make(self, values, like):
        return type(like)(values.astype(like.dtype))

    def jvp(self, fn, inputs, tangents):
        return VarRun(inputs, fn(*inputs)).jvp(tangents)

    def vjp(self, fn, inputs, cotangents):
        return VarRun(inputs, fn(*inputs)).vjp(cotangents, None)


class LayerForm(cg.Functional):
    def __init__(self, module):
        self.module, self.name, self.roles = module, "Layer", {"w": "trained", "calls": "state"}

    def read(self):
        return dict(self.module.weights)

    def apply(self, weights, mode, args, kwargs):
        layer = Layer(**weights)
        return layer(*args, training=bool(mode), **kwargs), {"calls": layer.weights["calls"]}

    def write_back(self, weights):
        self.module.weights.update(weights)
        return self.module


class ForeignLayer(Layer):
    def __init__(self, bridge):
        self.bridge, self.weights = bridge, bridge.initial_weights()

    def __call__(self, *args, training=False, **kwargs):
        out, state = self.bridge(self.weights, training, args, kwargs)
        self.weights.update(state)
        return out


class VarModels(cg.Models):
    def __init__(self, var, form=LayerForm):
        self.var, self.form = var, form

    def functional(self, model):
        return self.form(model) if self.is_native(model) else None

    def is_native(self, model):
        return type(model) is Layer and type(model.weights["w"]) is self.var

    def present(self, bridge):
        return ForeignLayer(bridge)


_NAMES = (f"minigrad{number}" for number in itertools.count())


def register(autodiff=None, form=None, target=VarTarget):
    """Adds a new copy of the framework, and returns its name and its array type."""
    name = next(_NAMES)
    var = type("Var", (Var,), {"__module__": name})
    adapter = cg.Adapter(name, (name,), VarArrays(var), target(), VarSource(), autodiff)
    if form is not None:
        adapter = dataclasses.replace(adapter, models=VarModels(var, form))
    cg.register_adapter(adapter)
    return name, var


def native(w=W):
    """The result, and the gradient of `w`."""
    out, pullback = jax.vjp(lambda w: jax.numpy.tanh(X @ w), w)
    return out, pullback(COTANGENT)[0]


def torch_model():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2, bias=False), torch.nn.Tanh())
    model[0].weight.data = torch.tensor(W.T)
    return model


each_autodiff = pytest.mark.parametrize("autodiff", [None, VarAutodiff()], ids=["default", "own"])


@each_autodiff
def test_gradcheck_passes_right_derivatives(autodiff):
    name, var = register(autodiff)
    for fn in (lambda x, w: (x @ w).tanh()), cg.wrap(name, "torch")(lambda x, w: (x @ w).tanh()):
        report = cg.gradcheck(fn, var(X), var(W))
        assert (report.framework, report.modes) == (name, ("forward", "reverse"))
        assert list(report.resolution) == ["args[0]", "args[1]"]


@each_autodiff
@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_gradcheck_catches_a_wrong_derivative(autodiff, mode):
    _, var = register(autodiff)
    with pytest.raises(cg.GradcheckError, match=f"is wrong: {mode} mode gives"):
        cg.gradcheck(lambda x: x.tanh(error=0.1), var(X), modes=(mode,))


def test_gradcheck_says_what_the_second_order_needs():
    _, var = register()
    with pytest.raises(NotImplementedError, match="no crossgrad.Autodiff.*order=2"):
        cg.gradcheck(var.tanh, var(X), order=2)


def test_arrays_without_an_autodiff_stay_fixed_beside_others():
    _, var = register()
    report = cg.gradcheck(lambda x, w: x @ torch.tensor(w.data), torch.tensor(X), var(W))
    assert (report.framework, list(report.resolution)) == ("torch", ["args[0]"])


def test_torch_trains_its_model():
    _, var = register(form=LayerForm)
    model = Layer(var(W), var(np.zeros(1, "float32")))
    net = cg.wrap_module(model, "torch")
    out = net(torch.tensor(X))
    out.backward(torch.tensor(COTANGENT))
    assert_close((out, net.w.grad), native())
    torch.optim.SGD(net.parameters(), 0.5).step()
    assert net.write_back() is model
    assert_close([w.data for w in model.weights.values()], [W - 0.5 * native()[1], [1]])


def test_compiled_jax_trains_its_model():
    _, var = register(form=LayerForm)
    net = cg.wrap_module(Layer(var(W), var(np.zeros(1, "float32"))), "jax")

    def loss(params):
        out, state = net.apply(params, net.state, jax.numpy.array(X), training=True)
        return (out * COTANGENT).sum(), state

    gradients, state = jax.jit(jax.grad(loss, has_aux=True))(net.params)
    assert_close((gradients["w"], state["calls"]), (native()[1], [1]))


def test_it_trains_a_torch_model_as_one_of_its_own():
    name, var = register(form=LayerForm)
    own = Layer(var(W), var(np.zeros(1, "float32")))
    assert cg.wrap_module(own, name) is own
    net = copy.deepcopy(cg.wrap_module(torch_model(), name))
    net.bridge = pickle.loads(pickle.dumps(net.bridge))
    out, weight = net(var(X)), net.weights["0.weight"]
    gradient = out.gradient(weight, COTANGENT)
    assert_close((out.data, gradient.T), native())
    model = net.bridge.write_back({"0.weight": var(weight.data - gradient)})
    assert_close(model[0].weight.T, W - native()[1])


def test_without_models_it_trains_a_torch_model_as_a_tree():
    name, var = register()
    net = cg.wrap_module(torch_model(), name)
    out, _ = net.apply(net.params, net.state, var(X))
    assert_close((out.data, out.gradient(net.params["0.weight"], COTANGENT).T), native())
    out, _ = net.apply({"0.weight": 2 * W.T}, {}, var(X))
    assert_close(out.data, native(2 * W)[0])


class BySpecs(VarTarget):
    def infer(self, body, specs):
        """Traces the body, with NaN for the values that are not known."""
        outputs = body(*(Var(np.full(spec.shape, np.nan, spec.dtype)) for spec in specs))
        return [cg.Spec(output.shape, output.dtype) for output in outputs]


class ByCall(VarTarget):
    def infer_call(self, body, specs, device, known, active):
        return BySpecs().infer(body, specs)


@pytest.mark.parametrize("target", [BySpecs, ByCall])
def test_a_target_that_infers_shapes_is_not_run_on_made_up_data(target):
    name, var = register(target=target)

    @cg.wrap("jax", name)
    def fn(x):
        assert np.isnan(x.data).all() or (x.data == X).all()
        return (var(x.data) @ var(W)).tanh()

    assert_close(jax.jit(fn)(X), native()[0])


class Clipping(VarTarget):
    def infer_symbolic(self, body, inputs):
        ((rows, columns), _) = inputs.types[0]
        return [(f"min({rows}, 5000)", columns)]


@pytest.mark.usefixtures("fresh_dynamo")
def test_a_target_gives_its_shapes_in_terms_of_unknown_sizes():
    name, var = register(target=Clipping)
    fn, graphs = cg.wrap("torch", name)(lambda x: var(x.data[:5000])), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda x: 2 * fn(x), backend=backend, dynamic=True, fullgraph=True)
    for rows in 4, 6000:
        assert_close(compiled(torch.tensor(ramp(rows, 3))), 2 * ramp(rows, 3)[:5000])
    assert len(graphs) == 1


class Unseeded(VarAutodiff):
    def vjp(self, fn, inputs, cotangents):
        return super().vjp(fn, inputs, [type(y)(np.ones_like(y.data)) for y in cotangents])


class OwnWeights(LayerForm):
    def apply(self, weights, mode, args, kwargs):
        return super().apply(self.read(), mode, args, kwargs)


class InPlace(LayerForm):
    def apply(self, weights, mode, args, kwargs):
        self.write_back(weights)
        return super().apply(weights, mode, args, kwargs)


class Forgetful(LayerForm):
    def write_back(self, weights):
        return self.module


def check(autodiff, form):
    name, var = register(autodiff, form)
    model = Layer(var(W), var(np.zeros(1, "float32")))
    return cg.check_adapter(name, lambda x: (x @ var(W)).tanh(), X, model=model)


def test_check_adapter_passes_sound_parts():
    outcomes = check(VarAutodiff(), LayerForm)
    assert outcomes["autodiff"] == outcomes["model"] == "passed"


@pytest.mark.parametrize(
    ("autodiff", "form", "fault"),
    [
        (Unseeded(), LayerForm, "autodiff: GradcheckError"),
        (None, OwnWeights, "model: .*ignores the weights"),
        (None, InPlace, "model: .*after apply"),
        (None, Forgetful, "model: .*after write_back"),
    ],
)
def test_check_adapter_catches_faulty_parts(autodiff, form, fault):
    with pytest.raises(AssertionError, match=f"- {fault}"):
        check(autodiff, form)


def test_a_program_may_have_an_autograd_of_its_own():
    run_script(
        """
        import sys, types
        import crossgrad as cg, numpy as np

        sys.modules["autograd"] = types.ModuleType("autograd")

        class Cell:
            __module__ = "autograd"
            def __init__(self, data):
                self.data = data

        class Cells(cg.Arrays):
            profile = cg.Profile(["float64"], layouts="any", mutable=False)
            owns = staticmethod(lambda cls: cls is Cell)
            export = staticmethod(lambda array, stream: array.data)
            load = staticmethod(lambda buffer, stream: Cell(np.from_dlpack(buffer)))

        cell = Cell(np.array([1.0, 2.0]))
        assert cg.convert(cell, "numpy") is cell
        cg.register_adapter(cg.Adapter("autograd", ("autograd",), Cells()))
        assert cg.wrap("autograd", "numpy")(np.square)(cell).data.tolist() == [1.0, 4.0]
        """
    )
