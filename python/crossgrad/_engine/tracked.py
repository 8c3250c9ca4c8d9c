"""Makes every native operation on a tracked value an error, since it would cut the graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from .._core import Tracked

_ARITHMETIC = "add sub mul matmul truediv floordiv mod divmod pow and or xor lshift rshift"
_OTHERS = (
    "neg pos abs invert round eq ne lt le gt ge bool int float complex index getitem setitem iter "
    "array array_ufunc array_function dlpack dlpack_device tf_tensor"
)


def _message(operation: str) -> str:
    return (
        f"A native operation ({operation}) cannot take a value tracked by crossgrad's tape, since "
        "the derivative would be lost. Do it inside a function from crossgrad.wrap (with no "
        "source=, if that would equal its target). To read the value, return it with has_aux=True, "
        "or use Tape.value."
    )


def _refusing(operation: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise TypeError(_message(operation))

    return refuse


def _refuse_attribute(value: object, name: str) -> NoReturn:
    raise AttributeError(_message(f".{name}"))


def refuse_native_operations() -> None:
    reflected = [f"r{name}" for name in _ARITHMETIC.split()]
    names = [*_ARITHMETIC.split(), *reflected, *_OTHERS.split()]
    methods: dict[str, object] = {f"__{name}__": _refusing(f"__{name}__") for name in names}
    methods["__getattr__"] = _refuse_attribute
    methods["__torch_function__"] = classmethod(_refusing("a torch function"))
    for name, method in methods.items():
        setattr(Tracked, name, method)
