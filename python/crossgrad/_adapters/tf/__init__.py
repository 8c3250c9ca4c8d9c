"""TensorFlow, as a source and as a target."""

from ..._protocol import Adapter
from . import batching
from .arrays import TensorFlowArrays
from .source import TensorFlowSource
from .target import TensorFlowTarget

batching.register()

ADAPTER = Adapter(
    "tf", ("tensorflow", "keras"), TensorFlowArrays(), TensorFlowTarget(), TensorFlowSource()
)
