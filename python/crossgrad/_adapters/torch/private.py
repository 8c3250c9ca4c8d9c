"""torch's private entry points. Each is `None` where it is missing, changed or switched off."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from ..._runtime.probes import essential, holds, on_first_use, probe, refusal, shared, together
from . import expectations as expect

F = TypeVar("F", bound=Callable[..., Any])

# Writes to shared memory would go unnoticed, and nothing public counts them.
if essential("torch", "Tensor._version", expect.counts_writes) is None:
    raise refusal("crossgrad: sharing memory with torch", "torch.Tensor._version")

exchange_table = probe("torch", "Tensor.__dlpack_c_exchange_api__", expect.is_exchange_table)
pytree_nodes = probe("torch.utils._pytree", "SUPPORTED_NODES", expect.lists_containers)
# The engine's `apply`, without the argument binding that `Function.apply` puts before it.
function_base = probe("torch._C", "_FunctionBase", expect.applies_functions)
is_jit_tracing = probe("torch._C", "_is_tracing", expect.is_idle)
set_grad_enabled = probe("torch._C", "_set_grad_enabled", expect.sets_grad_mode)
any_autocast = probe("torch._C", "_is_any_autocast_enabled", expect.sees_autocast)
transforms_active = probe("torch._C", "_are_functorch_transforms_active", expect.sees_transforms)
functorch = probe("torch._C", "_functorch", expect.describes_transforms)
as_batch, unwrap_batched, wrap_batched, pop_transform, push_transform = together(
    "torch._C._functorch",
    "CVmapInterpreterPtr _unwrap_batched _add_batch_dim pop_dynamic_layer_stack "
    "push_dynamic_layer_stack",
    expect.suspends_batches,
)
storage_users = probe("torch._C", "_storage_Use_Count", expect.counts_storage_users)
forward_ad = probe("torch.autograd", "forward_ad", expect.counts_dual_levels)
copy_each = probe("torch", "_foreach_copy_", expect.copies_each)
dispatch_mode = probe("torch.utils._python_dispatch", "TorchDispatchMode", expect.sees_operators)
dispatch_depth = probe("torch._C", "_len_torch_dispatch_stack", expect.counts_modes)
saved_tensor_hooks = probe(
    "torch._C", "_autograd._top_saved_tensors_default_hooks", expect.finds_hooks
)
pop_hooks, push_hooks = together(
    "torch._C._autograd",
    "_pop_saved_tensors_default_hooks _push_saved_tensors_default_hooks",
    expect.stacks_hooks,
)
active_ddp = probe(
    "torch.nn.parallel", "DistributedDataParallel._get_active_ddp_module", lambda ask: ask() is None
)
graph_task = probe("torch._C", "_current_graph_task_id", lambda ask: ask() == -1)
has_forward_mode = probe("torch._C", "_is_fwd_grad_enabled", expect.sees_forward_mode)
# The batching behind `is_grads_batched=` and `vectorize=`, which is older than `torch.func`.
is_legacy_batched, add_batch_dim, remove_batch_dim = together(
    "torch",
    "_C._functorch.is_legacy_batchedtensor _add_batch_dim _remove_batch_dim",
    expect.batches,
)
eval_frame = probe("torch._C", "_dynamo.eval_frame", expect.hides_frames)
frame_callback = probe(
    "torch._C", "_dynamo.eval_frame.get_eval_frame_callback", expect.sees_frame_callbacks
)
context_attributes = probe("torch._C", "_FunctionBase.to_save", expect.reads_contexts)


def _symbolic_sizes() -> list[Any]:
    source = probe("torch._dynamo.source", "ConstantSource")
    works = functools.partial(expect.guards_sizes, source)
    return [
        *together("torch.fx.experimental.symbolic_shapes", "ShapeEnv DimDynamic", works),
        source,
    ]


_KEEPS_GRAPH = "_autograd._get_current_graph_task_keep_graph"
_STREAMS = "_cuda_getCurrentRawStream _cuda_getDevice _cuda_getCurrentStream _cuda_setStream"
# A backward pass starts a thread for each GPU.
__getattr__ = on_first_use(
    globals(),
    keeps_graph=lambda: probe("torch._C", _KEEPS_GRAPH, expect.knows_kept_graphs),
    will_run=lambda: probe("torch._C", "_will_engine_execute_node", expect.knows_needed_nodes),
    fills_all_leaves=lambda: probe(
        "torch.autograd", "_is_checkpoint_valid", expect.knows_selective_passes
    ),
    fake_mode=lambda: probe("torch._subclasses.fake_tensor", "FakeTensorMode", expect.makes_fakes),
    patch_config=lambda: probe("torch._functorch.config", "patch", expect.patches_config),
    outside_transforms=lambda: probe(
        "torch._functorch.pyfunctorch",
        "temporarily_clear_interpreter_stack",
        expect.leaves_transforms,
    ),
    outside_modes=lambda: essential(
        "torch.utils._python_dispatch", "_disable_current_modes", expect.leaves_modes
    ),
    outside_functions=lambda: essential(
        "torch._C", "DisableTorchFunction", expect.leaves_functions
    ),
    decompositions=lambda: essential("torch._decomp", "decomposition_table", expect.decomposes),
    **shared(
        "running_node next_node",
        lambda: together(
            "torch._C", "_current_autograd_node _autograd._get_sequence_nr", expect.numbers_nodes
        ),
    ),
    set_versions=lambda: probe(
        "torch._C", "_autograd._unsafe_set_version_counter", expect.sets_versions
    ),
    inductor_utils=lambda: essential("torch._inductor", "utils", expect.forbids_capture),
    module_states=lambda: probe(
        "torch.distributed._composable_state", "_module_state_mapping", expect.lists_module_states
    ),
    symbolic_sizes=_symbolic_sizes,
    symbolic_kernels=lambda: probe(
        "torch._dispatch.python", "enable_python_dispatcher", expect.runs_python_kernels
    ),
    engine=lambda: probe("torch.autograd", "Variable._execution_engine", expect.runs_backward),
    **shared(
        "raw_stream get_device get_stream set_stream",
        lambda: together("torch._C", _STREAMS, expect.names_streams),
    ),
)


@functools.cache
def _nodes_name_functions() -> bool:
    return holds("torch.autograd.Function._forward_cls", expect.names_functions)


_checkpoints_are_known: list[bool] = []


def require_known_checkpoints(recall: Callable[..., Any]) -> None:
    """Checkpoints are found by the names of their frames and variables."""
    if not _checkpoints_are_known:
        # The check's own checkpoints come by here too.
        _checkpoints_are_known.append(True)
        _checkpoints_are_known[0] = holds(
            "torch.utils.checkpoint.frames", lambda: expect.replays_checkpoints(recall)
        )
    if not _checkpoints_are_known[0]:
        raise refusal("crossgrad: a call in torch's checkpoint", "its frames")


def function_behind(node_type: type) -> Any:
    """The `autograd.Function` whose nodes have this type, or `None` for a built-in operator."""
    if not issubclass(node_type, torch.autograd.function.BackwardCFunction):
        return None
    if not _nodes_name_functions():
        raise refusal("crossgrad: this derivative of a custom Function", "_forward_cls")
    return node_type._forward_cls  # type: ignore[attr-defined]


def hidden_from_dynamo(function: F) -> F:
    """Keeps `torch.compile` from compiling a body frame by frame, after a graph break."""
    if eval_frame is None:
        # This imports the whole compiler, and costs a little on each call.
        return cast(F, torch.compiler.disable(function))
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function
