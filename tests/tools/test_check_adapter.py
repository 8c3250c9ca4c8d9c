"""`check_adapter` passes sound adapters, and catches each kind of fault."""

import ctypes
import gc
import itertools
import re

import numpy as np
import pytest

import crossgrad as cg
from support import DEVICE, DRJIT, JAX, TORCH, ramp

NAMES = (f"toy{number}" for number in itertools.count())
ARGS = ramp(3, dtype="float64"), ramp(3, start=-1, dtype="float64")


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    gc.freeze()
    yield
    gc.unfreeze()


class Var:
    """An array that remembers its parents, and the function that gives each a gradient."""

    def __init__(self, data, parents=()):
        self.data, self.parents = np.asarray(data), parents

    def __mul__(self, other):
        parents = [(self, lambda seed: seed * other.data), (other, lambda seed: seed * self.data)]
        return type(self)(self.data * other.data, parents)

    def flip(self):
        return type(self)(self.data[::-1], [(self, lambda seed: seed[::-1])])

    def backward(self, seed, gradients):
        gradients[self] = gradients.get(self, 0) + seed
        for parent, rule in self.parents:
            parent.backward(rule(seed), gradients)


class ToyArrays(cg.Arrays):
    profile = cg.Profile(["int32", "float32", "float64"], layouts="forward")

    def __init__(self):
        self.var = type("Var", (Var,), {"__module__": next(NAMES)})

    def owns(self, cls):
        return cls is self.var

    def export(self, array, stream):
        return array.data

    def load(self, buffer, stream):
        return self.var(np.from_dlpack(buffer))

    def stack(self, rows):
        return self.var(np.stack([row.data for row in rows]))

    def unstack(self, array):
        return [self.var(row) for row in array.data]


class ToyRun(cg.Linearization):
    def __init__(self, inputs, outputs):
        self.inputs, self.outputs = inputs, outputs
        self.differentiable = [True] * len(outputs)

    def gradients(self):
        return {}

    def seeds(self, cotangents):
        return zip(self.outputs, cotangents)

    def vjp(self, cotangents, wrt):
        found = self.gradients()
        for output, seed in self.seeds(cotangents):
            if seed is not None:
                output.backward(seed.data, found)
        return [type(x)(found[x]) if x in found else None for x in self.inputs]


class ToyTarget(cg.Target):
    def __init__(self, run=ToyRun):
        self.run = run

    def linearize(self, body, inputs, active, collect):
        outputs = body(*inputs)
        return outputs, self.run(inputs, outputs)

    def clone(self, array):
        return type(array)(array.data.copy(), [(array, lambda seed: seed)])

    def differs(self, clone, original):
        return not np.array_equal(clone.data, original.data)

    def version(self, array):
        return array.data.tobytes()


class ToySource(cg.Source):
    def bind(self, op, arrays):
        (result,), node = op.run(arrays, [True])
        result.parents = [(arrays[0], lambda seed: node.vjp([type(result)(seed)])[0].data)]
        return [result]


def toy_vjp(fn, x, cotangent):
    found = {}
    fn(x).backward(cotangent.data, found)
    return type(x)(found[x]) if x in found else None


def check(*parts):
    """Registers the toy framework with some parts replaced, and checks it."""

    def pick(default):
        return next((part for part in parts if issubclass(part, default.__base__)), default)

    arrays = pick(ToyArrays)()
    name = arrays.var.__module__
    target = pick(ToyTarget)(pick(ToyRun))
    cg.register_adapter(cg.Adapter(name, (name,), arrays, target, pick(ToySource)()))
    return cg.check_adapter(
        name, lambda a, b: a * a * b.flip(), *ARGS, write=lambda x: x.data.fill(7), vjp=toy_vjp
    )


def test_a_sound_adapter_passes():
    outcomes = check()
    assert outcomes.pop("forward mode") == "skipped: the target has no forward mode"
    assert set(outcomes.values()) == {"passed"}


class ClaimsEverything(ToyArrays):
    def owns(self, cls):
        return True


class Narrows(ToyArrays):
    def load(self, buffer, stream):
        data = np.from_dlpack(buffer)
        return self.var(data.astype("float32") if data.dtype == "int32" else data)


class LosesRankZero(ToyArrays):
    def load(self, buffer, stream):
        return self.var(np.atleast_1d(np.from_dlpack(buffer)))


