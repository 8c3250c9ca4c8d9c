"""PyTensor's variables are symbolic. When a compiled function runs, their values are NumPy's."""

from __future__ import annotations

import numpy as np
from pytensor.graph import Variable

from ..._core import Buffer, Profile
from ..._protocol import Array, Arrays
from ..._protocol.arrays import NUMPY_DTYPES


class PyTensorArrays(Arrays):
    # The operations copy what they take and give, so PyTensor never writes to shared memory.
    profile = Profile(NUMPY_DTYPES, layouts="any", mutable=False, takes_numpy=True)

    def owns(self, cls: type) -> bool:
        return issubclass(cls, Variable)

    def export(self, array: Array, stream: int | None) -> object:
        raise TypeError("it is symbolic. Evaluate it first, with eval() or pytensor.function.")

    def load(self, buffer: Buffer, stream: int | None) -> Array:
        return np.from_dlpack(buffer)
