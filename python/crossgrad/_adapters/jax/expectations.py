"""What each of JAX's private entry points must do. Each check gets a new thread.

None runs a program, since the caller may be a handler that XLA is waiting for.
"""

from __future__ import annotations

import functools
import gc
import importlib
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive, jaxprs_in_params

_SCALAR = jax.ShapeDtypeStruct((), np.float32)
# A table of rules is refused only where JAX ignores it. Rules of another form fail loudly in use.
_HELPER_CHANGED = (ImportError, AttributeError, TypeError)


def _identity() -> Any:
    primitive = Primitive("crossgrad_probe")
    primitive.def_abstract_eval(lambda aval, **_: aval)
    return primitive


def _partial_eval() -> Any:
    return importlib.import_module("jax._src.interpreters.partial_eval")


def sees_traces(is_untraced: Callable[[], bool]) -> bool:
    inside = []
    jax.make_jaxpr(lambda: inside.append(is_untraced()))()
    return is_untraced() and inside == [False]


def weakens_keys(types: Any) -> bool:
    class Parameter:
        pass

    primitive, parameter = _identity(), Parameter()
    types.add(Parameter)
    try:
        jax.make_jaxpr(lambda x, key=parameter: primitive.bind(x, key=key))(_SCALAR)
    finally:
        types.discard(Parameter)
    left = weakref.ref(parameter)
    del parameter
    if left() is not None:
        gc.collect(1)
    return left() is None


def linearizes(rules: Any, generic: Callable[..., Any]) -> bool:
    primitive, used = _identity(), []

    def rule(*arguments: Any) -> Any:
        used.append(arguments[1])
        return generic(jax.lax.neg_p, *arguments)

    rules[primitive] = rule
    try:
        jax.make_jaxpr(lambda x: jax.linearize(primitive.bind, x)[0])(_SCALAR)
    finally:
        del rules[primitive]
    return [list(nonzero) for nonzero in used] == [[True]]


def prunes(rules: Any) -> bool:
    primitive = _identity()
    jaxpr = jax.make_jaxpr(primitive.bind)(_SCALAR).jaxpr
    rules[primitive] = lambda used, *context: ([True], context[-1])
    try:
        pruned, _ = _partial_eval().dce_jaxpr(jaxpr, [False])
    except _HELPER_CHANGED:
        return True
    finally:
        del rules[primitive]
    return len(pruned.eqns) == 1


def splits_checkpoints(rules: Any) -> bool:
    primitive = _identity()
    jaxpr = jax.make_jaxpr(primitive.bind)(_SCALAR).jaxpr
    rules[primitive] = lambda *context: (context[-1], None, [False], [False], [])
    try:
        split = _partial_eval().partial_eval_jaxpr_custom
        known, recomputed, *_ = split(jaxpr, [False], [True], False, True, lambda *_, **__: False)
    except _HELPER_CHANGED:
        return True
    finally:
        del rules[primitive]
    return len(known.eqns) == 1 and not recomputed.eqns


def custom_vjp_primitives() -> frozenset[Any]:
    """What stands for a `custom_vjp` in a linearization."""
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, seed: (seed,))
    traced = jax.make_jaxpr(lambda x: jax.linearize(same, x)[1](x))(_SCALAR)
    return frozenset(equation.primitive for equation in traced.jaxpr.eqns[-1:])


@functools.cache
def _cpu() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # `JAX_PLATFORMS` leaves it out.
        return importlib.import_module("jaxlib.xla_client").make_cpu_client().local_devices()[0]


def _aligned_values() -> Any:
    memory = np.arange(32, dtype=np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + 6].reshape(2, 3)


def imports_capsules(load: Callable[..., Any]) -> bool:
    values = _aligned_values()
    array = load(values.__dlpack__(), _cpu(), None)
    is_shared = array.unsafe_buffer_pointer() == values.ctypes.data
    return is_shared and np.array_equal(array, values) and array.dtype == values.dtype


def _sample() -> Any:
    return jax.device_put(_aligned_values(), _cpu())


def exports_capsules(export: Callable[..., Any]) -> bool:
    array = _sample()

    class Exporter:
        def __dlpack__(self, **_: object) -> Any:
            return export(array, None)

    view = np.from_dlpack(Exporter())
    return view.ctypes.data == array.unsafe_buffer_pointer() and np.array_equal(view, array)


def is_array_type(cls: Any) -> bool:
    array = _sample()
    return type(array) is cls and array._sharding._device == _cpu()


def rewraps(rewrap: Callable[..., Any]) -> bool:
    array = _sample()
    twin = rewrap(array, array.aval, array.sharding)
    return twin is not array and twin.unsafe_buffer_pointer() == array.unsafe_buffer_pointer()


def is_compiled_function(cls: Any) -> bool:
    donating = jax.jit(lambda x, y: x, donate_argnums=1)
    return type(donating) is cls and tuple(donating._jit_info.donate_argnums) == (1,)


def makes_clients(make: Callable[..., Any]) -> bool:
    """A client starts threads, so one is made only when it is needed."""
    return bool(inspect.signature(make).bind(asynchronous=False, num_devices=1))


def _refers_to(function: Any, name: str) -> bool:
    """Whether the function looks a name up as it runs, so that it would find a replacement."""
    codes = [inspect.unwrap(function).__code__]
    for code in codes:
        codes.extend(filter(inspect.iscode, code.co_consts))
    return any(name in code.co_names for code in codes)


