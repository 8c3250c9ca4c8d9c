"""JAX's private entry points. Each is `None` where it is missing, changed or switched off."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any

import jax

from ..._runtime.probes import essential, holds, on_first_use, probe, refusal, together
from . import expectations as expect

# Without these two tables, JAX would drop or repeat a call in silence.
for _table, _works in {
    "dce_rules": expect.prunes,
    "partial_eval_jaxpr_custom_rules": expect.splits_checkpoints,
}.items():
    if essential("jax.interpreters.partial_eval", _table, _works) is None:
        raise refusal("crossgrad: a call in a JAX program", _table)

compiled_function = probe("jaxlib._jax", "PjitFunction", expect.is_compiled_function)
weak_cache_keys = probe("jax._src.util", "weakref_cache_key_types", expect.weakens_keys)
linearize_rules, generic_linearize_rule = together(
    "jax._src.interpreters.ad",
    "primitive_linearizations fallback_linearize_rule",
    expect.linearizes,
)
is_untraced = probe("jax._src.core", "trace_state_clean", expect.sees_traces)

# No public route keeps JAX from moving, repeating or reordering an ordered call.
remat3_trace = essential("jax._src.interpreters.remat", "RematTrace")
remat3_rules = essential(
    "jax._src.interpreters.remat",
    "rules",
    lambda rules: expect.reads_remat_rules(rules, remat3_trace),
)
remat3_region = essential("jax._src.ad_checkpoint", "RematTraced", expect.is_called_with_arrays)
split_jaxpr = essential(
    "jax._src.interpreters.partial_eval", "partial_eval_jaxpr_nounits", expect.splits_jaxprs
)


def _leaves_scans_whole() -> bool:
    """Either answer is as it should be, so only a check that raises counts as a change."""
    answers: list[bool] = []

    def ask() -> bool:
        answers.append(expect.hoists_from_scans())
        return True

    return holds("jax.lax.scan", ask) and not answers[0]


leaves_scans_whole = _leaves_scans_whole()
hoist_from_scan: Any = None
if not leaves_scans_whole:
    hoist_from_scan = essential(
        "jax._src.lax.control_flow.loops", "_scan_known_hoisting", expect.is_all_that_hoists
    )
forget_pruned = essential(
    "jax._src.interpreters.partial_eval", "_dce_jaxpr.cache_clear", expect.forgets_pruning
)
forget_pruned_jits = essential(
    "jax._src.pjit", "_dce_jaxpr_pjit.cache_clear", expect.forgets_pruned_jits
)

prune_program = probe("jax._src.interpreters.pxla", "_dce_jaxpr", expect.prunes_programs)
needs_devices = essential(
    "jax._src.dispatch", "prim_requires_devices_during_lowering", expect.lists_partitioned_calls
)
has_started = probe("jax._src.xla_bridge", "backends_are_initialized", lambda f: type(f()) is bool)
make_cpu_client = probe("jaxlib.xla_client", "make_cpu_client", expect.makes_clients)

_RANDOM = "jax._src.random.core"

# These checks need an array, which starts the backends.
__getattr__ = on_first_use(
    globals(),
    import_capsule=lambda: probe(
        "jaxlib._jax", "dlpack_managed_tensor_to_buffer", expect.imports_capsules
    ),
    export_capsule=lambda: probe(
        "jaxlib._jax", "buffer_to_dlpack_managed_tensor", expect.exports_capsules
    ),
    drop_dead_code=lambda: probe(
        "jax.interpreters.partial_eval", "dce_jaxpr", expect.drops_dead_code
    ),
    lowerings=lambda: probe("jax.interpreters.mlir", "_lowerings", expect.shows_lowered_functions),
    drop_references=lambda: probe(
        "jax._src.interpreters.pxla", "_discharge_internal_refs", expect.drops_references
    ),
    draw_gamma=lambda: probe(_RANDOM, "_gamma_impl_local", expect.draws(log_space=False)),
    draw_poisson=lambda: probe(
        _RANDOM, "_poisson_impl_local", expect.draws(dtype=jax.numpy.dtype("int32"))
    ),
    gamma_slope=lambda: probe("jax._src.lax.special", "random_gamma_grad", expect.is_elementwise),
    array_type=lambda: probe("jax._src.array", "ArrayImpl", expect.is_array_type),
    rewrap=lambda: probe(
        "jax._src.array", "ArrayImpl._rewrap_with_aval_and_sharding", expect.rewraps
    ),
)

_JIT_TYPE = type(jax.jit(lambda: None))
_kept_for_ever: list[object] = []


def is_jit(function: object) -> bool:
    """Whether `jax.jit` or Flax's `nnx.jit` made the function. Others only run more slowly."""
    cls = type(function)
    return cls is _JIT_TYPE or cls.__name__ in ("JitWrapped", "SimpleJitWrapped")


def add_host_callback(context: Any, callback: object) -> None:
    """Keeps `callback` alive for as long as the program that is being lowered can run."""
    references = sys.getrefcount(callback)
    with contextlib.suppress(AttributeError, TypeError):
        context.add_host_callback(callback)
    if sys.getrefcount(callback) <= references:
        _kept_for_ever.append(callback)


@functools.cache
def custom_vjp_primitives() -> frozenset[Any]:
    """Learnt from a sample, since no public name says what a `custom_vjp` turns into."""
    found: list[Any] = []

    def learn() -> bool:
        found.extend(expect.custom_vjp_primitives())
        return bool(found)

    if not holds("jax.custom_vjp.custom_lin", learn):
        raise refusal("crossgrad: forward mode of a traced JAX body", "custom_lin")
    return frozenset(found)


def new_cpu_device() -> Any:
    """The device of a CPU client that shares no queue and no thread with another."""
    (device,) = make_cpu_client(asynchronous=False, num_devices=1).local_devices()
    if device in jax.local_devices(backend="cpu"):
        raise refusal("crossgrad: JAX code on one of XLA's own threads", "make_cpu_client")
    return device
