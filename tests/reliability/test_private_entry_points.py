"""Releases in which private entry points are renamed, or keep their names and do something else.

The frameworks need the originals, so the stand-ins are put where crossgrad looks the names up.
"""

import importlib
import inspect
import multiprocessing
import types
import weakref

import pytest

from crossgrad._runtime import probes
from support import PUBLIC_ONLY, run_function

ADAPTERS = ("drjit", "torch", "jax", "tf")

# Plausible changes, by the end of the entry point's name. Each is given the original.
CHANGES = {
    "Tensor.__dlpack_c_exchange_api__": lambda _: 1 << 20,
    "_is_any_autocast_enabled": lambda _: lambda: False,
    "_are_functorch_transforms_active": lambda _: lambda: False,
    "_storage_Use_Count": lambda count: lambda storage: count(storage) - 1,
    "_get_current_graph_task_keep_graph": lambda keeps: lambda: not keeps(),
    "_will_engine_execute_node": lambda _: lambda node: False,
    "_is_checkpoint_valid": lambda _: lambda: True,
    "_foreach_copy_": lambda copy: lambda targets, sources: copy(sources, targets),
    "_len_torch_dispatch_stack": lambda _: lambda: 0,
    "_top_saved_tensors_default_hooks": lambda _: lambda ignore: None,
    "_is_fwd_grad_enabled": lambda _: lambda: True,
    "get_eval_frame_callback": lambda _: lambda: None,
    "_add_batch_dim": lambda add: lambda x, dim, level: add(x, dim + 1, level),
    "autograd.forward_ad": lambda module: types.SimpleNamespace(**vars(module)),
    "TFE_Py_TapeSetIsEmpty": lambda _: lambda: True,
    "TFE_Py_TapeSetPossibleGradientTypes": lambda _: lambda tensors: 0,
    "TFE_Py_TapeSetRecordOperation": lambda _: lambda *arguments: None,
    "TFE_Py_TapeWatch": lambda _: lambda tape, tensor: None,
    "python.pywrap_tfe": lambda module: types.SimpleNamespace(**vars(module)),
    "get_enclosing_xla_context": lambda _: lambda: None,
    "trace_state_clean": lambda _: lambda: True,
    "weakref_cache_key_types": set,
    "primitive_linearizations": dict,
    "dlpack_managed_tensor_to_buffer": lambda load: lambda *arguments: load(*arguments).copy(),
    "buffer_to_dlpack_managed_tensor": lambda export: lambda x, stream: export(x.copy(), stream),
    "array.ArrayImpl": lambda cls: cls.__mro__[1],
    "_rewrap_with_aval_and_sharding": lambda _: lambda array, *_: array,
    "remat.rules": dict,
    "_dce_jaxpr.cache_clear": lambda _: lambda: None,
    "_push_saved_tensors_default_hooks": lambda push: lambda *_: push(lambda x: x, lambda x: x),
    "in_safe_mode": lambda _: lambda: False,
    "detail.new_scope": lambda _: lambda backend: None,
}


def load(package):
    """Runs a package's probes afresh, the lazy ones too. Returns those that passed."""
    spec = importlib.util.find_spec(f"crossgrad.{package}.private")
    module = importlib.util.module_from_spec(spec)
    probes.FOUND.clear()
    spec.loader.exec_module(module)
    if "__getattr__" in vars(module):
        for name in inspect.getclosurevars(module.__getattr__).nonlocals["loaders"]:
            getattr(module, name)
    return {name for name, is_used in probes.FOUND.items() if is_used}


def sabotage(find, change):
    """`change` takes a name and the original, and returns what crossgrad is to find."""
    probes._find = lambda module, name: change(f"{module}.{name}", find(module, name))


def changed(name, original):
    ending = next((ending for ending in CHANGES if name.endswith(ending)), None)
    return original if ending is None or original is None else CHANGES[ending](original)


def check_each_probe():
    import jax
    import torch
    from tensorflow.python.eager.context import context

    for adapter in ADAPTERS:
        importlib.import_module(f"crossgrad._adapters.{adapter}")
    assert not jax._src.xla_bridge.backends_are_initialized()
    assert not context()._initialized and not torch.cuda.is_initialized()

    find, tried = probes._find, set()
    for package in *(f"_adapters.{adapter}" for adapter in ADAPTERS), "_keras":
        sabotage(find, lambda _, original: original)
        working = load(package)
        assert not [name for name in probes.CHANGED if "cuda" not in name], probes.CHANGED
        for ending in CHANGES:
            for victim in [name for name in working if name.endswith(ending)]:
                sabotage(find, lambda name, x, v=victim: changed(name, x) if name == v else x)
                assert victim not in load(package), victim
                tried.add(ending)
        probes.CHANGED.clear()
    assert tried == set(CHANGES), set(CHANGES) - tried


def check_steps(kind):
    """With all of the faults at once, calls still give the right values."""
    essential = "Tensor._version", "dce_rules", "partial_eval_jaxpr_custom_rules"
    renamed = lambda name, original: original if name.endswith(essential) else None
    sabotage(probes._find, changed if kind == "changed" else renamed)
    from soak.workload import Workload
    from support import JAX, TF, TORCH

    for pair in (TORCH, JAX), (JAX, TORCH), (TF, TORCH), (TORCH, TF):
        workload = Workload(*pair)
        for step in workload.reverse_step, workload.forward_step, workload.compiled_step:
            step(*workload.cases(sizes=[64]))
    assert not probes.FOUND["torch._C._are_functorch_transforms_active"]


def main():
    # Forking saves the imports, and is sound before these frameworks have run anything.
    for name in "drjit", "torch", "jax", "tensorflow":
        importlib.import_module(name)
    for kind in "renamed", "changed":
        child = multiprocessing.get_context("fork").Process(target=check_steps, args=[kind])
        child.start()
        child.join()
        assert child.exitcode == 0, kind
    check_each_probe()
    print("done")


@pytest.mark.skipif(PUBLIC_ONLY, reason="Nothing is probed.")
def test_the_probes_notice_a_new_release():
    assert "done" in run_function(main, timeout=280)


@pytest.mark.parametrize(
    ("adapter", "victim", "change"),
    [
        ("torch", "Tensor._version", lambda _: None),
        ("jax", "dce_rules", lambda _: None),
        ("jax", "dce_rules", dict),
        ("jax", "partial_eval_jaxpr_custom_rules", dict),
    ],
)
def test_what_has_no_public_route_is_refused_by_name(monkeypatch, adapter, victim, change):
    importlib.import_module(f"crossgrad._adapters.{adapter}")
    find = probes._find
    monkeypatch.setattr(probes, "FOUND", {})
    monkeypatch.setattr(probes, "CHANGED", {})
    monkeypatch.setattr(probes, "_find", find)
    sabotage(find, lambda name, found: change(found) if name.endswith(victim) else found)
    with pytest.raises(NotImplementedError, match=f"{victim}.*doctor"):
        load(f"_adapters.{adapter}")


def test_a_site_outlives_a_lowering_that_does_not_keep_it():
    from crossgrad._adapters.jax.private import add_host_callback

    kept = []
    for add, is_ours in (kept.append, False), (id, True), (None, True):
        callback = lambda: None
        reference = weakref.ref(callback)
        add_host_callback(types.SimpleNamespace(add_host_callback=add), callback)
        del callback
        kept.clear()
        assert (reference() is not None) == is_ours
