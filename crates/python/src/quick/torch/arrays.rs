//! Exports a plain tensor.

use crossgrad_adapter::Tensor;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::array::capsule::ExchangeTable;
use crate::framework::shortcut::{Answer, QuickArrays};
use crate::py::objects::Object;
use crate::quick::objects::{Entry, attr};

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Arrays {
    plain_types: [Py<PyAny>; 2],
    #[pyo3(from_py_with = table)]
    exchange_table: ExchangeTable,
    is_neg: Entry,
    is_conj: Entry,
    storage_offset: Entry,
}

fn table(capsule: &Object<'_>) -> PyResult<ExchangeTable> {
    ExchangeTable::find(capsule).ok_or_else(|| PyTypeError::new_err("It is no exchange table."))
}

impl QuickArrays for Arrays {
    /// `.data` skips the dispatcher. The exchange table refuses what else `export` checks for.
    fn export(&self, array: &Object<'_>) -> Answer<Tensor> {
        let (py, class) = (array.py(), array.get_type_ptr().cast());
        if self.plain_types.iter().all(|plain| plain.as_ptr() != class)
            || self.is_neg.holds(py, (array,))?
            // An offset hides a null pointer from the table.
            || self.storage_offset.holds(py, (array,))?
        {
            return Ok(None);
        }
        let Ok(tensor) = self.exchange_table.export(&attr!(array, data)?)? else {
            return Ok(None);
        };
        Ok((!tensor.dtype().is_complex() || !self.is_conj.holds(py, (array,))?).then_some(tensor))
    }
}
