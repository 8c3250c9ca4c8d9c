//! Hands what `tracing` records to `crossgrad.trace()` and to Python's `logging`.

pub mod listeners;
pub mod logging;
pub mod record;
pub mod spans;
pub mod subscriber;
