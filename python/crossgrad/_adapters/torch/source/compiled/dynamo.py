"""What the adapter asks of Dynamo's own state while it traces. None of this is public."""

from __future__ import annotations

import functools
import re
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch._dynamo.bytecode_analysis import livevars_analysis
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.source import NumpyTensorSource, ShapeEnvSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstantVariable, VariableTracker

Variable: TypeAlias = Any
"""What stands for a value while Dynamo traces."""

_OWN_GLOBAL = re.compile(r"G\['__import_crossgrad_dot_\w+'\](\.(?!SITES|torch)\w+)*(\[\d+\])?")


def ask(function: Callable[..., Sequence[Any]], *arguments: Any) -> list[Any]:
    """Where this is traced, `function` runs as plain Python on the variables for `arguments`.

    It returns variables or strings, and the traced code gets their values.
    """
    answers: list[Any] = []
    comptime(_answer)
    return answers


def _answer(frame: Any) -> None:
    function, arguments, answers = (
        frame.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
        for name in ("function", "arguments", "answers")
    )
    for answer in function.get_function()(*arguments.items):
        answers.items.append(ConstantVariable.create(answer) if type(answer) is str else answer)


def fake(variable: Variable) -> Any:
    """The fake tensor or the symbolic number."""
    return variable.as_proxy().node.meta["example_value"]


def may_break() -> bool:
    tracer = InstructionTranslator.current_tx()
    return not (tracer.one_graph or tracer.error_on_graph_break)


def outlive_call(containers: Sequence[Variable]) -> list[int]:
    """The places of those that anything but the wrapped call can still read."""
    output = InstructionTranslator.current_tx().output
    if all(container.source for container in containers):
        return list(range(len(containers)))
    effects, frame, found = output.side_effects, output.current_tx, set()
    roots = [x for x in effects.id_to_variable.values() if is_from_outside(x)]
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith("crossgrad."):
            names = livevars_analysis(frame.instructions, frame.current_instruction)
            names |= {*frame.f_code.co_cellvars, *frame.f_code.co_freevars}
            roots += [*frame.stack, *map(frame.symbolic_locals.get, names)]
        frame = frame.parent

    def note(variable: Variable) -> None:
        found.add(id(variable))
        roots.extend(effects.store_attr_mutations.get(variable, {}).values())

    seen: dict[int, Any] = {}
    while roots:
        VariableTracker.visit(note, roots.pop(), seen)
    return [n for n, x in enumerate(containers) if x.source or id(x.realize()) in found]


def is_from_outside(variable: Variable) -> bool:
    """Whether it stands for a mutable object that the traced code has not made."""
    return type(getattr(variable, "mutation_type", None)).__name__.endswith("Existing")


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


def drop_own_guards() -> None:
    """Dynamo would check crossgrad's own functions and constants on each step of this graph."""
    output = InstructionTranslator.current_tx().output

    def drop(_: object) -> None:
        for each in list(output.guards):
            if _is_fixed(each.name):
                output.guards.inner.discard(each)

    output.add_graph_finalizer(drop)


def _is_fixed(code: str) -> bool:
    if not _OWN_GLOBAL.fullmatch(code):
        return False
    is_constant = code.rpartition(".")[2].isupper() and isinstance(
        value_of(code), int | str | tuple
    )
    return is_constant or isinstance(value_of(code), type | types.FunctionType | types.ModuleType)


class Origin(NamedTuple):
    code: str
    array: Any


def origin(variable: Variable) -> Origin | None:
    """The real array behind a NumPy variable, unless the traced code has computed it."""
    source = (
        variable.source.base if isinstance(variable.source, NumpyTensorSource) else variable.source
    )
    code = _reader([source] if source else [])
    return None if code is None else Origin(code, value_of(code))


def value_of(code: str) -> Any:
    """The real object that a source's code reads from the traced frame."""
    output = InstructionTranslator.current_tx().output
    return eval(code, {**_get_closure_vars(), "L": output.local_scope, "G": output.global_scope})


def _reader(sources: Sequence[Any]) -> str | None:
    """Code that reads a value from the frame's locals `L` or globals `G`."""
    names = (source.name for source in sources if not source.is_ephemeral())
    return next((name for name in names if "L[" in name or "G[" in name), None)
