"""The part of an adapter that moves arrays."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Callable, Sequence

from .._core import Buffer, Profile
from .flat import Array, Container

NUMPY_DTYPES = [
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
]
"""Those that NumPy has by itself, for a framework whose values are NumPy's."""


class Arrays:
    """Recognises, exports and imports one framework's arrays.

    A subclass sets `profile` and defines `owns` and `load`. It defines `export` too, unless the
    arrays offer DLPack themselves. The runtime copies or refuses memory that does not fit the
    profile before `load` sees it.

    Examples:
        >>> import crossgrad as cg, numpy as np
        >>> class Box:
        ...     __module__ = "box"
        ...     def __init__(self, data):
        ...         self.data = data
        >>> class BoxArrays(cg.Arrays):
        ...     profile = cg.Profile(["float64"], layouts="any", mutable=False)
        ...     def owns(self, cls):
        ...         return issubclass(cls, Box)
        ...     def export(self, array, stream):
        ...         return array.data
        ...     def load(self, buffer, stream):
        ...         return Box(np.from_dlpack(buffer))
        >>> cg.register_adapter(cg.Adapter("box", ("box",), BoxArrays()))
        >>> cg.convert(np.array([1.0, 2.0]), "box").data
        array([1., 2.])
    """

    profile: Profile
    """The memory that the framework can take."""

    exchange_table: object = None
    """A DLPack C exchange table. With one, the runtime imports without calling `load`."""

    export_quickly: Callable[[Array], object] | None = None
    """A quicker `export` for ordinary arrays, tried first. It may raise."""

    _stand_in: Callable[[Array], object] | None = None
    """For an array whose dtype no other framework has, a container that crosses in its place."""

    overwrites_donated = False
    """Whether it may overwrite GPU memory that it shares, though its arrays are immutable."""

    def owns(self, cls: type) -> bool:
        """Whether instances of `cls` are this framework's arrays. Asked once per type."""
        raise NotImplementedError

    def is_number(self, cls: type) -> bool:
        """Whether a type that it `owns` is a scalar type, which may pass as Python's numbers do."""
        return issubclass(cls, numbers.Number)

    def export(self, array: Array, stream: int | None) -> object:
        """A DLPack capsule, or an object that offers DLPack, for the array's plain values.

        `stream` is the CUDA stream to make them ready on, given only to a framework that hides its
        own. An array that cannot cross raises `TypeError`; the runtime adds the names of the
        function and the leaf.
        """
        return array

    def load(self, buffer: Buffer, stream: int | None) -> Array:
        """An array over `buffer`, which fits the profile and is ready on `stream`.

        `buffer` offers DLPack, and has `capsule()`, `shape`, `dtype`, `device` and `address`. The
        array must keep the capsule alive.
        """
        raise NotImplementedError

    def device(self, array: Array) -> int | None:
        """The array's CUDA ordinal, or `None`. Asked of a framework that orders its own work."""
        return None

    def stream(self, device: int) -> object:
        """The CUDA stream on which this thread's work for `device` runs. 1 is the legacy one.

        It is a raw handle, or a stream object, which the runtime keeps while it uses the handle.
        """
        return 1

    def on_stream(
        self, device: int, stream: int, capturing: bool
    ) -> contextlib.AbstractContextManager[object] | None:
        """A block in which the framework works on this device and stream.

        `None` if it does already, or cannot. With `capturing`, the stream records a CUDA graph.
        """
        return None

    def explain(self, error: BaseException, out_of_memory: bool) -> str | None:
        """A note for an error from the GPU, if the framework may have caused it."""
        return None

    def split(self, value: object) -> Container | None:
        """The children of a container registered with the framework, and how to rebuild it."""
        return None

    def _gathered(self, array: Array) -> Array:
        """An array that can cross, for one that may be sharded over this process's devices."""
        return array

    def _meet(self, container: object, children: list[Array]) -> None:
        """Is shown each rebuilt container that some framework has registered."""

    def sweep(self) -> None:
        """Lets go of any imported memory that the framework or its adapter releases lazily."""

    def disabled_64_bit(self) -> str | None:
        """The name of the setting that keeps 64-bit types off, while it does."""
        return None

    def adjoint(self, derivative: Array) -> Array:
        """Converts a cotangent between the framework's convention and the runtime's."""
        return derivative

    def as_type(self, array: Array, cls: type) -> Array:
        """A result of `load` as the derivative of a `cls`, where that is another kind of array."""
        return array

    def stack(self, rows: Sequence[Array]) -> Array:
        """Joins arrays along a new first axis, differentiably. A looped `vmap` needs it."""
        raise NotImplementedError

    def unstack(self, array: Array) -> Sequence[Array]:
        """Splits an array along its first axis, differentiably."""
        return [array[row] for row in range(array.shape[0])]
