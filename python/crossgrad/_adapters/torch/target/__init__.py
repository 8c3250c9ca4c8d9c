"""Runs torch bodies."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from ...._core import Body, Shortcut, Spec, shortcut
from ...._protocol import (
    Array,
    Derivatives,
    FlatFunction,
    Linearization,
    Mask,
    Symbolic,
    SymbolicShape,
    Target,
)
from ...._protocol.fusion import Tracer
from ...._protocol.replay import Capturer
from ...._runtime.frozen import frozen
from ...._runtime.reach import Reach
from ...._runtime.restorers import restorer
from ...._runtime.spelling import BRANCH, names_in
from ...._runtime.views import base_watcher
from .. import private
from . import autocast, capture, inference, journal, labels, symbolic
from .modes import OWN_PASSES, is_recording, recording, takes_gradients
from .run import TorchRun, graph_nodes, refuses_write, run_engine

_AUTOCAST_DEVICES = ("cpu", "cuda")
_UNCOUNTED_WRITERS = frozenset(
    {"batch_norm", "instance_norm", "JITFunction"}
    | {f"{alias}=" for alias in ("data", "numpy", "untyped_storage", "asarray", "from_dlpack")}
)
_HOOKS = frozenset(
    f"register_{kind}hook" for kind in ("", "pre", "backward_", "full_backward_", "multi_grad_")
)
_RULES = ("backward", "jvp")
_may_be_wrapped = private.transforms_active or (lambda: True)
_set_grad_enabled = private.set_grad_enabled or torch.set_grad_enabled
_unwrapped = torch.func.debug_unwrap
with torch.inference_mode(False):
    _base_is_shared = base_watcher("_base", torch.empty(1, device="cpu").view(1))


class TorchTarget(Target):
    captures = True

    def call(self, body: Body, inputs: list[Array]) -> list[Array]:
        # `takes_gradients` and `torch.no_grad`, without their nine frames on this hot path.
        is_known_idle = body.lessons.get(OWN_PASSES) is False
        if not torch.is_grad_enabled() or (not is_known_idle and takes_gradients(body)):
            return labels.run(body, inputs)
        _set_grad_enabled(False)
        try:
            return labels.run(body, inputs)
        finally:
            _set_grad_enabled(True)

    def linearize(
        self, body: Body, inputs: list[Array], active: Mask, collect: bool
    ) -> tuple[list[Array], Linearization]:
        if not is_recording():
            with recording():
                inputs = [array.clone() if array.is_inference() else array for array in inputs]
                return self.linearize(body, inputs, active, collect)
        for n, array in enumerate(inputs):
            array.requires_grad = active[n]
        drawn_from = _generator_states()
        outputs = labels.run(body, inputs)
        return outputs, TorchRun(body, inputs, outputs, collect and not frozen.get(), drawn_from)

    @staticmethod
    @functools.cache
    def _shortcut() -> Shortcut | None:
        return shortcut(
            "torch.target",
            private=private,
            any_autocast=private.any_autocast,
            autocast_off=autocast.OFF,
            is_grad_enabled=torch.is_grad_enabled,
            is_inference_mode_enabled=torch.is_inference_mode_enabled,
            transforms_active=private.transforms_active,
            widens=labels.WIDENS,
            host_state=torch.default_generator.get_state,
            cuda=torch.cuda,
            is_frozen=frozen.get,
            engine_on_gpu=lambda roots, seeds, inputs, keep_graph: run_engine(
                roots, seeds, inputs, False, keep_graph
            ),
            full_run=TorchRun,
        )

    def vectorize(self, fn: FlatFunction, mapped: Mask, body: Body) -> FlatFunction:
        dims = tuple(0 if flag else None for flag in mapped)
        # A random body is looped, so that each row draws as a call of its own would.
        vectorized: FlatFunction = torch.vmap(fn, dims, randomness="error")
        if fn is not body:
            return vectorized

        def without_hooks(*arrays: Array) -> list[Array]:
            # A checkpoint would fail in the backward pass, too late to loop instead.
            with torch.autograd.graph.disable_saved_tensors_hooks("It cannot be vectorised."):
                return vectorized(*arrays)

        return without_hooks

    def infer_call(
        self,
        body: Body,
        specs: Sequence[Spec],
        device: int | None,
        known: Derivatives,
        active: Mask,
    ) -> Sequence[Spec] | None:
        return inference.infer(body, specs, device, known, active)

    def infer_symbolic(self, body: Body, inputs: Symbolic) -> list[SymbolicShape] | None:
        return symbolic.infer(body, inputs)

    def _tracer(self, device: int | None) -> Tracer:
        from .lower import TorchTracer

        return TorchTracer(device)

    def capturer(self) -> type[Capturer]:
        return capture.TorchCapturer

    def run_trial(self, body: Body, inputs: list[Array], active: Mask) -> list[Array]:
        return inference.run_trial(body, inputs, active)

    def holds_state(self, cls: type) -> bool:
        distributions = torch.distributions.Distribution, torch.distributions.Transform
        return issubclass(
            cls,
            (torch.nn.Module, torch.optim.Optimizer, *distributions, torch.quasirandom.SobolEngine),
        )

    def save_state(self, value: Any) -> Callable[[], object] | None:
        if isinstance(value, torch.Generator):
            return restorer(lambda: _State(value.get_state()), lambda s: value.set_state(s.tensor))
        return journal.saver(value) if isinstance(value, torch.Tensor) else None

    def is_trainable(self, array: Array) -> bool:
        return bool(array.requires_grad)

    def memory_id(self, array: Array) -> Hashable:
        return journal.place(array)

    settings = staticmethod(autocast.settings)

    def ambient_settings(self) -> object:
        return None if (settings := autocast.settings()) == autocast.OFF else settings

    @contextlib.contextmanager
    def under(self, settings: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for device, dtype in zip(_AUTOCAST_DEVICES, settings, strict=True):
                stack.enter_context(torch.autocast(device, dtype or None, enabled=bool(dtype)))
            yield

    def random_state(self) -> object:
        return tuple(_State(state) for state in _generator_states())

    def set_random_state(self, state: Any) -> None:
        generators = torch.default_generator, *torch.cuda.default_generators
        for generator, saved in zip(generators, state, strict=False):
            generator.set_state(getattr(saved, "tensor", saved))

    def journal(self, commit: bool = False) -> contextlib.AbstractContextManager[object]:
        return journal.journal(commit)

    def clone(self, array: Array) -> Array:
        return array.clone()

    def version(self, array: Array) -> object:
        try:
            # A write under `vmap` counts for the whole batch, and not for its wrapper.
            return (_unwrapped(array) if _may_be_wrapped() else array)._version
        except RuntimeError:  # An inference tensor keeps none.
            return None

    def differs(self, clone: Array, original: Array) -> bool:
        # Writes through `.data` or `.numpy()` leave the version as it was.
        if clone.is_cuda and torch.cuda.is_current_stream_capturing():
            return False
        try:
            return journal.differs(_unwrapped(clone), _unwrapped(original))
        except RuntimeError:
            return True

    def uncounted_writers(self) -> Set[str]:
        return _UNCOUNTED_WRITERS

    def restore(self, array: Array, contents: Array) -> None:
        array.data[...] = contents.detach()

    def _unshared(self, array: Array) -> Array:
        array.data = array.data.clone()
        return array

    def _runs_users_rules(self, outputs: Sequence[Array]) -> bool:
        return any(isinstance(node, BackwardCFunction) for node in graph_nodes(outputs))

    def _may_write_seeds(self, body: Body, seeds: list[Array], results: Derivatives) -> bool:
        """Whether a later pass could write to its seeds, though this one has not."""
        returned = {journal.place(result) for result in results if result is not None}
        for seed in seeds:
            if journal.place(seed) in returned:
                continue
            # The guard, `seeds`, `seed` and the argument refer to one that nothing has kept.
            if sys.getrefcount(seed) > 4 or (private.storage_users and self.views_retained(seed)):
                return True
        found = Reach(body.roots, _RULES)
        rules = (names_in(code) for code in found.codes if code.co_name in _RULES)
        return not found.names.isdisjoint(_HOOKS) or any(map(_may_write_later, rules))

    def views_retained(self, output: Array) -> bool:
        base = output._base
        if (output if base is None else base).grad_fn is not None:
            return False
        if private.storage_users is None or output.layout is not torch.strided:
            return True
        # `detach` and `.data` make no view, so only the storage knows of the other tensor. Its
        # users are the output, its base, and the storage object itself.
        storage = output.untyped_storage()
        # Nothing counts the users of memory that is not torch's own, as after `from_numpy`.
        if not storage.resizable():
            return True
        expected = 2 if base is None else 3
        del base
        return private.storage_users(storage._cdata) > expected or _base_is_shared(output)

    def refused_write(self, error: BaseException) -> bool:
        return refuses_write(error)


def _may_write_later(names: Set[str]) -> bool:
    """A write under a condition may not have run yet, and an uncounted one may not have shown."""
    writes = any(name.endswith("=") and name != "=" for name in names)
    return (writes and BRANCH in names) or not _UNCOUNTED_WRITERS.isdisjoint(names)


class _State:
    """A generator's state, comparable with `==`."""

    def __init__(self, tensor: Array) -> None:
        self.tensor = tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _State) and torch.equal(self.tensor, other.tensor)

    __hash__ = None  # type: ignore[assignment]


def _generator_states() -> list[Array]:
    states = [torch.default_generator.get_state()]
    for generator in torch.cuda.default_generators:
        states.append(generator.get_state())
    return states
