"""What each of torch's private entry points must do. Each check gets a new thread."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch


def _ones(**options: Any) -> Any:
    return torch.ones(2, dtype=torch.float32, device="cpu", **options)


class _Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any) -> Any:
        return x + x


def _switches(ask: Callable[[], object], block: contextlib.AbstractContextManager[Any]) -> bool:
    """Whether `ask` is true inside the block, and only there."""
    before = ask()
    with block:
        inside = ask()
    return bool(inside and not before and not ask())


def forbids_capture(utils: Any) -> bool:
    return "aten._local_scalar_dense" in utils.FORBIDDEN_CUDAGRAPH_OPS


def sets_versions(set_versions: Any) -> bool:
    set_versions([x := _ones()], [7])
    return bool(x._version == 7)


def counts_writes(_: object) -> bool:
    x = _ones()
    alias, before = x.detach(), x._version
    x.sum()
    is_still = alias._version == before
    x[:1].add_(1)
    return bool(is_still and alias._version != before)


def is_exchange_table(table: object) -> bool:
    """The runtime checks the table's version."""
    return '"dlpack_exchange_api"' in repr(table)


def lists_containers(nodes: Any) -> bool:
    children, context = nodes[dict].flatten_fn({"a": 1})
    return bool(nodes[dict].unflatten_fn([2 * children[0]], context) == {"a": 2})


def applies_functions(base: Any) -> bool:
    result = vars(base)["apply"].__get__(None, _Twice)(_ones(requires_grad=True))
    return result.tolist() == [2, 2] and result.grad_fn is not None


def names_functions() -> bool:
    return type(_Twice.apply(_ones(requires_grad=True)).grad_fn)._forward_cls is _Twice


def is_idle(ask: Callable[[], object]) -> bool:
    return ask() is False


def sets_grad_mode(switch: Callable[[bool], object]) -> bool:
    with torch.enable_grad():
        switch(False)
        is_off = not torch.is_grad_enabled()
        switch(True)
        return is_off and torch.is_grad_enabled()


def sees_autocast(ask: Callable[[], object]) -> bool:
    before = ask()
    torch.set_autocast_enabled("cpu", True)
    inside = ask()
    torch.set_autocast_enabled("cpu", False)
    return bool(inside and not before)


@contextlib.contextmanager
def _mapping() -> Iterator[int]:
    """The level that `torch.vmap` opens, without the slow imports of its first call."""
    level = torch._C._functorch._vmap_increment_nesting(2, "error")
    try:
        yield level
    finally:
        torch._C._functorch._vmap_decrement_nesting()


def sees_transforms(ask: Callable[[], object]) -> bool:
    return _switches(ask, _mapping())


def describes_transforms(functorch: Any) -> bool:
    x = _ones()
    with _mapping() as level:
        (top,) = functorch.get_interpreter_stack()
        batched = functorch._add_batch_dim(x, 0, level)
        tracked = functorch._wrap_for_grad(x, level)
        return bool(
            top.key() == functorch.TransformType.Vmap != functorch.TransformType.Jvp
            and top.level() == functorch.maybe_current_level() == level
            and functorch.maybe_get_level(batched) == level
            and functorch.is_functorch_wrapped_tensor(batched)
            and not functorch.is_functorch_wrapped_tensor(x)
            and functorch.is_gradtrackingtensor(tracked)
            and not functorch.is_gradtrackingtensor(batched)
            and functorch.get_unwrapped(batched) is x
        )


def suspends_batches(as_batch: Any, unwrap: Any, wrap: Any, pop: Any, push: Any) -> bool:
    x, stack = _ones(), torch._C._functorch.get_interpreter_stack
    with _mapping() as level:
        whole, axis = unwrap(wrap(x, 0, level), level)
        suspended = pop()
        try:
            is_outside = not stack()
        finally:
            push(suspended)
        (top,) = stack()
        is_back = top.level() == level and as_batch(top).batchSize() == len(x)
        return is_outside and is_back and whole is x and axis == 0 and unwrap(x, level)[1] is None


def leaves_transforms(outside: Callable[[], Any]) -> bool:
    with _mapping(), outside():
        return not torch._C._functorch.get_interpreter_stack()


