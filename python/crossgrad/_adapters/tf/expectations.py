"""What each of TensorFlow's private entry points must do. Each check gets a new thread."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf


@contextlib.contextmanager
def _eager() -> Iterator[None]:
    """Eager execution, even in a program that has turned it off."""
    with importlib.import_module("tensorflow.python.eager.context").eager_mode():
        yield


def is_eager_type(cls: type) -> bool:
    return issubclass(cls, tf.Tensor) and hasattr(cls, "numpy")


def sees_tapes(is_empty: Callable[[], bool]) -> bool:
    before = is_empty()
    with tf.GradientTape():
        return before and not is_empty()


def executes(bindings: Any, context: Callable[[], Any]) -> bool:
    """Whether operations look their executor up in `bindings`. Nothing is run."""
    original, thread = bindings.TFE_Py_FastPathExecute, threading.get_ident()

    def echo(*arguments: Any) -> Any:
        return arguments if threading.get_ident() == thread else original(*arguments)

    bindings.TFE_Py_FastPathExecute = echo
    try:
        with _eager():
            seen = tf.raw_ops.Neg(x=1.0)
    finally:
        bindings.TFE_Py_FastPathExecute = original
    slow_path = importlib.import_module("tensorflow.python.eager.execute").quick_execute
    functions = "has_function", "get_function_def", "add_function_def", "remove_function"
    return (
        isinstance(seen, tuple)
        and seen == (context(), "Neg", None, 1.0)
        and "TFE_Py_Execute" in slow_path.__code__.co_names
        and callable(bindings.TFE_Py_Execute)
        and all(hasattr(context(), name) for name in functions)
    )


def seeds_operations(context: Any) -> bool:
    scratch = object.__new__(type(context))
    scratch._context_handle = None
    scratch._set_global_seed(7)
    state, first = scratch._rng.getstate(), scratch._internal_operation_seed()
    scratch._rng.setstate(state)
    return bool(scratch._seed == 7 and scratch._internal_operation_seed() == first)


def keeps_generator(module: Any) -> bool:
    """Asking for the generator would create it."""
    getter = inspect.unwrap(module.get_global_generator)
    is_kept = isinstance(module.global_generator, tf.random.Generator | None)
    return is_kept and "global_generator" in getter.__code__.co_names


def converts_operations(registry: Any, wrap: Any, error: type) -> bool:
    with tf.Graph().as_default():
        x = tf.raw_ops.Placeholder(dtype=tf.float32, shape=[2])
        stacked, plain = wrap(x, True), wrap(x, False)
    is_wrapped = stacked.t is x and stacked.is_stacked and not plain.is_stacked
    return is_wrapped and callable(registry["Identity"]) and issubclass(error, Exception)


def calls_modules(call: Callable[..., Any]) -> bool:
    options = "version", "module", "Tout", "Sout", "platforms", "disabled_checks"
    return bool(inspect.signature(call).bind([], **dict.fromkeys(options)))


def sees_saving(is_saving: Callable[[], bool]) -> bool:
    """A real save would start TF."""
    save = importlib.import_module("tensorflow.python.saved_model.save")
    with save.save_context.save_context(None):
        inside = is_saving()
    return inside and not is_saving() and "save_context" in save._build_meta_graph.__code__.co_names


def prunes(prunable: type) -> bool:
    with tf.Graph().as_default():
        operation = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[]).op
    operation._set_attr("container", tf.compat.v1.AttrValue(s=b"other"))
    was_stateful, operation.__class__ = operation._is_stateful, prunable
    is_changed = operation.get_attr("container") == b"other"
    return bool(is_changed and was_stateful and not operation._is_stateful)


def records(
    gradient_types: Any,
    record: Any,
    is_stopped: Any,
    stop: Any,
    restart: Any,
    suspend: Any,
    resume: Any,
) -> bool:
    with _eager(), tf.device("CPU:0"):
        x, y, slope = tf.constant([2.0]), tf.constant([3.0]), tf.constant([5.0])
        with tf.GradientTape() as tape:
            tape.watch(x)
            is_seen = gradient_types([x]) > 0 and not gradient_types([y]) and not is_stopped()
            stop()
            is_seen = is_seen and is_stopped()
            restart()
            record("Probe", [y], [x], lambda seed: [slope], lambda *seeds: [slope])
        is_pulled = tape.gradient(y, x, x).numpy() == 5
        hidden: list[bool] = []

        def push(*_: Any) -> list[Any]:
            # An accumulator at work on a tangent hides operations from newer tapes.
            suspend()
            with tf.GradientTape() as inner:
                inner.watch(y)
                negated = tf.raw_ops.Neg(x=y)
            hidden.append(inner.gradient(negated, y, x) is None)
            resume()
            return [slope]

        with tf.autodiff.ForwardAccumulator(x, x) as accumulator:
            z = tf.constant([4.0])
            record("Probe", [z], [x], lambda seed: [slope], push)
            is_followed = gradient_types([x]) > 0
        is_pushed = accumulator.jvp(z).numpy() == 5
    return bool(is_seen and is_pulled and is_followed and is_pushed and hidden == [False])


def tapes(new: Any, add: Any, remove: Any, watch: Any, gradient: Any) -> bool:
    with _eager(), tf.device("CPU:0"):
        x, seed = tf.constant([2.0]), tf.constant([3.0])
        tape = new(True, False)
        watch(tape, x)
        remove(tape)
        unseen = tf.raw_ops.Neg(x=x)
        add(tape)
        seen = tf.raw_ops.Neg(x=x)
        remove(tape)
        (none,), (found,) = (gradient(tape, [y], [x], [seed], [x], "none") for y in (unseen, seen))
        return none is None and bool(found.numpy() == -3)


def sees_xla(enclosing: Callable[[], object]) -> bool:
    seen: list[bool] = []
    for compiles in False, True:
        ask = lambda: seen.append(enclosing() is not None)  # noqa: E731
        tf.function(ask, autograph=False, jit_compile=compiles).get_concrete_function()
    return seen == [False, True]


def describes(dtype_of: Callable[[Any], object]) -> bool:
    with _eager(), tf.device("CPU:0"):
        return bool(dtype_of(tf.Variable(0, dtype=tf.int64).handle) == tf.int64.as_datatype_enum)


def traces_functions(trace: Callable[..., Any]) -> bool:
    """Whether `tf.function` looks this name up as it traces. A real trace would start TF."""
    name = "tensorflow.python.eager.polymorphic_function.tracing_compilation"
    functions = filter(inspect.isfunction, vars(importlib.import_module(name)).values())
    return any(trace.__name__ in function.__code__.co_names for function in functions)


def asks_at_call_time(captures: Any) -> bool:
    """Whether a function takes a value from the closure that its graph's `captures` hold."""

    def ask() -> Any:
        return tf.constant(1)

    graph = tf.__internal__.FuncGraph("probe")
    graph.capture_call_time_value(ask, tf.TensorSpec((), tf.int32), key=ask)
    captures.fget(graph).by_ref_external[ask] = ask
    return list(graph.deferred_external_captures) == [ask]


def finds_callees(find: Callable[[Any, str], Any]) -> bool:
    inner = tf.function(lambda: tf.constant(1), autograph=False).get_concrete_function()
    outer = tf.function(lambda: inner(), autograph=False).get_concrete_function()
    return bool(find(outer.graph, inner.name.decode()) is inner.graph)
