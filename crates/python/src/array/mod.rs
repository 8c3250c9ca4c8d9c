//! Specs, buffers and capsules: memory that belongs to no framework.

pub mod aliasing;
pub mod batches;
pub mod buffer;
pub mod capsule;
pub mod ingest;
pub mod narrowing;
pub mod outbound;
pub mod spec;
