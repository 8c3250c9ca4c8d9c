//! `Snapshot`.

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::py::objects::Object;
use crate::reach::opening::Names;
use crate::reach::snapshot::{Change, Snapshot};

#[pymethods]
impl Snapshot {
    #[new]
    #[pyo3(signature = (roots, budget, namespaces=Vec::new(), shut=Vec::new()))]
    fn py_new<'py>(
        py: Python<'py>,
        roots: Vec<Object<'py>>,
        budget: usize,
        namespaces: Vec<(Object<'py>, Option<Names>)>,
        shut: Vec<Object<'py>>,
    ) -> PyResult<Self> {
        Self::new(py, roots, budget, namespaces, shut)
    }

    fn slots<'py>(&self, py: Python<'py>) -> PyResult<Vec<Change<'py>>> {
        self.list(py, true)
    }

    fn changes<'py>(&self, py: Python<'py>) -> PyResult<Vec<Change<'py>>> {
        self.list(py, false)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.traverse(&visit)
    }
}
