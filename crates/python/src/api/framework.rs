//! `Framework`, and the functions on single arrays.

use crossgrad_adapter::Spare;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::array::outbound::agree;
use crate::array::spec::{PySpec, device_from, ordinal_of};
use crate::call::convert;
use crate::framework::crossing::{inspect, inspect_all};
use crate::framework::handle::Framework;
use crate::framework::kinds;
use crate::py::objects::Object;

#[pymethods]
impl Framework {
    #[new]
    fn py_new(adapter: &Object<'_>) -> PyResult<Self> {
        Self::new(adapter)
    }

    #[getter]
    fn mutable(&self) -> bool {
        self.profile.mutable
    }

    #[pyo3(name = "zeros", signature = (spec, device=None))]
    fn py_zeros<'py>(
        &self,
        py: Python<'py>,
        spec: &PySpec,
        device: Option<i32>,
    ) -> PyResult<Object<'py>> {
        self.zeros(py, &spec.0, device_from(device))
    }

    #[pyo3(name = "sample", signature = (spec, device=None))]
    fn py_sample<'py>(
        &self,
        py: Python<'py>,
        spec: &PySpec,
        device: Option<i32>,
    ) -> PyResult<Object<'py>> {
        self.sample(py, &spec.0, device_from(device))
    }
}

#[pyfunction]
pub fn forget_types() {
    kinds::forget_types();
}

#[pyfunction]
pub fn framework_of<'py>(value: &Object<'py>) -> PyResult<Option<Bound<'py, Framework>>> {
    kinds::framework_of(value)
}

#[pyfunction]
pub fn describe(array: &Object<'_>) -> PyResult<(PySpec, Option<i32>)> {
    let tensor = inspect(array, "The array")?.tensor;
    Ok((PySpec(tensor.spec().clone()), ordinal_of(tensor.device())))
}

#[pyfunction]
pub fn same_values(
    py: Python<'_>,
    left: Vec<Object<'_>>,
    right: Vec<Object<'_>>,
) -> PyResult<bool> {
    agree(py, &inspect_all(&left, "The array")?, &inspect_all(&right, "The array")?)
}

#[pyfunction]
pub fn read_bytes<'py>(array: &Object<'py>) -> Option<Bound<'py, PyBytes>> {
    spare_of(array).map(|spare| PyBytes::new(array.py(), spare.bytes()))
}

#[pyfunction]
pub fn write_bytes(array: &Object<'_>, contents: &[u8]) {
    spare_of(array).inspect(|spare| _ = spare.fill(contents));
}

fn spare_of(array: &Object<'_>) -> Option<Spare> {
    Spare::of(&inspect(array, "The array").ok()?.tensor, true)
}

#[pyfunction]
#[pyo3(name = "convert", signature = (tree, target, copy, stream=None))]
pub fn py_convert<'py>(
    tree: &Object<'py>,
    target: &Framework,
    copy: Option<bool>,
    stream: Option<Object<'py>>,
) -> PyResult<Object<'py>> {
    convert::convert(tree, target, copy, stream)
}
