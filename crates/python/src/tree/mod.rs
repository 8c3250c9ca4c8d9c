//! Flattens, matches and rebuilds nested values.

pub mod container;
pub mod fault;
pub mod flatten;
pub mod hashing;
pub mod matching;
pub mod structure;
