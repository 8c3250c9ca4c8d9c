"""The adapter for PyTorch."""

from ..._protocol import Adapter
from .arrays import TorchArrays
from .autodiff import TorchAutodiff
from .models import TorchModels
from .source import TorchSource
from .target import TorchTarget

ADAPTER = Adapter(
    "torch", ("torch",), TorchArrays(), TorchTarget(), TorchSource(), TorchAutodiff(), TorchModels()
)
