//! crossgrad's own tape, for `cg.grad` and its kin.

pub mod graph;
pub mod link;
pub mod numbers;
pub mod recording;
pub mod rules;
pub mod sweep;
pub mod value;
