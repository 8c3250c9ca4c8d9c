//! `DrJit`.

use crossgrad_adapter::drjit::Variable;
use pyo3::prelude::*;

use crate::drjit::tensors::DrJit;
use crate::py::objects::Object;

#[pymethods]
impl DrJit {
    #[staticmethod]
    #[pyo3(name = "connect")]
    fn py_connect(
        drjit: &Object<'_>,
        find: &Object<'_>,
        indices: (Py<PyAny>, Py<PyAny>),
        kinds: Vec<(Py<PyAny>, Object<'_>, bool)>,
        deferring: u32,
    ) -> PyResult<Option<Self>> {
        Self::connect(drjit, find, indices, kinds, deferring)
    }

    #[pyo3(name = "seed")]
    fn py_seed(&self, tensor: &Object<'_>, seed: &Object<'_>) -> PyResult<()> {
        self.seed(tensor, seed)
    }

    fn flags(&self) -> u32 {
        self.library.flags()
    }

    fn pin<'py>(&self, tensor: Object<'py>) -> PyResult<Object<'py>> {
        self.variable(&tensor)?.into_iter().for_each(|variable| self.pins.pin(variable));
        Ok(tensor)
    }

    fn tidy(&self) {
        self.pins.tidy();
    }

    fn sweep(&self) {
        self.pins.sweep();
    }

    fn unpin_all(&self) {
        self.pins.clear();
    }

    fn branch<'py>(&self, tensor: &Object<'py>) -> PyResult<Object<'py>> {
        match self.variable(tensor)? {
            Some(variable) => self.like(tensor, &variable.branch()),
            None => Ok(tensor.clone()),
        }
    }

    fn derivative<'py>(&self, tensor: &Object<'py>) -> PyResult<Option<Object<'py>>> {
        let derivative = self.variable(tensor)?.and_then(Variable::derivative);
        derivative.map(|derivative| self.like(tensor, &derivative)).transpose()
    }

    fn clear(&self, tensors: &Object<'_>) -> PyResult<()> {
        self.for_each(tensors, |variable| variable.clear_derivative())
    }

    fn enqueue(&self, tensors: &Object<'_>, upstream: bool) -> PyResult<()> {
        self.for_each(tensors, |variable| variable.enqueue(upstream))
    }
}
