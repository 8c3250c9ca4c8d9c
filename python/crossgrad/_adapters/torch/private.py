"""torch's private entry points. Each is `None` where it is missing or switched off."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from ..._private import probe

F = TypeVar("F", bound=Callable[..., Any])

exchange_table = probe("torch", "Tensor.__dlpack_c_exchange_api__")
pytree_nodes = probe("torch.utils._pytree", "SUPPORTED_NODES")
# The engine's `apply`, without the argument binding that `Function.apply` puts before it.
function_base = probe("torch._C", "_FunctionBase")
is_jit_tracing = probe("torch._C", "_is_tracing")
any_autocast = probe("torch._C", "_is_any_autocast_enabled")
transforms_active = probe("torch._C", "_are_functorch_transforms_active")
functorch = probe("torch._C", "_functorch")
storage_users = probe("torch._C", "_storage_Use_Count")
keeps_graph = probe("torch._C", "_autograd._get_current_graph_task_keep_graph")
will_run = probe("torch._C", "_will_engine_execute_node")
forward_ad = (
    probe("torch.autograd", "forward_ad")
    if probe("torch.autograd.forward_ad", "_current_level") is not None
    else None
)
copy_each = probe("torch", "_foreach_copy_")
engine = probe("torch.autograd", "Variable._execution_engine")
dispatch_mode = probe("torch.utils._python_dispatch", "TorchDispatchMode")
dispatch_depth = probe("torch._C", "_len_torch_dispatch_stack")
saved_tensor_hooks = probe("torch._C", "_autograd._top_saved_tensors_default_hooks")
graph_task = probe("torch._C", "_current_graph_task_id")
has_forward_mode = probe("torch._C", "_is_fwd_grad_enabled")
# The batching behind `is_grads_batched=` and `vectorize=`, which is older than `torch.func`.
is_legacy_batched = probe("torch._C", "_functorch.is_legacy_batchedtensor")
add_batch_dim = probe("torch", "_add_batch_dim")
remove_batch_dim = probe("torch", "_remove_batch_dim")
raw_stream = probe("torch._C", "_cuda_getCurrentRawStream")
get_device = probe("torch._C", "_cuda_getDevice")
get_stream = probe("torch._C", "_cuda_getCurrentStream")
set_stream = probe("torch._C", "_cuda_setStream")
eval_frame = (
    probe("torch._C", "_dynamo.eval_frame")
    if probe("torch._C", "_dynamo.eval_frame._FrameExecStrategy") is not None
    else None
)


def hidden_from_dynamo(function: F) -> F:
    """Keeps `torch.compile` from compiling a body frame by frame, after a graph break."""
    if eval_frame is None:
        # This imports the whole compiler, and costs a little on each call.
        return cast(F, torch.compiler.disable(function))
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function
