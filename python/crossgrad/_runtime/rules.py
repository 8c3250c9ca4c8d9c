"""Derivatives from hand-written `vjp=` and `jvp=` rules."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, TypeAlias

from .. import _core
from .._core import Body, Snapshot, Tree
from .._protocol import Adapter, Array, Derivatives, Linearization, Mask, Target
from .hindsight import Hindsight

Rule: TypeAlias = Callable[[tuple[Any, ...], Any, Any], Any]
_REPLACED = ("linearize", "vectorize", "reads_on_one_stream")


class RuleTarget(Target):
    """Runs a body as the framework's own target does, and differentiates it by rules alone."""

    def __init__(self, adapter: Adapter, vjp: Rule | None, jvp: Rule | None) -> None:
        self.adapter = adapter
        self.rules = {"vjp": vjp, "jvp": jvp}
        self.hindsight = Hindsight([vjp, jvp])
        for name, member in vars(Target).items():
            if inspect.isfunction(member) and name not in _REPLACED:
                setattr(self, name, getattr(adapter.target, name))

    def linearize(
        self, body: Body, inputs: list[Array], active: Mask, collect: bool
    ) -> tuple[list[Array], Linearization]:
        seen: list[Snapshot] = []
        outputs = self.call(self._looking(body, seen) if body.levels else body, inputs)
        kept = [self._snapshot(body, outputs, i) for i in range(len(outputs))]
        seen = seen or [self.hindsight.look(body.roots)]
        return outputs, _RuleRun(self, body, inputs, kept, seen)

    def _looking(self, body: Body, seen: list[Snapshot]) -> Body:
        """A batched body that notes what each row leaves for its rule."""

        def row(*args: Any, **kwargs: Any) -> Any:
            result = body.function(*args, **kwargs)
            is_same = seen and not seen[-1].changes()
            seen.append(seen[-1] if is_same else self.hindsight.look(body.roots))
            return result

        return body.with_function(row)

    def _snapshot(self, body: Body, outputs: list[Array], i: int) -> Array:
        """An output for the rules, copied if the body may overwrite it in a later call."""
        # The list and the argument are the only references to a temporary.
        if body.framework.mutable and (
            sys.getrefcount(outputs[i]) > 2 or self.views_retained(outputs[i])
        ):
            return self.clone(outputs[i])
        return outputs[i]


