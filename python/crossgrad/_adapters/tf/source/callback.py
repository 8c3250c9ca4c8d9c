"""Runs a site from a graph that XLA does not compile, and prepares the thread for any site."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import tensorflow as tf

from ...._core import Spec
from ...._protocol import Array
from ..tapes import Unpaused
from .recording import while_graph_lives
from .results import Result
from .threads import spare_threads

if TYPE_CHECKING:
    from ...._core import Site


def emit(
    site: Site, name: str, operands: list[Array], results: Sequence[Result], stateless: bool
) -> list[Array]:
    """One operation that runs `site` on the graph's own tensors, wherever they are placed.

    A `stateless` one is dropped if nothing reads it, but TF passes its data through NumPy.
    """
    shapes = [result.shape for result in results]
    dtypes = [result.dtype for result in results]
    is_static = all(shape.is_fully_defined() for shape in shapes)
    specs = [Spec(s.as_list(), d.name) for s, d in zip(shapes, dtypes)] if is_static else None

    def run(*tensors: Array) -> list[Array]:
        try:
            with called_from_graph():
                found = site.run(tensors, specs)
        except StopIteration as error:
            # TF would take it for the end of a dataset.
            raise RuntimeError(f"{name} raised {error!r}") from error
        for n, (tensor, shape, dtype) in enumerate(() if specs else zip(found, shapes, dtypes)):
            if tensor.dtype != dtype or not shape.is_compatible_with(tensor.shape):
                raise ValueError(
                    f"{name}: result {n} is {tensor.dtype.name} of shape {tensor.shape}, but the "
                    f"graph was traced for {dtype.name} of shape {shape}. State its shape with "
                    "out=; a shape that depends on the data works in eager calls only."
                )
        return found

    # TF quotes this name if a compiled function reuses the trace, and XLA refuses the operation.
    label = "wrapped_call_first_traced_without_jit_compile"
    # TF 2.21 keeps a graph's Python functions for good, which would keep the residuals too.
    forward = while_graph_lives(run, name)
    outputs: list[Array]
    if stateless:
        outputs = tf.numpy_function(_on_numpy(forward), operands, dtypes, False, name=label)
    else:
        outputs = tf.py_function(forward, operands, dtypes, name=label)
    return outputs


def _on_numpy(run: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
    def converted(*arrays: Array) -> list[Array]:
        with tf.init_scope():
            return [tensor.numpy() for tensor in run(*map(tf.constant, arrays))]

    return converted


@contextlib.contextmanager
def called_from_graph() -> Iterator[None]:
    """The block in which a graph runs a body or a rule. TF pauses all recording around it."""
    try:
        with Unpaused(), spare_threads():
            yield
    except NotImplementedError as error:
        if "vjp" in str(error):
            error.add_note(
                "A tape outside a tf.function asks for the gradient of every floating-point "
                "argument. Pass one that needs none through tf.stop_gradient."
            )
        raise
