"""Keeps a body that calls a `tf.function` from waiting for a thread that it blocks itself.

A graph runs a wrapped call on a thread of TF's inter-op pool, which every `tf.function` needs too.
The call that takes the pool's last thread therefore runs its functions on a pool of their own.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from ...._protocol import Array
from .. import private
from ..interception import Interceptor, intercepting

_blocked: list[None] = []
"""An entry for each thread that is inside a wrapped call of a graph."""

_serial = itertools.count()
_NO_EXECUTOR = "CROSSGRAD_NO_FREE_THREAD"


@contextlib.contextmanager
def spare_threads() -> Iterator[None]:
    if threading.get_ident() == threading.main_thread().ident:
        yield
        return
    _blocked.append(None)
    try:
        is_last = len(_blocked) >= _pool_size()
        with _off_the_pool() if is_last else contextlib.nullcontext():
            yield
    finally:
        _blocked.pop()


def _off_the_pool() -> contextlib.AbstractContextManager[object]:
    return _refusing_functions() if private.bindings is None else intercepting(_OwnPool())


@contextlib.contextmanager
def _refusing_functions() -> Iterator[None]:
    """Turns the endless wait into an error, by naming an executor that does not exist."""
    try:
        with tf.experimental.function_executor_type(_NO_EXECUTOR):
            yield
    except tf.errors.OpError as error:
        if _NO_EXECUTOR not in error.message:
            raise
        raise NotImplementedError(
            "crossgrad: wrapped calls occupy all of TensorFlow's threads, so this body's "
            "tf.function needs private entry points, which are missing or switched off. Raise "
            "tf.config.threading.set_inter_op_parallelism_threads."
        ) from None


@functools.cache
def _pool_size() -> int:
    configured = tf.config.threading.get_inter_op_parallelism_threads()
    if not configured and (setting := os.environ.get("TF_NUM_INTEROP_THREADS", "")).isdigit():
        configured = int(setting)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(configured or cores or 1)


class _OwnPool(Interceptor):
    def function(self, proceed: Callable[[], Any], name: str | bytes, inputs: Sequence[Any]) -> Any:
        if not private.context().has_function(name):
            return proceed()
        definition = private.context().get_function_def(name)
        if "_XlaMustCompile" in definition.attr and definition.attr["_XlaMustCompile"].b:
            return proceed()
        if _has_seeded_draws(definition):
            raise RuntimeError(
                "crossgrad: wrapped calls occupy all of TensorFlow's threads, and this body calls "
                "a tf.function with seeded random operations, which would repeat their draws on "
                "another thread pool. Raise tf.config.threading.set_inter_op_parallelism_threads."
            )
        return _call_on_own_pool(definition, list(inputs))


def _has_seeded_draws(definition: Any) -> bool:
    for node in definition.node_def:
        if any(name in node.attr and node.attr[name].i for name in ("seed", "seed2")):
            return True
        called = (f.name for value in node.attr.values() for f in (value.func, *value.list.func))
        if any(_has_seeded_draws(private.context().get_function_def(f)) for f in called if f):
            return True
    return False


def _call_on_own_pool(definition: Any, inputs: list[Array]) -> list[Array]:
    """Maps the function over a dataset of one element. Only datasets can have their own pool."""
    function = type(definition).FromString(definition.SerializeToString())
    signature = function.signature
    signature.name += f"_crossgrad_{next(_serial)}"
    # An element needs a component, even where the function takes or returns nothing.
    signature.input_arg.add(name="crossgrad_in", type=tf.bool.as_datatype_enum)
    signature.output_arg.add(name="crossgrad_out", type=tf.bool.as_datatype_enum)
    function.ret["crossgrad_out"] = "crossgrad_in"
    first, *rest = *inputs, tf.constant(True)
    types = [argument.type for argument in signature.output_arg]
    element = {"output_types": types, "output_shapes": [None] * len(types)}

    private.context().add_function_def(function)
    try:
        data = tf.raw_ops.TensorDataset(components=[first], output_shapes=[None])
        data = tf.raw_ops.MapDataset(
            input_dataset=data, other_arguments=rest, f=signature.name, **element
        )
        data = tf.raw_ops.PrivateThreadPoolDataset(input_dataset=data, num_threads=1, **element)
        return list(tf.raw_ops.DatasetToSingleElement(dataset=data, **element)[:-1])
    finally:
        private.context().remove_function(signature.name)
