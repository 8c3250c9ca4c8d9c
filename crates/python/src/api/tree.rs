//! `Tree`.

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::framework::handle::Framework;
use crate::py::objects::Object;
use crate::tree::flatten::Take;
use crate::tree::structure::Tree;

#[pymethods]
impl Tree {
    #[staticmethod]
    #[pyo3(signature = (value, framework=None))]
    fn flatten<'py>(
        value: &Object<'py>,
        framework: Option<&Framework>,
    ) -> PyResult<(Self, Vec<Object<'py>>)> {
        Self::of(value, framework.map_or(Take::Every, Take::Only), "crossgrad", "value")
    }

    #[staticmethod]
    fn leaves<'py>(value: &Object<'py>) -> PyResult<(Self, Vec<Object<'py>>)> {
        Self::of(value, Take::Leaves, "crossgrad", "value")
    }

    #[pyo3(name = "build")]
    fn py_build<'py>(&self, py: Python<'py>, arrays: Vec<Object<'py>>) -> PyResult<Object<'py>> {
        self.build(py, arrays)
    }

    #[pyo3(name = "paths")]
    fn py_paths(&self, py: Python<'_>, root: &str) -> Vec<String> {
        self.paths(py, root)
    }

    #[pyo3(name = "labelled_statics")]
    fn py_labelled_statics<'py>(
        &self,
        py: Python<'py>,
        root: &str,
    ) -> Vec<(String, Object<'py>, bool)> {
        self.labelled_statics(py, root)
    }

    #[pyo3(name = "with_statics")]
    fn py_with_statics(&self, py: Python<'_>, statics: Vec<Py<PyAny>>) -> Self {
        self.with_statics(py, statics)
    }

    #[pyo3(name = "match")]
    fn py_match<'py>(&self, value: &Object<'py>, root: &str) -> PyResult<Vec<Object<'py>>> {
        self.pick(value, false).map_err(|mismatch| mismatch.raise(root, "."))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.traverse(&visit)
    }
}
