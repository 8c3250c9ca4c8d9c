//! In front of `_adapters/jax/`.

pub mod arrays;
pub mod target;
