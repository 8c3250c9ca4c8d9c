"""A receiver does no more with shared memory than it was lent: no padding, no donation."""

import functools

import numpy as np
import pytest
from bodies import with_custom_rule, wrap
from cells import directions, from_source, to_target

import crossgrad as cg
from support import (
    DEVICE,
    DRJIT,
    JAX,
    NUMPY,
    PAIRS,
    TORCH,
    assert_close,
    assert_same,
    ramp,
    run_script,
)

DATA = ramp(64)
# Around a word, a power of two, and the blocks in which a GPU compresses a long mask.
LENGTHS = [1, 2, 3, 4, 5, 12, 61, 64, 1025, 4096, 4097, 6144, 6148]


def on_a_mask(name):
    """An operation that pads, a value that differs from its padding, and its result by length."""
    dr = DRJIT.module
    return {
        "all": (lambda m: dr.all(m, axis=None), False, lambda n: False),
        "any": (lambda m: dr.any(m, axis=None), True, lambda n: True),
        "compress": (lambda m: DRJIT.types.TensorXu(dr.compress(m.array)), True, np.arange),
    }[name]


@pytest.mark.parametrize("name", ["all", "any", "compress"])
@pytest.mark.parametrize("route", ["argument", "copy=True", "copy=False", "result", "convert"])
def test_drjit_leaves_what_follows_a_mask_alone(route, name):
    operation, fill, expected = on_a_mask(name)
    apply = {
        "argument": wrap(TORCH, DRJIT)(operation),
        "copy=True": wrap(TORCH, DRJIT, copy=True)(operation),
        "copy=False": lambda m: operation(cg.convert(m, "drjit", copy=False)),
        "result": lambda m: operation(wrap(DRJIT, TORCH)(lambda _: m)(DRJIT.array(1))),
        "convert": lambda m: operation(cg.convert(m, "drjit")),
    }[route]
    whole = TORCH.array(np.full(10000, fill), "bool")
    for length in LENGTHS:
        for start in (0, 1, 16):
            found = cg.convert(apply(whole[start : start + length]), "numpy")
            assert np.array_equal(found, expected(length))
            assert bool((whole == fill).all()), (start, length)


@directions(from_source(JAX, pairs=to_target(DRJIT)))
def test_masks_in_compiled_code(source, target):
    wrapped = wrap(source, target)(on_a_mask("all")[0])
    rows = np.zeros((4, 5), bool)
    rows[1] = True
    program = source.compile(lambda rows: (source.module.lax.map(wrapped, rows), rows))
    for _ in range(3):
        assert_same(program(source.array(rows, "bool")), [rows.all(1), rows])


def test_a_mask_is_copied_only_if_it_needs_padding():
    whole = TORCH.array(np.ones(64), "bool")
    assert DRJIT.pointer(cg.convert(whole[:32], "drjit", copy=False)) == TORCH.pointer(whole)
    assert DRJIT.pointer(cg.convert(whole[:31], "drjit")) != TORCH.pointer(whole)


def test_copy_false_shares_a_mask_that_lacks_padding():
    whole, select = TORCH.array(np.zeros(64), "bool"), DRJIT.module.select
    shared = cg.convert(whole[1:6], "drjit", copy=False)
    whole[3] = True
    assert shared.numpy().tolist() == [False, False, True, False, False]
    masked = wrap(TORCH, DRJIT, copy=False)(lambda x, mask: select(mask, x * x, x))
    expected = TORCH.derivative(
        "reverse", lambda x: x * x.where(whole[1:6], 1), TORCH.array(ramp(5))
    )
    found = TORCH.derivative("reverse", lambda x: masked(x, whole[1:6]), TORCH.array(ramp(5)))
    assert_close(found, expected)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_drjit_loads_packets_from_any_slice(dtype):
    dr = DRJIT.module

    @wrap(TORCH, DRJIT)
    def fours(x):
        packet = dr.replace_type_t(DRJIT.types.Array4f, dr.type_v(x))
        return type(x)(dr.sum(dr.gather(packet, x.array, dr.arange(DRJIT.types.UInt32, 16))))

    whole = TORCH.array(np.arange(80) % 7, dtype)
    for start in range(9):
        view = whole[start : start + 64]
        assert_same(fours(view), view.reshape(16, 4).sum(1))


