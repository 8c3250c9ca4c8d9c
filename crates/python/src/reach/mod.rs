//! The objects that a body can reach.

pub mod opening;
pub mod slots;
pub mod snapshot;
pub mod walk;
