"""`trace`, its table and its file, and the same events in `logging`."""

import json
import logging
import threading

import numpy as np
import pytest

import crossgrad as cg
from support import JAX, PUBLIC_ONLY, TORCH, assert_close, ramp, run_script

X = ramp(2, 128)


def sine(x):
    return JAX.sin(x)


def step(x):
    return TORCH.grad(cg.wrap("torch", "jax")(sine), x)


def of_kind(trace, kind):
    return [event for event in trace.events if event.kind == kind]


def test_each_crossing_is_recorded_within_its_pass():
    with cg.trace() as trace:
        step(TORCH.array(X).T)
    step(TORCH.array(X))

    passes, crossings = of_kind(trace, "pass"), of_kind(trace, "crossing")
    assert [(e.function, e.direction, e.phase) for e in passes] == [
        ("sine", "torch -> jax", "call"),
        ("sine", "torch -> jax", "vjp"),
    ]
    assert [(e.phase, e.leaf, e.receiver, e.bytes) for e in crossings] == [
        ("call", "args[0]", "jax", 1024),
        ("call", "result", "torch", 1024),
        ("vjp", "the cotangent of result", "jax", 1024),
        ("vjp", "the gradient of args[0]", "torch", 1024),
    ]
    assert "strides" in crossings[0].copied
    assert crossings[1].copied is None
    for outer, inner in zip(passes, crossings[1::2]):
        assert outer.start < inner.start < outer.start + outer.seconds


def test_the_table_sums_the_passes_and_explains_each_copy():
    wrapped = cg.wrap("jax", "torch")(TORCH.module.sin)
    with cg.trace() as trace:
        for _ in range(3):
            wrapped(JAX.array(X))
    (guard,) = of_kind(trace, "guard")
    assert (guard.leaf, guard.bytes) == ("args[0]", 1024)
    tables = ([" ".join(x.split()) for x in t.splitlines()] for t in str(trace).split("\n\n"))
    (heading, row), (_, *copies), (_, route) = tables
    assert route.startswith("sin jax -> torch callback ")
    assert heading == "function direction pass count ms shared copied waits hits misses"
    assert row.startswith("sin jax -> torch call 3 ")
    expected = {f"sin args[0] 1 1.0 KiB {guard.copied}"}
    if PUBLIC_ONLY:
        expected.add("sin result 3 3.0 KiB the body keeps its memory and could write to it later")
    assert row.endswith(" 3.0 KiB 4.0 KiB 0 0 0" if PUBLIC_ONLY else " 6.0 KiB 1.0 KiB 0 0 0")
    assert sorted(copies) == sorted(expected)
    assert str(cg.trace()) == "Nothing crossed."


def test_compiled_calls_report_hits_and_misses():
    jax, wrapped = JAX.module, cg.wrap("jax", "torch")(TORCH.module.sin)
    gradient = jax.jit(jax.grad(lambda x: wrapped(x).sum()))
    with cg.trace() as trace:
        assert_close(gradient(X), np.cos(X))
        budget = cg.set_residual_budget(0)
        try:
            assert_close(gradient(X), np.cos(X))
        finally:
            cg.set_residual_budget(budget)
    looks = of_kind(trace, "residuals")
    assert [(e.function, e.direction, e.hit) for e in looks] == [
        ("sin", "jax -> torch", True),
        ("sin", "jax -> torch", False),
    ]
    assert {"infer", "call", "vjp", "recompute"} == {e.phase for e in of_kind(trace, "pass")}


def test_traces_nest_see_other_threads_and_survive_an_exception():
    def fail(x):
        raise KeyError

    with cg.trace() as outer:
        with pytest.raises(KeyError), cg.trace() as inner:
            cg.wrap("torch", "jax")(fail)(TORCH.array(X))
        thread = threading.Thread(target=cg.convert, args=(X, "torch"))
        thread.start()
        thread.join()
    assert [event.function for event in of_kind(inner, "pass")] == ["fail"]
    first, second = of_kind(outer, "pass")
    assert (first.function, second.function) == ("fail", "convert")
    assert first.thread != second.thread
    with pytest.raises(ValueError, match="one block"), outer:
        pass


def test_the_engine_shows_each_stage():
    first, second = cg.wrap(target="jax")(sine), cg.wrap(target="torch")(TORCH.module.sum)
    with cg.trace() as trace:
        cg.grad(lambda x: second(first(x)))(X)
    assert [(e.direction, e.phase) for e in of_kind(trace, "pass") if e.function != "grad"] == [
        ("numpy -> jax", "call"),
        ("jax -> torch", "call"),
        ("jax -> torch", "vjp"),
        ("numpy -> jax", "vjp"),
    ]


