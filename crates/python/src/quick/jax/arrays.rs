//! Exports an array on one device, and imports one that needs no stream.

use crossgrad_adapter::Tensor;
use dlpack_rs::ffi::DLManagedTensor;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::array::buffer::Buffer;
use crate::array::capsule::{from_capsule, to_capsule};
use crate::array::spec::ordinal_of;
use crate::framework::shortcut::{Answer, QuickArrays};
use crate::py::invoke::ask;
use crate::py::objects::Object;
use crate::quick::objects::{Entry, attr};

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Arrays {
    array_type: Py<PyAny>,
    /// For each device that an array has left, the stream that its export was given.
    streams: Py<PyDict>,
    is_offloaded: Entry,
    export_capsule: Entry,
    import_capsule: Entry,
    device: Entry,
}

impl QuickArrays for Arrays {
    /// It raises for a sharding over a mesh.
    fn export(&self, array: &Object<'_>) -> Answer<Tensor> {
        let py = array.py();
        if array.get_type_ptr().cast() != self.array_type.as_ptr()
            || ask!(array, is_deleted())?.is_truthy()?
        {
            return Ok(None);
        }
        let sharding = attr!(array, _sharding)?;
        let Some(stream) = self.streams.bind(py).get_item(attr!(sharding, _device)?)? else {
            return Ok(None);
        };
        if !stream.is_none() && self.is_offloaded.holds(py, (sharding,))? {
            return Ok(None);
        }
        Ok(from_capsule(&self.export_capsule.call(py, (array, stream))?).ok())
    }

    fn load<'py>(&self, py: Python<'py>, buffer: &Buffer) -> Answer<Object<'py>> {
        if buffer.reader.is_some() {
            return Ok(None);
        }
        let device = self.device.call(py, (ordinal_of(buffer.tensor.device()),))?;
        let capsule = to_capsule::<DLManagedTensor>(py, buffer.tensor.clone())?;
        self.import_capsule.call(py, (capsule, device, None::<usize>)).map(Some)
    }
}
