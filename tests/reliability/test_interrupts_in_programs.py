"""Ctrl-C and `sys.exit` in a body pass through XLA as themselves. Signals need a process."""

import signal
import sys

import pytest

import crossgrad as cg
from support import JAX, assert_close, ramp, run_function


def programs(wrapped):
    jax = JAX.module
    loop = lambda x: jax.lax.fori_loop(0, 3, lambda _, x: wrapped(x), x)
    ahead = jax.jit(wrapped).lower(JAX.array(ramp(3))).compile()
    return jax.jit(wrapped), jax.jit(jax.grad(lambda x: wrapped(x).sum())), jax.jit(loop), ahead


def interrupt(step, x, armed, number, kind):
    wanted = step(x)
    armed.append(number)
    with pytest.raises(kind):
        step(x)
    armed.clear()
    assert sys.gettrace() is None
    assert_close(step(x), wanted)


def main():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
    armed = []

    def body(x):
        for number in armed:
            signal.raise_signal(number)
        return x.sin()

    x = JAX.array(ramp(3))
    for step in programs(cg.wrap("jax", "torch")(body)):
        interrupt(step, x, armed, signal.SIGINT, KeyboardInterrupt)
        interrupt(step, x, armed, signal.SIGTERM, SystemExit)
    ordered = JAX.compile(cg.wrap("jax", "torch", ordered=True)(body))
    interrupt(ordered, x, armed, signal.SIGINT, KeyboardInterrupt)

    # The very first run of a program takes JAX's Python path.
    first = JAX.compile(cg.wrap("jax", "torch", out=lambda x: x)(body))
    armed.append(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        first(x)
    armed.clear()


def test_signals_under_jit():
    run_function(main)
