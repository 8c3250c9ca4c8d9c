"""Every private entry point of TensorFlow that the adapter uses. Each may be `None`."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from ..._runtime.probes import essential, holds, on_first_use, probe, refusal, shared, together
from . import expectations as expect

_BINDINGS = "tensorflow.python.pywrap_tfe"

EagerTensor = essential("tensorflow", "__internal__.EagerTensor", expect.is_eager_type)
if EagerTensor is None:
    with tf.init_scope():
        EagerTensor = type(tf.constant(0))

# Nothing public tells when a trace begins, and so what the traced function assigns.
trace_function = essential(
    "tensorflow.python.framework", "func_graph.func_graph_from_py_func", expect.traces_functions
)
nothing_records = probe(_BINDINGS, "TFE_Py_TapeSetIsEmpty", expect.sees_tapes)

# Every eager operation and function call goes through one of these attributes of `bindings`.
EXECUTORS = ("TFE_Py_FastPathExecute", "TFE_Py_Execute")
bindings, context = together(
    "tensorflow.python", "pywrap_tfe eager.context.context", expect.executes
)
_knows_seeds = context is not None and holds(
    "tensorflow.python.eager.context.Context._rng", lambda: expect.seeds_operations(context())
)

random_ops = probe("tensorflow.python.ops", "stateful_random_ops", expect.keeps_generator)

vectorizers, vectorized, not_vectorized = together(
    "tensorflow.python.ops.parallel_for.pfor",
    "_pfor_converter_registry wrap ConversionNotImplementedError",
    expect.converts_operations,
)


def _recording() -> list[Any]:
    names = (
        "TFE_Py_TapeSetPossibleGradientTypes TFE_Py_TapeSetRecordOperation TFE_Py_TapeSetIsStopped "
        "TFE_Py_TapeSetStopOnThread TFE_Py_TapeSetRestartOnThread "
        "TFE_Py_ForwardAccumulatorPushState TFE_Py_ForwardAccumulatorPopState"
    )
    return together(_BINDINGS, names, expect.records)


def _taping() -> list[Any]:
    names = (
        "TFE_Py_TapeSetNew TFE_Py_TapeSetAdd TFE_Py_TapeSetRemove TFE_Py_TapeWatch "
        "TFE_Py_TapeGradient"
    )
    return together(_BINDINGS, names, expect.tapes)


def _xla_context() -> Any:
    # Without it, XLA itself refuses the operation that a plain graph gets.
    name = "__internal__.get_enclosing_xla_context"
    return essential("tensorflow", name, expect.sees_xla) or (lambda: None)


# A tensor or a function starts TF's runtime, on every device.
__getattr__ = on_first_use(
    globals(),
    xla_context=_xla_context,
    **shared("new_tape add_tape remove_tape watch tape_gradient", _taping),
    **shared(
        "gradient_types record_operation is_stopped stop_recording restart_recording "
        "suspend_accumulators resume_accumulators",
        _recording,
    ),
)

call_module = probe("tensorflow.compiler.tf2xla.python.xla", "call_module", expect.calls_modules)
is_saving = probe(
    "tensorflow.python.saved_model", "save_context.in_save_context", expect.sees_saving
)
XLA_FFI_API = ("libtensorflow_cc.so.2", "_ZN3xla3ffi12GetXlaFfiApiEv")
"""The library and the symbol of `xla::ffi::GetXlaFfiApi()`."""


def _described_dtype(handle: Any) -> Any:
    described = list(getattr(getattr(handle, "_handle_data", None), "shape_and_type", ()))
    return described[0].dtype if len(described) == 1 else None


@functools.cache
def _handles_are_described() -> bool:
    return holds("tensorflow.Tensor._handle_data", lambda: expect.describes(_described_dtype))


def variable_dtype(handle: Any) -> Any:
    """The dtype of the variable behind a resource handle, or `None` for another resource."""
    dtype = _described_dtype(handle)
    if dtype is None and not _handles_are_described():
        raise refusal("crossgrad: restoring a tf.Variable after an extra run", "_handle_data")
    return dtype


def operation_seeds() -> Any:
    """The `random.Random` that seeds eager random operations, once there is a global seed."""
    if not _knows_seeds or context()._seed is None:
        return None
    return context()._rng


call_time_values = essential(
    "tensorflow", "__internal__.FuncGraph.function_captures", expect.asks_at_call_time
)


def set_bytes_attribute(operation: Any, name: str, value: bytes) -> None:
    """Changes an attribute of an operation whose graph is still being built."""
    operation._set_attr(name, tf.compat.v1.AttrValue(s=value))


class _Prunable(tf.Operation):
    __slots__ = ()
    _is_stateful = False


CAN_PRUNE = (
    probe("tensorflow", "Operation._is_stateful", lambda _: expect.prunes(_Prunable)) is not None
)


def make_prunable(operation: Any) -> None:
    """Keeps `tf.function` from running a stateful operation whose results nothing reads."""
    if CAN_PRUNE:
        operation.__class__ = _Prunable


def _called_graph(graph: Any, name: str) -> Any:
    return graph._get_function(name).graph


@functools.cache
def _knows_called_graphs() -> bool:
    found = probe(
        "tensorflow", "Graph._get_function", lambda _: expect.finds_callees(_called_graph)
    )
    return found is not None


def called_graph(graph: Any, name: str) -> Any:
    """The graph of a function that `graph` calls, whose operations know their lines; or `None`."""
    return _called_graph(graph, name) if _knows_called_graphs() else None
