//! `Op`, and the inner steps of a derivative as functions.

use crossgrad_adapter::CopyPolicy;
use crossgrad_tape::Mask;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{PyTraverseError, PyVisit};

use crate::api::recipe::{Batch, PyRecipe};
use crate::array::spec::{PySpec, device_from, unwrap_specs, wrap_specs};
use crate::call::fusion;
use crate::call::invocation::Call;
use crate::call::node::Node;
use crate::framework::crossing::inspect_all;
use crate::op::derivative;
use crate::op::derivative::Prefix;
use crate::op::entry;
use crate::op::operation::Op;
use crate::op::pass::pass_name;
use crate::op::samples::Samples;
use crate::py::errors::expect_count;
use crate::py::invoke::{items, optional_flags};
use crate::py::objects::{Object, helper};

#[pymethods]
impl Op {
    #[getter]
    fn name(&self) -> &str {
        self.call.get().name()
    }

    #[getter]
    fn primals(&self) -> usize {
        self.recipe.primals()
    }

    #[getter]
    fn kept(&self) -> usize {
        self.recipe.kept()
    }

    #[getter]
    fn active(&self) -> &[bool] {
        &self.recipe.active
    }

    #[getter]
    fn staged(&self) -> bool {
        self.call.get().is_staged()
    }

    #[getter]
    fn copies(&self) -> bool {
        self.call.get().function().policy == CopyPolicy::Always
    }

    #[getter]
    fn declared(&self) -> bool {
        self.call.get().function().out.is_some()
    }

    #[getter]
    fn sharding(&self) -> Option<&Py<PyAny>> {
        self.call.get().function().sharding.as_ref()
    }

    fn report_gather(&self, py: Python<'_>, input: usize, bytes: usize) {
        self.call.get().report_gather(py, input, bytes);
    }

    fn report_copy(&self, py: Python<'_>, input: usize, bytes: usize, why: &str) -> PyResult<()> {
        self.call.get().report_copy(py, input, bytes, why)
    }

    #[getter]
    fn ordered(&self) -> bool {
        self.call.get().function().ordered
    }

    #[getter]
    fn footprint(&self) -> Option<&Py<PyAny>> {
        self.call.get().footprint().map(|footprint| &footprint.0)
    }

    fn ticket(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        Ok(self.call.get().ticket(py, true, true)?.0)
    }