def reads_remat_rules(rules: object, trace: Any) -> bool:
    process = trace.process_primitive
    return _refers_to(process, "rules") and process.__globals__["rules"] is rules


def is_called_with_arrays(region: Any) -> bool:
    return bool(inspect.signature(region.__call__).bind(None, 1.0, 2.0))


def hoists_from_scans() -> bool:
    """Whether differentiation moves an equation out of a `scan`, with a checkpoint or without."""
    primitive = _identity()

    def loop(x: Any, y: Any) -> Any:
        return jax.lax.scan(lambda z, _: (z * primitive.bind(y), None), x, length=2)[0]

    def is_outside(jaxpr: Any) -> bool:
        equations = [e for e in jaxpr.eqns if e.primitive is not jax.lax.scan_p]
        inner = (j for e in equations for j in jaxprs_in_params(e.params))
        return any(e.primitive is primitive for e in equations) or any(map(is_outside, inner))

    traces = (jax.make_jaxpr(jax.grad(f))(_SCALAR, _SCALAR) for f in (loop, jax.checkpoint(loop)))
    return any(is_outside(traced.jaxpr) for traced in traces)


def is_all_that_hoists(hoist: Any) -> bool:
    """Whether the rules of `scan` look up this function, and in a checkpoint one other."""
    others = filter(inspect.isfunction, vars(inspect.getmodule(hoist)).values())
    rule = _partial_eval().partial_eval_jaxpr_custom_rules[jax.lax.scan_p]
    original = getattr(rule, "args", [rule])[0]
    is_known = _refers_to(original, "pe") and _refers_to(original, "partial_eval_jaxpr_nounits")
    return is_known and any(_refers_to(other, hoist.__name__) for other in others)


def splits_jaxprs(split: Any) -> bool:
    product = jax.make_jaxpr(lambda x, y: (-x, jax.lax.sin(x) * y))(_SCALAR, _SCALAR)
    known, rest, unknown, residuals = split(product, [False, True], False)
    counts = len(known.out_avals), len(rest.in_avals), len(residuals)
    return list(unknown) == [False, True] and counts == (2, 2, 1)


def _prunes_again(forget: Callable[[], object], wrap: Callable[[Any], Any]) -> bool:
    """Whether JAX asks a primitive's rule a second time, once `forget` has been called."""
    primitive, asked, pe = _identity(), [], _partial_eval()

    def rule(*context: Any) -> Any:
        asked.append(True)
        return [True], context[-1]

    jaxpr = jax.make_jaxpr(wrap(lambda x: primitive.bind(x)))(_SCALAR).jaxpr
    pe.dce_rules[primitive] = rule
    try:
        pe.dce_jaxpr(jaxpr, [True])
        before = len(asked)
        forget()
        pe.dce_jaxpr(jaxpr, [True])
    finally:
        del pe.dce_rules[primitive]
    return len(asked) > before


def forgets_pruning(forget: Callable[[], object]) -> bool:
    return _prunes_again(forget, lambda function: function)


def forgets_pruned_jits(forget: Callable[[], object]) -> bool:
    return _prunes_again(lambda: (forget(), _partial_eval()._dce_jaxpr.cache_clear()), jax.jit)


def prunes_programs(prune: Any) -> bool:
    program, donated, kept = prune(jax.make_jaxpr(lambda x, _: -x)(1.0, 1.0), False, (True, False))
    return (len(program.in_avals), tuple(donated), set(kept)) == (1, (True,), {0})


def lists_partitioned_calls(primitives: Any) -> bool:
    importlib.import_module("jax.experimental.custom_partitioning")
    return "custom_partitioning" in {primitive.name for primitive in primitives}


def drops_dead_code(drop: Any) -> bool:
    closed = jax.make_jaxpr(lambda x, y: (jax.lax.sin(y), jax.lax.cos(x))[1])(1.0, 1.0)
    pruned, _ = drop(closed.jaxpr, [True], instantiate=True)
    return len(pruned.invars) == 2 and [e.primitive.name for e in pruned.eqns] == ["cos"]


def lowered_function(lowerings: Any, primitive: Any) -> Any:
    """What was given to `mlir.lower_fun` for a primitive, or `None`."""
    rule: Any = getattr(lowerings.get(primitive), "rule", None)
    if getattr(rule, "__qualname__", "").startswith("lower_fun."):
        return inspect.getclosurevars(rule).nonlocals["fun"]
    return None


def shows_lowered_functions(lowerings: Any) -> bool:
    function = lowered_function(lowerings, jax.lax.igamma_p)
    return len(jax.make_jaxpr(function)(*np.ones((2, 1), np.float32)).eqns) > 1


def drops_references(drop: Any) -> bool:
    closed = drop(jax.make_jaxpr(lambda x: jax.new_ref(x)[...])(_SCALAR))
    return not closed.effects and len(closed.out_avals) == 1


def draws(**params: Any) -> Callable[[Any], bool]:
    """The fusion check compares the numbers themselves."""

    def has_the_shape(draw: Any) -> bool:
        keyed = lambda x: draw(jax.random.key(0), x, **params)  # noqa: E731
        return bool(jax.eval_shape(keyed, np.ones(2, np.float32)).shape == (2,))

    return has_the_shape


def is_elementwise(function: Any) -> bool:
    return bool(jax.eval_shape(function, _SCALAR, _SCALAR).shape == ())
