//! One call, the runs of its body, and what they teach.

pub mod batching;
pub mod body;
pub mod capture;
pub mod convert;
pub mod execute;
pub mod function;
pub mod fusion;
pub mod hidden;
pub mod infer;
pub mod invocation;
pub mod kept;
pub mod lessons;
pub mod lull;
pub mod node;
pub mod replay;
pub mod route;
pub mod scope;
pub mod second_runs;
pub mod writes;
