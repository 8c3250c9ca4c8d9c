//! `Listener`.

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::trace::listeners::Listener;
use crate::trace::record::to_dict;

#[pymethods]
impl Listener {
    #[new]
    fn py_new() -> Self {
        Self::start()
    }

    #[pyo3(name = "stop")]
    fn py_stop(&self) {
        self.stop();
    }

    fn records<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyDict>>> {
        let records = self.inbox().records.clone();
        records.iter().map(|record| to_dict(py, record)).collect()
    }

    #[getter]
    fn dropped(&self) -> usize {
        self.inbox().dropped
    }
}
