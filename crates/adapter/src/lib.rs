//! Memory on its way between frameworks: owned DLPack tensors, the plan for each transfer, CUDA
//! ordering, and the XLA FFI handler. Nothing here knows Python.

pub mod cuda;
pub mod dlpack;
pub mod drjit;
mod dtype;
mod error;
pub mod host;
mod plan;
mod profile;
pub mod release;
mod tensor;
pub mod transfer;
pub mod values;
pub mod xla;

pub use dtype::Dtype;
pub use error::{Error, Result};
pub use plan::{CopyPolicy, CopyReason, Plan, Request, plan};
pub use profile::{Layouts, Ordering, Profile};
pub use tensor::{Device, Dims, Layout, MAX_RANK, Spec, Tensor};
