"""Reads the frameworks' environment variables as they do, without importing them."""

from collections.abc import Mapping


def jax_preallocates(environment: Mapping[str, str]) -> bool:
    is_off = environment.get("XLA_PYTHON_CLIENT_PREALLOCATE") in ("false", "False", "0")
    return not is_off and environment.get("XLA_PYTHON_CLIENT_ALLOCATOR", "").lower() != "platform"
