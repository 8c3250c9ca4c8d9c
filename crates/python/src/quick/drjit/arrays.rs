//! Exports a float tensor, and maps host memory as one, with no capsule.

use crossgrad_adapter::Tensor;
use pyo3::prelude::*;

use crate::array::buffer::Buffer;
use crate::drjit::tensors::DrJit;
use crate::framework::shortcut::{Answer, QuickArrays};
use crate::py::objects::Object;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Arrays {
    native: Py<DrJit>,
}

impl QuickArrays for Arrays {
    fn export(&self, array: &Object<'_>) -> Answer<Tensor> {
        self.native.get().export(array)
    }

    fn load<'py>(&self, py: Python<'py>, buffer: &Buffer) -> Answer<Object<'py>> {
        self.native.get().load(py, &buffer.tensor)
    }
}
