//! Memory that offers itself to a framework by the `__dlpack__` protocol.

use crossgrad_adapter::cuda::{Moment, Stream};
use crossgrad_adapter::{Device, Tensor, dlpack, transfer};
use dlpack_rs::ffi::{DLManagedTensor, DLManagedTensorVersioned};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;

use crate::array::capsule::to_capsule;
use crate::array::outbound::{Outbound, join, join_since};
use crate::array::spec::ordinal_of;
use crate::py::errors::raise;
use crate::py::objects::Object;

/// Memory that the runtime owns, on its way into a framework.
#[pyclass(module = "crossgrad._core", frozen)]
pub struct Buffer {
    pub tensor: Tensor,
    /// The stream on which it is ready.
    pub reader: Option<Stream>,
    pub since: Moment,
}

impl Buffer {
    pub fn of(tensor: Tensor) -> Self {
        Self { tensor, reader: None, since: Moment::UNKNOWN }
    }

    /// A capsule for a consumer that reads on `stream`, of a copy if `device` or `copy` need one.
    pub fn offer<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        is_versioned: bool,
        device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Object<'py>> {
        let device = device.map_or(Ok(self.tensor.device()), requested_device)?;
        if device != self.tensor.device() || copy == Some(true) {
            if copy == Some(false) {
                let message = "A crossgrad buffer needs a copy to reach another device.";
                return Err(PyBufferError::new_err(message));
            }
            return self.copied_to(py, device, stream)?.offer(py, stream, is_versioned, None, None);
        }
        if let (Some(ready), Some(raw @ 0..)) = (self.reader, stream) {
            let consumer = Stream::new(ready.device, raw as usize);
            join_since(Some(ready), &mut { self.since }, consumer, &|| "A buffer".into())?;
        }
        match is_versioned {
            true => to_capsule::<DLManagedTensorVersioned>(py, self.tensor.clone()),
            false => to_capsule::<DLManagedTensor>(py, self.tensor.clone()),
        }
    }

    /// A copy, which on a GPU is made on the consumer's stream.
    fn copied_to(&self, py: Python<'_>, device: Device, stream: Option<isize>) -> PyResult<Self> {
        let label = || "A buffer".to_owned();
        let raw = stream.and_then(|raw| raw.try_into().ok()).unwrap_or(Stream::LEGACY);
        let reader = ordinal_of(device).map(|ordinal| Stream::new(ordinal, raw));
        join(self.reader, reader, &label)?;
        let copy =
            || transfer::copy(&self.tensor, self.tensor.dtype(), device, reader.or(self.reader));
        let (tensor, _) = py.detach(copy).map_err(|error| raise(&error, &label))?;
        Outbound::ready_on(self.tensor.clone(), self.reader).copied(reader);
        Ok(Self { tensor, reader, since: Moment::UNKNOWN })
    }
}

/// Pinned and managed memory count as the host's and a GPU's, but a copy would be neither.
fn requested_device((kind, ordinal): (u32, i32)) -> PyResult<Device> {
    let device = dlpack::from_dlpack_device(kind, ordinal).ok();
    device.filter(|&device| dlpack::to_dlpack_device(device).device_type == kind).ok_or_else(|| {
        PyBufferError::new_err(format!("A crossgrad buffer cannot reach device type {kind}."))
    })
}
