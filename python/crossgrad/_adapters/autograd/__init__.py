"""The adapter for HIPS autograd, whose arrays are NumPy's, in boxes while they are traced."""

from ..._protocol import Adapter
from .arrays import AutogradArrays
from .source import AutogradSource
from .target import AutogradTarget

ADAPTER = Adapter("autograd", ("autograd",), AutogradArrays(), AutogradTarget(), AutogradSource())
