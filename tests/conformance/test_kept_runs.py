"""A checkpoint keeps what a second run could not repeat: a stream's next item, or a timing."""

import itertools
import logging
import queue
import time

import numpy as np
import pytest
from test_recomputation import kind

import crossgrad as cg
from support import JAX, assert_close, ramp

__all__ = ["kind"]

X, SEED = 1 + ramp(64) ** 2, ramp(64)


def reader_of(stream):
    if stream == "iterator":
        numbers = (float(n) for n in itertools.count(1))
        return lambda: next(numbers)
    if stream == "queue":
        waiting = queue.SimpleQueue()
        for n in range(1, 99):
            waiting.put(float(n))
        return waiting.get
    return lambda: 1 + float(np.random.default_rng().random())


@pytest.mark.filterwarnings("ignore:.*items from an iterator")
@pytest.mark.parametrize("stream", ["iterator", "queue", "entropy"])
def test_a_body_that_reads_a_stream_keeps_its_first_run(kind, stream):
    read = reader_of(stream)
    scaled = kind.wrap(lambda x: x * x * read())
    step = kind.step(kind.region(lambda x: scaled(x) * x))
    scales = []
    for _ in range(2):
        out, gradient = step(X, SEED)
        assert_close(gradient, 3 * out / X * SEED)
        scales.append(out[0] / X[0] ** 3)
    # Outside `jit`, each step's trial takes a number too.
    if stream != "entropy" and (kind.compiles or kind.source is not JAX):
        assert scales[1] - scales[0] == pytest.approx(1, abs=1e-3)


def test_a_timing_may_differ(kind):
    target = kind.target

    @kind.wrap
    def timed(x):
        return x * x, target.array(time.perf_counter_ns() % 1009 + 1, "float32")

    def scaled(x):
        square, timing = timed(x)
        return square * timing

    out, gradient = kind.step(kind.region(scaled))(X, SEED)
    assert_close(gradient, 2 * out / X * SEED)


def test_an_ordered_body_runs_once(kind):
    log = logging.getLogger("kept")
    log.calls = 0

    def counted(x):
        log.calls += 1
        return x * x * log.calls

    counted = cg.wrap(kind.source.name, kind.target.name, ordered=True)(counted)
    step = kind.step(kind.region(counted))
    out, gradient = step(X, SEED)
    assert_close([out, gradient], [log.calls * X * X, 2 * log.calls * X * SEED])
