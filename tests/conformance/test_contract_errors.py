"""Exceptions keep their type, and bad input gets an error that names the cause."""

import traceback
import types

import numpy as np
import pytest
from bodies import (
    DivergedError,
    W,
    X,
    flaky,
    flaky_rules,
    refused,
    scaling_rules,
    with_custom_rule,
    wrap,
)
from cells import ALL_PAIRS, Limit, cells, directions, from_source, to_target

import crossgrad as cg
from support import (
    DRJIT,
    FRAMEWORKS,
    JAX,
    MODES,
    NUMPY,
    PAIRS,
    TF,
    TORCH,
    assert_close,
    assert_same,
    run_script,
)

EAGER = "Eager calls"
TRACEBACKS = "Exceptions keep their traceback, and the next call works"
AS_CAUSE = Limit(
    "Dr.Jit delivers the exception as the `__cause__` of a `RuntimeError`.",
    r"^RuntimeError: .*\nDivergedError: ",
    lambda source, **_: source is DRJIT,
)


def check(source, failing, triple, mode, in_body=False):
    """A good call, a raising call and a good call."""

    def step(fn):
        x = source.array(X)
        return fn(x) if mode == "value" else source.derivative(mode, fn, x)

    expected = step(lambda x: 3 * x)
    assert_close(step(triple), expected)
    failing.append(True)
    with pytest.raises(Exception) as caught:
        step(triple)
    error = caught.value
    # Dr.Jit's custom operations wrap an exception of the call, but not one of a derivative.
    if source is DRJIT and in_body:
        assert type(error) is RuntimeError
        error = error.__cause__
    assert type(error) is DivergedError
    assert traceback.extract_tb(error.__traceback__)[-1].name == "triple_or_diverge"
    failing.clear()
    assert_close(step(triple), expected)


@cells(EAGER, "The body's exception keeps its type", ALL_PAIRS, limits=[AS_CAUSE])
def test_the_caller_catches_the_bodys_own_exception(source, target):
    with pytest.raises(DivergedError):
        wrap(source, target)(flaky([True]))(source.array(X))


@cells(EAGER, TRACEBACKS, ALL_PAIRS, mode=["value", *MODES])
def test_an_exception_in_the_body(source, target, mode):
    failing = []
    wrapped = wrap(source, target, **scaling_rules(target, 3))(flaky(failing))
    check(source, failing, wrapped, mode, in_body=True)


@cells(EAGER, TRACEBACKS, ALL_PAIRS, mode=MODES)
def test_an_exception_in_a_rule(source, target, mode):
    failing = []
    rules = flaky_rules(failing)
    check(source, failing, wrap(source, target, **rules)(lambda x: 3 * x), mode)


@cells(EAGER, TRACEBACKS, to_target(TORCH, JAX, TF, pairs=PAIRS))
def test_an_exception_in_the_targets_own_backward_pass(source, target):
    failing = []
    body = with_custom_rule(target, lambda x: 3 * x, flaky(failing))
    check(source, failing, wrap(source, target)(body), "reverse")


@pytest.mark.parametrize("name", ["pytorch", "", "Torch ", types.ModuleType("math")], ids=repr)
def test_an_unknown_framework(name):
    for arguments in [(name, "jax"), ("torch", name)]:
        with pytest.raises(ValueError, match=r"Unknown.*torch.*jax"):
            cg.wrap(*arguments)(abs)


def test_a_missing_target():
    with pytest.raises(TypeError, match="target"):
        cg.wrap(source="torch")(abs)
    with pytest.raises(TypeError, match="target"):
        cg.wrap(abs)(X)
    with pytest.raises(TypeError, match="target must be"):
        cg.wrap("torch", 3)


@pytest.mark.parametrize(("option", "value"), [("copy", "yes"), ("vjp", 3), ("jvp", "rule")])
def test_a_bad_option(option, value):
    with pytest.raises((ValueError, TypeError), match=option):
        cg.wrap("torch", "jax", **{option: value})(abs)