def test_drjit_takes_a_misaligned_cotangent():
    dr = DRJIT.module

    def swap(x):
        pairs = dr.gather(DRJIT.types.Array2f, x.array, dr.arange(DRJIT.types.UInt32, 32))
        return type(x)(dr.ravel(pairs.yx))

    _, pullback = TORCH.vjp(
        wrap(TORCH, DRJIT)(with_custom_rule(DRJIT, swap, swap)), TORCH.array(DATA)
    )
    seed = TORCH.array(ramp(65))[1:]
    assert_close(pullback(seed), [seed.reshape(32, 2).flip(1).flatten()])


@pytest.mark.skipif(DEVICE != "cpu", reason="Only Dr.Jit's host kernels load whole vectors.")
def test_drjit_reads_nothing_from_a_page_that_is_missing():
    run_script("""
        import ctypes, mmap
        import drjit as dr, numpy as np
        import crossgrad as cg

        pages = mmap.mmap(-1, 2 * mmap.PAGESIZE)
        memory = np.frombuffer(pages, np.uint8, mmap.PAGESIZE)
        after = ctypes.c_void_p(memory.ctypes.data + mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(after, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        for dtype in "bool", "uint8", "float16", "float32", "int64":
            for length in 1, 4, 12, 16, 35:
                last = memory.view(dtype)[-length:]
                last[:] = np.arange(length) % 3
                x = cg.convert(last, "drjit").array
                backwards = dr.gather(type(x), x, length - 1 - dr.arange(dr.llvm.ad.UInt32, length))
                assert np.array_equal(dr.select(x == backwards, 1, 0), last == last[::-1])
    """)


def donating(fn):
    return JAX.compile(fn, donate_argnums=0)


def donating_bodies():
    jax, update = JAX.module, donating(lambda x, rate=2.0: rate * x + 1)
    return {
        "jitted": update,
        "plain": lambda x: update(x),
        "partial": functools.partial(update, rate=2.0),
        "by name": JAX.compile(lambda x: 2 * x + 1, donate_argnames="x"),
        "in a tree": lambda x: donating(lambda tree: 2 * tree["x"] + 1)({"x": x}),
        "after device_put": lambda x: update(jax.device_put(x, jax.devices()[0])),
        "ahead of time": update.lower(JAX.array(DATA)).compile(),
    }


@directions(to_target(JAX))
def test_a_body_that_donates_its_argument(source, target):
    for name, body in donating_bodies().items():
        wrapped = wrap(source, target)(body)
        for _ in range(2):
            x = source.array(DATA)
            assert_close([wrapped(x), x], [2 * DATA + 1, DATA])
            if name != "ahead of time":
                out, pullback = source.vjp(wrapped, x)
                assert_close([out, pullback(x), x], [2 * DATA + 1, [2 * DATA], DATA])


@directions(from_source(TORCH, pairs=to_target(JAX)))
def test_a_batched_body_that_donates(source, target):
    rows = source.array(ramp(4, 16))
    batched = source.module.func.vmap(wrap(source, target)(donating(lambda x: 2 * x + 1)))
    for _ in range(2):
        assert_close([batched(rows), rows], [2 * ramp(4, 16) + 1, ramp(4, 16)])


@directions(to_target(JAX))
@pytest.mark.parametrize("written_for", ["crossgrad", "jax"])
def test_a_rule_that_donates_its_cotangent(source, target, written_for):
    double = donating(lambda x: 2 * x)
    if written_for == "jax":
        wrapped = wrap(source, target)(with_custom_rule(JAX, lambda x: 2 * x, double))
    else:
        wrapped = wrap(source, target, vjp=lambda args, out, seed: (double(seed),))(lambda x: 2 * x)
    for _ in range(2):
        seed = source.array(-DATA)
        _, pullback = source.vjp(wrapped, source.array(DATA))
        assert_close([pullback(seed), seed], [[-2 * DATA], -DATA])