def leaves_modes(outside: Callable[[], Any]) -> bool:
    from torch.utils._python_dispatch import TorchDispatchMode

    with TorchDispatchMode(), outside():
        return not torch._C._len_torch_dispatch_stack()


def leaves_functions(outside: Callable[[], Any]) -> bool:
    with torch.device("meta"), outside():
        return not torch.empty(0).is_meta


def counts_storage_users(count: Callable[[int], int]) -> bool:
    x = _ones()
    storage = x.untyped_storage()
    before, view = count(storage._cdata), x.view(2)
    return before == 2 and count(storage._cdata) == 3 and view._base is x


def counts_dual_levels(forward_ad: Any) -> bool:
    # The level belongs to the process, and the caller may be inside it.
    is_inside: Callable[[], bool] = lambda: forward_ad._current_level >= 0  # noqa: E731
    return bool(is_inside() or _switches(is_inside, forward_ad.dual_level()))


def sees_forward_mode(ask: Callable[[], object]) -> bool:
    inside = []

    class Asking(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Any) -> Any:
            inside.append(ask())
            return x + x

    Asking.apply(_ones())
    return bool(ask()) and inside == [False]


def copies_each(copy: Callable[..., object]) -> bool:
    targets, sources = [_ones(), _ones()], [_ones() * 2, _ones() * 3]
    copy(targets, sources)
    return [x.tolist() for x in targets + sources] == [[2, 2], [3, 3]] * 2


