//! A few elements of each result of a run, against which a second run is checked.

use crossgrad_adapter::cuda::Stream;
use crossgrad_adapter::{CopyReason, Device, cuda, transfer};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::array::outbound::{Outbound, agree};
use crate::py::errors::raise;

/// How many elements of each result are kept.
const SAMPLE_SIZE: usize = 512;

/// A few elements of each result of a run. They stay on their device until they are compared.
#[pyclass(module = "crossgrad._core", frozen)]
pub struct Samples(Vec<Outbound>);

impl Samples {
    pub fn of(outputs: &[Outbound]) -> PyResult<Self> {
        let mut samples = Vec::with_capacity(outputs.len());
        for output in outputs {
            let (tensor, device) = (&output.tensor, output.tensor.device());
            let stream = match device {
                Device::Host => None,
                Device::Cuda(ordinal) => Some(Stream::on(ordinal, output.ready)),
            };
            // While a CUDA graph is captured, nothing is computed that could be compared.
            if stream.is_some_and(cuda::is_capturing) {
                return Ok(Self(Vec::new()));
            }
            let copy = |view| transfer::copy(&view, tensor.dtype(), device, stream);
            let sample = tensor.thinned(SAMPLE_SIZE).and_then(copy);
            let sample = sample.map_err(|error| raise(&error, &|| "A result".into()))?.0;
            samples.push(Outbound::ready_on(sample, stream));
            output.clone().copied(stream);
        }
        Ok(Self(samples))
    }

    /// Gives a second run the first one's small results that have no derivative, such as a timing.
    pub fn restore_diagnostics(&self, outputs: &mut [Outbound], differentiable: &[bool]) {
        for ((output, first), &has_derivative) in
            outputs.iter_mut().zip(&self.0).zip(differentiable)
        {
            if !has_derivative && first.tensor.spec() == output.tensor.spec() {
                *output = Outbound { fragile: Some(CopyReason::Retained), ..first.clone() };
            }
        }
    }

    /// Raises unless `second`, from a recomputation of the function `name`, shows the same results.
    pub fn check(&self, py: Python<'_>, second: &Self, name: &str) -> PyResult<()> {
        if agree(py, &self.0, &second.0)? {
            return Ok(());
        }
        Err(PyRuntimeError::new_err(format!(
            "{name}: activation checkpointing ran the body again, and it gave another result. Pass \
             its random state and other changing state as arguments, or call it outside the \
             checkpoint. wrap(..., ordered=True) keeps the first run instead."
        )))
    }
}
