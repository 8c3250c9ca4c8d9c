"""Cases that hang or abort when they fail, each in a process of its own."""

import pytest

from support import FRAMEWORKS, run_script

THREADS = """
import concurrent.futures, sys
import drjit as dr
import numpy as np
import crossgrad as cg
from support import DRIVERS, DRJIT, assert_close, ramp

def work(source, fn, start):
    for step in range(int(sys.argv[1])):
        values = ramp(8, start=start + step / 100)
        x = source.array(values)
        out, pullback = source.vjp(lambda x: fn(fn(x)), x)
        assert_close([out, *pullback(x)], [values**4, 4 * values**4])
        if source is DRJIT:
            # This pass frees the graph as it goes, under Dr.Jit's lock.
            dr.enable_grad(x)
            dr.backward(fn(fn(x) + x))
            assert_close(x.grad, 2 * (values**2 + values) * (2 * values + 1))

sys.setswitchinterval(1e-4)
for other in map(DRIVERS.get, sys.argv[2:]):
    for source, target in ((DRJIT, other), (other, DRJIT)):
        fn = cg.wrap(source.name, target.name)(lambda x: x * x)
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            list(pool.map(work, [source] * 8, [fn] * 8, np.arange(8) / 8))
        print(source, target)
"""


def test_eight_threads_in_every_direction():
    others = [driver.name for driver in FRAMEWORKS if driver.name != "drjit"]
    assert len(run_script(THREADS, 20, *others).splitlines()) == 2 * len(others)


FRAGILE = """
import concurrent.futures
import drjit as dr
import numpy as np
import pytest
import crossgrad as cg
from support import DRJIT, assert_close, assert_same, error_text, ramp

T = DRJIT.types
rule = lambda args, out, seed: (2 * args[0] * seed,)
square = cg.wrap("drjit", "numpy", vjp=rule)(lambda x: x * x)

# Another thread builds a graph while Dr.Jit, with its own unlocked, frees a call.
class Grower:
    def __del__(self):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            grown.append(pool.submit(self.grow).result())

    @staticmethod
    def grow():
        nodes = dr.zeros(T.ArrayXf, (1000, 1))
        dr.enable_grad(nodes)
        return dr.grad_enabled(nodes + nodes)

grown, x = [], T.Float(1, 2)
dr.enable_grad(x)
y = cg.wrap("drjit", "numpy", vjp=lambda args, out, seed: (seed, None))(lambda x, _: x)(x, Grower())
assert not grown
dr.backward(y)
assert grown == [True]

call = lambda x: square(x)
for body in (call, lambda x: cg.convert(x, "numpy"), lambda x: cg.convert(ramp(2), "drjit")):
    with pytest.raises(RuntimeError) as raised:
        dr.freeze(body)(T.Float(1, 2))
    assert "dr.freeze" in error_text(raised.value) and "evaluated" in error_text(raised.value)
assert_close(dr.freeze(call, enabled=False)(T.Float(1, 2)), np.array([1, 4]))
with dr.scoped_set_flag(dr.JitFlag.KernelFreezing, False):
    assert_close(dr.freeze(call)(T.Float(1, 2)), np.array([1, 4]))

# A frozen function may be the body.
frozen = cg.wrap("numpy", "drjit")(dr.freeze(lambda x: x * x))
for start in (1, 2, 3):
    assert_close(frozen(ramp(3, start=start)), ramp(3, start=start) ** 2)

# What the private entry points do, the public routes must do too.
values = ramp(4)
shared = cg.convert(values, "drjit")
assert DRJIT.pointer(shared) == values.ctypes.data
shared[1] = 9
assert shared.array[1] == 9
assert_same(values, ramp(4))

def step(done):
    assert_close(square(points), ramp(3, 2) ** 2)
    return (done + 1,)

points = T.Array3f(ramp(3, 2))
dr.while_loop((T.UInt(0, 1),), lambda done: done < 2, step, mode="evaluated")
dr.enable_grad(points)
dr.backward(square(points))
assert_close(points.grad, 2 * ramp(3, 2))

with concurrent.futures.ThreadPoolExecutor(1) as pool:
    lazy = pool.submit(lambda: dr.sin(T.Float(1, 2))).result()
assert_close(cg.wrap("numpy", "drjit")(lambda x: x.array * lazy)(ramp(2)), ramp(2) * np.sin([1, 2]))

kept = square(points)  # A live graph at exit.
print("done")
"""


@pytest.mark.parametrize("public_only", ["0", "1"])
def test_graph_growth_freezing_and_the_private_entry_points(public_only):
    assert "done" in run_script(FRAGILE, env={"CROSSGRAD_PUBLIC_ONLY": public_only})


def test_an_illegible_table_of_variables_means_copies():
    script = """
        import drjit as dr
        import crossgrad as cg
        from support import DRJIT, assert_same, ramp

        dr.whos = lambda as_string: "another layout"
        values = ramp(4)
        copy = cg.convert(values, "drjit")
        assert DRJIT.pointer(copy) != values.ctypes.data
        assert_same(copy, values)
        print("done")
    """
    assert "done" in run_script(script, env={"CROSSGRAD_PUBLIC_ONLY": "1"})
