//! `Site`, and the FFI handler that runs one.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

use crossgrad_adapter::{Dtype, Subnormals, lock, xla};
use crossgrad_tape::Mask;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::array::spec::PySpec;
use crate::compiled::site::{Site, reserve_id};
use crate::op::operation::Op;
use crate::py::objects::Object;

#[pymethods]
impl Site {
    #[new]
    #[pyo3(signature = (
        op, *, keyed=false, records=false, replays=false, chained=false, witnesses=0,
        follows_call=false, searchable=false, reports=false, name=None
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        op: Bound<'_, Op>,
        keyed: bool,
        records: bool,
        replays: bool,
        chained: bool,
        witnesses: usize,
        follows_call: bool,
        searchable: bool,
        reports: bool,
        name: Option<u32>,
    ) -> PyResult<Bound<'_, Self>> {
        let py = op.py();
        if searchable {
            op.get().ledger.note_searchable();
        }
        let site = Self {
            disabled_64_bit: op.get().call.get().source.get().setting_against(py, Dtype::I64)?,
            recipe: Mutex::new(op.get().recipe.clone()),
            id: reserve_id(name),
            op: op.unbind(),
            keyed,
            records,
            replays,
            chained,
            reports,
            witnesses,
            is_followed: AtomicBool::new(false),
            follows_call,
            gathered: OnceLock::new(),
            lesson: Mutex::default(),
            subnormals: Subnormals::of_this_thread(),
            unsettled: Mutex::default(),
        };
        site.register(py)
    }

    fn expect_later_pass(&self) {
        self.is_followed.store(true, Relaxed);
    }

    fn note_gathered(&self, inputs: Vec<usize>) {
        self.gathered.get_or_init(|| inputs);
    }

    fn track(&self, mut inputs: Mask) {
        let mut recipe = lock(&self.recipe);
        inputs.resize(recipe.primals(), false);
        *recipe = recipe.clone().tracking(&inputs);
    }

    #[pyo3(signature = (arrays, specs=None))]
    fn run<'py>(
        &self,
        py: Python<'py>,
        arrays: Vec<Object<'py>>,
        specs: Option<Vec<PySpec>>,
    ) -> PyResult<Vec<Object<'py>>> {
        self.run_on_arrays(py, &arrays, specs)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.op)
    }
}

#[pyfunction]
pub fn xla_handler<'py>(py: Python<'py>, platform: &str) -> PyResult<Object<'py>> {
    let handler = xla::handler(platform != "cpu");
    // SAFETY: the pointer is to a function of this library, which is never unloaded.
    unsafe {
        Bound::from_owned_ptr_or_err(py, pyo3::ffi::PyCapsule_New(handler, std::ptr::null(), None))
    }
}

#[pyfunction]
pub fn register_xla_handler(api: usize, name: &str, platform: &str) -> PyResult<()> {
    let api =
        NonNull::new(api as *mut c_void).ok_or_else(|| PyValueError::new_err("api is null."))?;
    // SAFETY: this is private, and the adapter passes what XLA's own accessor returned.
    unsafe { xla::register(api.as_ptr(), name, platform) }.map_err(PyRuntimeError::new_err)
}
