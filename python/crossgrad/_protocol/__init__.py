"""What the runtime and the features ask of a framework, with a file for each part of `Adapter`.

Everything here is flat: lists of arrays, and masks with one flag per array. `None` in a list of
derivatives means zero. A VJP is the adjoint under `Re <a, b>`, which is torch's and TF's
convention for complex numbers.
"""

from .adapter import Adapter
from .arrays import Arrays
from .autodiff import Autodiff, Values
from .flat import Array, Container, Derivatives, FlatFunction, Mask
from .linearization import Calculus, Linearization
from .models import Bridge, Functional, Models, Role, Weights
from .source import Source
from .target import Symbolic, SymbolicShape, Target

__all__ = [
    "Adapter",
    "Array",
    "Arrays",
    "Autodiff",
    "Bridge",
    "Calculus",
    "Container",
    "Derivatives",
    "FlatFunction",
    "Functional",
    "Linearization",
    "Mask",
    "Models",
    "Role",
    "Source",
    "Symbolic",
    "SymbolicShape",
    "Target",
    "Values",
    "Weights",
]
