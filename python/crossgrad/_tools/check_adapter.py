"""A conformance check for adapters. NumPy stands on the other side of every crossing."""

from __future__ import annotations

import gc
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .. import _core
from .._gradcheck import gradcheck
from .._modules.bridge import Bridge
from .._protocol import Adapter, Array, Arrays
from .._runtime import registry
from .._wrap import wrap

if TYPE_CHECKING:
    from types import ModuleType

_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_DTYPES = ("bool", *_INTEGERS, "float16", "float32", "float64", "complex64", "complex128")
# For central differences: the step, and the error allowed relative to the largest derivative.
_DIFFERENCES = {"float32": (1e-2, 1e-2), "float64": (1e-6, 1e-6)}
_RELEASE_SECONDS = 1.0


def check_adapter(
    name: str | ModuleType,
    function: Callable[..., Any] | None = None,
    *args: Any,
    write: Callable[[Array], object] | None = None,
    vjp: Callable[[Callable[[Array], Array], Array, Array], Array] | None = None,
    model: object = None,
) -> dict[str, str]:
    """Checks a registered adapter on the host, against NumPy.

    With `name` alone it checks recognition, dtypes, 0-d and empty shapes, layouts, sharing,
    lifetime, exceptions, stacking, and repeated and unused arrays.

    Args:
        name: The framework, as for `wrap`.
        function: A smooth function from the framework's arrays to one array. With it, the target's
            two modes are checked against central differences, and so is the adapter's `autodiff`.
        *args: Its arguments, as float32 or float64 NumPy arrays.
        write: Changes a float32 vector in place, if the framework can. With it, the caller's array
            must survive a body's write, in the first call or a later one.
        vjp: `vjp(fn, x, cotangent)` is the gradient of `fn` at `x` by the framework's own
            autodiff, with which to check the source.
        model: One of the framework's models that takes `args` and returns one array, with which to
            check its functional form.

    Returns:
        Each check's outcome: `"passed"`, or `"skipped"` and why.

    Raises:
        AssertionError: With every check that failed.

    Examples:
        >>> import crossgrad as cg, numpy as np
        >>> outcomes = cg.check_adapter("torch", lambda x: x * x.flip(0), np.array([1.0, -2.0]))
        >>> outcomes["reverse mode"], outcomes["writes"]
        ('passed', 'skipped: no write= was given')
    """
    checks = _Checks(registry.resolve(name, "adapter"), function, args, write, vjp, model)
    # Parts that an adapter need not have are not reported as skipped.
    absent = {"check_autodiff": checks.adapter.autodiff is None, "check_model": model is None}
    outcomes, errors = {}, {}
    for attribute in vars(_Checks):
        if attribute.startswith("check_") and not absent.get(attribute):
            title = attribute.removeprefix("check_").replace("_", " ")
            try:
                getattr(checks, attribute)()
                outcomes[title] = "passed"
            except _SkippedError as reason:
                outcomes[title] = f"skipped: {reason}"
            except Exception as error:
                errors[title] = error
    if errors:
        lines = [f"- {title}: {type(error).__name__}: {error}" for title, error in errors.items()]
        summary = f"The {checks.name} adapter failed {len(errors)} checks:"
        raise AssertionError("\n".join([summary, *lines])) from next(iter(errors.values()))
    return outcomes


class _SkippedError(Exception):
    pass


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


class _ProfileOnly(Arrays):
    """Takes whatever a profile allows, so that only the runtime can refuse."""

    def __init__(self, profile: _core.Profile) -> None:
        self.profile = profile

    def load(self, buffer: _core.Buffer, stream: int | None) -> Array:
        return buffer


