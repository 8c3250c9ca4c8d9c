"""CuPy's private entry point. It is `None` where it is missing, changed or switched off."""

from typing import Any

from ..._runtime.probes import probe


def _lists_generators(module: Any) -> bool:
    """Asking for a generator would touch the GPU."""
    is_read = "_random_states" in module.get_random_state.__code__.co_names
    return is_read and isinstance(module._random_states, dict)


generators = probe("cupy.random", "_generator", _lists_generators)
