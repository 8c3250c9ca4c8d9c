"""torch's symbols for the lengths that a program leaves open."""

from __future__ import annotations

import re
from typing import Any

import torch

from ....._protocol.fusion import Size
from ....._runtime.fusion import blame, sizes
from ....._runtime.fusion.programs import mapped
from ....._runtime.probes import refusal
from ... import private

NUMBERS = torch.SymInt, torch.SymFloat, torch.SymBool

_HINT = 251
_FUNCTIONS = {"Max": "max", "Min": "min", "Mod": "mod", "PythonMod": "mod", "ToFloat": ""}
_FUNCTIONS |= {"CleanDiv": "floordiv", "IntTrueDiv": "truediv", "FloatTrueDiv": "truediv"}
_REMEDY = "trace it for each length that you need"


class Symbols(dict[str, Any]):
    """By name. Each is made when it is first asked for."""

    def __init__(self) -> None:
        if None in (*private.symbolic_sizes, private.symbolic_kernels):
            raise refusal('crossgrad: route="fused" with symbolic shapes', "ShapeEnv")
        self.environment = private.symbolic_sizes[0]()
        self._words = dict(_FUNCTIONS)
        self._guards = 0

    def __missing__(self, name: str) -> Any:
        _, kinds, source = private.symbolic_sizes
        hint = _HINT + len(self)
        symbol = self.environment.create_symbol(hint, source(name), kinds.DYNAMIC)
        self[name] = self.environment.create_symintnode(symbol, hint=hint)
        self._words[str(symbol)] = name
        return self[name]

    def in_torch(self, nest: Any) -> Any:
        limits = {"max": torch.sym_max, "min": torch.sym_min}
        return mapped(nest, Size, lambda size: sizes.value_of(size, self, **limits))

    def described(self, nest: Any) -> Any:
        return mapped(nest, NUMBERS, self._size)

    def _size(self, number: Any) -> Any:
        if not number.node.expr.free_symbols:
            return number.node.pytype(number.node.expr)
        size = Size(self._text(number.node.expr))
        try:
            sizes.value_of(size, dict.fromkeys(self, sizes.SAMPLE))
        except (KeyError, SyntaxError, ValueError):
            cause = f"it computes {size} from a length that is not known"
            raise blame.refusal(cause, blame.current_line(), _REMEDY) from None
        return size

    def _text(self, expression: Any) -> str:
        return re.sub(r"\w+", lambda word: self._words.get(word[0], word[0]), str(expression))

    def forget_limits(self) -> None:
        """Drops the new upper bounds, by which an operator has only chosen a kernel."""
        guards = self.environment.guards
        while self._guards < len(guards) and "<" in str(guards[self._guards].expr):
            self._guards += 1

    def assumption(self) -> tuple[str, str] | None:
        """The cause and the remedy, if the trace has just taken a path that some lengths do not."""
        guards, self._guards = self.environment.guards[self._guards :], len(self.environment.guards)
        if not guards:
            return None
        return f"its trace holds only if {self._text(guards[0].expr)}", _REMEDY
