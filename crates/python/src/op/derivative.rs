//! Evaluates a derivative of any order, batched or not, from its call's one run.

use std::sync::Arc;

use crossgrad_adapter::{Device, Spec};
use crossgrad_tape::{Recipe, Step, marked, spread};
use pyo3::exceptions::PyNotImplementedError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::array::batches::row_specs;
use crate::array::outbound::Outbound;
use crate::call::batching;
use crate::call::capture::Kind;
use crate::call::node::{Node, Port};
use crate::framework::linearization::{Calculus, Derivatives};
use crate::framework::loan::Loan;
use crate::framework::streams::Reader;
use crate::op::pass::{Destination, Pass};
use crate::op::replay;
use crate::op::specs::result_specs;
use crate::py::errors::expect_count;
use crate::py::objects::Object;

/// A result, and the device on which the source wants it, if that matters.
pub type Placed = (Outbound, Option<Device>);

/// Whether `node` is a run of the very call that `recipe` differentiates.
pub fn serves(node: &Node, recipe: &Recipe) -> bool {
    let tracked = |(i, port): (usize, &Port)| node.active[i] || !port.spec.dtype().is_inexact();
    node.body.get().levels == recipe.levels
        && node.inputs.len() == recipe.primals()
        && recipe
            .derivatives()
            .all(|(_, wrt, _)| marked(node.inputs.iter().enumerate(), wrt).all(tracked))
}

/// The first `depth` steps of a recipe, as a function of the target's arrays. Without a calculus it
/// is of first order, and takes the seeds alone.
#[pyclass(module = "crossgrad._core", frozen)]
pub struct Prefix {
    node: Py<Node>,
    calculus: Option<Calculus>,
    steps: Arc<[Step]>,
    depth: usize,
    /// Of the primals and the seeds.
    specs: Vec<Spec>,
}

impl Prefix {
    pub fn evaluate<'py>(
        &self,
        py: Python<'py>,
        mut arrays: Vec<Object<'py>>,
    ) -> PyResult<Vec<Object<'py>>> {
        let node = self.node.get();
        let calculus = self.calculus.as_ref();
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
                let results = match calculus {
                    None => node.derive(py, *mode, seeds, inputs)?,
                    Some(calculus) => {
                        let inner = self.inner(py, self.specs[..kept].to_vec())?;
                        calculus.derive(*mode, inner, arrays, seeds, inputs)?
                    }
                };
                expect_count("derivatives", results.len(), wanted.len())?;
                self.fill_zeros(py, marked(results, wanted).collect())
            }
            (None, Some(calculus)) => calculus.function(py, arrays),
            (None, None) => Ok(Vec::new()),
        }
    }

    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.node)?;
        visit.call(self.calculus.as_ref().map(|calculus| &calculus.0))
    }

    fn inner<'py>(&self, py: Python<'py>, specs: Vec<Spec>) -> PyResult<Object<'py>> {
        let inner = Self {
            node: self.node.clone_ref(py),
            calculus: self.calculus.as_ref().map(|calculus| Calculus(calculus.0.clone_ref(py))),
            steps: Arc::clone(&self.steps),
            depth: self.depth - 1,
            specs,
        };
        Ok(Bound::new(py, inner)?.into_any())
    }

    fn result_specs(&self) -> PyResult<Vec<Spec>> {
        let outputs: Vec<_> =
            self.node.get().outputs.iter().map(|port| port.spec.clone()).collect();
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
        let mut devices = node.outputs.iter().map(|port| port.target_device);
        let device = devices.find(|&device| device != Device::Host).unwrap_or(Device::Host);
        let fill = |(result, spec): (Option<_>, Spec)| {
            result.map_or_else(|| node.call().framework().zeros(py, &spec, device), Ok)
        };
        results.into_iter().zip(self.result_specs()?).map(fill).collect()
    }
}

fn calculus(py: Python<'_>, node: &Node) -> PyResult<Calculus> {
    node.linearization.calculus(py)?.ok_or_else(|| {
        PyNotImplementedError::new_err(format!(
            "{}: a second or higher derivative was asked for, but {} has only first-order \
             derivatives. Stop the gradient at the inner derivative, or use another target.",
            node.call().name(),
            node.call().framework().name,
        ))
    })
}

/// What tells this derivative's graph from a replayed run's others.
pub fn kind_of(recipe: &Recipe, seeds: &[Outbound]) -> Kind {
    Kind::Steps(recipe.steps.clone(), seeds.iter().map(|seed| seed.tensor.spec().clone()).collect())
}

pub fn evaluate(
    this: &Bound<'_, Node>,
    recipe: &Recipe,
    seeds: Vec<Outbound>,
    loan: Loan<'_>,
    reader: Reader<'_>,
) -> PyResult<Vec<Placed>> {
    let (py, node) = (this.py(), this.get());
    expect_count("seeds", seeds.len(), recipe.arity() - recipe.primals())?;
    let first = recipe.derivatives().next().filter(|_| recipe.order() == 1);
    let mode = first.map(|(mode, ..)| mode);
    let pass = Pass { node, mode, loan, destination: Destination::Source(reader) };
    let _span = pass.begin(py);
    if let Some(replayed) = &node.replayed {
        let (kind, seeds) = (kind_of(recipe, &seeds), seeds.into_iter().map(Some).collect());
        let results = replay::derive(py, node, replayed, kind, seeds, |node, seeds, reader| {
            let results =
                evaluate(node, recipe, seeds.into_iter().flatten().collect(), None, reader)?;
            Ok(results.into_iter().map(|(result, _)| Some(result)).collect())
        })?;
        return Ok(results.into_iter().flatten().map(|result| (result, None)).collect());
    }
    let primals = node.inputs.iter().map(|port| &port.spec);
    let whole = Prefix {
        node: this.clone().unbind(),
        calculus: None,
        steps: recipe.steps.as_slice().into(),
        depth: recipe.steps.len(),
        specs: primals.chain(seeds.iter().map(|seed| seed.tensor.spec())).cloned().collect(),
    };
    let specs = whole.result_specs()?;
    // The seeds and results of a first order stand at their ports.
    let (seeded, wanted) = match first {
        Some((mode, inputs, outputs)) => mode.orient(inputs.clone(), outputs.clone()),
        None => (vec![true; seeds.len()], vec![true; specs.len()]),
    };
    let specs = spread(specs, &wanted);
    let derive = |seeds: Vec<Option<_>>| {
        let calculus = first.is_none().then(|| calculus(py, node)).transpose()?;
        let mut arrays = calculus.as_ref().map_or(Ok(Vec::new()), |found| found.primals(py))?;
        arrays.extend(seeds.into_iter().flatten());
        Ok(spread(Prefix { calculus, ..whole }.evaluate(py, arrays)?, &wanted))
    };
    let results = pass.run(py, spread(seeds, &seeded), derive, |i| specs[i].as_ref())?;
    let device = |i: usize| pass.ports().1.get(i).map(|port| port.source_device);
    let place = |(i, result): (usize, Option<_>)| Some((result?, device(i)));
    Ok(results.into_iter().enumerate().filter_map(place).collect())
}
