"""Meets the uses of a tensor's data that pass no operator, while a body is traced."""

from __future__ import annotations

from typing import Any

import torch

from .branches import chosen
from .recorder import Recorder
from .subscripts import Subscripts

_COND = torch.ops.higher_order.cond
# torch's distributions raise unless this holds.
_VALIDATES = getattr(torch, "_is_all_true", None)
_NORMS = torch.nn.functional.batch_norm, torch.nn.functional.instance_norm
_READERS = {
    getattr(torch.Tensor, name): name
    for name in ("numpy", "tolist", "data_ptr", "__array__", "__dlpack__")
}


class Guards(torch.overrides.TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder, self._subscripts = recorder, Subscripts(recorder.is_unknown)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _COND:
            return chosen(*args)
        if func == torch.Tensor.data.__set__:
            self._recorder.refuse("it assigns to a tensor's .data", "make a new tensor")
        if func in _READERS and self._recorder.is_unknown(args[0]):
            cause = f"{_READERS[func]}() takes data out of torch"
            self._recorder.refuse(cause, "compute with torch's operators")
        if func == torch.Tensor.__getitem__:
            return self._subscripts.get(*args)
        if func is _VALIDATES and self._recorder.is_unknown(args[0]):
            torch.ops.aten._assert_async(args[0].all())
            return True
        if func is torch.Tensor.item and self._recorder.is_unknown(args[0]):
            # Arithmetic takes this for a number. A branch on it is refused later.
            number = args[0].detach().reshape(())
            return number.long() if number.dtype is torch.bool else number.clone()
        if func in _NORMS:
            with self._recorder.choosing_kernel():
                return func(*args, **(kwargs or {}))
        writes = self._recorder.writes
        function = self._subscripts.put if func == torch.Tensor.__setitem__ else func
        result = function(*args, **(kwargs or {}))
        if self._recorder.writes != writes:
            self._subscripts.write_back()
        return result
