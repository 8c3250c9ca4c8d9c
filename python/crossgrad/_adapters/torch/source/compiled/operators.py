"""The two operators by which a compiled graph runs a call and its derivatives.

The call's last result is a key that keeps its node on the tape. torch saves and frees the key as
it does any activation, so residuals live exactly as long as the graph that needs them.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch.utils import checkpoint

from ....._core import KEY, Node, Op, Tree, framework_of
from ....._protocol import Array
from .. import checkpointing
from . import outline
from .lent import Copies
from .program import Program

Type: TypeAlias = tuple[Sequence[Any], Any, Any]
"""A tensor's shape, dtype and device."""

# Inductor's kernels assume this alignment of every operator's results.
_ALIGNMENT = 16
# A CUDA graph would replay the kernels without running the body.
_TAGS = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op(
    "crossgrad::call",
    mutates_args=(),
    schema="(str token, str steps, bool collect, Tensor[] tensors, SymInt[] integers, "
    "Tensor[] floats, str types, SymInt[] sizes) -> Tensor[]",
    tags=_TAGS,
)
def call(
    token: str,
    steps: str,
    collect: bool,
    tensors: list[Array],
    integers: list[int],
    floats: list[Array],
    types: str,
    sizes: list[int],
) -> list[Array]:
    program = Program.find(token)
    with _as_in_eager_code():
        # The graph reuses its own buffers once this returns, and the target may still hold them.
        given = [
            tensor.detach() if shared and isinstance(tensor, torch.nn.Parameter) else tensor.clone()
            for tensor, shared in zip(tensors, program.shared)
        ]
        numbers = integers, [number.item() for number in floats]
        with program.prepared(given, *numbers) as (op, inputs, lent):
            op, copies = _follow(op, steps), lent and Copies(lent)
            outputs, node = checkpointing.run(op, inputs, None, collect)
        if copies and copies.changed() != program.refills:
            raise RuntimeError(
                f"{program.name}: the body changed a list, dict or object among its arguments in "
                "another way than when it was compiled, and a graph passes it only a copy. Return "
                "the new value instead, or make the call outside the compiled function."
            )
        _check_results(program, op, outputs, _unpack(types, sizes))
        if node is None:
            key = _zeros((KEY.shape, torch.int32, "cpu"))
        elif program.anchored or any(op.active):
            key = torch.from_dlpack(node.key().capsule())
        else:
            raise RuntimeError(
                f"{program.name}: the body closes over weights that need gradients, which it did "
                "not when it was compiled. Compile it again after torch.compiler.reset()."
            )
        return [*_fresh(outputs, _unpack(types, sizes), inputs), key]


@torch.library.custom_op(
    "crossgrad::derivative",
    mutates_args=(),
    schema="(str name, str steps, Tensor key, Tensor[] kept, Tensor[] seeds, str types, "
    "SymInt[] sizes) -> Tensor[]",
    tags=_TAGS,
)
def derivative(
    name: str,
    steps: str,
    key: Array,
    kept: list[Array],
    seeds: list[Array],
    types: str,
    sizes: list[int],
) -> list[Array]:
    """Results past the derivative's own are zeros, as are all those of a call with no node."""
    words, expected = key.tolist(), _unpack(types, sizes)
    results = []
    with _as_in_eager_code():
        if any(words):
            node = Node.find(words)
            if node is None:
                raise RuntimeError(
                    f"{name}: the residuals of this call are gone, because a saved-tensor hook "
                    "replaced their key with a copy. Have the hook keep small int32 tensors."
                )
            op = _follow(node.op(), steps)
            results = _fresh(op.apply(node, [*[None] * op.primals, *seeds]), expected, [])
        return [*results, *map(_zeros, expected[len(results) :])]


@call.register_fake
def _(*arguments: Any) -> list[Array]:
    return [*map(_zeros, _unpack(*arguments[-2:])), _zeros((KEY.shape, torch.int32, "cpu"))]


@derivative.register_fake
def _(*arguments: Any) -> list[Array]:
    return list(map(_zeros, _unpack(*arguments[-2:])))


@derivative.register_autograd
def _(*_: object) -> None:
    raise NotImplementedError(
        "crossgrad: a compiled graph's backward pass has no second derivative of a wrapped call. "
        "Take it with torch.func, or without torch.compile."
    )


# As an effect, the call is never dropped, merged, reordered or recomputed.
call.register_effect(torch.library.EffectType.ORDERED)
# Until torch's selective checkpoints learnt of effects, their policy had the last word.
if not hasattr(checkpoint, "_is_cacheable_effect"):
    checkpoint.SAC_IGNORED_OPS.add(torch.ops.crossgrad.call.default)


def pack(types: Sequence[Type]) -> tuple[str, list[Any]]:
    """Types as an operator's arguments. Only sizes can be symbolic."""
    text = " ".join(f"{dtype},{device},{len(shape)}" for shape, dtype, device in types)
    return text, [size for shape, _, _ in types for size in shape]


def _unpack(text: str, sizes: Sequence[Any]) -> list[Type]:
    remaining = iter(sizes)
    fields = (part.removeprefix("torch.").split(",") for part in text.split())
    return [
        (tuple(itertools.islice(remaining, int(rank))), getattr(torch, dtype), device)
        for dtype, device, rank in fields
    ]


def _zeros(type_: Type) -> Array:
    shape, dtype, device = type_
    return torch.zeros(shape, dtype=dtype, device=device)


_parse = functools.lru_cache(maxsize=1024)(json.loads)


def _follow(op: Op, steps: str) -> Op:
    for name, *arguments in _parse(steps):
        op = op.batched(*arguments)[0] if name == "batched" else getattr(op, name)(*arguments)
    return op


@contextlib.contextmanager
def _as_in_eager_code() -> Iterator[None]:
    """An operator runs below autograd, where a nested torch body could record nothing."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _check_results(program: Program, op: Op, outputs: list[Array], expected: list[Type]) -> None:
    result = op.result(outputs)
    if outline.Leaves(outline.RESULTS).take(result) != program.result:
        raise ValueError(
            f"{program.name}: the result's structure, or a leaf other than an array, is not what "
            "it was when compiled. Return data as arrays, or declare the result with out=."
        )
    for n, (output, (shape, dtype, _)) in enumerate(zip(outputs, expected)):
        if output.shape != shape or output.dtype != dtype:
            path = Tree.flatten(result, framework_of(output))[0].paths("result")[n]
            raise ValueError(
                f"{program.name}: {path} is {output.dtype}{list(output.shape)}, not "
                f"{dtype}{list(shape)} as inferred when it was compiled. Compiled code needs "
                "shapes that do not depend on the data: pad the result, and declare its shape "
                "with out=."
            )


def _fresh(results: list[Array], types: list[Type], inputs: Sequence[Array]) -> list[Array]:
    """The results as the graph takes them: contiguous, aligned, and its own to overwrite."""
    taken, fresh = set(map(id, inputs)), []
    for result, (_, _, device) in zip(results, types):
        is_unfit = (
            id(result) in taken or not result.is_contiguous() or result.data_ptr() % _ALIGNMENT
        )
        fresh.append(result.to(device, copy=bool(is_unfit), memory_format=torch.contiguous_format))
    return fresh