class IgnoresStrides(ToyArrays):
    def load(self, buffer, stream):
        return self.var(np.from_dlpack(buffer).ravel("K").reshape(buffer.shape))


class Copies(ToyArrays):
    def load(self, buffer, stream):
        return self.var(np.from_dlpack(buffer).copy())


class DropsTheOwner(ToyArrays):
    def load(self, buffer, stream):
        if buffer.shape != (64,):
            return super().load(buffer, stream)
        return self.var(np.ctypeslib.as_array((ctypes.c_float * 64).from_address(buffer.address)))


class Leaks(ToyArrays):
    def load(self, buffer, stream):
        self.kept = (buffer, getattr(self, "kept", None))
        return super().load(buffer, stream)


class DeniesWrites(ToyArrays):
    profile = cg.Profile(["float32", "float64"], layouts="forward", mutable=False)


class StacksOnTheLastAxis(ToyArrays):
    def stack(self, rows):
        return self.var(np.stack([row.data for row in rows], -1))


class HasNoVersions(ToyTarget):
    def version(self, array):
        return None


class MissesWrites(HasNoVersions):
    def differs(self, clone, original):
        return False


class RunsTwice(ToyTarget):
    def linearize(self, body, inputs, active, collect):
        body(*inputs)
        return super().linearize(body, inputs, active, collect)


class SwallowsErrors(ToyTarget):
    def call(self, body, inputs):
        try:
            return body(*inputs)
        except ZeroDivisionError:
            raise ValueError from None


class SlightlyOff(ToyRun):
    def vjp(self, cotangents, wrt):
        return [x and type(x)(x.data * 1.001) for x in super().vjp(cotangents, wrt)]


class Accumulates(ToyRun):
    def gradients(self):
        return self.__dict__.setdefault("kept", {})


class OverwritesSeeds(ToyRun):
    def seeds(self, cotangents):
        return dict(super().seeds(cotangents)).items()


class WritesToSeeds(ToyRun):
    def vjp(self, cotangents, wrt):
        found = super().vjp(cotangents, wrt)
        cotangents[0].data[...] = 0
        return found


class NoTangents(ToyRun):
    def jvp(self, tangents):
        return [None] * len(self.outputs)


class CutsTheGraph(cg.Source):
    pass


@pytest.mark.parametrize(
    ("fault", "title"),
    [
        (ClaimsEverything, "recognition"),
        (Narrows, "dtypes"),
        (LosesRankZero, "shapes"),
        (IgnoresStrides, "layouts"),
        (Copies, "sharing and lifetime: .*copies"),
        (DropsTheOwner, "sharing and lifetime: .*load does not keep"),
        (Leaks, "sharing and lifetime: .*never released"),
        (DeniesWrites, "writes"),
        (MissesWrites, "writes"),
        (HasNoVersions, "later writes"),
        (StacksOnTheLastAxis, "stacking"),
        (SwallowsErrors, "calls"),
        (RunsTwice, "reverse mode: .*2 times"),
        (SlightlyOff, "reverse mode"),
        (Accumulates, "reverse mode: .*pass 2"),
        (WritesToSeeds, "reverse mode: .*cotangent"),
        (OverwritesSeeds, "repeated and unused arrays"),
        (NoTangents, "forward mode"),
        (CutsTheGraph, "source"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_is_caught(fault, title):
    with pytest.raises(AssertionError, match=re.compile(f"^- {title}", re.MULTILINE)):
        check(fault)


def test_a_function_needs_its_arguments():
    with pytest.raises(TypeError, match="float32 or float64"):
        cg.check_adapter("torch", lambda x: x)


@pytest.mark.skipif(DEVICE != "cpu", reason="the check works on the host")
@pytest.mark.parametrize("driver", [TORCH, JAX, DRJIT], ids=str)
def test_the_built_in_adapters_pass(driver):
    outcomes = cg.check_adapter(
        driver.name,
        lambda a, b: driver.sin(a) * b * b[0],
        ramp(3),
        ramp(3, start=-1),
        write=None if driver is JAX else lambda x: x.__setitem__(1, 9),
        vjp=lambda fn, x, cotangent: driver.vjp(fn, x)[1](cotangent)[0],
    )
    assert outcomes["reverse mode"] == outcomes["forward mode"] == outcomes["source"] == "passed"
