"""Takes derivatives of any order from the graph of one run of a torch body."""

from __future__ import annotations

import contextlib
import itertools
import operator
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ...._core import Body
from ...._protocol import Array, Calculus, Derivatives, FlatFunction, Linearization, Mask
from ...._runtime.captured import ConstantWeightWarning
from ...._runtime.second_runs import Sandbox, check_rerun
from .. import private
from .journal import uncompiled
from .modes import recording


class _Slope(NamedTuple):
    """A VJP with its graph, which a second derivative would otherwise compute again."""

    cotangents: Derivatives
    wrt: list[bool]
    gradients: Derivatives

    def serves(self, cotangents: Derivatives, wrt: Mask) -> bool:
        return self.wrt == list(wrt) and all(map(_is_same_constant, self.cotangents, cotangents))


def _is_same_constant(kept: Array | None, given: Array | None) -> bool:
    if kept is None or given is None:
        return kept is given
    is_constant = not given.requires_grad and torch.func.debug_unwrap(given) is given
    return is_constant and torch.equal(kept, given)


class TorchRun(Linearization):
    _keeps_graph = True
    _keeps_slope = False
    _slope: _Slope | None = None
    _has_pulled = _is_checked = _has_rerun = False

    def __init__(
        self,
        body: Body,
        inputs: list[Array],
        outputs: list[Array],
        collect: bool,
        drawn_from: list[Array],
    ) -> None:
        self.body = body
        self.primals = inputs
        self.outputs = outputs
        self.collect = collect
        self.drawn_from = drawn_from
        self.differentiable = [output.requires_grad for output in outputs]

    def vjp(self, cotangents: Derivatives, wrt: Mask) -> Derivatives:
        if self._keeps_slope and self._slope is None and self._can_keep_slope():
            with recording():
                seeds = [None if seed is None else seed.clone() for seed in cotangents]
                gradients = _pull(self.outputs, self.primals, seeds, wrt, True)
            self._slope, self._has_pulled = _Slope(seeds, list(wrt), gradients), True
            return [None if gradient is None else gradient.detach() for gradient in gradients]
        # A backward kernel from Inductor's cache may have overwritten its residuals, unannounced.
        if self._has_pulled and not self._is_checked and "torch._dynamo" in sys.modules:
            self._kinds()
            self._is_checked = True
        self._has_pulled = True
        try:
            if not self.collect or self._is_in_selective_pass():
                return _pull(self.outputs, self.primals, cotangents, wrt, False, self._keeps_graph)
            return self._accumulate(cotangents)
        except RuntimeError as error:
            # A compiled backward pass that was built to run once cannot run again.
            if "donated buffer" not in str(error) or self._has_rerun:
                raise
        self._rerun_uncompiled()
        return self.vjp(cotangents, wrt)

    def is_downstream(self, array: Array) -> bool:
        leaves = {id(getattr(node, "variable", None)) for node in graph_nodes([array])}
        return any(x.requires_grad and (x is array or id(x) in leaves) for x in self.primals)

    def is_upstream(self, array: Array) -> bool:
        nodes = graph_nodes(self.outputs)
        if array.grad_fn is not None:
            return array.grad_fn in nodes
        return any(getattr(node, "variable", None) is array for node in nodes)

    def expect_last_vjp(self) -> None:
        self._keeps_graph = False

    def expect_higher_order(self) -> None:
        self._keeps_slope = True

    def _can_keep_slope(self) -> bool:
        # On a GPU, comparing the cotangents later would make the host wait.
        is_plain = not self.collect and all(output.is_cpu for output in self.outputs)
        return is_plain and not _custom_functions(self._kinds())

    def _is_in_selective_pass(self) -> bool:
        """Whether an enclosing pass of torch's, as in `autograd.grad`, must leave `.grad` alone."""
        if private.fills_all_leaves is None or private.fills_all_leaves():
            return False
        leaves = (getattr(node, "variable", None) for node in graph_nodes(self.outputs))
        if {id(leaf) for leaf in leaves if leaf is not None} - set(map(id, self.primals)):
            warnings.warn(
                f"{self.body.name}: the body closes over a trainable weight that the enclosing "
                "torch.autograd.grad, or backward with inputs=, cannot reach, so it gets no "
                "gradient. Pass it as an argument, or call a plain backward. To silence this, "
                "freeze it, or filter crossgrad.ConstantWeightWarning.",
                ConstantWeightWarning,
                stacklevel=1,
            )
        return True

    def _accumulate(self, cotangents: Derivatives) -> Derivatives:
        roots, seeds = _seeded(self.outputs, cotangents)
        # The body may have run a backward pass of its own.
        for primal in self.primals:
            primal.grad = None
        _engine(roots, seeds, (), False)
        gradients = []
        for primal in self.primals:
            gradients.append(_dense(primal.grad))
            primal.grad = None
        return gradients

    def jvp(self, tangents: Derivatives) -> Derivatives:
        kinds = self._kinds()
        custom = _custom_functions(kinds)
        if any(map(_has_jvp, custom)) or any(map(_is_singular_at_zero, kinds)):
            return self._forward_mode(tangents)
        try:
            with recording():
                return self._transpose(self.outputs, self.primals, tangents, False, bool(custom))
        except RuntimeError as error:
            # Some operators have a forward rule but no second backward one.
            if not isinstance(error, NotImplementedError) and "not implemented" not in str(error):
                raise
        return self._forward_mode(tangents)

    def calculus(self) -> Calculus:
        if self._slope is None and _custom_functions(self._kinds()):
            # torch takes a backward that it cannot differentiate for a constant, in silence.
            with recording():
                tangents = [
                    _uneven_seed(x).detach() if x.requires_grad else None for x in self.primals
                ]
                self._transpose(self.outputs, self.primals, tangents, False, True)
        return _Calculus(self)

    def nbytes(self) -> int:
        outside = {t.untyped_storage().data_ptr() for t in (*self.primals, *self.outputs)}
        sizes = {}
        for node in graph_nodes(self.outputs):
            for tensor in saved_by(node):
                if not isinstance(tensor, torch.nn.Parameter) and tensor.layout is torch.strided:
                    sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return sum(size for address, size in sizes.items() if address not in outside)

    def _kinds(self) -> set[type]:
        """The types of the graph's nodes, once the body has left no compiled one."""
        kinds = set(map(type, graph_nodes(self.outputs)))
        is_compiled = any(cls.__name__ == "CompiledFunction" for cls in _custom_functions(kinds))
        # One that outlasts a second run made a tensor that the body closes over.
        if not is_compiled or self._has_rerun:
            return kinds
        self._rerun_uncompiled()
        return self._kinds()

    def _replaying(self) -> Sandbox:
        return Sandbox({"torch": self.drawn_from}, roots=self.body.roots)

    def _rerun_uncompiled(self) -> None:
        """Replaces the graph: a compiled one has neither forward mode nor a second derivative."""
        with self._replaying(), uncompiled(), recording():
            outputs = self.body(*self.primals)
        check_rerun(self.body, self.outputs, outputs, "this derivative of compiled code")
        self.outputs, self._has_rerun = outputs, True

    def _forward_mode(self, tangents: Derivatives) -> Derivatives:
        forward_ad = torch.autograd.forward_ad
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._replaying())
            # This also switches forward mode on, which is off inside a `jvp` of the caller's.
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            # Levels do not nest, and these fresh tensors have no tangent at an outer one.
            with contextlib.suppress(RuntimeError):
                stack.enter_context(forward_ad.dual_level())
            # A rule may return its tangent after a write, which the sandbox undoes in an older one.
            duals = [
                primal.detach()
                if tangent is None
                else forward_ad.make_dual(primal.detach(), tangent.clone())
                for primal, tangent in zip(self.primals, tangents, strict=True)
            ]
            pairs = [forward_ad.unpack_dual(output) for output in self.body(*duals)]
        check_rerun(self.body, self.outputs, [pair[0] for pair in pairs], "its jvp rule")
        return [pair[1] for pair in pairs]

    def _transpose(
        self,
        outputs: Sequence[Array],
        inputs: Sequence[Array],
        tangents: Derivatives,
        create_graph: bool,
        verify: bool,
    ) -> Derivatives:
        """A JVP from two VJPs: the gradient is linear in the cotangent, with the JVP as slope."""
        # At zero, a hook that clips gradients has no effect on the slope.
        make = _uneven_seed if verify else _zero_seed
        seeds = [make(output) if output.requires_grad else None for output in outputs]
        gradients = _pull(outputs, inputs, seeds, [t is not None for t in tangents], True)
        results = _pull(gradients, seeds, tangents, [p is not None for p in seeds], create_graph)
        # A graph can read no value, and its trial has had this check.
        verify = verify and not (outputs[0].is_cuda and torch.cuda.is_current_stream_capturing())
        if verify and not _is_adjoint(gradients, tangents, seeds, results):
            raise NotImplementedError(
                f"{self.body.name}: an autograd.Function in the body has a backward that torch "
                "cannot differentiate, as higher orders need. Write it in torch operations, "
                "without once_differentiable."
            )
        return results


