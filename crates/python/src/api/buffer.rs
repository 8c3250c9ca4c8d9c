//! `Buffer`.

use crossgrad_adapter::{Dtype, dlpack};
use dlpack_rs::ffi::{DLManagedTensor, DLPACK_MAJOR_VERSION};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyString, PyTuple};

use crate::array::buffer::Buffer;
use crate::array::capsule::to_capsule;
use crate::array::ingest::ingest;
use crate::array::spec::{dtype_of, ordinal_of};
use crate::py::errors::raise;
use crate::py::objects::Object;

#[pymethods]
impl Buffer {
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.tensor.shape())
    }

    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> &Bound<'py, PyString> {
        static NAMES: PyOnceLock<Vec<Py<PyString>>> = PyOnceLock::new();
        let intern = |dtype: &Dtype| PyString::intern(py, dtype.name()).unbind();
        let names = NAMES.get_or_init(py, || Dtype::ALL.iter().map(intern).collect());
        names[self.tensor.dtype() as usize].bind(py)
    }

    #[getter]
    fn size(&self) -> usize {
        self.tensor.spec().elements()
    }

    #[getter]
    fn device(&self) -> Option<i32> {
        ordinal_of(self.tensor.device())
    }

    #[getter]
    fn address(&self) -> usize {
        self.tensor.address()
    }

    #[getter]
    fn is_tight(&self) -> bool {
        crossgrad_adapter::is_tight(&self.tensor)
    }

    #[getter]
    fn _is_exclusive(&self) -> bool {
        self.tensor.is_exclusive()
    }

    fn capsule<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        to_capsule::<DLManagedTensor>(py, self.tensor.clone())
    }

    fn bits(&self) -> PyResult<Self> {
        let bits = self.tensor.dtype().bits().and_then(|bits| self.tensor.retyped(bits).ok());
        Ok(Self {
            tensor: bits.ok_or_else(|| PyTypeError::new_err("No integer type is that wide."))?,
            ..*self
        })
    }

    #[pyo3(signature = (stream=None, *, max_version=None, dl_device=None, copy=None, **_others))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
        _others: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Object<'py>> {
        let is_versioned = matches!(max_version, Some((DLPACK_MAJOR_VERSION.., _)));
        self.offer(py, stream, is_versioned, dl_device, copy)
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        let device = dlpack::to_dlpack_device(self.tensor.device());
        (device.device_type, device.device_id)
    }
}

#[pyfunction]
pub fn retyped(array: &Object<'_>, dtype: &Object<'_>) -> PyResult<Buffer> {
    let label = || "The array".to_owned();
    let (tensor, _) = ingest(array, None, &label)?;
    tensor.retyped(dtype_of(dtype)?).map(Buffer::of).map_err(|error| raise(&error, &label))
}