    fn second_run<'py>(&self, py: Python<'py>, ticket: Option<Py<PyAny>>) -> PyResult<Object<'py>> {
        Ok(self.call.get().second_run(py, ticket.as_ref())?.0)
    }

    fn trial<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        helper!(py, "_runtime.inference", "trial")?.call1((Call::trial(self.call.bind(py))?,))
    }

    #[getter]
    fn may_fuse(&self) -> bool {
        self.call.get().function().route.may_fuse()
    }

    fn fuse<'py>(
        &self,
        py: Python<'py>,
        arrays: Vec<Object<'py>>,
    ) -> PyResult<Option<Vec<Object<'py>>>> {
        fusion::bind(self.call.bind(py), &arrays)
    }

    fn paths(&self, py: Python<'_>) -> Vec<String> {
        self.call.get().arguments.paths(py, "")
    }

    fn result_paths(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        Ok(self.call.get().result_tree(py)?.get().paths(py, "result"))
    }

    fn with_leaves<'py>(
        &self,
        py: Python<'py>,
        leaves: Vec<Object<'py>>,
    ) -> PyResult<(Self, Vec<Object<'py>>)> {
        let call = self.call.get();
        let (args, kwargs) = call.build_arguments(py, leaves)?;
        entry::prepare(call.function.bind(py), call.source.clone_ref(py), &args, &kwargs)
    }

    #[getter]
    fn lessons<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        Ok(Call::trial(self.call.bind(py))?.get().lesson(py)?.notes(py))
    }

    #[getter]
    fn recipe(&self) -> PyRecipe {
        PyRecipe(self.recipe.clone())
    }

    fn following(&self, py: Python<'_>, recipe: &PyRecipe) -> PyResult<Self> {
        expect_count("primals", recipe.0.primals(), self.recipe.primals())?;
        Ok(self.with(py, recipe.0.clone()))
    }

    fn tracking(&self, py: Python<'_>, inputs: Mask) -> Self {
        self.with(py, self.recipe().tracking(inputs).0)
    }

    fn derive(&self, py: Python<'_>, mode: &str, inputs: Mask, outputs: Mask) -> PyResult<Self> {
        if self.recipe.steps.is_empty() {
            let results = self.call.get().result_tree(py)?.get().arrays;
            expect_count("output flags", outputs.len(), results)?;
        }
        Ok(self.with(py, self.recipe().derive(mode, inputs, outputs)?.0))
    }

    fn batched(&self, py: Python<'_>, mapped: Mask) -> PyResult<Batch<Self>> {
        let (recipe, input_axes, result_axes) = self.recipe().batched(mapped)?;
        Ok((self.with(py, recipe.0), input_axes, result_axes))
    }

    fn result_specs(&self, specs: Vec<PySpec>, call_results: Vec<PySpec>) -> PyResult<Vec<PySpec>> {
        self.recipe().result_specs(specs, call_results)
    }

    #[pyo3(name = "run", signature = (arrays, active=None, collect=false))]
    fn py_run<'py>(
        &self,
        py: Python<'py>,
        #[pyo3(from_py_with = items)] arrays: Vec<Object<'py>>,
        #[pyo3(from_py_with = optional_flags)] active: Option<Mask>,
        collect: bool,
    ) -> PyResult<(Vec<Object<'py>>, Option<Py<Node>>)> {
        self.run(py, &arrays, active, collect)
    }

    #[pyo3(name = "apply")]
    fn py_apply<'py>(
        &self,
        node: &Bound<'py, Node>,
        arrays: Vec<Object<'py>>,
    ) -> PyResult<Vec<Object<'py>>> {
        self.apply(node, arrays)
    }

    fn bind<'py>(
        this: &Bound<'py, Self>,
        #[pyo3(from_py_with = items)] arrays: Vec<Object<'py>>,
    ) -> PyResult<Vec<Object<'py>>> {
        this.get().call.get().source.get().source.bind(this, &arrays)
    }

    fn adopt_result(&self, py: Python<'_>, first: &Self) -> PyResult<()> {
        self.call.get().set_result(first.call.get().result_tree(py)?);
        Ok(())
    }

    fn is_served_by(&self, node: &Node) -> bool {
        derivative::serves(node, &self.recipe)
    }

    #[pyo3(signature = (specs, device=None))]
    fn infer(
        &self,
        py: Python<'_>,
        specs: Vec<PySpec>,
        device: Option<i32>,
    ) -> PyResult<Vec<PySpec>> {
        expect_count("specs", specs.len(), self.recipe.primals())?;
        Call::infer(self.call.bind(py), &self.recipe, unwrap_specs(specs), device_from(device))
            .map(wrap_specs)
    }

    fn result<'py>(&self, py: Python<'py>, arrays: Vec<Object<'py>>) -> PyResult<Object<'py>> {
        self.call.get().build_result(py, arrays)
    }

    fn __repr__(&self) -> String {
        let steps = self.recipe.derivatives().map(|(mode, ..)| pass_name(mode));
        steps.fold(self.name().into(), |inner, step| format!("{step}({inner})"))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.call)
    }
}

#[pymethods]
impl Call {
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.traverse(&visit)
    }
}

#[pymethods]
impl Prefix {
    #[pyo3(signature = (*arrays))]
    fn __call__<'py>(
        &self,
        py: Python<'py>,
        arrays: Vec<Object<'py>>,
    ) -> PyResult<Vec<Object<'py>>> {
        self.evaluate(py, arrays)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.traverse(&visit)
    }
}

#[pymethods]
impl Samples {
    #[new]
    fn new(arrays: Vec<Object<'_>>) -> PyResult<Self> {
        Self::of(&inspect_all(&arrays, "A result")?)
    }

    #[pyo3(name = "check")]
    fn py_check(&self, py: Python<'_>, second: &Self, name: &str) -> PyResult<()> {
        self.check(py, second, name)
    }
}
