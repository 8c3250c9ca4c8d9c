//! Memory on its way between frameworks: owned DLPack tensors, the plan for each transfer, CUDA
//! ordering, the XLA FFI handler, and Dr.Jit's C++ API. Nothing here knows Python.

pub mod cuda;
pub mod dlpack;
pub mod drjit;
mod dtype;
mod error;
pub mod host;
mod padding;
mod plan;
mod profile;
mod reason;
pub mod release;
mod spare;
mod subnormals;
mod tensor;
pub mod transfer;
pub mod values;
pub mod xla;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use dtype::Dtype;
pub use error::{Error, Result};
pub use padding::Padding;
pub use plan::{CopyPolicy, Plan, Request, is_tight, plan};
pub use profile::{Layouts, Ordering, Profile};
pub use reason::CopyReason;
pub use spare::Spare;
pub use subnormals::Subnormals;
pub use tensor::{Device, Dims, Layout, MAX_RANK, Spec, Tensor};

/// Python is never called, and no payload is dropped, while a guard from here is held.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
