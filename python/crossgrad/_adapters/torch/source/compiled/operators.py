"""The two operators by which a compiled graph runs a call and its derivatives.

The call's last result is a key that keeps its node. torch saves and frees the key as it does any
activation, so residuals live exactly as long as the graph that needs them.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import checkpoint

from ....._core import KEY, Node, Op, Recipe, Tree, framework_of
from ....._protocol import Array
from ... import private
from .. import checkpointing
from ..distributed import fsdp
from ..watch import Watch
from . import outline
from .lent import Copies
from .site import CallSite

# Inductor's kernels assume this alignment of every operator's results.
_ALIGNMENT = 16
# A CUDA graph would replay the kernels without running the body.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_LIBRARY = torch.library.Library("crossgrad", "FRAGMENT")
# The key's storage carries it from one operator to the other.
_WATCH = "_crossgrad_watch"
_WHY_COPIED = "fully_shard frees it, and a compiled call keeps it for the backward pass"


class Type(NamedTuple):
    shape: Sequence[Any]
    dtype: Any
    device: Any


class _Operation(NamedTuple):
    """All that an operator knows before it runs. A result is a rank, a dtype and a device."""

    name: str
    recipe: Recipe
    results: list[tuple[int, Any, Any]]

    def types(self, sizes: Sequence[Any]) -> list[Type]:
        rest = iter(sizes)
        return [Type(tuple(itertools.islice(rest, rank)), *kind) for rank, *kind in self.results]


_operations: dict[str, _Operation] = {}
_KEY = Type(KEY.shape, torch.int32, torch.device("cpu"))


def describe(name: str, recipe: Recipe, results: Sequence[Type]) -> tuple[str, list[Any]]:
    """An operator's last two arguments: a text for the operation, and its results' sizes."""
    operation = _Operation(name, recipe, [(len(r.shape), r.dtype, r.device) for r in results])
    # The text says it all, since torch's caches compare graphs between processes.
    _operations[repr(operation)] = operation
    return repr(operation), [size for result in results for size in result.shape]


def _define(name: str, schema: str, kernel: Callable[..., list[Array]]) -> Any:
    """An operator that autograd passes by. `staging` binds it only where nothing is recorded."""
    operator = torch.library.custom_op(
        f"crossgrad::{name}", kernel, mutates_args=(), schema=schema, tags=_TAGS
    )
    # These keys come before `custom_op`'s, whose layers of Python take as long as a small body.
    for device in "CPU", "CUDA":
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, f"Autograd{device}")
        _LIBRARY.impl(name, private.hidden_from_dynamo(kernel), device)
    return operator


def _call(
    token: str,
    collect: bool,
    tensors: list[Array],
    integers: list[int],
    floats: list[Array],
    text: str,
    sizes: list[int],
) -> list[Array]:
    site, operation = CallSite.find(token), _operations[text]
    # An operator runs below autograd, where a nested torch body could record nothing.
    with torch.inference_mode(False), torch.no_grad():
        # The graph reuses its own buffers once this returns, and the target may still hold them.
        shared = [
            flag and isinstance(x, torch.nn.Parameter) for x, flag in zip(tensors, site.shared)
        ]
        freed = fsdp.about_to_be_freed(tensors) if (has_shared := True in shared) else []
        given = [
            x.detach() if shared[n] and n not in freed else x.clone() for n, x in enumerate(tensors)
        ]
        edits = site.with_edits(given) if site.edited else contextlib.nullcontext()
        with edits, site.prepared(given, integers, [x.item() for x in floats]) as prepared:
            op, inputs, lent = prepared
            op, copies = op.following(operation.recipe), lent and Copies(lent)
            for n in (n for n in freed if n in site.order):
                op.report_copy(site.order.index(n), given[n].nbytes, _WHY_COPIED)
            outputs, node = checkpointing.run(op, inputs, None, collect)
        if copies and copies.changed() != site.refills:
            raise RuntimeError(
                f"{site.name}: the body changed a list, dict or object among its arguments in "
                "another way than when it was compiled, and a graph passes it only a copy. Return "
                "the new value instead, or make the call outside the compiled function."
            )
        _check_results(site, op, outputs, expected := operation.types(sizes))
        if node is not None and not (site.anchored or any(op.active)):
            raise RuntimeError(
                f"{site.name}: the body closes over weights that need gradients, which it did "
                "not when it was compiled. Compile it again after torch.compiler.reset()."
            )
        key = _zeros(_KEY) if node is None else torch.from_dlpack(node.key().capsule())
        if has_shared and node is not None and not op.copies:
            vars(key.untyped_storage())[_WATCH] = Watch(inputs, ())
        return [*_fresh(outputs, expected, inputs), key]


def _derivative(
    key: Array, kept: list[Array], seeds: list[Array], text: str, sizes: list[int]
) -> list[Array]:
    """The target may read what is `kept`. Results that the derivative does not give are zeros."""
    operation, words, results = _operations[text], key.tolist(), []
    expected = operation.types(sizes)
    if any(words):
        if (node := Node.find(words)) is None:
            raise RuntimeError(
                f"{operation.name}: the residuals of this call are gone, because a saved-tensor "
                "hook replaced their key with a copy. Have the hook keep small int32 tensors."
            )
        op = node.op().following(operation.recipe)
        if (watch := vars(key.untyped_storage()).get(_WATCH)) and watch.check(op):
            raise watch.refusal(op)
        with torch.inference_mode(False), torch.no_grad():
            results = _fresh(op.apply(node, [*[None] * op.primals, *seeds]), expected, [])
    return [*results, *map(_zeros, expected[len(results) :])]


call = _define(
    "call",
    "(str token, bool collect, Tensor[] tensors, SymInt[] integers, Tensor[] floats, "
    "str text, SymInt[] sizes) -> Tensor[]",
    _call,
)
derivative = _define(
    "derivative",
    "(Tensor key, Tensor[] kept, Tensor[] seeds, str text, SymInt[] sizes) -> Tensor[]",
    _derivative,
)


@derivative.register_fake
def _fake_results(*arguments: Any) -> list[Array]:
    *_, text, sizes = arguments
    return list(map(_zeros, _operations[text].types(sizes)))


call.register_fake(lambda *arguments: [*_fake_results(*arguments), _zeros(_KEY)])


# As an effect, the call is never dropped, merged, reordered or recomputed.
call.register_effect(torch.library.EffectType.ORDERED)
# That hides its tag from Inductor, which would then capture it in a CUDA graph.
if private.inductor_utils is not None:
    private.inductor_utils.FORBIDDEN_CUDAGRAPH_OPS |= {"with_effects"}
# Until torch's selective checkpoints learnt of effects, their policy had the last word.
if not hasattr(checkpoint, "_is_cacheable_effect"):
    checkpoint.SAC_IGNORED_OPS.add(torch.ops.crossgrad.call.default)


def _zeros(type_: Type) -> Array:
    return torch.zeros(type_.shape, dtype=type_.dtype, device=type_.device)


def _check_results(site: CallSite, op: Op, outputs: list[Array], expected: list[Type]) -> None:
    result = op.result(outputs)
    if outline.Leaves(outline.RESULTS).take(result) != site.result:
        raise ValueError(
            f"{site.name}: the result's structure, or a leaf other than an array, is not what "
            "it was when compiled. Return data as arrays, or declare the result with out=."
        )
    for n, (output, (shape, dtype, _)) in enumerate(zip(outputs, expected)):
        if output.shape != shape or output.dtype != dtype:
            path = Tree.flatten(result, framework_of(output))[0].paths("result")[n]
            raise ValueError(
                f"{site.name}: {path} is {output.dtype}{list(output.shape)}, not "
                f"{dtype}{list(shape)} as inferred when it was compiled. Compiled code needs "
                "shapes that do not depend on the data: pad the result, and declare its shape "
                "with out=."
            )


def _fresh(results: list[Array], types: list[Type], inputs: Sequence[Array]) -> list[Array]:
    """The results as the graph takes them: contiguous, aligned, and its own to overwrite."""
    taken, fresh = set(map(id, inputs)), []
    for result, (_, _, device) in zip(results, types):
        is_fit = result.is_contiguous() and not result.data_ptr() % _ALIGNMENT
        if not is_fit or id(result) in taken or result.device != device:
            result = result.to(device, copy=True, memory_format=torch.contiguous_format)
        fresh.append(result)
    return fresh
