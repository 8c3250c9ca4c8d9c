"""The saved trace keeps to what Perfetto's JSON importer needs. It drops what does not."""

import json
import threading

import crossgrad as cg
from support import JAX, TORCH, ramp


def test_events_are_complete_and_nest_on_each_thread(tmp_path):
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
