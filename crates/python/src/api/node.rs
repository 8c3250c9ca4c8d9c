//! `Node`.

use std::sync::atomic::Ordering::Relaxed;

use crossgrad_tape::{Mask, Mode};
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::array::buffer::Buffer;
use crate::call::node::Node;
use crate::framework::linearization::Derivatives;
use crate::op::operation::Op;
use crate::op::pass::first_order_in_source;
use crate::op::residuals;
use crate::py::invoke::{derivatives, optional_flags};

#[pymethods]
impl Node {
    #[getter]
    fn shares_outputs(&self, py: Python<'_>) -> PyResult<bool> {
        self.linearization.shares_outputs(py)
    }

    #[getter]
    fn selective(&self, py: Python<'_>) -> PyResult<bool> {
        self.linearization.selective(py)
    }

    #[getter]
    fn reaches_weights(&self, py: Python<'_>) -> PyResult<bool> {
        self.linearization.reaches_weights(py)
    }

    #[getter]
    fn aliases_inputs(&self) -> bool {
        self.aliases_inputs.load(Relaxed)
    }

    #[pyo3(signature = (cotangents, wrt=None))]
    fn vjp<'py>(
        &self,
        py: Python<'py>,
        #[pyo3(from_py_with = derivatives)] cotangents: Derivatives<'py>,
        #[pyo3(from_py_with = optional_flags)] wrt: Option<Mask>,
    ) -> PyResult<Derivatives<'py>> {
        first_order_in_source(py, self, Mode::Vjp, cotangents, wrt.as_ref().unwrap_or(&self.active))
    }

    fn jvp<'py>(
        &self,
        py: Python<'py>,
        #[pyo3(from_py_with = derivatives)] tangents: Derivatives<'py>,
    ) -> PyResult<Derivatives<'py>> {
        first_order_in_source(py, self, Mode::Jvp, tangents, &self.active)
    }

    fn key(this: Py<Self>) -> PyResult<Buffer> {
        residuals::owning_key(this).map(Buffer::of)
    }

    fn op(&self, py: Python<'_>) -> Op {
        Op::new(self.body.get().call.clone_ref(py))
    }

    #[staticmethod]
    fn find(py: Python<'_>, key: [i32; 4]) -> Option<Py<Self>> {
        residuals::owned_by(py, key.map(i32::cast_unsigned))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.traverse(&visit)
    }
}