def test_a_framework_that_is_not_installed():
    script = """
        import sys
        sys.modules["jax"] = None
        import numpy
        import crossgrad as cg
        try:
            cg.wrap("numpy", "jax")(abs)(numpy.ones(3))
        except ImportError as error:
            print(error)
    """
    message = run_script(script)
    assert "jax" in message
    assert "install" in message.lower()


def test_a_source_that_cannot_be_inferred():
    @cg.wrap(target="numpy")
    def vague(*arrays):
        return arrays

    with refused(TypeError, "vague", "source"):
        vague(1.0, "text")
    with refused(TypeError, "vague", "args[1]"):
        vague(TORCH.array(X), JAX.array(X))


@directions()
def test_an_array_of_the_wrong_framework(source, target):
    third = next(f for f in FRAMEWORKS if f not in (source, target))

    @wrap(source, target)
    def strict(tree, **keywords):
        return [2 * tree["x"], {"bad": third.array(W)}]

    x = source.array(X)
    with refused(TypeError, "strict", 'args[0]["w"]', third.name):
        strict({"x": x, "w": third.array(W)})
    with refused(TypeError, "strict", "extra", "[1]", third.name):
        strict({"x": x}, extra=[0, third.array(W)])
    with refused(TypeError, "strict", 'args[0]["x"]', target.name):
        strict({"x": target.array(X)})
    with refused(TypeError, "strict", '[1]["bad"]', third.name):
        strict({"x": x})
    assert_same(x, X)


@directions()
def test_a_cyclic_tree(source, target):
    @wrap(source, target)
    def looped(x):
        out = {"x": x}
        out["self"] = out
        return out

    cycle = [source.array(X)]
    cycle.append(cycle)
    for argument in (cycle, cycle[0]):
        with pytest.raises(Exception, match=r"looped.*(cycl|contains itself)"):
            looped(argument)
    # A subtree that appears twice is no cycle.
    shared = [source.array(X)]
    assert_same(wrap(source, target)(lambda tree: tree)([shared, shared]), [[X], [X]])


def odd_arrays(f):
    """Arrays whose memory alone does not hold their value, with a word that names each."""
    if f is TORCH:
        dense = TORCH.array([[0, 1], [2, 0]])
        return {"sparse": dense.to_sparse(), "meta": dense.to("meta")}
    if f is TF:
        return {
            "ragged": f.module.ragged.constant([[1.0], [2.0, 3.0]]),
            "sparse": f.module.sparse.from_dense([[0.0, 1.0]]),
        }
    if f is JAX:
        from jax.experimental import sparse

        return {"sparse": sparse.BCOO.fromdense(JAX.array([[0, 1], [2, 0]]))}
    return {"masked": np.ma.masked_array(X, [0, 1, 0]), "object": np.array([None, 1])}


@directions([pair for pair in ALL_PAIRS if pair[0] is not DRJIT])
def test_odd_arrays_as_arguments(source, target):
    @wrap(source, target)
    def plain(x, tree):
        return x

    odd = odd_arrays(source) | (odd_arrays(NUMPY) if source is not TORCH else {})
    for word, array in odd.items():
        with pytest.raises(TypeError, match=rf'(?is)plain.*args\[1\]\["odd"\].*{word}'):
            plain(source.array(X), {"odd": array})


@directions(to_target(TORCH, JAX, TF, NUMPY))
def test_odd_arrays_as_results(source, target):
    for word, array in odd_arrays(target).items():

        @wrap(source, target)
        def plain(x, array=array):
            return {"odd": array}

        with pytest.raises(Exception) as caught:
            plain(source.array(X))
        error = caught.value.__cause__ if caught.type is RuntimeError else caught.value
        assert type(error) is TypeError
        assert all(part in str(error).lower() for part in ("plain", '["odd"]', word))


@directions(from_source(JAX, pairs=PAIRS))
def test_a_deleted_array(source, target):
    x = JAX.array(X)
    x.delete()
    with pytest.raises(Exception, match="deleted"):
        wrap(source, target)(lambda x: x)(x)
