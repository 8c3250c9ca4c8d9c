"""The name that pickles without a format version hold."""

from .models.layer import restore as _restore

__all__ = ["_restore"]
