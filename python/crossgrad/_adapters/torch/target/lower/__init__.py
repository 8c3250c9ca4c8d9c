"""Traces a torch body, and its derivatives, into programs of ATen's operators."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.attention

from ....._core import Recipe
from ....._protocol import Array, FlatFunction
from ....._protocol.fusion import AnySpec, Program, Size, Step, Tracer, Value, Witness
from ....._runtime.fusion import blame, programs
from ....._runtime.probes import refusal
from ... import private
from ..journal import differs
from ..labels import widening
from ..modes import recording
from .branches import TakenBranches
from .derivatives import derived
from .guards import Guards
from .host_first import HostFirst
from .recorder import Layout, Recorder

_expansions: dict[Hashable, Program | None] = {}
_MAX_EXPANSIONS = 4096


class TorchTracer(Tracer):
    assumes_long_axes = True

    def __init__(self, device: int | None) -> None:
        if None in (private.dispatch_mode, private.fake_mode, private.patch_config):
            raise refusal('crossgrad: route="fused"', "TorchDispatchMode", "FakeTensorMode")
        self.device = device if torch.cuda.is_available() else None
        self._place = torch.device("cpu" if self.device is None else f"cuda:{self.device}")
        backends = torch.backends.cuda.matmul, torch.backends.cudnn.conv
        may_round = (self.device is not None and b.fp32_precision == "tf32" for b in backends)
        self.settings = (*may_round, torch.get_default_dtype())
        self._captured: dict[int, tuple[Array, Array]] = {}

    def trace(self, function: FlatFunction, recipe: Recipe, specs: Sequence[AnySpec]) -> Program:
        with torch.inference_mode(False):
            recorder = Recorder(list(map(self.value, specs)), self._note_captured)
        with torch.random.fork_rng([]), _portable_kernels(), recording():
            torch.default_generator.manual_seed(0)
            with recorder.recording(), Guards(recorder), widening(recorder.inputs):
                recorder.finish(derived(function, recipe)(*recorder.inputs))
        return recorder.program

    def purified(self, program: Program) -> Program:
        if not any(step.operator._schema.is_mutable for step in program.steps):
            return programs.pruned(program)
        recorder = Recorder(program.inputs)

        def replay(inputs: list[Array], constants: list[Array]) -> list[Array]:
            wrapped = dict(zip(program.constants, constants))
            whole = Program(program.inputs, wrapped, program.steps, program.outputs)
            return programs.evaluate(whole, inputs, apply)

        def apply(step: Step, arrays: list[Array]) -> list[Array]:
            recorder.line, recorder.draw = step.line, step.draw
            try:
                return _apply(step, arrays, recorder.in_torch)
            except (RuntimeError, NotImplementedError) as error:
                recorder.refuse(
                    f"{step.operator} has no form that leaves its operands alone ({error})"
                )

        with torch.no_grad(), _uncast(), _portable_kernels(), recorder.recording():
            outputs = torch.func.functionalize(replay)(
                recorder.inputs, [*program.constants.values()]
            )
            recorder.finish(outputs)
        return programs.pruned(recorder.program)

    def expand(self, step: Step, function: Callable[..., Any] | None = None) -> Program | None:
        key = programs.signature(step), function, torch.get_default_dtype()
        if key not in _expansions:
            if len(_expansions) >= _MAX_EXPANSIONS:
                _expansions.clear()
            _expansions[key] = self._expand(step, function or _decomposition(step.operator))
        return _expansions[key]

    def _expand(self, step: Step, function: Callable[..., Any] | None) -> Program | None:
        if function is None:
            return None
        is_open = bool(programs.found_in((step.args, step.kwargs), Size))
        recorder = Recorder(programs.operands(step), is_open=is_open)
        recorder.line, recorder.draw = step.line, 0
        args, kwargs = recorder.in_torch(programs.with_operands(step, recorder.inputs))
        with torch.no_grad(), _uncast(), _portable_kernels(), recorder.recording():
            results = function(*args, **kwargs)
            if results is NotImplemented:
                return None
            recorder.finish([array for _, array in programs.paired(step.results, results)])
        return self.purified(recorder.program)

    def run(self, program: Program, inputs: Sequence[Array], witness: Witness) -> list[Array]:
        starts: dict[int, Array] = {}
        cuda = [] if self.device is None else [self.device]
        generator = torch.cuda.default_generators[cuda[0]] if cuda else torch.default_generator

        def apply(step: Step, arrays: list[Array]) -> list[Array]:
            if step.draw in starts:
                with torch.random.fork_rng(cuda):
                    generator.set_state(starts[step.draw])
                    return _apply(step, arrays)
            if step.draw is not None:
                starts[step.draw] = generator.get_state()
            results = _apply(step, arrays)
            if "empty" not in step.operator.__name__ and witness.wants(step):
                witness.see(step, arrays, results)
            return results

        with _uncast():
            return programs.evaluate(program, inputs, apply)

    @contextlib.contextmanager
    def for_real(self) -> Iterator[None]:
        guard = contextlib.nullcontext() if self.device is None else HostFirst()
        with _portable_kernels(), TakenBranches(), guard:
            yield

    def placed(self, array: Array) -> Array:
        return array.to(self._place)

    def value(self, spec: AnySpec) -> Value:
        strides: list[Any] = [1]
        for length in reversed(spec.shape[1:]):
            is_open = isinstance(length, Size) or isinstance(strides[-1], Size)
            product = Size(f"({length}) * ({strides[-1]})") if is_open else None
            strides.append(product or max(length, 1) * strides[-1])
        return Value(spec, Layout(tuple(reversed(strides[: len(spec.shape)])), 0, self._place))

    def _note_captured(self, tensor: Array) -> Array:
        """A copy, since the program is lowered and differentiated later."""
        if id(tensor) not in self._captured:
            self._captured[id(tensor)] = tensor, tensor.clone()
        elif differs(tensor, self._captured[id(tensor)][1]):
            cause = "a tensor that it closes over has changed since the call was traced"
            raise blame.refusal(cause, blame.current_line(), "pass the tensor as an argument")
        return self._captured[id(tensor)][1]


def _apply(
    step: Step, arrays: list[Array], in_torch: Callable[[Any], Any] = lambda nest: nest
) -> list[Array]:
    args, kwargs = in_torch(programs.with_operands(step, arrays))
    return [array for _, array in programs.paired(step.results, step.operator(*args, **kwargs))]


def _decomposition(op: Any) -> Callable[..., Any] | None:
    if op.namespace == "prims":
        return getattr(op, "impl_aten", None)
    found = (private.decompositions or {}).get(op)
    return found or getattr(op, "decompose", None)


def _uncast() -> contextlib.AbstractContextManager[object]:
    """Autocast has done its work by the time that a step is recorded."""
    stack = contextlib.ExitStack()
    for device in "cpu", "cuda":
        if torch.is_autocast_enabled(device):
            stack.enter_context(torch.autocast(device, enabled=False))
    return stack


@contextlib.contextmanager
def _portable_kernels() -> Iterator[None]:
    """Has torch choose plain operators over those of one vendor's library."""
    attention, unchanged = torch.nn.attention, dict.fromkeys(["deterministic", "allow_tf32"])
    with (
        contextlib.ExitStack() as stack,
        attention.sdpa_kernel(attention.SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False, **unchanged),
        torch.backends.nnpack.flags(enabled=False),
        torch.backends.cudnn.flags(enabled=False, **unchanged),
        torch.jit.optimized_execution(False),
        # The dispatch mode is the tracing thread's, and so the backward pass must be too.
        torch.autograd.set_multithreading_enabled(False),
    ):
        fast_path = torch.backends.mha
        stack.callback(fast_path.set_fastpath_enabled, fast_path.get_fastpath_enabled())
        fast_path.set_fastpath_enabled(False)
        yield
