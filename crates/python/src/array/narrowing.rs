//! Holds 64-bit integers that a receiver takes as 32 bits to their values.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crossgrad_adapter::Error;
use crossgrad_adapter::transfer::Fit;
use pyo3::prelude::*;

use crate::py::errors::{Label, raise};

/// Raises `lossy()` if narrowed integers lost bits, or arranges for a warning if they turn out to.
/// Until `has_fitted` is set, as it is once some have fitted, it waits for the GPU to say.
pub fn check_fit(
    fit: Fit,
    has_fitted: Option<&AtomicBool>,
    lossy: impl FnOnce() -> Error,
    label: Label<'_>,
) -> PyResult<()> {
    let is_first = has_fitted.is_some_and(|flag| !flag.load(Relaxed));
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
    has_fitted.inspect(|flag| flag.store(true, Relaxed));
    Ok(())
}
