"""TensorFlow, as a source and as a target."""

from ..._protocol import Adapter
from .arrays import TensorFlowArrays
from .autodiff import TensorFlowAutodiff
from .models import TensorFlowModels
from .source import TensorFlowSource, batching, traces
from .target import TensorFlowTarget

batching.register()
traces.listen()

ADAPTER = Adapter(
    "tf",
    ("tensorflow", "keras"),
    TensorFlowArrays(),
    TensorFlowTarget(),
    TensorFlowSource(),
    TensorFlowAutodiff(),
    TensorFlowModels(),
)