@directions(from_source(JAX, pairs=PAIRS))
def test_a_caller_that_donates_results(source, target):
    increment, constant = donating(lambda x: x + 1), target.array(-DATA)

    @wrap(source, target)
    def body(x):
        doubled = 2 * x
        return x, constant, doubled, doubled

    for _ in range(3):
        x = source.array(DATA)
        found = [increment(out) for out in body(x)]
        assert_close(found, [DATA + 1, 1 - DATA, 2 * DATA + 1, 2 * DATA + 1])
        assert_close([x, constant], [DATA, -DATA])


@directions(from_source(JAX, pairs=PAIRS))
def test_a_caller_that_donates_a_result_and_gradients(source, target):
    increment, seed = donating(lambda x: x + 1), source.array(DATA)
    wrapped = wrap(source, target)(lambda x, y: (target.exp(x / 10), x + y))
    for _ in range(2):
        (grown, _), pullback = source.vjp(wrapped, source.array(DATA), source.array(DATA))
        assert_close(increment(grown), np.exp(DATA / 10) + 1)
        found = [increment(gradient) for gradient in pullback((seed, seed))]
        assert_close([*found, seed], [DATA * np.exp(DATA / 10) / 10 + DATA + 1, DATA + 1, DATA])


def test_a_converted_array_can_be_donated():
    original, step = TORCH.array(DATA), donating(lambda x: x + 1)
    converted = cg.convert(original, "jax")
    assert JAX.pointer(converted) == TORCH.pointer(original)
    assert_close([step(step(converted)), original], [DATA + 2, DATA])


def offloaded(array):
    return JAX.module.device_put(array, array.sharding.with_memory_kind("pinned_host"))


def slowly_filled(value):
    """An array of 64 `value`s, which a GPU needs some milliseconds for."""
    jax, side = JAX.module, 2048 if DEVICE == "cuda" else 8
    start = jax.numpy.full((side, side), value)
    busy = jax.lax.fori_loop(0, 20, lambda _, a: jax.numpy.tanh(a @ a), start, unroll=True)
    return jax.numpy.where(busy[0, :1] > 2, 0, jax.numpy.full(64, value))


@pytest.mark.parametrize("route", ["argument", "result", "convert"])
def test_offloaded_arrays_are_read_once_they_are_ready(route):
    fill = JAX.compile(slowly_filled)
    make = lambda value: offloaded(fill(JAX.array(value)))
    read = {
        "argument": lambda value: wrap(JAX, NUMPY)(lambda x: x + 0)(make(value)),
        "result": lambda value: wrap(TORCH, JAX)(lambda _: make(value))(TORCH.array(1)).clone(),
        "convert": lambda value: cg.convert(make(value), "numpy").copy(),
    }[route]
    # This arms the shortcut for the device.
    cg.convert(fill(JAX.array(0)), "torch")
    for value in range(1, 6):
        assert_same(read(value), np.full(64, value, "float32"))


def test_a_buffer_goes_to_the_device_that_its_consumer_names():
    tensor = TORCH.array(ramp(4, 6)).to(TORCH.module.int32)
    buffer = cg._core.retyped(tensor, "int32")
    assert_same(np.from_dlpack(buffer, device="cpu"), TORCH.numpy(tensor))
    copy = TORCH.module.utils.dlpack.from_dlpack(buffer.__dlpack__(copy=True))
    assert copy.data_ptr() != tensor.data_ptr() and copy.device == tensor.device
    assert_same(copy, TORCH.numpy(tensor))
    elsewhere = (2, 0) if DEVICE == "cpu" else (1, 0)
    for options in {"dl_device": elsewhere, "copy": False}, {"dl_device": (8, 0)}:
        with pytest.raises(BufferError, match="device"):
            buffer.__dlpack__(**options)
