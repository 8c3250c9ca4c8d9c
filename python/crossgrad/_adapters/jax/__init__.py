"""The adapter for JAX."""

from ..._protocol import Adapter
from .arrays import JaxArrays
from .autodiff import JaxAutodiff
from .models import JaxModels
from .source import JaxSource, traces
from .target import JaxTarget

traces.listen()

ADAPTER = Adapter(
    "jax", ("jax", "jaxlib"), JaxArrays(), JaxTarget(), JaxSource(), JaxAutodiff(), JaxModels()
)
