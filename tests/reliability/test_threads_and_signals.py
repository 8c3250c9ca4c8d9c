"""Eight threads and Ctrl-C, in every direction. Either could hang, so they get a process."""

import importlib
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import crossgrad as cg
from soak.workload import Workload
from support import JAX, PAIRS, TF, error_text, held, run_function

THREADS = 8


def run_threads(workloads, rounds):
    """The threads start together on wrappers that have never run, each with data of its own."""
    start = threading.Barrier(THREADS)

    def work(number):
        workload = workloads[number % len(workloads)]
        kinds, cases = workload.kinds_for_threads(), workload.cases(1 + number, sizes=[64])
        start.wait()
        for step in range(rounds * len(kinds)):
            kinds[(number + step) % len(kinds)](*cases)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, range(THREADS)))


def interrupt(workload):
    source, (case,) = workload.source, workload.cases(sizes=[64])
    armed = []

    def wait_for_ctrl_c(value):
        if armed:
            os.kill(os.getpid(), signal.SIGINT)
            # Only the main thread hears a signal, and compiled code may have left it.
            if threading.current_thread() is threading.main_thread():
                threading.Event().wait(60)
        return value

    wrap = lambda body, **rules: cg.wrap(source.name, workload.target.name, **rules)(body)
    in_body = wrap(wait_for_ctrl_c)
    in_rule = wrap(lambda x: x, vjp=lambda args, out, seed: (wait_for_ctrl_c(seed),))
    gradient = lambda fn: lambda x: source.vjp(fn, x)[1](x)[0]
    steps = [gradient(in_body), gradient(in_rule)]
    for step in steps + ([source.compile(steps[0])] if source in (JAX, TF) else []):
        step(case.x)
        armed.append(True)
        with pytest.raises((KeyboardInterrupt, Exception)) as caught:
            source.numpy(step(case.x))
        assert caught.type is KeyboardInterrupt or step not in steps, error_text(caught.value)
        assert "KeyboardInterrupt" in error_text(caught.value)
        armed.clear()
        assert (source.numpy(step(case.x)) == source.numpy(case.x)).all()
    workload.reverse_step(case)


def main(rounds):
    # Dr.Jit 1.3 must be imported before TensorFlow.
    importlib.import_module("drjit")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setswitchinterval(1e-4)
    workloads = [Workload(*pair) for pair in PAIRS]
    for workload in workloads:
        print(workload.source, workload.target)
        run_threads([workload], rounds)
        interrupt(workload)
    # Opposite directions at once would expose locks taken in opposite orders.
    run_threads(workloads[:THREADS], rounds)
    run_threads(workloads[-THREADS:], rounds)
    del workloads, workload
    print(f"nodes: {held()['nodes']}")


def test_threads_and_ctrl_c():
    assert "nodes: 0" in run_function(main, 1, timeout=280)
