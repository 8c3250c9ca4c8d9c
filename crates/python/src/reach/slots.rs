//! Reads and compares what an object holds, without running its own code.

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyString};

use crate::py::objects::Object;

/// What an object held when it was walked.
pub enum Contents {
    /// A whole dict, or a class's own attributes.
    Mapping(Vec<(Py<PyAny>, Py<PyAny>)>),
    /// Some keys of a dict, or attributes of another object. `None` is one that is not set.
    Named(Vec<(Py<PyAny>, Option<Py<PyAny>>)>),
    Items(Vec<Py<PyAny>>),
}

/// An attribute, without the class's own `__getattr__`.
pub fn attribute<'py>(object: &Object<'py>, name: &Object<'py>) -> Option<Object<'py>> {
    // SAFETY: both are live objects and the GIL is held. The result is a new reference, or null.
    unsafe {
        let found = ffi::PyObject_GenericGetAttr(object.as_ptr(), name.as_ptr());
        Bound::from_owned_ptr_or_err(object.py(), found).ok()
    }
}

pub fn entries<'py>(holder: &Object<'py>) -> PyResult<Bound<'py, PyDict>> {
    match holder.cast::<PyDict>() {
        Ok(dict) => Ok(dict.clone()),
        Err(_) => Ok(holder.getattr("__dict__")?.call_method0("copy")?.cast_into()?),
    }
}

pub fn named<'py>(holder: &Object<'py>, name: &Object<'py>) -> Option<Object<'py>> {
    match holder.cast_exact::<PyDict>() {
        Ok(dict) => dict.get_item(name).ok().flatten(),
        Err(_) => attribute(holder, name),
    }
}

pub fn is_number(value: &Object<'_>) -> bool {
    value.is_exact_instance_of::<PyInt>() || value.is_exact_instance_of::<PyFloat>()
}

pub fn is_flag(value: &Object<'_>) -> bool {
    value.is_exact_instance_of::<PyBool>()
        || value.is_exact_instance_of::<PyString>()
        || value.is_exact_instance_of::<PyBytes>()
}

pub fn is_same(left: &Object<'_>, right: &Object<'_>) -> bool {
    left.is(right)
        || (left.get_type_ptr() == right.get_type_ptr()
            && (is_number(left) || is_flag(left))
            && left.eq(right).unwrap_or(false))
}
