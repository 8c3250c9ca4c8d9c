"""The names, roles and precision of a Keras model's variables."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Any

from .._core import Spec
from .._protocol import Array, Role

SEED_NAME = "seed_generator_state"


def parts_of(layer: Any) -> list[Any]:
    # Only Keras's own lists tell frozen weights from statistics. Without them, both are state.
    return list(getattr(layer, "_flatten_layers", list)())


def variables_of(layer: Any) -> Iterator[tuple[Any, Role]]:
    if not layer.built:
        raise ValueError(
            f"{type(layer).__name__}: {layer.name!r} is not built, so it has no weights yet. Call "
            "it once before wrap_module."
        )
    trained = {id(variable) for variable in layer.trainable_variables}
    frozen = {id(v) for part in parts_of(layer) for v in getattr(part, "_trainable_variables", ())}
    for variable in layer.variables:
        key = id(variable)
        yield variable, "trained" if key in trained else "frozen" if key in frozen else "state"


def refuse_wider(model: str, name: str, weight: Array, variable: Any) -> None:
    """A model computes in its variables' types, whatever it is given."""
    given, own = (Spec((), x.dtype).dtype for x in (weight, variable))
    if given in ("float64", "complex128") and own != given:
        raise TypeError(
            f'{model}: "{name}" is {given}, but the model would compute with it in {own}. Build '
            f'the model with dtype="{given}".'
        )


def synonyms(theirs: Collection[str], ours: Collection[str]) -> dict[str, str]:
    """Keras's running numbers, as in `dense_7`, differ between two instances of one model."""
    if set(ours) == set(theirs) or not all(isinstance(name, str) for name in theirs):
        return {}
    old, new = _renumbered(theirs), _renumbered(ours)
    return {old[key]: new[key] for key in new} if old.keys() == new.keys() else {}


def _renumbered(names: Collection[str]) -> dict[object, str]:
    """The names, by keys in which the numbers start from zero."""
    numbered = {
        name: [(stem, int(n or 0)) for stem, n in re.findall(r"([^/]+?)(?:_(\d+))?/", name)]
        for name in names
    }
    ranks: dict[str, dict[int, int]] = {}
    for stem, number in sorted({layer for layers in numbered.values() for layer in layers}):
        ranks.setdefault(stem, {})[number] = len(ranks.get(stem, ()))
    return {
        (*((stem, ranks[stem][n]) for stem, n in layers), name.rpartition("/")[2]): name
        for name, layers in numbered.items()
    }
