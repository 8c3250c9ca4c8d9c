//! Evaluates a derivative of any order, batched or not, from its call's one run.

use std::sync::Arc;

use crossgrad_adapter::{Device, Spec};
use crossgrad_tape::{Mode, Recipe, Step, marked, spread};
use pyo3::exceptions::PyNotImplementedError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::batching::{self, reshaped, row_specs};
use crate::crossing::{Delivery, Outbound};
use crate::invoke::items;
use crate::lending::{self, Loan};
use crate::node::{Derivatives, Node, Slot, export_derivative, pass_name};
use crate::streams::{Caller, Reader};
use crate::support::{Object, expect_count, present};

/// A result, and the device on which the source wants it, if that matters.
pub type Placed = (Outbound, Option<Device>);

/// The result specs of the operation that `steps` make of a call.
pub fn result_specs(steps: &[Step], specs: &[Spec], call_results: &[Spec]) -> PyResult<Vec<Spec>> {
    match steps.split_last() {
        None => Ok(call_results.to_vec()),
        Some((Step::Derive { mode: Mode::Vjp, inputs, .. }, _)) => {
            Ok(marked(specs, inputs).cloned().collect())
        }
        Some((Step::Derive { inputs, outputs, .. }, inner)) => {
            let results = result_specs(inner, &specs[..inputs.len()], call_results)?;
            Ok(marked(results, outputs).collect())
        }
        Some((Step::Map(mapped), inner)) => {
            let (rows, size) = row_specs(specs.to_vec(), std::slice::from_ref(mapped))?;
            let stacked = |spec: &Spec| reshaped(spec, &[&size, spec.shape()].concat());
            result_specs(inner, &rows, call_results)?.iter().map(stacked).collect()
        }
    }
}

/// Whether `node` is a run of the very call that `recipe` differentiates.
pub fn serves(node: &Node, recipe: &Recipe) -> bool {
    let tracked = |(i, slot): (usize, &Slot)| node.active[i] || !slot.spec.dtype().is_inexact();
    node.body.get().levels == recipe.levels
        && node.inputs.len() == recipe.primals()
        && recipe
            .derivatives()
            .all(|(_, wrt, _)| marked(node.inputs.iter().enumerate(), wrt).all(tracked))
}

/// The first `depth` steps of a recipe, as a function of the target's arrays. Without a calculus it
/// is of first order, and takes the seeds alone.
#[pyclass(module = "crossgrad._core", frozen)]
struct Prefix {
    node: Py<Node>,
    calculus: Option<Py<PyAny>>,
    steps: Arc<[Step]>,
    depth: usize,
    /// Of the primals and the seeds.
    specs: Vec<Spec>,
}

impl Prefix {
    fn inner<'py>(&self, py: Python<'py>, specs: Vec<Spec>) -> PyResult<Object<'py>> {
        let inner = Self {
            node: self.node.clone_ref(py),
            calculus: self.calculus.as_ref().map(|calculus| calculus.clone_ref(py)),
            steps: Arc::clone(&self.steps),
            depth: self.depth - 1,
            specs,
        };
        Ok(Bound::new(py, inner)?.into_any())
    }

    fn result_specs(&self) -> PyResult<Vec<Spec>> {
        let outputs: Vec<_> =
            self.node.get().outputs.iter().map(|slot| slot.spec.clone()).collect();
        result_specs(&self.steps[..self.depth], &self.specs, &outputs)
    }

    fn fill_zeros<'py>(
        &self,
        py: Python<'py>,
        results: Derivatives<'py>,
    ) -> PyResult<Vec<Object<'py>>> {
        if results.iter().all(Option::is_some) {
            return Ok(results.into_iter().flatten().collect());
        }
        let node = self.node.get();
        let mut devices = node.outputs.iter().map(|slot| slot.target_device);
        let device = devices.find(|&device| device != Device::Host).unwrap_or(Device::Host);
        let fill = |(result, spec): (Option<_>, Spec)| {
            result.map_or_else(|| node.call().framework().zeros(py, &spec, device), Ok)
        };
        results.into_iter().zip(self.result_specs()?).map(fill).collect()
    }
}

