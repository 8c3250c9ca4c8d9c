//! Makes a shortcut from the entry points that its adapter has found.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::framework::shortcut::{Part, Shortcut};
use crate::quick::{drjit, jax, torch};

/// `None` if an entry point is missing or switched off.
pub fn connect(name: &str, entries: &Bound<'_, PyDict>) -> PyResult<Option<Shortcut>> {
    if entries.iter().any(|(_, entry)| entry.is_none()) {
        return Ok(None);
    }
    macro_rules! read {
        ($kind:ty) => {
            Box::leak(Box::new(entries.extract::<$kind>()?))
        };
    }
    Ok(Some(Shortcut(match name {
        "torch.arrays" => Part::Arrays(read!(torch::arrays::Arrays)),
        "torch.source" => Part::Source(read!(torch::source::Source)),
        "torch.target" => Part::Target(read!(torch::target::Target)),
        "jax.arrays" => Part::Arrays(read!(jax::arrays::Arrays)),
        "jax.target" => Part::Target(read!(jax::target::Target)),
        "drjit.arrays" => Part::Arrays(read!(drjit::arrays::Arrays)),
        "drjit.source" => Part::Source(read!(drjit::source::Source)),
        "drjit.target" => Part::Target(read!(drjit::target::Target)),
        _ => return Err(PyValueError::new_err(format!("crossgrad has no shortcut {name:?}."))),
    })))
}
