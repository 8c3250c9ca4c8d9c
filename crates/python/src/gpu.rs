//! Connects the CUDA runtime to the interpreter: the GIL, late warnings and hints in errors.

use std::ffi::CString;
use std::sync::atomic::Ordering::Relaxed;

use crossgrad_adapter::transfer::Fit;
use crossgrad_adapter::{Error, cuda};
use pyo3::exceptions::PyRuntimeWarning;
use pyo3::prelude::*;

use crate::function::Function;
use crate::support::{Label, helper, raise};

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

/// Raises `lossy()` if narrowed integers lost bits, or arranges for a warning if they turn out to.
/// Until some of `function`'s integers have fitted, it waits for the GPU to say.
pub fn check_fit(
    fit: Fit,
    function: Option<&Function>,
    lossy: impl FnOnce() -> Error,
    label: Label<'_>,
) -> PyResult<()> {
    let is_first = function.is_some_and(|function| !function.has_narrowed.load(Relaxed));
    let overflowed = match fit {
        Fit::Pending(check) if is_first => check.wait().map_err(|error| raise(&error, label))?,
        Fit::Pending(check) => {
            check.describe(format!("{} {}", label(), lossy()));
            return Ok(());
        }
        known => known == Fit::Overflowed,
    };
    if overflowed {
        return Err(raise(&lossy(), label));
    }
    function.inspect(|function| function.has_narrowed.store(true, Relaxed));
    Ok(())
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

/// Adds to an error from the GPU what the frameworks know of its cause.
pub fn explain_gpu_error(py: Python<'_>, error: &PyErr) {
    // The error says what went wrong even without the note.
    let _ = helper!(py, "_runtime.registry", "explain_gpu_error")
        .and_then(|explain| explain.call1((error.value(py),)));
}

/// Turns stream ordering off or on. The race tests use it to prove that they can fail.
#[pyfunction]
pub fn set_cuda_ordering(on: bool) {
    cuda::set_ordering(on);
}
