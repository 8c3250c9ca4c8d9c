//! A run that is kept for its derivatives.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crossgrad_adapter::{Device, Spec, Tensor};
use crossgrad_tape::{Mask, Mode};
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::call::body::Body;
use crate::call::capture::Replayed;
use crate::call::invocation::Call;
use crate::framework::linearization::{Derivatives, Linearization};
use crate::framework::loan::Receipt;
use crate::py::invoke::ask;

static ALIVE: AtomicUsize = AtomicUsize::new(0);

pub fn alive() -> usize {
    ALIVE.load(Relaxed)
}

/// One input or output of a run.
pub struct Port {
    pub spec: Spec,
    pub source_device: Device,
    pub target_device: Device,
    pub span: Range<usize>,
}

impl Port {
    pub fn new(tensor: &Tensor, source_device: Device, target_device: Device) -> Self {
        Self { spec: tensor.spec().clone(), source_device, target_device, span: tensor.span() }
    }
}

/// Counts a node for as long as it lives.
pub struct Counted(());

impl Counted {
    pub fn new() -> Self {
        ALIVE.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        ALIVE.fetch_sub(1, Relaxed);
    }
}

#[pyclass(module = "crossgrad._core", frozen)]
pub struct Node {
    pub linearization: Linearization,
    pub body: Py<Body>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub active: Mask,
    /// Whether weights that the body closes over gather their gradients in each VJP.
    pub collects: bool,
    /// The loan of its inputs, if they came from XLA.
    pub receipt: Option<Arc<Receipt>>,
    /// Stands for the tracked arrays that the run left in objects, until its gradient is taken.
    pub stash: Option<Py<PyAny>>,
    /// Present if a derivative could write to the run's arrays or to its own seeds.
    pub exposed: Option<Exposed>,
    /// Present if graphs ran in the body's place, and so compute its derivatives too.
    pub replayed: Option<Replayed>,
    #[pyo3(get)]
    pub differentiable: Mask,
    /// Whether the caller got one of its own arguments back.
    pub aliases_inputs: AtomicBool,
    pub _counted: Counted,
}

impl Node {
    /// Whether these are the addresses that the run's inputs had.
    pub fn was_given(&self, addresses: impl Iterator<Item = usize>) -> bool {
        let mut pairs = self.inputs.iter().zip(addresses);
        pairs.all(|(port, address)| port.span.is_empty() || port.span.start == address)
    }

    pub fn call(&self) -> &Call {
        self.body.get().call.get()
    }

    /// A first derivative in the target's arrays. It has a seed and a result for every input or
    /// output, and `wrt` marks the inputs that count.
    pub fn derive<'py>(
        &self,
        py: Python<'py>,
        mode: Mode,
        seeds: Derivatives<'py>,
        wrt: &[bool],
    ) -> PyResult<Derivatives<'py>> {
        let wrt: Mask =
            self.active.iter().zip(wrt).map(|(active, wanted)| active & wanted).collect();
        let (seeded, wanted) = mode.orient(&wrt, &self.differentiable);
        if let (Mode::Vjp, Some(stash)) = (mode, &self.stash) {
            ask!(stash.bind(py), clear())?;
        }
        let seeds = only(seeds, seeded);
        let is_needed = self.collects || wrt.contains(&true);
        let results = match mode {
            _ if !is_needed || seeds.iter().all(Option::is_none) => Vec::new(),
            Mode::Vjp => self.linearization.vjp(py, seeds, &wrt)?,
            Mode::Jvp => self.linearization.jvp(py, seeds)?,
        };
        Ok(only(results, wanted))
    }

    /// The name of the `i`th seed (or result, if not `is_seed`) of a first derivative.
    pub fn label(&self, py: Python<'_>, mode: Mode, is_seed: bool, i: usize) -> String {
        let call = self.call();
        let (leaf, kind) = match (mode, is_seed) {
            (Mode::Vjp, true) => (call.output_label(py, i), "cotangent"),
            (Mode::Vjp, false) => (call.input_label(py, i), "gradient"),
            (Mode::Jvp, true) => (call.input_label(py, i), "tangent"),
            (Mode::Jvp, false) => (call.output_label(py, i), "tangent"),
        };
        leaf.replacen(": ", &format!(": the {kind} of "), 1)
    }

    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.linearization.traverse(visit)?;
        self.exposed.iter().flat_map(|x| &x.arrays).try_for_each(|array| visit.call(array))?;
        visit.call(self.replayed.as_ref().map(|replayed| &replayed.capture))?;
        visit.call(&self.body)
    }
}

/// One derivative for each flag, which is zero where that is not set.
pub fn only<T>(mut derivatives: Vec<Option<T>>, mask: &[bool]) -> Vec<Option<T>> {
    derivatives.resize_with(mask.len(), || None);
    derivatives
        .iter_mut()
        .zip(mask)
        .filter(|(_, flag)| !**flag)
        .for_each(|(unwanted, _)| *unwanted = None);
    derivatives
}

/// A run's inputs and outputs in the target.
pub struct Exposed {
    pub arrays: Vec<Py<PyAny>>,
    /// Whether the body had copies of the inputs, on which a derivative's write would not show.
    pub is_first: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unmarked_and_missing_derivatives_are_zero() {
        assert_eq!(only(vec![Some(1), Some(2)], &[true, false, true]), [Some(1), None, None]);
        assert_eq!(only(vec![Some(1), Some(2)], &[true]), [Some(1)]);
    }
}
