//! Makes the host wait for the GPU.

use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::result;

use super::driver::{Cuda, within};
use super::process::{COUNTERS, blocking};
use super::stream::Stream;
use super::timeline::Driver;
use crate::{Error, Result};

/// Whether work on `stream` would join or break the capture of a CUDA graph.
pub fn is_capturing(stream: Stream) -> bool {
    Cuda.is_capturing(stream)
}

pub(super) fn synchronize(stream: Stream) -> Result<()> {
    // SAFETY: whoever names a stream keeps it alive.
    let wait = || Ok(unsafe { result::stream::synchronize(stream.handle()) }?);
    blocking(|| within(stream.device, wait))
}

/// Waits on the host for the work now queued on `stream`.
pub fn wait_for_stream(stream: Stream) -> Result<()> {
    if is_capturing(stream) {
        return Err(Error::Capture("would have to be waited for"));
    }
    let _span = tracing::debug_span!("wait", device = stream.device).entered();
    COUNTERS.waits.fetch_add(1, Relaxed);
    synchronize(stream)
}

/// Waits on the host for all of a device's work.
pub fn wait_for_device(device: i32) -> Result<()> {
    let _span = tracing::debug_span!("wait", device).entered();
    COUNTERS.waits.fetch_add(1, Relaxed);
    blocking(|| within(device, || Ok(result::ctx::synchronize()?)))
}