def sees_operators(base: Any) -> bool:
    written: list[bool] = []

    class Watching(base):
        # torch's wrapper around this method would import the whole compiler.
        _should_skip_dynamo = classmethod(lambda _: False)

        def __torch_dispatch__(self, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
            written.append(func._schema.arguments[0].alias_info.is_write)
            return func(*args, **kwargs or {})

    x = _ones()
    with Watching():
        x.neg_()
    return written == [True] and x.tolist() == [-1, -1]


def counts_modes(depth: Callable[[], int]) -> bool:
    from torch.utils._python_dispatch import TorchDispatchMode

    return _switches(depth, TorchDispatchMode())


def finds_hooks(top: Callable[[bool], Any]) -> bool:
    before = top(False)
    with torch.autograd.graph.saved_tensors_hooks(id, repr):
        return before is None and tuple(top(False)) == (id, repr)


def batches(is_batched: Any, add: Any, remove: Any) -> bool:
    x = torch.arange(6, device="cpu").view(2, 3)
    rows = add(x, 0, 1)
    is_seen = is_batched(rows) and not is_batched(x) and rows.shape == (3,)
    return bool(is_seen and remove(rows, 1, 0, 0).equal(x) and not len(remove(x, 1, 0, 0)))


def _during_backward(ask: Callable[[Any, Any], object], keep: bool) -> object:
    """Asks about a node that this backward pass runs, and one that it skips."""
    x, y, answers = _ones(requires_grad=True), _ones(requires_grad=True), []
    wanted, skipped = x * 2, y * 2
    total = (wanted + skipped).sum()
    total.register_hook(lambda _: answers.append(ask(wanted.grad_fn, skipped.grad_fn)))
    torch.autograd.grad(total, x, retain_graph=keep)
    return answers[0]


def knows_kept_graphs(keeps: Callable[[], bool]) -> bool:
    return all(_during_backward(lambda *_: keeps(), keep) is keep for keep in (True, False))


def knows_needed_nodes(will_run: Callable[[Any], bool]) -> bool:
    return _during_backward(lambda *nodes: list(map(will_run, nodes)), False) == [True, False]


def knows_selective_passes(fills_all: Callable[[], bool]) -> bool:
    return fills_all() is True and _during_backward(lambda *_: fills_all(), False) is False


def runs_backward(engine: Any) -> bool:
    x, unused, seed = _ones(requires_grad=True), _ones(requires_grad=True), _ones() * 3
    roots = (x * x,)
    found, none = engine.run_backward(roots, (seed,), True, False, (x, unused), True, False)
    is_returned = found.tolist() == [6, 6] and not found.requires_grad and none is x.grad is None
    engine.run_backward(roots, (seed,), False, False, (), True, True)
    return is_returned and x.grad.tolist() == [6, 6]


def names_streams(raw: Any, device: Any, get: Any, _: Any) -> bool:
    """Setting a stream would give this thread's device a context, so that is not tried."""
    stream = torch.cuda.current_stream()
    index = stream.device_index
    described = stream.stream_id, index, stream.device_type
    return bool(device() == index and raw(index) == stream.cuda_stream and get(index) == described)


def hides_frames(eval_frame: Any) -> bool:
    skip = eval_frame._FrameAction.SKIP
    strategy = eval_frame._FrameExecStrategy(skip, skip)
    eval_frame.set_code_exec_strategy((lambda: None).__code__, strategy)
    return bool(strategy.cur_action == strategy.recursive_action == skip)


def stacks_hooks(pop: Any, push: Any) -> bool:
    saved, x = [], torch.ones(1, device="cpu", requires_grad=True)
    push(lambda tensor: saved.append(tensor.shape), torch.ones)
    try:
        x.sin()
    finally:
        pop()
    x.sin()
    return len(saved) == 1


def replays_checkpoints(recall: Callable[..., Any]) -> bool:
    from torch.utils.checkpoint import checkpoint

    seen: list[tuple[int, bool]] = []

    def region(x: Any) -> Any:
        seen.append(recall(region, lambda: len(seen) + 1))
        return x.sin()

    for is_reentrant in True, False:
        x = _ones(requires_grad=True)
        checkpoint(region, x, use_reentrant=is_reentrant, preserve_rng_state=False).sum().backward()
    return seen == [(1, False), (1, True), (3, False), (3, True)]


def makes_fakes(make: Any) -> bool:
    """Making one would import the whole compiler, here on a thread that its caller waits for."""
    inspect.signature(make).bind(allow_non_fake_inputs=True, allow_fallback_kernels=False)
    return hasattr(make, "__torch_dispatch__") and hasattr(make, "from_tensor")


def patches_config(patch: Callable[..., Any]) -> bool:
    with patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return torch._functorch.config.fake_tensor_allow_unsafe_data_ptr_access is False


def guards_sizes(source: Any, make: Any, kinds: Any) -> bool:
    """Whether a branch on a symbolic size leaves a guard that other sizes fail."""
    shape_env = make()
    symbol = shape_env.create_symbol(8, source("n"), kinds.DYNAMIC)
    size = shape_env.create_symintnode(symbol, hint=8)
    is_small = bool(size < 16)
    return is_small and not all(guard.expr.xreplace({symbol: 32}) for guard in shape_env.guards)


def runs_python_kernels(enable: Any) -> bool:
    with enable():
        return "PythonDispatcher" in str(torch._C._dispatch_tls_local_include_set())


def decomposes(table: Any) -> bool:
    x = torch.tensor([-4.0, 1.0], device="cpu")
    return bool(torch.equal(table[torch.ops.aten.hardtanh.default](x), x.clamp(-1, 1)))


def numbers_nodes(running: Callable[[], Any], upcoming: Callable[[], int]) -> bool:
    y, seen = torch.ones((), device="cpu", requires_grad=True).sin(), []
    made = upcoming() - 1
    y.grad_fn.register_prehook(lambda _: seen.append(running()._sequence_nr()))
    y.backward()
    return seen == [made] and running() is None


def lists_module_states(states: Any) -> bool:
    """What FSDP's own states hold cannot be tried without a process group."""
    from torch.distributed import _composable_state as composable

    module, state = torch.nn.Module(), composable._State()
    composable._insert_module_state(module, state)
    return states.pop(module)() is state


def sees_frame_callbacks(ask: Any) -> bool:
    set_callback = torch._C._dynamo.eval_frame.set_eval_frame
    outside = ask()
    # `False` runs what is compiled already, and compiles nothing.
    previous = set_callback(False)
    inside = ask()
    set_callback(previous)
    return outside is None and inside is False


def reads_contexts(_: Any) -> bool:
    """Whether the methods of a function's context only set the attributes that torch reads."""
    ctx: Any = torch.autograd.function.FunctionCtx()
    ctx.save_for_backward(None)
    ctx.mark_non_differentiable(None, None)
    ctx.set_materialize_grads(False)
    expected = {"to_save": (None,), "non_differentiable": (None, None), "materialize_grads": False}
    return bool(vars(ctx) == expected)
