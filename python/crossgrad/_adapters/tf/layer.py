"""The name that pickles without a format version hold."""

from ..._keras.layer import restore as _restore

__all__ = ["_restore"]
