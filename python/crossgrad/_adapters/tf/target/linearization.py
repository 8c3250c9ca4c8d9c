"""Derivatives of one run of a TensorFlow body, from the persistent tape that recorded it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from ...._protocol import Array, Calculus, FlatFunction, Linearization, Mask
from ...._runtime import hidden
from .. import private
from ..arrays import as_result, as_tensor
from ..tapes import Tape, isolated, new_tape

if TYPE_CHECKING:
    from ...._core import Body

DIFFERENTIABLE = frozenset(
    (tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.complex64, tf.complex128)
)
_TOLERANCE = 0.02


class TapedRun(Linearization):
    """Runs `fn` on a tape. `body` is the function for which it stands."""

    witness: Tape | None = None

    def __init__(self, body: Body, fn: FlatFunction, inputs: list[Array], active: Mask) -> None:
        self.body, self.inputs = body, inputs
        self.tape = tape = new_tape(True)
        # A second tape shows whether the body reads what an earlier run tracks.
        stashed = hidden.awaiting_gradients(body) if hidden.STASHED else ()
        if stashed:
            self.witness = new_tape(True)
            fn = functools.partial(_watching, self.witness, stashed, fn)
        with tape:
            for tensor, flag in zip(inputs, active):
                if flag and tensor.dtype in DIFFERENTIABLE:
                    tape.watch(tensor)
            try:
                self.outputs = [as_result(output) for output in fn(*inputs)]
            except tf.errors.OpError as error:
                _explain(error)
                raise
            self.differentiable = [_recorded(output) for output in self.outputs]
        self.float8 = [
            n for n, x in enumerate(inputs) if active[n] and x.dtype not in DIFFERENTIABLE
        ]
        if self.float8:
            self.differentiable = [True] * len(self.outputs)

    def vjp(self, cotangents: Sequence[Array | None], wrt: Mask) -> Sequence[Array | None]:
        if self.float8:
            self.refuse_float8(wrt)
        return isolated(_pull_back, self.tape, self.outputs, self.inputs, cotangents, wrt)

    def jvp(self, tangents: Sequence[Array | None]) -> Sequence[Array | None]:
        self.refuse_float8([tangent is not None for tangent in tangents])
        return isolated(self.push_forward, self.outputs, self.inputs, tangents)

    def calculus(self) -> Calculus:
        self.refuse_float8([True] * len(self.inputs))
        return _TapeCalculus(self)

    def is_downstream(self, array: Array) -> bool:
        def is_on_tape() -> bool:
            with self.tape:
                return _recorded(array)

        return isolated(is_on_tape)

    def is_upstream(self, array: Array) -> bool | None:
        if self.witness is None:
            return None
        seeds = [tf.ones_like(y) if _is_differentiable(y) else None for y in self.outputs]
        (gradient,) = isolated(_pull_back, self.witness, self.outputs, [array], seeds, [True])
        return gradient is not None

    def refuse_float8(self, wrt: Mask) -> None:
        for n in self.float8:
            if wrt[n]:
                raise NotImplementedError(
                    f"{self.body.name}: {self.body.paths()[n]} is float8, which TensorFlow does "
                    "not differentiate. Cast it to a wider type before the call."
                )

    def push_forward(
        self, outputs: Sequence[Array], inputs: Sequence[Array], tangents: Sequence[Array | None]
    ) -> Sequence[Array | None]:
        """A JVP as the transpose of the VJP. An accumulator would ignore custom gradients."""
        seeds = [tf.ones_like(out) if _is_differentiable(out) else None for out in outputs]
        seeded = [seed is not None for seed in seeds]
        transpose = new_tape(False)
        with transpose:
            for seed in seeds:
                if seed is not None:
                    transpose.watch(seed)
            wrt = [tangent is not None for tangent in tangents]
            gradients = _pull_back(self.tape, outputs, inputs, seeds, wrt)
        results = _pull_back(transpose, gradients, seeds, tangents, seeded)
        if tf.executing_eagerly() and not _sums_agree(gradients, tangents, results):
            self.check_transpose(gradients, tangents, results)
        return results

    def check_transpose(
        self,
        gradients: Sequence[Array | None],
        tangents: Sequence[Array | None],
        results: Sequence[Array | None],
    ) -> None:
        """Catches a custom gradient that TF cannot see through, which would transpose to zero.

        With seeds of one, the adjoint identity says that both lists of terms have the same sum.
        """
        pairs = [(g, t) for g, t in zip(gradients, tangents) if g is not None]
        tensors = [g for g, _ in pairs] + [result for result in results if result is not None]
        pulled = [(_wide(g).conj() * _wide(t)).real for g, t in pairs]
        pushed = [_wide(result).real for result in results if result is not None]
        gap = abs(sum(map(np.sum, pulled)) - sum(map(np.sum, pushed)))
        scale = sum(np.abs(terms).sum() for terms in pulled + pushed)
        # Terms that cancel inside the body leave noise of the tangents' own size.
        coarse = any(tensor.dtype.size < 4 for tensor in tensors)
        noise = (0.1 if coarse else 1e-4) * sum(np.abs(_wide(t)).sum() for _, t in pairs)
        if gap > _TOLERANCE * scale + noise:
            raise NotImplementedError(
                f"{self.body.name}: forward mode transposes the body's gradient, and that is not "
                "a linear TensorFlow function of its cotangent (a tf.custom_gradient that uses "
                "NumPy or clips, say). Write it in linear TF operations, or give wrap a jvp= rule."
            )


class _TapeCalculus(Calculus):
    """The run's tape also records each derivative, so it can differentiate those in turn."""

    def __init__(self, run: TapedRun) -> None:
        self.run = run
        self.primals = run.inputs

    def function(self, *primals: Array) -> list[Array]:
        return list(self.run.outputs)

    def vjp(
        self,
        fn: FlatFunction,
        inputs: Sequence[Array],
        cotangents: Sequence[Array | None],
        wrt: Mask,
    ) -> Sequence[Array | None]:
        def derivative() -> Sequence[Array | None]:
            with self.run.tape:
                outputs = self.watching(fn, inputs, wrt)
                return _pull_back(self.run.tape, outputs, inputs, cotangents, wrt)

        return isolated(derivative)

    def jvp(
        self, fn: FlatFunction, inputs: Sequence[Array], tangents: Sequence[Array | None]
    ) -> Sequence[Array | None]:
        def derivative() -> Sequence[Array | None]:
            with self.run.tape:
                outputs = self.watching(fn, inputs, [t is not None for t in tangents])
                return self.run.push_forward(outputs, inputs, tangents)

        return isolated(derivative)

    def watching(self, fn: FlatFunction, inputs: Sequence[Array], wrt: Mask) -> list[Array]:
        for tensor, flag in zip(inputs, wrt):
            if flag:
                self.run.tape.watch(tensor)
        return fn(*inputs)