class _Calculus(Calculus):
    def __init__(self, run: TorchRun) -> None:
        self.run = run
        self.primals = run.primals
        self.is_outermost = True

    def function(self, *primals: Array) -> list[Array]:
        return self.run.outputs

    def vjp(
        self, fn: FlatFunction, inputs: Sequence[Array], cotangents: Derivatives, wrt: Mask
    ) -> Derivatives:
        # Nothing differentiates the outermost derivative, so that needs no graph.
        is_inner, self.is_outermost = not self.is_outermost, False
        with recording():
            inputs = _tracked(inputs, wrt)
            outputs, slope = fn(*inputs), self.run._slope
            is_call = len(inputs) == len(self.primals) and _are_same(outputs, self.run.outputs)
            if slope is not None and is_call and slope.serves(cotangents, wrt):
                return slope.gradients
            return _pull(outputs, inputs, cotangents, wrt, is_inner)

    def jvp(self, fn: FlatFunction, inputs: Sequence[Array], tangents: Derivatives) -> Derivatives:
        self.is_outermost = False
        with recording():
            inputs = _tracked(inputs, [tangent is not None for tangent in tangents])
            return self.run._transpose(fn(*inputs), inputs, tangents, True, False)


def _are_same(left: Sequence[Array], right: Sequence[Array]) -> bool:
    return len(left) == len(right) and all(map(operator.is_, left, right))


