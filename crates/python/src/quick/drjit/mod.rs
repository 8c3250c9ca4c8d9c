//! In front of `_adapters/drjit/`.

pub mod arrays;
pub mod graph;
pub mod source;
pub mod target;
