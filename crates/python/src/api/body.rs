//! `Body`.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use crate::array::spec::{PySpec, device_from};
use crate::call::batching::run_body;
use crate::call::body::Body;
use crate::framework::handle::Framework;
use crate::py::objects::Object;
use crate::tree::structure::Tree;

#[pymethods]
impl Body {
    #[pyo3(signature = (*arrays))]
    fn __call__<'py>(
        this: &Bound<'py, Self>,
        arrays: &Bound<'py, PyTuple>,
    ) -> PyResult<Vec<Object<'py>>> {
        run_body(this, arrays.iter().collect())
    }

    #[pyo3(name = "invoke")]
    fn py_invoke<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
    ) -> PyResult<Vec<Object<'py>>> {
        self.invoke(args, kwargs)
    }

    #[getter(function)]
    fn py_function(&self) -> &Py<PyAny> {
        self.function()
    }

    #[getter(result)]
    fn py_result(&self, py: Python<'_>) -> Option<Py<Tree>> {
        self.result(py)
    }

    #[setter(result)]
    fn py_set_result(&self, tree: Option<Py<Tree>>) {
        self.set_result(tree);
    }

    #[pyo3(name = "with_function")]
    fn py_with_function(this: &Bound<'_, Self>, function: Py<PyAny>) -> Self {
        Self::with_function(this, function)
    }

    #[getter]
    fn name(&self) -> &str {
        self.call.get().name()
    }

    #[getter]
    fn framework(&self) -> &Py<Framework> {
        &self.call.get().function().framework
    }

    #[getter]
    fn source(&self) -> &Py<Framework> {
        &self.call.get().source
    }

    #[getter]
    fn target(&self) -> &Py<PyAny> {
        &self.call.get().target().object
    }

    #[getter]
    fn lessons<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        Ok(self.lesson(py)?.notes(py))
    }

    #[getter]
    fn roots<'py>(&self, py: Python<'py>) -> Vec<Object<'py>> {
        self.call.get().roots(py).collect()
    }

    #[getter]
    fn statics<'py>(&self, py: Python<'py>) -> Vec<(String, Object<'py>, bool)> {
        self.call.get().arguments.labelled_statics(py, "")
    }

    #[getter]
    fn settings(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        self.call.get().settings(py)
    }

    #[getter]
    fn ordered(&self) -> bool {
        self.call.get().function().ordered
    }

    fn constant<'py>(
        &self,
        py: Python<'py>,
        input: usize,
        spec: &PySpec,
        device: Option<i32>,
    ) -> PyResult<Option<Object<'py>>> {
        self.call.get().constant(py, input, &spec.0, device_from(device))
    }

    #[getter]
    fn plan<'py>(&self, py: Python<'py>) -> Bound<'py, PyDict> {
        let call = self.call.get();
        call.function().lessons.plan(py, self.plan_key(call.arguments.structure))
    }

    #[pyo3(name = "keep_program")]
    fn py_keep_program(&self, active: Vec<bool>, program: Object<'_>) {
        self.keep_program(&active, program);
    }

    #[getter]
    fn is_plain(&self, py: Python<'_>) -> bool {
        self.call.get().arguments.is_plain(py)
    }

    #[getter]
    fn levels<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyTuple>>> {
        self.levels.iter().map(|mapped| PyTuple::new(py, mapped)).collect()
    }

    fn arguments<'py>(&self, py: Python<'py>, arrays: Vec<Object<'py>>) -> PyResult<Object<'py>> {
        self.call.get().arguments.build(py, arrays)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.traverse(&visit)
    }

    fn paths(&self, py: Python<'_>) -> Vec<String> {
        self.call.get().arguments.paths(py, "")
    }
}
