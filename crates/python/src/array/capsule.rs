//! DLPack's capsules, and its C exchange table.

use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null_mut};

use crossgrad_adapter::dlpack::Managed;
use crossgrad_adapter::{Error, Result, Tensor, dlpack};
use dlpack_rs::ffi::{
    DLManagedTensor, DLManagedTensorVersioned, DLPACK_MAJOR_VERSION, DLPackExchangeAPI,
};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::py::objects::Object;

pub trait InCapsule: Managed {
    const NAME: &CStr;
    const USED: &CStr;
}

impl InCapsule for DLManagedTensor {
    const NAME: &CStr = c"dltensor";
    const USED: &CStr = c"used_dltensor";
}

impl InCapsule for DLManagedTensorVersioned {
    const NAME: &CStr = c"dltensor_versioned";
    const USED: &CStr = c"used_dltensor_versioned";
}

/// The pointer in `capsule`, if it is a capsule with this name.
fn peek(capsule: *mut ffi::PyObject, name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: callers pass a live object with the GIL held, and the first call checks its type.
    unsafe {
        let named = ffi::PyCapsule_IsValid(capsule, name.as_ptr()) == 1;
        NonNull::new(named.then(|| ffi::PyCapsule_GetPointer(capsule, name.as_ptr()))?)
    }
}

fn consume<M: InCapsule>(capsule: &Object<'_>) -> Option<NonNull<M>> {
    let managed = peek(capsule.as_ptr(), M::NAME)?;
    // SAFETY: it is a capsule, and the name is static. Renaming passes its ownership to us.
    unsafe { ffi::PyCapsule_SetName(capsule.as_ptr(), M::USED.as_ptr()) };
    Some(managed.cast())
}

/// Takes over the tensor in a capsule of either kind.
pub fn from_capsule(capsule: &Object<'_>) -> Result<Tensor> {
    // SAFETY: a capsule's name gives the type of its pointer, which `consume` has made ours.
    unsafe {
        if let Some(managed) = consume(capsule) {
            return dlpack::adopt_legacy(managed);
        }
        if let Some(managed) = consume(capsule) {
            return dlpack::adopt_versioned(managed);
        }
    }
    Err(Error::Descriptor("it is not a DLPack capsule, or was already consumed".into()))
}

unsafe extern "C" fn delete_unconsumed<M: InCapsule>(capsule: *mut ffi::PyObject) {
    if let Some(managed) = peek(capsule, M::NAME) {
        // SAFETY: nobody renamed the capsule, so it still owns what `lend` returned.
        unsafe { dlpack::end_loan::<M>(managed.cast().as_ptr()) }
    }
}

pub fn to_capsule<M: InCapsule>(py: Python<'_>, tensor: Tensor) -> PyResult<Object<'_>> {
    let managed = dlpack::lend::<M>(tensor).as_ptr();
    // SAFETY: the name is static, and the loan ends once: here, or through the capsule.
    unsafe {
        let destructor = Some(delete_unconsumed::<M> as ffi::PyCapsule_Destructor);
        let capsule = ffi::PyCapsule_New(managed.cast(), M::NAME.as_ptr(), destructor);
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| dlpack::end_loan(managed))
    }
}

/// A framework's C functions for exporting and importing, which spare a Python call each.
#[derive(Clone, Copy)]
pub struct ExchangeTable {
    export: unsafe extern "C" fn(*mut c_void, *mut *mut DLManagedTensorVersioned) -> i32,
    load: unsafe extern "C" fn(*mut DLManagedTensorVersioned, *mut *mut c_void) -> i32,
}

impl ExchangeTable {
    pub fn find(capsule: &Object<'_>) -> Option<Self> {
        let table = peek(capsule.as_ptr(), c"dlpack_exchange_api")?.cast::<DLPackExchangeAPI>();
        // SAFETY: the name gives the type. Every version starts with the header, and the major
        // version fixes the rest.
        unsafe {
            let table = table.as_ptr();
            ((*table).header.version.major == DLPACK_MAJOR_VERSION).then_some(())?;
            Some(Self {
                export: (*table).managed_tensor_from_py_object_no_sync?,
                load: (*table).managed_tensor_to_py_object_no_sync?,
            })
        }
    }

    /// `array` must be of the type that the table came from.
    pub fn export(self, array: &Object<'_>) -> PyResult<Result<Tensor>> {
        let mut managed = null_mut();
        // SAFETY: the GIL is held, and on success the managed tensor is ours.
        unsafe {
            match ((self.export)(array.as_ptr().cast(), &mut managed), NonNull::new(managed)) {
                (0, Some(managed)) => Ok(dlpack::adopt_versioned(managed)),
                _ => Err(PyErr::fetch(array.py())),
            }
        }
    }

    pub fn load<'py>(self, py: Python<'py>, tensor: Tensor) -> PyResult<Object<'py>> {
        let managed = dlpack::lend(tensor);
        let mut array = null_mut();
        // SAFETY: the GIL is held. The table takes the loan over, and returns a new reference.
        unsafe {
            (self.load)(managed.as_ptr(), &mut array);
            Bound::from_owned_ptr_or_err(py, array.cast())
        }
    }
}
