//! Small helpers for Python objects.

use pyo3::intern;
use pyo3::prelude::*;

pub type Object<'py> = Bound<'py, PyAny>;

/// A function of one of the package's Python modules, imported on first use.
macro_rules! helper {
    ($py:expr, $module:literal, $name:literal) => {{
        static CELL: pyo3::sync::PyOnceLock<pyo3::Py<pyo3::PyAny>> = pyo3::sync::PyOnceLock::new();
        CELL.import($py, concat!("crossgrad.", $module), $name)
    }};
}
pub(crate) use helper;

pub fn type_name(value: &Object<'_>) -> String {
    let name = value.get_type().fully_qualified_name();
    name.map_or_else(|_| "unknown".into(), |name| name.to_string())
}

/// Python's `with`, for a manager that suppresses nothing.
pub fn with<T>(manager: &Object<'_>, block: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    let py = manager.py();
    manager.call_method0(intern!(py, "__enter__"))?;
    let outcome = block();
    let exit = intern!(py, "__exit__");
    match &outcome {
        Ok(_) => manager.call_method1(exit, (py.None(), py.None(), py.None())),
        Err(e) => manager.call_method1(exit, (e.get_type(py), e.value(py), e.traceback(py))),
    }?;
    outcome
}

pub fn present(value: Object<'_>) -> Option<Object<'_>> {
    (!value.is_none()).then_some(value)
}

/// Whether anything but `value` itself refers to the object.
pub fn has_other_references(value: &Object<'_>) -> bool {
    // SAFETY: `value` is a live object, and the GIL is held.
    unsafe { pyo3::ffi::Py_REFCNT(value.as_ptr()) > 1 }
}
