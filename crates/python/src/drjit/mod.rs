//! Dr.Jit's C++ entry points.

pub mod tensors;
