"""Whether the weights that a body closes over may collect gradients."""

import contextvars

frozen = contextvars.ContextVar("crossgrad.frozen", default=False)
"""Set by `gradcheck`, whose backward passes must leave no trace in the caller's model."""
