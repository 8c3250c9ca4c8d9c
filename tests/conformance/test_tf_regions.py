"""`tf.recompute_grad` replays a call that lies in a function, a branch or a loop of its region."""

import pytest
from bodies import dropout, wrap
from cells import directions, from_source, to_target
from test_recomputation import ONES, Checkpoint, by_tf

from support import PAIRS, TF, TORCH, assert_close, ramp

SEED = ramp(64)
TF_TO_TORCH = from_source(TF, pairs=to_target(TORCH, pairs=PAIRS))


def in_branch(fn):
    return lambda x: TF.module.cond(x[0] > 0, lambda: fn(x), lambda: x)


def in_loop(fn):
    step = lambda n, y: (n + 1, fn(y))
    return lambda x: TF.module.while_loop(lambda n, _: n < 2, step, (0, x))[1]


INNER_GRAPHS = {
    "function": lambda fn: TF.compile(lambda x: fn(x)),
    "twice": lambda fn: (lambda inner: lambda x: inner(inner(x)))(TF.compile(lambda x: fn(x))),
    "nested": lambda fn: TF.compile(in_branch(TF.compile(lambda x: fn(x)))),
    "branch": in_branch,
    "loop": in_loop,
    "region": lambda fn: by_tf(TF.compile(lambda x: fn(x))),
}


@directions(TF_TO_TORCH)
@pytest.mark.parametrize("inner", INNER_GRAPHS)
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "graph"])
def test_draws_in_an_inner_graph_of_a_tf_region(source, target, inner, compiles):
    log = []
    noisy = wrap(source, target)(lambda x: log.append(1) or x * (1 + dropout(target, 0 * x + 1)))
    step = Checkpoint(source, by_tf, compiles).step(by_tf(INNER_GRAPHS[inner](noisy)))
    outs = []
    for count in 1, 2:
        out, gradient = step(ONES, SEED)
        assert_close(gradient, out * SEED)
        assert len(log) == count * (2 if inner in ("twice", "loop") else 1)
        outs.append(out.tolist())
    assert outs[0] != outs[1]


@directions(TF_TO_TORCH)
def test_such_a_function_still_serves_outside_the_region(source, target):
    noisy = TF.compile(wrap(source, target)(lambda x: dropout(target, x)))
    Checkpoint(source, by_tf, False).step(by_tf(noisy))(ONES, SEED)
    x = source.array(ONES)
    masks = noisy(x), TF.compile(lambda x: noisy(x))(x), *TF.module.vectorized_map(noisy, x[None])
    assert len({source.numpy(mask).tobytes() for mask in masks}) == 3