def _tracked(inputs: Sequence[Array], wrt: Mask) -> list[Array]:
    return [
        array.detach().requires_grad_() if flag and not array.requires_grad else array
        for array, flag in zip(map(_ordinary, inputs), wrt, strict=True)
    ]


def _ordinary(array: Array) -> Array:
    """A seed that arrives inside `inference_mode` can be neither tracked nor saved."""
    return array.clone() if array.is_inference() else array


def _seeded(outputs: Derivatives, seeds: Derivatives) -> tuple[tuple[Array, ...], ...]:
    roots, given = [], []
    for n, seed in enumerate(seeds):
        if seed is not None and (output := outputs[n]) is not None and output.requires_grad:
            roots.append(output)
            given.append(seed)
    return tuple(roots), tuple(given)


def _pull(
    outputs: Derivatives,
    inputs: Derivatives,
    seeds: Derivatives,
    wrt: Mask,
    create_graph: bool,
    keep_graph: bool = True,
) -> Derivatives:
    roots, given = _seeded(outputs, seeds)
    if create_graph:
        given = tuple(map(_ordinary, given))
    chosen = tuple(itertools.compress(inputs, wrt))
    if not roots or not chosen:
        return [None] * len(inputs)
    try:
        gradients = iter(_engine(roots, given, chosen, create_graph, keep_graph))
    except RuntimeError as error:
        if not create_graph or not refuses_write(error):
            raise
        # A rule may write to its seed, but not to one that is a tracked leaf.
        gradients = iter(_engine(roots, tuple(seed.clone() for seed in given), chosen, True))
    return [_dense(next(gradients)) if flag else None for flag in wrt]


