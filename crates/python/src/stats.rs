//! Gathers the runtime's counters.

use crossgrad_adapter::{cuda, dlpack};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::support::helper;
use crate::{gate, node, residuals};

/// Counts what is still held: `buffers` lent to frameworks, tape `nodes`, and the `residuals` of
/// compiled calls with their `residual_bytes`.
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
    for (name, count) in cuda::counters() {
        stats.set_item(format!("cuda_{name}"), count)?;
    }
    stats.set_item("cuda_deferred", cuda::sweep())?;
    Ok(stats)
}