def test_the_file_is_a_chrome_trace(tmp_path):
    with cg.trace() as trace:
        step(TORCH.array(X))
    trace.save(tmp_path / "trace.json")
    saved = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["ph"] for event in saved] == ["X", "i", "i"] * 2
    call, crossing = saved[:2]
    assert (call["name"], crossing["name"]) == ("sine call", "share args[0]")
    assert call["ts"] < crossing["ts"] < call["ts"] + call["dur"]
    assert (call["pid"], call["tid"]) == (crossing["pid"], crossing["tid"])
    assert crossing["args"]["bytes"] == 1024


def test_the_same_events_reach_logging_while_it_takes_debug_messages(caplog):
    def logged():
        return [record.event for record in caplog.records if record.name == "crossgrad"]

    step(TORCH.array(X))
    with caplog.at_level(logging.DEBUG, "crossgrad"):
        step(TORCH.array(X))
        assert len(logged()) == 6
        assert "sine torch -> jax call: args[0] to jax, 1.0 KiB, shared" in caplog.messages
        caplog.clear()
        with cg.trace() as trace:
            step(TORCH.array(X))
    step(TORCH.array(X))
    assert sorted(logged(), key=lambda event: event.start) == trace.events


def test_logging_is_not_imported_and_a_handler_cannot_break_a_call():
    script = """
        import sys
        import numpy as np
        import crossgrad as cg

        cg.convert(b"a", "numpy")
        assert "logging" not in sys.modules
        import logging

        class Meddler(logging.Handler):
            def emit(self, record):
                cg.convert(b"a", "numpy")
                raise KeyError

        logging.basicConfig(level=logging.DEBUG, handlers=[Meddler()])
        sys.unraisablehook = lambda report: print(report.exc_type.__name__)
        print(cg.convert(b"a", "numpy"))
    """
    assert run_script(script, timeout=60).split() == ["KeyError", "[97]"]


@pytest.mark.parametrize("compiled", [False, True])
def test_results_that_cross_after_their_pass_count_towards_it(compiled):
    wrapped = cg.wrap("jax", "torch")(TORCH.module.sin)
    gradient = lambda x: JAX.vjp(wrapped, x)[1](x)[0]
    gradient = JAX.compile(gradient) if compiled else gradient
    gradient(JAX.array(X))
    with cg.trace() as trace:
        JAX.numpy(gradient(JAX.array(X)))
    results = [event for event in of_kind(trace, "crossing") if event.receiver == "jax"]
    assert [(e.function, e.direction, e.phase, e.leaf) for e in results] == [
        ("sin", "jax -> torch", "call", "result"),
        ("sin", "jax -> torch", "vjp", "a derivative"),
    ]


def test_saved_events_are_complete_and_nest_on_each_thread(tmp_path):
    """Perfetto's JSON importer drops those that do not."""
    inner = cg.wrap("jax", "torch")(TORCH.module.sin)
    outer = cg.wrap("torch", "jax")(lambda tree: inner(tree['é}"']))
    step = lambda: TORCH.grad(lambda x: outer({'é}"': x}), TORCH.array(ramp(3)))
    with cg.trace() as trace:
        thread = threading.Thread(target=step)
        thread.start()
        step()
        thread.join()
        JAX.numpy(JAX.compile(lambda x: JAX.vjp(inner, x)[1](x)[0])(JAX.array(ramp(3))))
    trace.save(tmp_path / "trace.json")
    text = (tmp_path / "trace.json").read_text("ascii")
    # The format is recognised by its first characters.
    assert text.startswith('{"traceEvents"')

    open_slices, depth = {}, 0
    for event in json.loads(text)["traceEvents"]:
        assert isinstance(event["name"], str) and isinstance(event["cat"], str)
        assert all(type(event[key]) is int and 0 < event[key] < 2**32 for key in ("pid", "tid"))
        assert event["ph"] == "X" or (event["ph"], event["s"]) == ("i", "t")
        start = int(event["ts"] * 1000)
        end = start + (int(event["dur"] * 1000) if event["ph"] == "X" else 0)
        ends = [later for later in open_slices.get(event["tid"], ()) if later > start]
        assert 0 <= start <= end <= min(ends, default=end)
        open_slices[event["tid"]], depth = [*ends, end], max(depth, len(ends))
    assert len(open_slices) >= 2 and depth >= 2
