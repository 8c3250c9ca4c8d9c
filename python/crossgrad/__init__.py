"""Call PyTorch, JAX, TensorFlow and Dr.Jit from one another, with derivatives."""

import atexit as _atexit

from . import _core
from ._core import Profile, Spec, __version__, set_residual_budget, stats

__all__ = [
    "Adapter",
    "Arrays",
    "Autodiff",
    "Bridge",
    "Calculus",
    "Capturer",
    "ConstantWeightWarning",
    "Functional",
    "FusionError",
    "GradcheckError",
    "Linearization",
    "Models",
    "Profile",
    "Source",
    "Spec",
    "Tape",
    "Target",
    "__version__",
    "check_adapter",
    "convert",
    "grad",
    "gradcheck",
    "jvp",
    "register_adapter",
    "register_lowering",
    "set_fusion_check",
    "set_residual_budget",
    "stats",
    "trace",
    "value_and_grad",
    "vjp",
    "wrap",
    "wrap_module",
]

_atexit.register(_core.shut_down)

# Type checkers know this name, and importing `typing` for it would double the start-up time.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._engine import Tape, grad, jvp, value_and_grad, vjp
    from ._fusion import register_lowering, set_fusion_check
    from ._gradcheck import GradcheckError, gradcheck
    from ._modules import wrap_module
    from ._protocol import (
        Adapter,
        Arrays,
        Autodiff,
        Bridge,
        Calculus,
        Functional,
        Linearization,
        Models,
        Source,
        Target,
    )
    from ._protocol.fusion import FusionError
    from ._protocol.replay import Capturer
    from ._runtime.captured import ConstantWeightWarning
    from ._runtime.registry import register_adapter
    from ._tools.check_adapter import check_adapter
    from ._trace import trace
    from ._wrap import convert, wrap
else:
    _MODULES = {
        "_tools.check_adapter": ("check_adapter",),
        "_engine": ("Tape", "grad", "jvp", "value_and_grad", "vjp"),
        "_fusion": ("register_lowering", "set_fusion_check"),
        "_protocol.fusion": ("FusionError",),
        "_protocol.replay": ("Capturer",),
        "_gradcheck": ("GradcheckError", "gradcheck"),
        "_modules": ("wrap_module",),
        "_protocol": (
            "Adapter",
            "Arrays",
            "Autodiff",
            "Bridge",
            "Calculus",
            "Functional",
            "Linearization",
            "Models",
            "Source",
            "Target",
        ),
        "_runtime.registry": ("register_adapter",),
        "_runtime.captured": ("ConstantWeightWarning",),
        "_trace": ("trace",),
        "_wrap": ("convert", "wrap"),
    }

    def __getattr__(name):
        """Imports each part on first use."""
        for module, names in _MODULES.items():
            if name in names:
                found = getattr(__import__(module, globals(), None, [name], level=1), name)
                return globals().setdefault(name, found)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __all__


del TYPE_CHECKING