class _RuleRun(Linearization):
    def __init__(
        self,
        target: RuleTarget,
        body: Body,
        inputs: list[Array],
        outputs: list[Array],
        seen: list[Snapshot],
    ) -> None:
        self.target = target
        self.arrays = target.adapter.arrays
        self.body = body
        self.inputs = inputs
        self.outputs = outputs
        self.differentiable = [True] * len(outputs)
        self.seen = seen[:1] if seen[0] is seen[-1] else seen
        """For each row, or for all."""

    def vjp(self, cotangents: Derivatives, wrt: Mask) -> Derivatives:
        rule = functools.partial(self._row_vjp, self._rule("vjp"), wrt)
        return self._apply(rule, True, cotangents)

    def jvp(self, tangents: Derivatives) -> Derivatives:
        rule = functools.partial(self._row_jvp, self._rule("jvp"))
        return self._apply(rule, False, tangents)

    def _apply(
        self, rule: Callable[..., Derivatives], reverse: bool, seeds: Derivatives
    ) -> Derivatives:
        groups, run = (self.inputs, self.outputs, seeds), self.target.hindsight.run
        if len(self.seen) == 1:
            apply = functools.partial(self._over_rows, rule, reverse, self.body.levels, *groups)
            return run(self.seen[0], self.body, apply)
        seen: Iterator[Snapshot] = reversed(self.seen) if reverse else iter(self.seen)

        def with_hindsight(*row: Derivatives) -> Derivatives:
            return run(next(seen), self.body, lambda: self._kept(rule(*row)))

        return self._over_rows(with_hindsight, reverse, self.body.levels, *groups)

    def _kept(self, row: Derivatives) -> Derivatives:
        """A rule may return the same buffer for every row."""
        keep = self.target.clone if self.body.framework.mutable else self.target.keep_output
        return [x if x is None else keep(x) for x in row]

    def calculus(self) -> None:
        raise NotImplementedError(
            f"{self.body.name}: a second or higher derivative was asked for, but vjp= and jvp= "
            "rules give only first-order derivatives. Stop the gradient at the inner derivative."
        )

    def _rule(self, name: str) -> Rule:
        rule = self.target.rules[name]
        if rule is None:
            mode = "reverse" if name == "vjp" else "forward"
            raise NotImplementedError(
                f"{self.body.name}: a {mode}-mode derivative was asked for, but this "
                f"{self.target.adapter.name} function has no {name} rule. Pass {name}= to wrap."
            )
        return rule

    def _over_rows(
        self,
        rule: Callable[..., Derivatives],
        reverse: bool,
        levels: Sequence[Mask],
        *groups: Derivatives,
    ) -> Derivatives:
        """Applies `rule(inputs, outputs, seeds)` to each row of the batches in `levels`."""
        if not levels:
            return rule(*groups)
        all_mapped = [True] * len(self.outputs)
        masks = levels[0], all_mapped, all_mapped if reverse else levels[0]
        size = len(self.arrays.unstack(groups[1][0]))

        def rows_of(group: Derivatives, mask: Mask) -> list[tuple[Array, ...]]:
            columns = (
                self.arrays.unstack(array) if mapped and array is not None else [array] * size
                for array, mapped in zip(group, mask, strict=True)
            )
            return list(zip(*columns, strict=True))

        # As after a loop, so that a rule may pop what its body has pushed.
        order = -1 if reverse and len(self.seen) > 1 else 1
        rows = list(zip(*map(rows_of, groups, masks), strict=True))[::order]
        results = [self._kept(self._over_rows(rule, reverse, levels[1:], *row)) for row in rows]
        columns = zip(*results[::order], strict=True)
        joined: list[Array | None] = []
        for column, mapped in zip(columns, levels[0] if reverse else all_mapped, strict=True):
            join = (
                self.arrays.stack if mapped else functools.partial(functools.reduce, operator.add)
            )
            joined.append(None if column[0] is None else join(column))
        return joined

    def _row_vjp(
        self, rule: Rule, wrt: Mask, inputs: list[Array], outputs: list[Array], seeds: Derivatives
    ) -> Derivatives:
        inputs = self._protected(inputs)
        args, given = self._in_signature_order(inputs)
        result = self._result_tree()
        cotangent = result.build([self.arrays.adjoint(s) for s in self._dense(seeds, outputs)])
        returned = rule(args, result.build(self._protected(outputs)), cotangent)
        if not isinstance(returned, tuple | list) and given == 1:
            returned = (returned,)
        if isinstance(returned, tuple | list) and given <= len(returned) < len(args):
            returned = (*returned, *[None] * (len(args) - len(returned)))
        tree, leaves = Tree.flatten(args, self.body.framework)
        found = tree.match(returned, f"{self.body.name}: the vjp rule's result")
        by_leaf = dict(zip(map(id, leaves), found, strict=True))
        gradients: list[Array | None] = []
        for i, (array, wanted) in enumerate(zip(inputs, wrt, strict=True)):
            gradient = by_leaf[id(array)] if wanted else None
            if wanted:
                gradient = self._checked(gradient, "vjp", i)
            gradients.append(gradient if gradient is None else self.arrays.adjoint(gradient))
        return gradients

    def _row_jvp(
        self, rule: Rule, inputs: list[Array], outputs: list[Array], seeds: Derivatives
    ) -> Derivatives:
        inputs = self._protected(inputs)
        args, _ = self._in_signature_order(inputs)
        tangents, _ = self._in_signature_order(self._dense(seeds, inputs))
        # An argument with no array in it has no tangent.
        tangents = tuple(None if t is a else t for t, a in zip(tangents, args, strict=True))
        result = self._result_tree()
        returned = rule(args, result.build(self._protected(outputs)), tangents)
        found = result.match(returned, f"{self.body.name}: the jvp rule's result")
        return [
            self._checked(tangent, "jvp", i) if _core.describe(output)[0].inexact else None
            for i, (tangent, output) in enumerate(zip(found, outputs, strict=True))
        ]

    def _checked(self, derivative: object, rule: str, leaf: int) -> Array:
        def path() -> str:
            return (self.body.paths() if rule == "vjp" else self._result_tree().paths("result"))[
                leaf
            ]

        if derivative is None:
            raise NotImplementedError(
                f"{self.body.name}: the derivative of {path()} was asked for, but the {rule} rule "
                "returns None for it. Extend the rule, or do not differentiate it."
            )
        if _core.framework_of(derivative) is not self.body.framework:
            raise TypeError(
                f"{self.body.name}: the {rule} rule returns a {type(derivative).__name__} for "
                f"{path()}. Return an array of {self.target.adapter.name}."
            )
        retained = self.body.framework.mutable and self.target.views_retained(derivative)
        return self.target.clone(derivative) if retained else derivative

    def _result_tree(self) -> Tree:
        assert self.body.result is not None
        return self.body.result

    def _in_signature_order(self, arrays: Sequence[Array]) -> tuple[tuple[Any, ...], int]:
        """The arguments with their defaults, and how many lead up to the last that was passed."""
        args, kwargs = self.body.arguments(arrays)
        unused = 0
        with contextlib.suppress(TypeError, ValueError):
            if "signature" not in self.body.plan:
                self.body.plan["signature"] = inspect.signature(self.body.function)
            signature = self.body.plan["signature"]
            bound = signature.bind(*args, **kwargs)
            # A ufunc's options, such as `out` and `casting`, are no operands.
            if not hasattr(self.body.function, "nin"):
                unused = _trailing_defaults(signature, bound.arguments)
                bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        return (*args, *kwargs.values()), len(args) + len(kwargs) - unused

    def _protected(self, arrays: Sequence[Array]) -> list[Array]:
        return [self.target.protect(array) for array in arrays]

    def _dense(self, seeds: Derivatives, primals: Sequence[Array]) -> list[Array]:
        """The seeds with their zeros filled in, as arrays that a rule may overwrite."""
        mutable = self.body.framework.mutable
        return [
            self.body.framework.zeros(*_core.describe(primal))
            if seed is None
            else (self.target.clone(seed) if mutable else seed)
            for seed, primal in zip(seeds, primals, strict=True)
        ]


def _trailing_defaults(signature: inspect.Signature, passed: Container[str]) -> int:
    count = 0
    for name, parameter in reversed([*signature.parameters.items()]):
        if name in passed:
            break
        count += parameter.default is not parameter.empty
    return count