def refuses_write(error: BaseException) -> bool:
    text = str(error)
    return isinstance(error, RuntimeError) and "leaf Variable" in text and "in-place" in text


def _dense(gradient: Array | None) -> Array | None:
    """A sparse gradient, as an embedding may give, cannot cross."""
    return gradient.to_dense() if gradient is not None and gradient.is_sparse else gradient


def _engine(
    roots: tuple[Array, ...],
    seeds: tuple[Array, ...],
    inputs: tuple[Array, ...],
    create_graph: bool,
    keep_graph: bool = True,
) -> Any:
    """Differentiates with respect to `inputs`, or with none, accumulates into every leaf."""
    # A hop to the GPU's worker thread costs more than a small backward pass.
    if roots[0].is_cuda and torch.autograd.is_multithreading_enabled():
        with torch.autograd.set_multithreading_enabled(False):
            return _engine(roots, seeds, inputs, create_graph, keep_graph)
    if private.engine is not None:
        return private.engine.run_backward(
            roots, seeds, keep_graph, create_graph, inputs, True, not inputs
        )
    if not inputs:
        return torch.autograd.backward(roots, seeds, retain_graph=keep_graph)
    return torch.autograd.grad(roots, inputs, seeds, keep_graph, create_graph, allow_unused=True)


def _zero_seed(output: Array) -> Array:
    return torch.zeros_like(output, requires_grad=True)


def _uneven_seed(output: Array) -> Array:
    """A tracked cotangent with unequal entries, made without a random draw."""
    ramp = torch.arange(output.numel(), device=output.device).cos().view(output.shape)
    return ramp.to(output.dtype).requires_grad_()


def _is_adjoint(*pairs: Derivatives) -> bool:
    """Whether `<gradients, tangents>` equals `<seeds, results>`, up to rounding."""
    sums, scale, epsilon = [0.0, 0.0], 0.0, 0.0
    for side in range(2):
        for left, right in zip(pairs[2 * side], pairs[2 * side + 1], strict=True):
            if left is not None and right is not None:
                products = (left.detach().conj() * right.detach()).real.double()
                sums[side] += float(products.sum())
                scale += float(products.norm())
                epsilon = max(epsilon, torch.finfo(left.dtype).eps)
    return not abs(sums[0] - sums[1]) > epsilon**0.5 * scale


def _custom_functions(kinds: set[type]) -> list[Any]:
    """The user-defined `autograd.Function`s behind these types of node."""
    found: list[Any] = list(map(private.function_behind, kinds))
    return [cls for cls in found if cls and not cls.__module__.startswith("crossgrad.")]


def _has_jvp(cls: Any) -> bool:
    return cls.jvp is not torch.autograd.Function.jvp


def _is_singular_at_zero(kind: type) -> bool:
    """Whether a backward rule takes the logarithm of its cotangent, so that its slope is NaN."""
    return kind.__name__.startswith("Logcumsumexp")


def graph_nodes(outputs: Sequence[Array]) -> list[Any]:
    seen = {output.grad_fn for output in outputs}
    nodes = [node for node in seen if node is not None]
    for node in nodes:
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return nodes


def saved_by(node: Any) -> Iterator[Array]:
    for name in dir(node):
        if name.startswith("_saved_") or name == "saved_tensors":
            with contextlib.suppress(RuntimeError):
                saved = getattr(node, name)
                for tensor in saved if isinstance(saved, tuple) else (saved,):
                    if isinstance(tensor, torch.Tensor):
                        yield tensor
