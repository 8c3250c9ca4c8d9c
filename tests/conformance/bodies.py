"""Functions written once against a driver, to run both natively and as a wrapped body."""

import contextlib
import functools

import numpy as np
import pytest

import crossgrad as cg
from support import DRJIT, JAX, RULE_TARGETS, TF, TORCH, error_text, ramp

X, W = ramp(3), ramp(3, start=1.1, step=-0.4)

ROUTE = "auto"
"""It is "fused" while a case with that mark runs."""


def wrap(source, target, **options):
    return cg.wrap(source.name, target.name, **{"route": ROUTE, **options})


def curve(f, x, w):
    """Its Jacobian is dense and not symmetric, and its sum would swallow a leaked batch axis."""
    return f.sin(x * w) * f.sum(x * x)


def curve_rules(f):
    def vjp(args, out, cotangent):
        x, w = args
        inner = cotangent * f.cos(x * w) * f.sum(x * x)
        return inner * w + 2 * x * f.sum(cotangent * f.sin(x * w)), inner * x

    def jvp(args, out, tangents):
        (x, w), (dx, dw) = args, tangents
        inner = f.cos(x * w) * f.sum(x * x)
        return inner * (dx * w + x * dw) + 2 * f.sin(x * w) * f.sum(x * dx)

    return {"vjp": vjp, "jvp": jvp}


def wrapped_curve(source, target, **options):
    """`curve` in the target, with rules if it needs them."""

    def curve_body(x, w):
        return curve(target, x, w)

    rules = curve_rules(target) if target in RULE_TARGETS else {}
    return wrap(source, target, **rules, **options)(curve_body)


def native_curve(f):
    return functools.partial(curve, f)


def scaling_rules(target, factor):
    """The options that a body which multiplies its argument by `factor` needs in `target`."""
    if target not in RULE_TARGETS:
        return {}
    return {
        "vjp": lambda args, out, cotangent: (cotangent * factor,),
        "jvp": lambda args, out, tangents: tangents[0] * factor,
    }


def with_custom_rule(f, value, linear):
    """`value`, differentiated by the framework's custom rule: the self-adjoint map `linear`."""
    if f is JAX:
        fn = f.module.custom_vjp(value)
        fn.defvjp(lambda x: (value(x), None), lambda _, cotangent: (linear(cotangent),))
        return fn
    if f is TF:
        return f.module.custom_gradient(lambda x: (value(x), linear))
    if f is TORCH:

        class Function(f.module.autograd.Function):
            forward = staticmethod(value)
            setup_context = staticmethod(lambda ctx, inputs, output: None)
            backward = jvp = staticmethod(lambda ctx, seed: linear(seed))

        return Function.apply

    class Operation(DRJIT.module.CustomOp):
        def eval(self, x):
            return value(x)

        def forward(self):
            self.set_grad_out(linear(self.grad_in("x")))

        def backward(self):
            self.set_grad_in("x", linear(self.grad_out()))

    return lambda x: f.module.custom(Operation, x)


def dropout(f, x):
    """Doubles about half of the entries, and zeroes the rest. Each run draws a new mask."""
    if f is TORCH:
        return f.module.nn.functional.dropout(x, 0.5)
    if f is TF:
        return f.module.nn.dropout(x, 0.5)
    # These have no global generator, so a user would pass a key or draw from NumPy's.
    return x * f.array(2 * (np.random.random(x.shape) < 0.5), "float32")


class DivergedError(Exception):
    """It cannot be rebuilt from its message alone."""

    def __init__(self, step, loss):
        super().__init__(f"diverged at step {step} with loss {loss}")


def flaky(failing):
    def triple_or_diverge(x):
        if failing:
            raise DivergedError(7, "nan")
        return 3 * x

    return triple_or_diverge


def flaky_rules(failing):
    linear = flaky(failing)
    return {
        "vjp": lambda args, out, cotangent: (linear(cotangent),),
        "jvp": lambda args, out, tangents: linear(tangents[0]),
    }


@contextlib.contextmanager
def refused(kind, *words):
    """Expects an error of that type with all the `words`, itself or as another's cause or text."""
    with pytest.raises(Exception) as caught:
        yield
    text = error_text(caught.value)
    missing = [word for word in (kind.__name__, *words) if word not in text]
    if missing or caught.type is AssertionError:
        raise AssertionError(f"The error lacks {missing}") from caught.value
