//! The shortcuts, and the calls that they put into a source's graph.

use crossgrad_tape::Mode;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::call::node::Node;
use crate::framework::shortcut;
use crate::framework::shortcut::Shortcut;
use crate::op::operation::Op;
use crate::py::objects::Object;
use crate::quick::connect::connect;
use crate::quick::drjit::source::DrJitCall;
use crate::quick::torch::source::{TorchCall, Watch};

#[pyfunction]
#[pyo3(name = "shortcut", signature = (name, /, **entries))]
pub fn py_shortcut(name: &str, entries: Option<&Bound<'_, PyDict>>) -> PyResult<Option<Shortcut>> {
    entries.map_or(Ok(None), |entries| connect(name, entries))
}

#[pyfunction]
pub fn set_shortcuts(on: bool) {
    shortcut::switch(on);
}

#[pymethods]
impl TorchCall {
    #[staticmethod]
    #[pyo3(name = "forward", signature = (ctx, call, /, *arrays))]
    fn py_forward<'py>(
        ctx: &Object<'py>,
        call: &Bound<'py, Self>,
        arrays: &Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, PyTuple>> {
        Self::forward(call, ctx, arrays)
    }

    #[staticmethod]
    #[pyo3(name = "backward", signature = (ctx, /, *cotangents))]
    fn py_backward<'py>(
        ctx: &Object<'py>,
        cotangents: &Bound<'py, PyTuple>,
    ) -> PyResult<Object<'py>> {
        let py = ctx.py();
        let call = ctx.getattr(intern!(py, "call"))?;
        match call.cast_exact::<Self>()?.get().backward(ctx, cotangents)? {
            Some(gradients) => Ok(gradients.into_any()),
            None => ctx.call_method1(intern!(py, "apply_fully"), cotangents),
        }
    }

    #[getter]
    fn op(&self) -> &Py<Op> {
        &self.op
    }

    #[pyo3(name = "parts")]
    fn py_parts(&self, py: Python<'_>) -> Option<(Py<Node>, Watch)> {
        self.parts(py)
    }

    #[pyo3(name = "release")]
    fn py_release(&self) {
        self.release();
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.traverse(&visit)
    }
}

#[pymethods]
impl DrJitCall {
    #[pyo3(name = "take_values")]
    fn py_take_values(&self) -> Vec<Py<PyAny>> {
        self.take_values()
    }

    fn push(&self, operation: &Object<'_>) -> PyResult<()> {
        self.derive(operation, Mode::Jvp)
    }

    fn pull(&self, operation: &Object<'_>) -> PyResult<()> {
        self.derive(operation, Mode::Vjp)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.traverse(&visit)
    }
}
