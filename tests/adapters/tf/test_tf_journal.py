"""The public route's search for every variable."""

import threading
from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf

from crossgrad._adapters.tf.target.journal import _Journal


def test_the_search_lets_another_thread_finish_a_tuple():
    """CPython refuses to resize a half-built tuple that something else refers to."""
    variable, begun, searching = tf.Variable([1.0, 2.0]), threading.Event(), threading.Event()

    def items():
        yield 1
        begun.set()
        searching.wait(60)
        yield 2

    class Paused(_Journal):
        def save(self, handle, dtype):
            searching.set()
            built.exception(60)
            super().save(handle, dtype)

    with ThreadPoolExecutor(1) as thread:
        built = thread.submit(tuple, items())
        begun.wait(60)
        journal = Paused(replays=False)
        journal.save_every_variable()
    assert built.result() == (1, 2)
    assert journal.values[id(variable.handle)][1].numpy().tolist() == [1.0, 2.0]
