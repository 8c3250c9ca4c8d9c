"""Runs a body so that it leaves no trace in TensorFlow's variables and random streams."""

from __future__ import annotations

import contextlib
import gc
import inspect
import itertools
import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from ...._protocol import Array
from ...._runtime import footprint, recomputation
from ...._runtime.reach import Reach
from ...._runtime.restorers import restorer
from .. import private
from ..interception import Interceptor, intercepting
from .tracing import is_draw, note_draw

_READS = ("ReadVariableOp", "VarIsInitializedOp", b"ReadVariableOp", b"VarIsInitializedOp")
_TABLES = tf.lookup.experimental.MutableHashTable, tf.lookup.experimental.DenseHashTable
_DRAWS = re.compile("random|dropout")


def _may_draw(found: Reach) -> bool:
    """From a kernel, which counts its own draws, or from a Keras layer's seed variable."""
    objects = found.snapshot.objects
    if "training" in found.names and any(type(x).__name__ == "SeedGenerator" for x in objects):
        return True
    return any(x is tf for x in objects) and any(map(_DRAWS.search, found.names))


recomputation.HIDDEN_DRAWS.append(_may_draw)


def saver(value: Any) -> Callable[[], object] | None:
    """Undoes writes to a hash table. A ticket does without, since it is made on every step."""
    if not issubclass(type(value), _TABLES) or not footprint.is_taking_notes():
        return None

    def read() -> bytes:
        # A dense table exports its own memory, not a copy.
        with tf.init_scope():
            return pickle.dumps([part.numpy() for part in value.export()])

    def write(entries: bytes) -> None:
        footprint.note_write(id(handle := value.resource_handle))
        with tf.init_scope():
            keys, values = map(tf.constant, pickle.loads(entries))
            tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=keys, values=values)

    return restorer(read, write)


def random_state() -> tuple[object, tuple[int, ...] | None]:
    """The source of eager operations' seeds, and the global `tf.random.Generator`, where used."""
    seeds, generator = private.operation_seeds(), _global_generator()
    with contextlib.nullcontext() if tf.executing_eagerly() else tf.init_scope():
        words = None if generator is None else tuple(generator.state.numpy().tolist())
    return None if seeds is None else seeds.getstate(), words


def set_random_state(state: tuple[object, tuple[int, ...] | None]) -> None:
    seeds, generator = private.operation_seeds(), _global_generator()
    if seeds is not None and state[0] is not None:
        seeds.setstate(state[0])
    if generator is not None and state[1] is not None:
        with tf.init_scope():
            generator.reset(state[1])


def _global_generator() -> Any:
    # Asking for it in the public way would create it.
    return getattr(private.random_ops, "global_generator", None)


@contextlib.contextmanager
def journal(commit: bool) -> Iterator[None]:
    """Restores the variables that the block changed; with `commit`, only if it raises."""
    saved = _Journal(replays=not commit)
    if private.bindings is None:
        saved.save_every_variable()
        watching = tf.variable_creator_scope(saved.create)
    else:
        watching = intercepting(saved)
    try:
        with watching:
            yield
        if commit:
            saved.values.clear()
    finally:
        for handle, value in saved.values.values():
            with tf.init_scope():
                if private.bindings is None and _has_changed(handle, value):
                    footprint.note_write(id(handle))
                tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def _has_changed(handle: Array, saved: Array) -> bool:
    now = tf.raw_ops.ReadVariableOp(resource=handle, dtype=saved.dtype)
    return bool(saved.dtype.is_numeric and now.numpy().tobytes() != saved.numpy().tobytes())


class _Journal(Interceptor):
    """Saves each variable before its first use. That copies nothing, since TF copies on write."""

    def __init__(self, replays: bool) -> None:
        self.replays = replays
        self.values: dict[int, tuple[Array, Array]] = {}

    def operation(self, proceed: Callable[[], Any], kind: str, arguments: Sequence[Any]) -> Any:
        if is_draw(kind):
            note_draw()
        if self.replays and _is_seeded(arguments):
            return _on_fresh_kernel(kind, arguments)
        return self.function(proceed, kind, arguments)

    def function(self, proceed: Callable[[], Any], name: str | bytes, inputs: Sequence[Any]) -> Any:
        for handle in () if name in _READS else inputs:
            is_resource = isinstance(handle, tf.Tensor) and handle.dtype == tf.resource
            if is_resource and (dtype := private.variable_dtype(handle)):
                self.save(handle, dtype)
                if isinstance(name, str) and name.startswith(
                    ("Assign", "ResourceSc", "ResourceAp")
                ):
                    footprint.note_write(id(handle))
        return proceed()

    def save(self, handle: Array, dtype: Any) -> None:
        # A variable that the block creates is saved once it has its initial value.
        with contextlib.suppress(tf.errors.OpError):
            if id(handle) not in self.values and tf.raw_ops.VarIsInitializedOp(resource=handle):
                value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
                self.values[id(handle)] = handle, value

    def create(self, proceed: Callable[..., Any], **options: Any) -> Any:
        variable = proceed(**options)
        if tf.executing_eagerly():
            # A distributed variable has no handle of its own.
            with contextlib.suppress(AttributeError, ValueError):
                self.save(variable.handle, variable.dtype)
        return variable

    def save_every_variable(self) -> None:
        kinds = [tf.Variable]
        for kind in kinds:
            kinds.extend(type.__subclasses__(kind))
        # An instance refers to its class. A list of all objects would also hold the tuples that
        # other threads are building, which then fail.
        variables = [found for found in gc.get_referrers(*kinds) if type(found) in kinds]
        with tf.init_scope():
            for variable in variables:
                # Variables of finished traces, and deleted ones, cannot be read.
                with contextlib.suppress(Exception):
                    self.save(variable.handle, variable.dtype)


def _is_seeded(arguments: Sequence[Any]) -> bool:
    """Whether these inputs, then names and values of attributes, are a seeded random draw's."""
    return any(
        isinstance(name, str) and name in ("seed", "seed2") and value
        for name, value in itertools.pairwise(arguments)
    )


def _on_fresh_kernel(kind: str, arguments: Sequence[Any]) -> Any:
    """Runs a random operation in a graph of its own: a cached kernel counts its draws."""
    operation = getattr(tf.raw_ops, kind)
    count = next(n for n, item in enumerate(arguments) if isinstance(item, str))
    named = dict(zip(inspect.signature(operation).parameters, arguments[:count]))
    named.update(zip(arguments[count::2], arguments[count + 1 :: 2]))
    return tf.function(lambda: operation(**named), autograph=False).get_concrete_function()()
