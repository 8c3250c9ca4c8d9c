//! Typed wrappers over an adapter, and the crossings between two.

pub mod adoption;
pub mod arrays;
pub mod crossing;
pub mod handle;
pub mod kinds;
pub mod linearization;
pub mod loan;
pub mod made_up;
pub mod shortcut;
pub mod source;
pub mod streams;
pub mod target;
