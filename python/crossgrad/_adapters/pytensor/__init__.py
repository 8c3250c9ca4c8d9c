"""The adapter for PyTensor, which can only be the caller."""

from ..._protocol import Adapter
from .arrays import PyTensorArrays
from .source import PyTensorSource
from .target import NoTarget

ADAPTER = Adapter("pytensor", ("pytensor",), PyTensorArrays(), NoTarget(), PyTensorSource())
