"""Memory is shared where it can be, any layout gives the right result, and nothing is corrupted."""

import contextlib

import numpy as np
import pytest
from bodies import W, X, refused, scaling_rules, with_custom_rule, wrap
from cells import ALL_PAIRS, cells, directions, from_source, to_target

import crossgrad as cg
from support import (
    DEVICE,
    DRJIT,
    JAX,
    MODES,
    NUMPY,
    PAIRS,
    PUBLIC_ONLY,
    RULE_TARGETS,
    TF,
    TORCH,
    assert_close,
    assert_same,
    error_text,
    ramp,
)

EAGER = "Eager calls"
SAME_DEVICE = [pair for pair in ALL_PAIRS if pair[1].device == DEVICE]
DATA = ramp(64)


def spy(target, seen):
    """Doubles its argument, and notes the addresses of both."""

    def body(x):
        out = 2 * x
        seen[:] = target.pointer(x), target.pointer(out)
        return out

    return body


@cells(EAGER, "Dense, aligned arrays are shared after the first call", SAME_DEVICE)
def test_arguments_and_results_are_shared(source, target):
    seen = []
    # NumPy's own results are only 16-byte aligned, which is too little for JAX and TF.
    aligned = NUMPY.array if target is NUMPY else lambda x: x

    @wrap(source, target)
    def body(x):
        out = aligned(2 * x)
        seen[:] = target.pointer(x), target.pointer(out)
        return out

    x = source.array(DATA)
    body(x)
    with cg.trace() as trace:
        out = body(x)
    copied = [event.leaf for event in trace.events if event.kind == "crossing" and event.copied]
    # Only a private count shows that a torch body has kept no alias of an untracked result.
    is_copied = PUBLIC_ONLY and target is TORCH
    assert copied == (["result"] if is_copied else [])
    assert seen[0] == source.pointer(x)
    assert (seen[1] != source.pointer(out)) == is_copied
    assert_same(out, 2 * DATA)


@cells(EAGER, "Dense, aligned arrays are shared after the first call")
def test_differentiated_calls_share_too(source, target):
    forward, backward = [], []
    body = with_custom_rule(target, spy(target, forward), spy(target, backward))
    wrapped = wrap(source, target)(body)
    x, seed = source.array(DATA), source.array(-DATA)
    for _ in range(2):
        out, pullback = source.vjp(wrapped, x)
        (gradient,) = pullback(seed)
    assert forward == [source.pointer(x), source.pointer(out)]
    assert backward == [source.pointer(seed), source.pointer(gradient)]
    assert_same(gradient, -2 * DATA)


@directions(SAME_DEVICE)
def test_copy_true_always_copies(source, target):
    seen, kept = [], []
    body = spy(target, seen)
    wrapped = wrap(source, target, copy=True)(lambda x: kept.append((x, body(x))) or kept[-1][1])
    x = source.array(DATA)
    for _ in range(2):
        out = wrapped(x)
        assert seen[0] != source.pointer(x)
        assert seen[1] != source.pointer(out)
        assert_same(out, 2 * DATA)


@directions()
def test_copy_false_shares_from_the_first_call(source, target):
    seen, x = [], source.array(DATA)
    out = wrap(source, target, copy=False)(spy(target, seen))(x)
    assert seen == [source.pointer(x), source.pointer(out)]


@directions(from_source(TORCH, pairs=PAIRS))
def test_copy_false_gives_the_reason(source, target):
    @wrap(source, target, copy=False)
    def strict(tree):
        return tree["w"]

    with refused(ValueError, "strict", 'args[0]["w"]', "strides", "copy=False"):
        strict({"w": TORCH.array(ramp(4, 6))[:, ::2]})


def torch_views():
    torch, base = TORCH.module, TORCH.array(ramp(4, 6))
    return {
        "transposed": base.T[:4],
        "column-skipping": base[:, ::2],
        "offset": base.flatten()[1:13].reshape(4, 3),
        "broadcast row": base[0, :3].expand(4, 3),
        "broadcast scalar": base[1, 1].expand(4, 3),
        "overlapping": base.flatten().unfold(0, 3, 1)[:4],
        "lazily negated": torch.complex(base[:, :3], base[:, 3:]).conj().imag,
        "lazily negated and dense": torch._neg_view(base[:2].reshape(4, 3)),
    }


