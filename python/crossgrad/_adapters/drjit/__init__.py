"""Dr.Jit, and Mitsuba, whose array types are Dr.Jit's."""

from ..._protocol import Adapter
from .arrays import DrJitArrays
from .autodiff import DrJitAutodiff
from .source import DrJitSource
from .target import DrJitTarget

ADAPTER = Adapter(
    "drjit", ("drjit", "mitsuba"), DrJitArrays(), DrJitTarget(), DrJitSource(), DrJitAutodiff()
)
