//! Connects the CUDA runtime to the interpreter: the GIL, and late warnings.

use std::ffi::CString;

use crossgrad_adapter::cuda;
use pyo3::exceptions::PyRuntimeWarning;
use pyo3::prelude::*;

pub fn install() {
    cuda::set_blocker(without_gil);
    cuda::set_overflow_reporter(warn_of_overflow);
}

/// The GPU may be waiting for a host callback that needs the GIL.
fn without_gil(wait: &mut (dyn FnMut() + Send)) {
    if Python::try_attach(|py| py.detach(&mut *wait)).is_none() {
        wait();
    }
}

fn warn_of_overflow(description: Option<&str>) {
    let message = format!(
        "{}. The GPU found this after the call had returned, so that call's results are wrong.",
        description.unwrap_or("64-bit integers lost bits while jax_enable_x64 is off")
    );
    Python::try_attach(|py| {
        let message = CString::new(message.replace('\0', " ")).unwrap_or_default();
        // No call is in progress that could raise a warning which a filter has made an error.
        if let Err(error) = PyErr::warn(py, &py.get_type::<PyRuntimeWarning>(), &message, 1) {
            error.write_unraisable(py, None);
        }
    });
}
