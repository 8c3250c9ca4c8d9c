//! Calling Python, and leaving it safely.

pub mod cache;
pub mod errors;
pub mod freezing;
pub mod gate;
pub mod gpu;
pub mod invoke;
pub mod objects;
pub mod releaser;
