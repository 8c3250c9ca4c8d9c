//! `Arena` and `Capture`.

use crossgrad_adapter::{Dtype, Spec, cuda};
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::call::capture::{Capture, PyArena};
use crate::py::errors::raise;

fn fault(error: crossgrad_adapter::Error) -> PyErr {
    raise(&error, &|| "crossgrad: a captured graph".into())
}

#[pymethods]
impl PyArena {
    #[getter]
    fn device(&self) -> i32 {
        self.0.stream.device
    }

    #[getter]
    fn stream(&self) -> usize {
        self.0.stream.raw
    }

    #[getter]
    fn device_bytes(&self) -> PyResult<usize> {
        cuda::total_memory(self.device()).map_err(fault)
    }

    #[getter]
    fn is_sound(&self) -> bool {
        cuda::is_capture_sound(self.0.stream)
    }

    fn take(&self, nbytes: i64) -> PyResult<usize> {
        let taken = Spec::new(&[nbytes], Dtype::U8).and_then(|spec| self.0.take(&spec));
        Ok(taken.map_err(fault)?.address())
    }

    fn restart_capture(&self) -> PyResult<()> {
        cuda::restart_capture(self.0.stream).map_err(fault)
    }
}

#[pymethods]
impl Capture {
    #[getter]
    fn nbytes(&self) -> usize {
        self.replay.nbytes()
    }

    #[getter]
    fn residual_bytes(&self) -> usize {
        self.replay.residual_bytes()
    }

    #[getter]
    fn last_use(&self) -> u64 {
        self.replay.last_use()
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.traverse(&visit)
    }
}