#[pymethods]
impl Prefix {
    #[pyo3(signature = (*arrays))]
    fn __call__<'py>(
        &self,
        py: Python<'py>,
        mut arrays: Vec<Object<'py>>,
    ) -> PyResult<Vec<Object<'py>>> {
        let node = self.node.get();
        let calculus = self.calculus.as_ref().map(|calculus| calculus.bind(py));
        match (self.steps[..self.depth].last(), calculus) {
            (Some(Step::Map(mapped)), _) => {
                let results = self.result_specs()?;
                if results.iter().all(|spec| spec.elements() == 0) {
                    return self.fill_zeros(py, vec![None; results.len()]);
                }
                let inner =
                    self.inner(py, row_specs(self.specs.clone(), std::slice::from_ref(mapped))?.0)?;
                let mapped = &mapped[mapped.len() - arrays.len()..];
                // A derivative changes no state, so a failed attempt to vectorise needs no undoing.
                Ok(batching::map(&inner, mapped, node.body.bind(py), arrays, Some(true))?.0)
            }
            (Some(Step::Derive { mode, inputs, outputs }), _) => {
                let (seeded, wanted) = mode.orient(inputs, outputs);
                let kept = if calculus.is_some() { inputs.len() } else { 0 };
                let seeds = spread(arrays.split_off(kept), seeded);
                let inner = || self.inner(py, self.specs[..kept].to_vec());
                let results: Derivatives<'py> = match (calculus, mode) {
                    (None, _) => node.sweep(py, *mode, seeds, inputs)?,
                    (Some(calculus), Mode::Vjp) => calculus
                        .call_method1("vjp", (inner()?, arrays, seeds, inputs))?
                        .extract()?,
                    (Some(calculus), Mode::Jvp) => {
                        calculus.call_method1("jvp", (inner()?, arrays, seeds))?.extract()?
                    }
                };
                expect_count("derivatives", results.len(), wanted.len())?;
                self.fill_zeros(py, marked(results, wanted).collect())
            }
            (None, Some(calculus)) => {
                items(&calculus.call_method1("function", PyTuple::new(py, arrays)?)?)
            }
            (None, None) => Ok(Vec::new()),
        }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.node)?;
        visit.call(&self.calculus)
    }
}

fn calculus<'py>(py: Python<'py>, node: &Node) -> PyResult<Object<'py>> {
    present(node.linearization(py).call_method0(intern!(py, "calculus"))?).ok_or_else(|| {
        PyNotImplementedError::new_err(format!(
            "{}: a second or higher derivative was asked for, but {} has only first-order \
             derivatives. Stop the gradient at the inner derivative, or use another target.",
            node.call().name(),
            node.call().framework().name,
        ))
    })
}

pub fn evaluate(
    this: &Bound<'_, Node>,
    recipe: &Recipe,
    seeds: Vec<Outbound>,
    loan: Loan<'_>,
    reader: Reader<'_>,
) -> PyResult<Vec<Placed>> {
    let (py, node) = (this.py(), this.get());
    let call = node.call();
    expect_count("seeds", seeds.len(), recipe.arity() - recipe.primals())?;
    let first = recipe.derivatives().next().filter(|_| recipe.order() == 1);
    let _span = call.span(first.map_or("higher order", |(mode, ..)| pass_name(mode)));
    // Seeds and results of the first order each belong to one leaf.
    let (seed_leaves, result_leaves) =
        first.map_or_else(Default::default, |(mode, inputs, outputs)| {
            let leaves = |slots, mask| {
                marked(Iterator::enumerate(<[Slot]>::iter(slots)), mask).collect::<Vec<_>>()
            };
            mode.orient(leaves(&node.inputs, inputs), leaves(&node.outputs, outputs))
        });
    let label = |leaf: Option<&(usize, &Slot)>, is_seed| match (first, leaf) {
        (Some((mode, ..)), Some(&(i, _))) => node.label(py, mode, is_seed, i),
        _ => format!("{}: a higher derivative", call.name()),
    };
    let primals = node.inputs.iter().map(|slot| &slot.spec);
    let specs = primals.chain(seeds.iter().map(|seed| seed.tensor.spec())).cloned().collect();
    let spans = seeds.iter().map(|seed| seed.tensor.span()).collect();
    let mut results = call.in_pass(py, Caller::of(&seeds), || {
        let calculus = first.is_none().then(|| calculus(py, node)).transpose()?;
        let mut arrays = match &calculus {
            Some(calculus) => items(&calculus.getattr("primals")?)?,
            None => Vec::new(),
        };
        for (i, seed) in seeds.into_iter().enumerate() {
            let leaf = seed_leaves.get(i);
            let delivery =
                Delivery::to_body_of(call.function()).on(leaf.map(|(_, slot)| slot.target_device));
            arrays.push(lending::deliver(py, seed, loan, delivery, &|| label(leaf, true))?);
        }
        let whole = Prefix {
            node: this.clone().unbind(),
            calculus: calculus.map(Bound::unbind),
            steps: recipe.steps.as_slice().into(),
            depth: recipe.steps.len(),
            specs,
        };
        let results = whole.__call__(py, arrays)?.into_iter().zip(whole.result_specs()?);
        let take = |(i, (result, spec))| {
            export_derivative(&result, &spec, reader, &|| label(result_leaves.get(i), false))
        };
        results.enumerate().map(take).collect::<PyResult<Vec<_>>>()
    })?;
    node.mark_shared(results.iter_mut(), spans);
    let device = |i: usize| result_leaves.get(i).map(|(_, slot)| slot.source_device);
    Ok(results.into_iter().enumerate().map(|(i, result)| (result, device(i))).collect())
}