def _watching(tape: Tape, tensors: Sequence[Array], fn: FlatFunction, *inputs: Array) -> Any:
    with tape:
        for tensor in tensors:
            tape.watch(tensor)
        return fn(*inputs)


def _pull_back(
    tape: Tape,
    outputs: Sequence[Array | None],
    inputs: Sequence[Array],
    cotangents: Sequence[Array | None],
    wrt: Mask,
) -> list[Array | None]:
    targets, seeds = [], []
    for output, cotangent in zip(outputs, cotangents):
        # TF would take a missing cotangent for ones.
        if output is not None and cotangent is not None:
            targets.append(output)
            seeds.append(cotangent)
    sources = [tensor for tensor, flag in zip(inputs, wrt) if flag]
    if not targets or not sources:
        return [None] * len(inputs)
    try:
        found = iter(tape.gradient(targets, sources, seeds))
    except tf.errors.OpError as error:
        _explain(error)
        raise
    gradients = [next(found) if flag else None for flag in wrt]
    return [None if gradient is None else as_tensor(gradient) for gradient in gradients]


def _sums_agree(
    gradients: Sequence[Array | None],
    tangents: Sequence[Array | None],
    results: Sequence[Array | None],
) -> bool:
    """A stricter form of `check_transpose`'s test, which copies nothing and mostly holds."""
    pulled = pushed = 0.0
    try:
        for gradient, tangent in zip(gradients, tangents):
            if gradient is not None:
                pulled += float(np.vdot(_view(gradient), _view(tangent)))
        for result in results:
            if result is not None:
                pushed += float(np.add.reduce(_view(result), None))
    except (BufferError, TypeError, ValueError):
        return False
    return abs(pulled - pushed) <= _TOLERANCE * min(abs(pulled), abs(pushed))


def _view(tensor: Array) -> Array:
    """Raises unless the tensor holds single or double floats."""
    view = memoryview(tensor)
    if view.format not in ("f", "d"):
        raise TypeError(view.format)
    return view


def _explain(error: Exception) -> None:
    if "TensorList crossing" in str(error) or "OptionalFromValue" in str(error):
        error.add_note(
            "crossgrad: TensorFlow cannot tape a jit_compile=True function with a loop or a cond "
            "that the body calls. Wrap the compiled function itself, or drop jit_compile."
        )


def _is_differentiable(array: Array) -> bool:
    return isinstance(array, tf.Tensor) and array.dtype in DIFFERENTIABLE


def _recorded(output: Array) -> bool:
    if private.gradient_types is None or not isinstance(output, tf.Tensor):
        return _is_differentiable(output)
    return bool(private.gradient_types([output]))


def _wide(tensor: Array) -> np.ndarray:
    return np.asarray(tensor).astype(np.complex128 if tensor.dtype.is_complex else np.float64)