class _Checks:
    def __init__(
        self,
        framework: _core.Framework,
        function: Callable[..., Any] | None,
        args: Sequence[Any],
        write: Callable[[Array], object] | None,
        vjp: Callable[..., Array] | None,
        model: object,
    ) -> None:
        import numpy

        self.np = numpy
        self.framework, self.host = framework, registry.resolve("numpy", "source")
        self.adapter, self.name = framework.adapter, framework.adapter.name
        self.function, self.write, self.source_vjp, self.model = function, write, vjp, model
        self.args = [numpy.array(arg) for arg in args]
        if function is not None and not (
            self.args and all(arg.dtype.name in _DIFFERENCES for arg in self.args)
        ):
            raise TypeError(
                "check_adapter: follow the function with its float32 or float64 arrays."
            )

    def check_recognition(self) -> None:
        array = self.load(self.ramp(3))
        _require(
            _core.framework_of(array) is self.framework,
            f"load gives a {type(array)}, which `modules` and `owns` do not claim",
        )
        claimed = [cls for cls in (object, str, list) if self.adapter.arrays.owns(cls)]
        _require(not claimed, f"owns claims {claimed}")

    def check_dtypes(self) -> None:
        arrays = self.adapter.arrays
        planner = _core.Framework(Adapter(self.name, (), _ProfileOnly(arrays.profile)))
        for dtype in _DTYPES:
            try:
                planner.zeros(_core.Spec((1,), dtype))
            except TypeError:
                continue
            values = (self.np.arange(6) * 21.25).astype(dtype)
            if not (arrays.disabled_64_bit() and values.real.itemsize == 8):
                self.same(self.load(values), values, dtype)

    def check_shapes(self) -> None:
        for shape in ((), (1,), (0,), (3, 0), (2, 3, 4)):
            self.same(self.load(self.ramp(*shape)), self.ramp(*shape), f"shape {shape}")

    def check_layouts(self) -> None:
        base = self.ramp(4, 6)
        views = {
            "transposed": base.T,
            "sliced": base[::2, 1::2],
            "reversed": base[::-1],
            "broadcast": self.np.broadcast_to(base[0], (3, 6)),
            "offset": base.ravel()[1:],
        }
        for kind, view in views.items():
            self.same(self.load(view), view, f"a {kind} array")

    def check_sharing_and_lifetime(self) -> None:
        values = self.ramp(64)
        address, alive = values.ctypes.data, weakref.ref(values)
        array = self.load(values)
        del values
        self.settle()
        exported = self.read(array)
        _require(exported.ctypes.data == address, "load or export copies")
        _require(alive() is not None, "load does not keep the buffer alive")
        del array
        self.settle()
        _require(alive() is not None, "export does not keep the memory alive")
        del exported
        deadline = time.monotonic() + _RELEASE_SECONDS
        while alive() is not None and time.monotonic() < deadline:
            self.settle()
            time.sleep(0.01)
        _require(alive() is None, "the buffer is never released")

    def check_calls(self) -> None:
        runs = []

        def body(tree: Any, *, fail: bool) -> Any:
            runs.append(fail)
            if fail:
                raise ZeroDivisionError
            return {"last": tree[-1], "first": tree[0]}

        call = self.wrapped(body).call
        try:
            call(([self.ramp(2)],), {"fail": True})
        except ZeroDivisionError:
            pass
        else:
            raise AssertionError("the body's exception is lost")
        out = call(([self.ramp(2), "text"],), {"fail": False})
        _require(runs == [True, False], f"two calls ran the body {len(runs)} times")
        _require(out["last"] == "text", "a string does not pass through")
        self.same(out["first"], self.ramp(2), "a returned argument")

    def check_writes(self) -> None:
        if (write := self.write) is None:
            raise _SkippedError("no write= was given")
        written = self.load(self.ramp(4))
        write(written)
        expected = self.read(written)
        _require((expected != self.ramp(4)).any(), "write= changes nothing")

        def body(array: Array) -> Array:
            write(array)
            return array

        call = self.wrapped(body).call
        for _ in range(3):
            values = self.ramp(4)
            self.same(call((values,), {}), expected, "the written array")
            self.same(values, self.ramp(4), "the caller's array, after the body's write,")

    def check_later_writes(self) -> None:
        if (write := self.write) is None:
            raise _SkippedError("no write= was given")

        # The runtime's own comparison covers only small arrays on the host.
        target, shared = self.adapter.target, self.load(self.ramp(4))
        if self.framework.mutable and not target.differs(target.clone(shared), shared):
            shared = target.protect(shared)
            before = target.version(shared)
            try:
                write(shared)
            except Exception as error:
                _require(target.refused_write(error), f"a protected array raises {error!r}")
            else:
                _require(target.version(shared) != before, "neither version nor protect shows one")

        writes = iter([False, True])

        def body(array: Array) -> None:
            if next(writes):
                write(array)

        call, values = self.wrapped(body).call, self.ramp(4)
        call((values,), {})
        try:
            call((values,), {})
        except Exception as error:
            told = " ".join([str(error), *getattr(error, "__notes__", ())])
            _require("copy=True" in told, f"a write in the second call raises {error!r}")
        else:
            self.same(values, self.ramp(4), "the caller's array, after a write in the second call,")

    def check_stacking(self) -> None:
        arrays = self.adapter.arrays
        if not registry.overrides(arrays, "stack"):
            raise _SkippedError("Arrays.stack is not defined, so vmap cannot loop")
        for values in (self.ramp(3), self.ramp(3, 2)):
            rows = arrays.unstack(self.load(values))
            _require(len(rows) == 3, f"unstack gives {len(rows)} of 3 rows")
            self.same(rows[1], values[1], "a row from unstack")
            self.same(arrays.stack(list(rows)[::-1]), values[::-1], "the result of stack")

    def check_repeated_and_unused_arrays(self) -> None:
        x = self.ramp(3)
        node = self.linearize(lambda x, y, z: (x, x, y), [x, x + 1, x + 2], [True] * 3)
        found = node.vjp([2 * x, 1 - x, None])
        self.close(found[0], 1 + x, 1e-6, "the gradient of an input returned twice")
        for gradient in found[1:]:
            self.close(gradient, 0 * x, 0, "the gradient of an unused input")

    def check_reverse_mode(self) -> None:
        jacobians, tolerance = self.jacobians()
        count = len(self.args)
        for active in {(True,) * count, tuple(index == count - 1 for index in range(count))}:
            node = self.linearize(self.function, self.args, active)
            out = self.value(self.args)
            seeds = [self.seed(out, phase) for phase in (1, 2)]
            passes = [node.vjp([seed]) for seed in seeds]
            for phase, (seed, gradients) in enumerate(zip(seeds, passes), start=1):
                self.same(seed, self.seed(out, phase), "the cotangent, after the pass,")
                for index in self.np.flatnonzero(active):
                    expected = (seed.ravel() @ jacobians[index]).reshape(self.args[index].shape)
                    what = f"the gradient of args[{index}] in pass {phase} of 2"
                    self.close(gradients[index], expected, tolerance, what)

    def check_forward_mode(self) -> None:
        jacobians, tolerance = self.jacobians()
        node = self.linearize(self.function, self.args, [True] * len(self.args))
        shape = self.value(self.args).shape
        for index, arg in enumerate(self.args):
            seeds = [self.seed(arg, 1) if other is arg else None for other in self.args]
            try:
                (tangent,) = node.jvp(seeds)
            except NotImplementedError:
                raise _SkippedError("the target has no forward mode") from None
            expected = (jacobians[index] @ self.seed(arg, 1).ravel()).reshape(shape)
            self.close(tangent, expected, tolerance, f"the tangent from args[{index}]")

    def check_source(self) -> None:
        if self.source_vjp is None:
            raise _SkippedError("no vjp= was given")
        matrix, seed = self.ramp(3, 2), self.seed(self.ramp(3), 1)
        rule = wrap(self.name, "numpy", vjp=lambda args, out, cotangent: (cotangent @ matrix,))
        found = self.source_vjp(
            rule(lambda x: matrix @ x), self.load(self.ramp(2)), self.load(seed)
        )
        self.close(found, seed @ matrix, 1e-6, "the gradient through a wrapped call")

    def check_autodiff(self) -> None:
        if self.function is None:
            raise _SkippedError("no function was given")
        lacking = []
        for mode in "forward", "reverse":
            try:
                gradcheck(self.function, *map(self.load, self.args), modes=[mode])
            except NotImplementedError:
                lacking.append(mode)
        if len(lacking) == 2:
            raise _SkippedError("it has neither mode")

    def check_model(self) -> None:
        bridge = Bridge(self.model, "numpy")
        _require(bridge.target == self.name, f"the model is taken for one of {bridge.target}")
        before = bridge.initial_weights()
        moved = {
            n: w * 0.5 + 0.25 if bridge.roles[n] == "trained" else w for n, w in before.items()
        }
        first, second = (bridge(weights, None, self.args, {})[0] for weights in (before, moved))
        _require((first != second).any(), "apply ignores the weights that it is given")
        for name, weight in bridge.initial_weights().items():
            self.same(weight, before[name], f'the model\'s "{name}", after apply,')
        written = Bridge(bridge.write_back(moved), "numpy", bridge.roles).initial_weights()
        bridge.write_back(before)
        for name, weight in written.items():
            self.same(weight, moved[name], f'the model\'s "{name}", after write_back,')

    def ramp(self, *shape: int) -> Any:
        """Distinct float32 values, in memory that is aligned for every framework."""
        values = self.np.arange(self.np.prod(shape, dtype=int), dtype="float32") / 4 + 1
        return _core.convert(self.np.reshape(values, shape), self.host, True)

    def seed(self, like: Any, phase: int) -> Any:
        values = self.np.cos(self.np.arange(like.size) * 1.7 + phase)
        return values.astype(like.dtype).reshape(like.shape)

    def load(self, values: Any) -> Array:
        return _core.convert(values, self.framework, None)

    def read(self, array: Array) -> Any:
        return _core.convert(array, self.host, None)

    def settle(self) -> None:
        gc.collect()
        _core.stats()

    def wrapped(self, body: Any) -> _core.Function:
        target = self.adapter.target
        return _core.Function(body, "the body", self.host, self.framework, target, None, None)

    def value(self, args: Sequence[Any]) -> Any:
        return self.np.array(self.wrapped(self.function).call(tuple(args), {}))

    def linearize(self, function: Any, args: Sequence[Any], active: Sequence[bool]) -> _core.Node:
        if not registry.overrides(self.adapter.target, "linearize"):
            raise _SkippedError("Target.linearize is not defined")
        runs: list[None] = []

        def body(*arrays: Array) -> Any:
            runs.append(None)
            return function(*arrays)

        op, arrays = self.wrapped(body).prepare(tuple(args), {})
        _, node = op.run(arrays, active)
        _require(len(runs) == 1, f"linearize ran the body {len(runs)} times")
        if node is None:
            raise AssertionError("no output is marked differentiable")
        return node

    def jacobians(self) -> tuple[list[Any], float]:
        """One matrix for each argument, from central differences, and their tolerance."""
        if self.function is None:
            raise _SkippedError("no function was given")
        step, tolerance = max(_DIFFERENCES[arg.dtype.name] for arg in self.args)

        def moved(index: int, entry: int, by: float) -> Any:
            args = [arg.copy() for arg in self.args]
            args[index].flat[entry] += by
            return self.value(args).astype("float64").ravel()

        def column(index: int, entry: int) -> Any:
            return (moved(index, entry, step) - moved(index, entry, -step)) / (2 * step)

        return [
            self.np.stack([column(index, entry) for entry in range(arg.size)], axis=1)
            for index, arg in enumerate(self.args)
        ], tolerance

    def same(self, array: Array, expected: Any, what: str) -> None:
        found, expected = self.read(array), self.np.asarray(expected)
        _require(
            found.dtype == expected.dtype and self.np.array_equal(found, expected),
            f"{what} comes back as {found!r}, not {expected!r}",
        )

    def close(self, array: Array | None, expected: Any, tolerance: float, what: str) -> None:
        found = 0 * expected if array is None else self.read(array)
        bound = tolerance * abs(expected).max()
        _require(
            found.shape == expected.shape and (abs(found - expected) <= bound).all(),
            f"{what} is {found!r}, not {expected!r}",
        )
