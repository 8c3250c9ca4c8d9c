//! A flat operation on the source's arrays: one call, or a derivative of it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crossgrad_adapter::CopyPolicy;
use crossgrad_tape::{Mask, Recipe};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use crate::array::aliasing::mark_overlaps;
use crate::array::outbound::Outbound;
use crate::call::execute::Outcome;
use crate::call::invocation::Call;
use crate::call::node::Node;
use crate::framework::crossing::{Delivery, export};
use crate::framework::streams::Reader;
use crate::op::derivative;
use crate::op::derivative::Placed;
use crate::op::ledger::Ledger;
use crate::py::errors::expect_count;
use crate::py::gate;
use crate::py::invoke::Invoke;
use crate::py::objects::{Object, helper};

/// Whether the caller expects its own argument back, and not what merely has the same memory.
fn may_alias(py: Python<'_>, call: &Call) -> PyResult<bool> {
    let function = call.function();
    Ok(function.policy == CopyPolicy::Never
        || helper!(py, "_runtime.kept", "only_passes_on")?
            .invoke((&function.function,))?
            .is_truthy()?)
}

#[pyclass(module = "crossgrad._core", frozen, weakref)]
pub struct Op {
    pub call: Py<Call>,
    pub recipe: Recipe,
    /// Shared by the call's operations but not by its nodes, so that residuals go with the last
    /// program that could use them.
    pub ledger: Arc<Ledger>,
}

impl Op {
    pub fn new(call: Py<Call>) -> Self {
        Self { recipe: Recipe::call(call.get().arguments.arrays), call, ledger: Arc::default() }
    }

    pub fn with(&self, py: Python<'_>, recipe: Recipe) -> Self {
        Self { call: self.call.clone_ref(py), recipe, ledger: Arc::clone(&self.ledger) }
    }

    fn require_call(&self, is_call: bool) -> PyResult<()> {
        match (self.recipe.steps.is_empty(), is_call) {
            (true, false) => Err(PyValueError::new_err("crossgrad: a call is not a derivative.")),
            (false, true) => Err(PyValueError::new_err("crossgrad: a derivative is not a call.")),
            _ => Ok(()),
        }
    }

    pub fn export_seeds(&self, seeds: &[Object<'_>]) -> PyResult<Vec<Outbound>> {
        let call = self.call.get();
        let label = || format!("{}: a tangent or cotangent", call.name());
        seeds.iter().map(|seed| export(seed, Reader::Framework(call.framework()), &label)).collect()
    }

    pub fn run<'py>(
        &self,
        py: Python<'py>,
        arrays: &[Object<'py>],
        active: Option<Mask>,
        collect: bool,
    ) -> PyResult<(Vec<Object<'py>>, Option<Py<Node>>)> {
        gate::drain(py);
        self.require_call(true)?;
        let tracked = active.map(|active| {
            expect_count("flags", active.len(), self.recipe.primals())?;
            Ok::<_, PyErr>(self.recipe.clone().tracking(&active))
        });
        let tracked = tracked.transpose()?;
        let call = self.call.get();
        let source = call.source.get();
        let _span = call.span(py, "call");
        let inputs = call.export_inputs(py, arrays)?;
        let originals = if source.profile.mutable { inputs.clone() } else { Vec::new() };
        let recipe = tracked.as_ref().unwrap_or(&self.recipe);
        let Outcome { mut outputs, home, node, .. } = Call::execute(
            self.call.bind(py),
            recipe,
            inputs,
            None,
            collect,
            Reader::Framework(source),
        )?;

        // An argument that must be shared comes back as itself, so that the source knows of the alias.
        let mut by_address = FxHashMap::default();
        if source.profile.mutable {
            mark_overlaps(outputs.iter_mut(), originals.iter().map(|input| input.tensor.span()));
            if outputs.iter().any(|output| output.fragile.is_some()) && may_alias(py, call)? {
                by_address.extend(
                    originals.iter().zip(arrays).map(|pair| (pair.0.tensor.address(), pair)),
                );
            }
        }
        let delivery =
            Delivery::to(source).in_call_of(call.function()).under(call.function().policy).on(home);
        let deliver =
            |(i, output): (usize, Outbound)| match by_address.get(&output.tensor.address()) {
                Some(&(input, array)) if input.tensor.is_same_view(&output.tensor) => {
                    node.iter().for_each(|node| node.get().aliases_inputs.store(true, Relaxed));
                    Ok(array.clone())
                }
                _ => output.deliver(py, delivery, &|| call.output_label(py, i)),
            };
        let results = outputs.into_iter().enumerate().map(deliver).collect::<PyResult<_>>()?;
        Ok((results, node))
    }

    pub fn apply<'py>(
        &self,
        node: &Bound<'py, Node>,
        arrays: Vec<Object<'py>>,
    ) -> PyResult<Vec<Object<'py>>> {
        let (py, call) = (node.py(), self.call.get());
        self.require_call(false)?;
        expect_count("arrays", arrays.len(), self.recipe.arity())?;
        if !derivative::serves(node.get(), &self.recipe) {
            return Err(PyRuntimeError::new_err(format!(
                "{}: this derivative is batched or tracked differently from its call. Apply the \
                 same transforms to both.",
                call.name()
            )));
        }
        let seeds = self.export_seeds(&arrays[self.recipe.primals()..])?;
        let reader = Reader::Framework(call.source.get());
        self.deliver_derivatives(py, derivative::evaluate(node, &self.recipe, seeds, None, reader)?)
    }

    fn deliver_derivatives<'py>(
        &self,
        py: Python<'py>,
        results: Vec<Placed>,
    ) -> PyResult<Vec<Object<'py>>> {
        let call = self.call.get();
        let label = || format!("{}: a derivative", call.name());
        let deliver = |(result, device): (Outbound, _)| {
            result.deliver(py, Delivery::to(call.source.get()).on(device), &label)
        };
        results.into_iter().map(deliver).collect()
    }
}
