//! One call on the tape.

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::call::node::Node;
use crate::framework::kinds::framework_of;
use crate::py::objects::Object;

/// An array of the caller's whose memory a link shares, with its version at the time.
pub struct Shared {
    pub input: usize,
    pub array: Py<PyAny>,
    pub version: Py<PyAny>,
}

#[pyclass(module = "crossgrad._core", frozen)]
pub struct Link {
    pub node: Py<Node>,
    pub shared: Vec<Shared>,
}

pub fn version_now<'py>(array: &Object<'py>) -> PyResult<Object<'py>> {
    match framework_of(array)? {
        Some(owner) => owner.get().target.version(array),
        None => Ok(array.py().None().into_bound(array.py())),
    }
}

impl Link {
    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.node)?;
        self.shared.iter().try_for_each(|shared| {
            visit.call(&shared.array)?;
            visit.call(&shared.version)
        })
    }

    pub fn check_unedited(&self, py: Python<'_>) -> PyResult<()> {
        for shared in &self.shared {
            if version_now(shared.array.bind(py))?.ne(&shared.version)? {
                return Err(PyRuntimeError::new_err(format!(
                    "{} was edited in place after the call, and its derivative needs the old \
                     values. Edit a copy, or take the derivative first.",
                    self.node.get().call().input_label(py, shared.input)
                )));
            }
        }
        Ok(())
    }
}