@cells(
    EAGER,
    "Strided, broadcast, 0-d and empty arrays",
    from_source(TORCH, pairs=PAIRS),
    fused="on request",
)
def test_views_as_inputs_and_seeds(source, target):
    body = lambda f, x: x * x * f.sum(x)
    wrapped = wrap(source, target)(lambda x: body(target, x))
    for name, view in torch_views().items():
        plain = TORCH.array(TORCH.numpy(view))
        expected_out, pullback = TORCH.vjp(lambda x: body(TORCH, x), plain)
        out, actual = TORCH.vjp(wrapped, view)
        assert_close([out, actual(view)], [expected_out, pullback(plain)])
        if "broadcast" not in name and name != "overlapping":  # torch has no such dual tensors.
            expected = TORCH.jvp(lambda x: body(TORCH, x), [plain], [plain])
            assert_close(TORCH.jvp(wrapped, [view], [view]), expected)


@cells(EAGER, "Strided, broadcast, 0-d and empty arrays", to_target(TORCH), fused="on request")
def test_views_as_results_and_gradients(source, target):
    views = torch_views()
    out = wrap(source, target)(lambda x: views)(source.array(X))
    assert_same(list(out.values()), list(views.values()))
    # The gradient of a sum is a broadcast scalar, and that of a transpose is transposed.
    wrapped = wrap(source, target)(lambda x, y: (x.sum(), y.T))
    _, pullback = source.vjp(wrapped, source.array(X), source.array(ramp(2, 3)))
    assert_close(pullback((source.array(5), source.array(ramp(3, 2)))), [[5, 5, 5], ramp(3, 2).T])


@directions([pair for pair in ALL_PAIRS if TORCH in pair and DRJIT not in pair], fused="on request")
def test_lazily_conjugated_tensors(source, target):
    z = (X + 1j * W).astype("complex64")
    if source is TORCH:
        out = wrap(source, target)(lambda z: z * 1)(TORCH.array(z).conj())
    else:
        out = wrap(source, target)(lambda z: z.conj())(source.array(z))
    assert_same(out, z.conj())


@directions(from_source(JAX, TF))
def test_numpy_views_as_arguments(source, target):
    base = NUMPY.array(ramp(4, 6))
    frozen = NUMPY.array(ramp(4, 6))
    frozen.flags.writeable = False
    views = [base[::-1, ::-2], base.T, np.broadcast_to(base[0], (2, 6)), frozen]
    wrapped = wrap(source, target)(lambda views: [2 * view for view in views])
    for _ in range(2):
        assert_same(wrapped(views), [2 * view for view in views])


@cells(EAGER, "Strided, broadcast, 0-d and empty arrays", mode=MODES, fused="on request")
def test_empty_and_scalar_arrays(source, target, mode):
    primals = [source.array(ramp(*shape)) for shape in [(0,), (3, 0), ()]]
    double = lambda *arrays: tuple(array + array for array in arrays)
    actual = source.derivative(mode, wrap(source, target)(double), *primals)
    assert_same(actual, source.derivative(mode, double, *primals))
    assert [tuple(out.shape) for out in actual[0]] == [(0,), (3, 0), ()]


WRITABLE = to_target(TORCH, DRJIT, *RULE_TARGETS)


@cells(
    EAGER,
    "Bodies that write to their arguments",
    to_target(TORCH, DRJIT),
    mode=MODES,
    fused="on request",
)
def test_a_body_that_writes_to_its_argument(source, target, mode):
    @wrap(source, target)
    def fourth_power(x):
        x *= x if target is DRJIT else x.clone()
        x *= x if target is DRJIT else x.clone()
        return x

    x, ones = source.array([2, 3]), source.array([1, 1])
    for _ in range(3):
        if mode == "forward":
            assert_close(source.jvp(fourth_power, [x], [ones]), [[16, 81], [32, 108]])
        else:
            assert_close(source.grad(fourth_power, x), [32, 108])
        assert_close([fourth_power(x), x], [[16, 81], [2, 3]])


def overwrite_first(f, x, value):
    if f is DRJIT:
        f.module.scatter(x.array, value, f.types.UInt32(0))
        f.module.eval(x)
    else:
        x[0] = value


@cells(EAGER, "Bodies that write to their arguments", WRITABLE)
def test_a_body_that_assigns_to_an_entry(source, target):
    @wrap(source, target)
    def body(x):
        overwrite_first(target, x, 10)
        return x

    x = source.array([1, 2])
    for _ in range(3):
        assert_close([body(x), x], [[10, 2], [1, 2]])


@directions(to_target(TORCH), fused="on request")
def test_an_in_place_relu_as_first_layer(source, target):
    relu = wrap(source, target)(TORCH.module.nn.ReLU(inplace=True))
    # The first call changes no value, though it writes.
    for values in ([1, 2], [-1, 2], [-1, 2]):
        x = source.array(values)
        assert_close([source.grad(relu, x), x], [np.greater(values, 0), values])


