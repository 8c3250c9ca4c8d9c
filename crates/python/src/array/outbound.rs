//! Memory between two frameworks, and the order of the GPU work on it.

use crossgrad_adapter::cuda::{Moment, Owner, Stream};
use crossgrad_adapter::{CopyReason, Device, Tensor, cuda, transfer, values};
use pyo3::prelude::*;

use crate::py::errors::{Label, raise};

/// Memory that has left its framework.
#[derive(Clone)]
pub struct Outbound {
    pub tensor: Tensor,
    /// The stream on which it is ready.
    pub ready: Option<Stream>,
    /// When the work that makes it ready had been queued, if that is known.
    pub since: Moment,
    pub owner: Owner,
    /// Why a receiver that can write should not share it, or if `Retained`, why none should.
    pub fragile: Option<CopyReason>,
}

impl Outbound {
    pub fn ready_on(tensor: Tensor, ready: Option<Stream>) -> Self {
        Self { tensor, ready, since: Moment::UNKNOWN, owner: Owner::Unknown, fragile: None }
    }

    pub fn owned_by(self, owner: Owner) -> Self {
        Self { owner, ..self }
    }

    /// The same memory, already ordered for `reader`, which outlives the work there.
    pub fn read_on(self, reader: Option<Stream>) -> Self {
        let Some(stream) = reader else {
            return self;
        };
        Self { tensor: cuda::read_on(&self.tensor, stream, self.owner), ready: reader, ..self }
    }

    /// Lets go of it after a copy, perhaps still queued on `stream`, has read it.
    pub fn copied(self, stream: Option<Stream>) {
        if let (Device::Cuda(_), Some(stream)) = (self.tensor.device(), stream)
            && self.owner.stream() != Some(stream)
        {
            drop(self.read_on(Some(stream)));
        }
    }

    /// The data on the host, after waiting for it.
    pub fn on_host(&self, py: Python<'_>, label: Label<'_>) -> PyResult<Tensor> {
        py.detach(|| transfer::on_host(&self.tensor, self.ready))
            .map_err(|error| raise(&error, label))
    }
}

pub fn agree(py: Python<'_>, left: &[Outbound], right: &[Outbound]) -> PyResult<bool> {
    let read = |data: &Outbound| data.on_host(py, &|| "A result".into());
    let mut agreed = left.len() == right.len();
    for (left, right) in left.iter().zip(right) {
        agreed = agreed && values::agree(&read(left)?, &read(right)?);
    }
    Ok(agreed)
}

/// Makes data that is ready on `ready` safe to read on `reader`.
pub fn join(ready: Option<Stream>, reader: Option<Stream>, label: Label<'_>) -> PyResult<()> {
    match (ready, reader) {
        (Some(ready), Some(reader)) => {
            cuda::order(ready, reader).map_err(|error| raise(&error, label))
        }
        _ => Ok(()),
    }
}

/// Like [`join`], for data that has been ready `since` then. Moves that on to its arrival.
pub fn join_since(
    ready: Option<Stream>,
    since: &mut Moment,
    reader: Stream,
    label: Label<'_>,
) -> PyResult<()> {
    if let Some(ready) = ready {
        *since = cuda::order_since(ready, reader, *since).map_err(|error| raise(&error, label))?;
    }
    Ok(())
}

pub fn report_crossing(
    tensor: &Tensor,
    receiver: &str,
    copied: Option<CopyReason>,
    label: Label<'_>,
) {
    tracing::debug!(
        target: "crossgrad",
        leaf = label(),
        receiver,
        bytes = tensor.spec().nbytes(),
        copied = copied.map(tracing::field::display),
        "crossing"
    );
}
