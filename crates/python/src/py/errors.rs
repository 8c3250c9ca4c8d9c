//! Raises and annotates exceptions.

use crossgrad_adapter::Error;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;

use crate::py::objects::helper;

/// Names a leaf and its function. It is called only for an error or a trace.
pub type Label<'a> = &'a dyn Fn() -> String;

pub fn raise(error: &Error, label: Label<'_>) -> PyErr {
    let message = format!("{} {error}.", label());
    match error {
        Error::UnknownDtype(_) | Error::Dtype { .. } | Error::Narrowing { .. } => {
            PyTypeError::new_err(message)
        }
        Error::Descriptor(_) | Error::CopyForbidden(_) => PyValueError::new_err(message),
        Error::OutOfMemory(_) => PyMemoryError::new_err(message),
        Error::OutOfDeviceMemory(_) => {
            let error = PyMemoryError::new_err(message);
            Python::attach(|py| explain_gpu_error(py, &error));
            error
        }
        _ => PyRuntimeError::new_err(message),
    }
}

/// Adds a line to an exception's report, and keeps its type and traceback.
pub fn noted(py: Python<'_>, error: PyErr, note: String) -> PyErr {
    // An exception that refuses the note still says what went wrong.
    let _ = error.value(py).call_method1(intern!(py, "add_note"), (note,));
    error
}

pub fn expect_count(what: &str, found: usize, expected: usize) -> PyResult<()> {
    if found == expected {
        return Ok(());
    }
    let message = format!("crossgrad: expected {expected} {what}, but got {found}.");
    Err(PyValueError::new_err(message))
}

/// Adds to an error from the GPU what the frameworks know of its cause.
pub fn explain_gpu_error(py: Python<'_>, error: &PyErr) {
    // The error says what went wrong even without the note.
    let _ = helper!(py, "_runtime.registry", "explain_gpu_error")
        .and_then(|explain| explain.call1((error.value(py),)));
}