@directions(WRITABLE)
@pytest.mark.parametrize("copy", [None, True])
def test_a_body_that_writes_only_on_a_later_call(source, target, copy):
    writes = []

    @wrap(source, target, copy=copy)
    def moody(x):
        if writes:
            overwrite_first(target, x, 10)
        return 2 * x

    x = source.array([1, 2])
    for _ in range(2):
        assert_close(moody(x), [2, 4])
    writes.append(True)
    try:
        out = moody(x)
    except Exception as error:
        assert copy is None
        assert "copy=True" in error_text(error)
        assert "moody" in error_text(error)
    else:
        assert_close([out, x], [[20, 4], [1, 2]])


@contextlib.contextmanager
def right_or_torchs_usual_error():
    try:
        yield
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise


@directions(from_source(TORCH))
@pytest.mark.parametrize("edited", ["input", "output"])
def test_torch_edits_before_the_backward_pass(source, target, edited):
    rule = {"vjp": lambda args, out, cotangent: (2 * args[0] * out * cotangent,)}
    options = rule if target in RULE_TARGETS else {}
    wrapped = wrap(source, target, **options)(lambda x: target.exp(x * x))
    for _ in range(2):
        leaf = TORCH.array(X).requires_grad_()
        x = leaf * 1
        out = wrapped(x)
        (x if edited == "input" else out).add_(10)
        with right_or_torchs_usual_error():
            out.sum().backward()
            assert_close(leaf.grad, 2 * X * np.exp(X * X))


@directions(from_source(JAX, TF, DRJIT, pairs=PAIRS))
def test_other_sources_edits_before_the_backward_pass(source, target):
    wrapped = wrap(source, target)(lambda x, w: target.exp(x * w))
    for _ in range(2):
        w = {JAX: NUMPY.array, TF: lambda w: TF.module.Variable(w), DRJIT: DRJIT.array}[source](W)
        _, pullback = source.vjp(lambda x, w=w: wrapped(x, w), source.array(X))
        if source is TF:
            w.assign_add([10, 10, 10])
        else:
            overwrite_first(NUMPY if source is JAX else DRJIT, w, 10)
        assert_close(pullback(source.array([1, 1, 1])), [W * np.exp(X * W)])


@directions(from_source(TORCH, DRJIT), fused="on request")
def test_editing_a_result_changes_no_other_array(source, target):
    @wrap(source, target)
    def views(x):
        doubled = 2 * x
        return target.reshape(x, (2, 1)), doubled, target.reshape(doubled, (2, 1))

    for _ in range(2):
        x = source.array([1, 2])
        first, second, third = views(x)
        overwrite_first(source, first, 10)
        overwrite_first(source, second, 20)
        assert_close([x, first, second, third], [[1, 2], [[10], [2]], [20, 4], [[2], [4]]])


@directions(from_source(TORCH))
def test_torch_notices_an_edit_through_a_returned_argument(source, target):
    echo = wrap(source, target, **scaling_rules(target, 1))(lambda x: x)
    for _ in range(2):
        leaf = TORCH.array(X).requires_grad_()
        x = leaf * 1
        square = x * x
        echo(x).add_(10)
        with right_or_torchs_usual_error():
            square.sum().backward()
            assert_close(leaf.grad, 2 * X)


@directions(from_source(TORCH, pairs=to_target(JAX, TF, DRJIT)), fused="on request")
def test_editing_a_result_leaves_the_targets_constants_alone(source, target):
    constant = target.array(W)
    wrapped = wrap(source, target)(lambda x: (constant, target.array(1.5)))
    for _ in range(2):
        for out in wrapped(TORCH.array(X)):
            out.add_(1)
    assert_close([constant, target.array(1.5)], [W, 1.5])


@directions(from_source(TF, pairs=to_target(TORCH)))
def test_tfs_cached_scalars_are_never_written(source, target):
    wrapped = wrap(source, target)(lambda x: x.add_(1))
    for _ in range(2):
        assert_close(wrapped(TF.module.constant(1.5)), 2.5)
    assert_close(TF.module.constant(1.5), 1.5)


@directions(WRITABLE)
@pytest.mark.parametrize("view", [False, True], ids=["itself", "a view"])
def test_a_body_that_reuses_its_result_buffer(source, target, view):
    scratch = target.array(DATA)

    @wrap(source, target)
    def body(x, value):
        overwrite_first(target, scratch, value)
        return target.reshape(scratch, (64,)) if view else scratch

    results = [body(source.array(X), value) for value in (1, 2, 3)]
    assert [source.numpy(out)[0] for out in results] == [1, 2, 3]
