"""What the adapter asks of Dynamo's own state while it traces. None of this is public."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.source import NumpyTensorSource, ShapeEnvSource
from torch._dynamo.symbolic_convert import InstructionTranslator


def guard(numbers: Sequence[Any], check: Callable[[tuple[Any, ...]], bool], why: str) -> None:
    """Lets the graph run only where `check` accepts the values that these symbolic numbers have.

    A number that only the graph's run can tell, as the size of `x[x > 0]`, rules the guard out.
    """
    nodes = [getattr(number, "node", None) for number in numbers]
    readers = {}
    for node in filter(None, nodes):
        for symbol in node.expr.free_symbols:
            readers[symbol] = _reader(node.shape_env.var_to_sources.get(symbol, ()))
    if None in readers.values():
        return
    expressions = [number if node is None else node.expr for number, node in zip(numbers, nodes)]
    kinds = [type(number) if node is None else node.pytype for number, node in zip(numbers, nodes)]
    symbols = list(readers)

    @functools.lru_cache(maxsize=1024)
    def evaluate(*given: Any) -> tuple[Any, ...]:
        known = dict(zip(symbols, given))
        values = (x.xreplace(known) if hasattr(x, "xreplace") else x for x in expressions)
        return tuple(kind(value) for kind, value in zip(kinds, values))

    guard_code(", ".join(map(str, readers.values())), lambda *given: check(evaluate(*given)), why)


def guard_code(arguments: str, check: Callable[..., bool], why: str) -> None:
    """Lets the graph run only where `check` accepts what this code reads from the frame."""

    def wrapped_call(builder: Any, _: object) -> None:
        scope = {**_get_closure_vars(), "___holds": check}
        builder.add_python_lambda_leaf_guard_to_root([f"___holds({arguments})"], [why], scope)

    install_guard(ShapeEnvSource().make_guard(wrapped_call))


def local(frame: Any, name: str) -> Any:
    """Dynamo's variable for a local of the frame that `comptime` gives."""
    return frame.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()


class Origin(NamedTuple):
    code: str
    array: Any


def origin(variable: Any) -> Origin | None:
    """The real array behind a NumPy variable, unless the traced code has computed it."""
    source = (
        variable.source.base if isinstance(variable.source, NumpyTensorSource) else variable.source
    )
    code = _reader([source] if source else [])
    if code is None:
        return None
    output = InstructionTranslator.current_tx().output
    scope = {**_get_closure_vars(), "L": output.local_scope, "G": output.global_scope}
    return Origin(code, eval(code, scope))


def _reader(sources: Sequence[Any]) -> str | None:
    """Code that reads a value from the frame's locals `L` or globals `G`."""
    names = (source.name for source in sources if not source.is_ephemeral())
    return next((name for name in names if "L[" in name or "G[" in name), None)
