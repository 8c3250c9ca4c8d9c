//! Dr.Jit's C++ API.

mod library;
mod pins;

pub use library::{BACKENDS, EVALUATED, Library, Reference, Variable};
pub use pins::Pins;
