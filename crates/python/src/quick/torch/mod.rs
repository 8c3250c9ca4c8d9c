//! In front of `_adapters/torch/`.

pub mod arrays;
pub mod source;
pub mod target;
