//! The functions on the whole process: its counters, budget, forks and exit.

use crossgrad_adapter::{cuda, dlpack};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::call::node;
use crate::op::residuals;
use crate::py::objects::helper;
use crate::py::{gate, releaser};

/// Counts what crossgrad still holds.
///
/// The first four counts return to zero once your arrays and graphs are gone and collected.
///
/// | Key | Meaning |
/// | --- | --- |
/// | `buffers` | Arrays whose memory a framework has from crossgrad. |
/// | `nodes` | Differentiated calls whose derivatives can still be taken. |
/// | `residuals`, `residual_bytes` | What compiled calls keep for a backward pass. |
/// | `graphs`, `graph_bytes` | The CUDA graphs of `route="replay"`, and their memory. |
/// | `cuda_allocated` | The bytes of crossgrad's own GPU copies. |
/// | `cuda_deferred` | Releases that wait for GPU work. |
/// | `cuda_joins`, `cuda_waits` | Running totals of stream joins and of host waits. |
/// | `cuda_transfers` | The running total of copies between devices. |
///
/// Examples:
///     >>> import crossgrad as cg, jax.numpy as jnp, torch
///     >>> before = cg.stats()["nodes"]
///     >>> y = cg.wrap("torch", "jax")(jnp.sin)(torch.ones(3, requires_grad=True))
///     >>> cg.stats()["nodes"] - before
///     1
#[pyfunction]
pub fn stats(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    residuals::sweep(py, None)?;
    helper!(py, "_runtime.registry", "sweep")?.call0()?;
    gate::drain(py);
    cuda::sweep();
    gate::drain(py);
    let (residuals, bytes) = residuals::held();
    let stats = PyDict::new(py);
    stats.set_item("buffers", dlpack::lent())?;
    stats.set_item("nodes", node::alive())?;
    stats.set_item("residuals", residuals)?;
    stats.set_item("residual_bytes", bytes)?;
    let (graphs, bytes) = cuda::replay::held();
    stats.set_item("graphs", graphs)?;
    stats.set_item("graph_bytes", bytes)?;
    for (name, count) in cuda::counters() {
        stats.set_item(format!("cuda_{name}"), count)?;
    }
    stats.set_item("cuda_deferred", cuda::sweep())?;
    Ok(stats)
}

/// Sets how many bytes of residuals compiled calls may hold, and returns the previous budget.
///
/// The budget covers host and GPU memory together. Until you set it, it is 4 GiB, and the first
/// call on a GPU raises it to half of that GPU's memory. Over the budget, the oldest residuals are
/// dropped, and a backward pass that needs them runs its body again.
///
/// Examples:
///     >>> import crossgrad as cg
///     >>> previous = cg.set_residual_budget(2**30)
///     >>> cg.set_residual_budget(previous)
///     1073741824
#[pyfunction]
pub fn set_residual_budget(nbytes: usize) -> usize {
    residuals::set_budget(nbytes)
}

#[pyfunction]
pub fn set_key_finder(finder: Py<PyAny>) {
    residuals::set_key_finder(finder);
}

/// Turns stream ordering off or on. The race tests use it to prove that they can fail.
#[pyfunction]
pub fn set_cuda_ordering(on: bool) {
    cuda::set_ordering(on);
}

#[pyfunction]
pub fn shut_down(py: Python<'_>) {
    gate::shut_down(py);
}

pub fn watch_forks(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    let Ok(register) = py.import("os")?.getattr("register_at_fork") else { return Ok(()) };
    let hooks = PyDict::new(py);
    hooks.set_item("before", wrap_pyfunction!(before_fork, module)?)?;
    hooks.set_item("after_in_parent", wrap_pyfunction!(after_fork, module)?)?;
    hooks.set_item("after_in_child", wrap_pyfunction!(after_fork_in_child, module)?)?;
    register.call((), Some(&hooks)).map(drop)
}

#[pyfunction]
fn before_fork(py: Python<'_>) {
    py.detach(releaser::pause);
}

#[pyfunction]
fn after_fork() {
    releaser::resume();
}

#[pyfunction]
fn after_fork_in_child() {
    gate::reset();
    releaser::reset();
}
