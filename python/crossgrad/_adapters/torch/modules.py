"""The names that pickles without a format version hold."""

from ..._stored import Named
from .models.module import WrappedModule

__all__ = ["WrappedModule", "_check_checkpoint"]

_check_checkpoint = Named("torch checkpoint hook")
