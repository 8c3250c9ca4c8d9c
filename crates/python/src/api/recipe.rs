//! `Recipe`.

use crossgrad_tape::{Labels, Mask, Mode, Recipe};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::array::spec::{PySpec, unwrap_specs, wrap_specs};
use crate::op::pass::pass_name;
use crate::op::specs::result_specs;
use crate::py::errors::expect_count;
use crate::py::objects::Object;

#[pyclass(name = "Recipe", module = "crossgrad._core", frozen, eq, hash)]
#[derive(PartialEq, Hash)]
pub struct PyRecipe(pub Recipe);

/// An operation over a batch, the axis that each input must have, and those of the results.
pub type Batch<T> = (T, Vec<Option<usize>>, Option<Vec<usize>>);

#[pymethods]
impl PyRecipe {
    #[new]
    fn new(primals: usize) -> Self {
        Self(Recipe::call(primals))
    }

    #[getter]
    fn primals(&self) -> usize {
        self.0.primals()
    }

    #[getter]
    fn kept(&self) -> usize {
        self.0.kept()
    }

    #[getter]
    fn levels(&self) -> &[Mask] {
        &self.0.levels
    }

    #[getter]
    fn active(&self) -> &[bool] {
        &self.0.active
    }

    #[getter]
    fn derivatives(&self) -> Vec<(&'static str, &Mask, &Mask)> {
        let named = |(mode, inputs, outputs)| (pass_name(mode), inputs, outputs);
        self.0.derivatives().map(named).collect()
    }

    pub fn tracking(&self, mut inputs: Mask) -> Self {
        inputs.resize(self.0.primals(), false);
        Self(self.0.clone().tracking(&inputs))
    }

    pub fn derive(&self, mode: &str, inputs: Mask, outputs: Mask) -> PyResult<Self> {
        let mode = match mode {
            "vjp" => Mode::Vjp,
            "jvp" => Mode::Jvp,
            _ => return Err(PyValueError::new_err("mode must be 'vjp' or 'jvp'.")),
        };
        expect_count("input flags", inputs.len(), self.0.arity())?;
        expect_count("output flags", outputs.len(), self.0.results().unwrap_or(outputs.len()))?;
        Ok(Self(self.0.clone().derive(mode, &inputs, &outputs)))
    }

    pub fn batched(&self, mapped: Mask) -> PyResult<Batch<Self>> {
        expect_count("flags", mapped.len(), self.0.arity())?;
        let batched = self.0.clone().batched(&mapped);
        Ok((Self(batched.recipe), batched.input_axes, batched.result_axes))
    }

    pub fn result_specs(
        &self,
        specs: Vec<PySpec>,
        call_results: Vec<PySpec>,
    ) -> PyResult<Vec<PySpec>> {
        expect_count("specs", specs.len(), self.0.arity())?;
        result_specs(&self.0.steps, &unwrap_specs(specs), &unwrap_specs(call_results))
            .map(wrap_specs)
    }

    fn label_axes<'py>(
        &self,
        primals: Labels<Object<'py>>,
        results: Labels<Object<'py>>,
    ) -> PyResult<[Labels<Object<'py>>; 2]> {
        expect_count("primals", primals.len(), self.0.primals())?;
        Ok(self.0.label_axes(primals, results))
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}
