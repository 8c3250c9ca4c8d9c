"""Keras's private entry points."""

from __future__ import annotations

from collections.abc import Callable

import keras

from .._runtime.probes import probe


def _knows_safe_mode(ask: Callable[[], object]) -> bool:
    seen = []

    class Asking:
        @classmethod
        def from_config(cls, _: object) -> Asking:
            seen.append(ask())
            return cls()

    for is_safe in True, False:
        config = {"class_name": "Asking", "config": {}}
        keras.saving.deserialize_keras_object(config, {"Asking": Asking}, safe_mode=is_safe)
    return seen == [True, False]


in_safe_mode = probe("keras.src.saving.serialization_lib", "in_safe_mode", _knows_safe_mode)
