//! Copies to, from and within device memory, in a stream's order.

use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::sys;

use super::driver::{Memory, memory_at, within};
use super::gather::{can_narrow, gather};
use super::overflow::{Check, Flag};
use super::process::{COUNTERS, blocking};
use super::waits::synchronize;
use super::{Stream, allocate, is_capturing, wait_for_device, wait_for_stream};
use crate::{Device, Error, Result, Tensor, host};

/// Whether narrowed integers all kept their values.
#[must_use]
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Fit {
    Exact,
    Overflowed,
    /// The GPU is busy, so an overflow is reported later.
    Pending(Check),
}

impl Fit {
    pub(crate) fn known(is_exact: bool) -> Self {
        if is_exact { Self::Exact } else { Self::Overflowed }
    }
}

/// A device source is read in `stream`'s order, so it must outlive that: see [`super::read_on`].
/// A host source is not read after the return.
///
/// # Safety
/// As for [`crate::transfer::copy_into`].
pub(crate) unsafe fn copy_into(from: &Tensor, to: &Tensor, stream: Stream) -> Result<Fit> {
    assert!(from.shape() == to.shape() && to.is_dense());
    assert!(from.dtype() == to.dtype() || from.dtype().narrowed() == Some(to.dtype()));
    // SAFETY: the caller vouches for `to`.
    unsafe {
        if from.device() == to.device() {
            return copy_on_device(from, to, stream);
        }
        if is_capturing(stream) {
            return Err(Error::Capture("would have to move between devices"));
        }
        COUNTERS.transfers.fetch_add(1, Relaxed);
        match (from.device(), to.device()) {
            (Device::Host, _) => upload(from, to, stream),
            (_, Device::Host) => download(from, to, stream),
            (Device::Cuda(source), _) => {
                wait_for_device(source)?;
                let on_host = host::allocate(from.spec())?;
                let _exact = copy_into(from, &on_host, Stream::legacy(source))?;
                upload(&on_host, to, stream)
            }
        }
    }
}

/// # Safety
/// As for [`copy_into`].
unsafe fn copy_on_device(from: &Tensor, to: &Tensor, stream: Stream) -> Result<Fit> {
    if from.dtype() != to.dtype() {
        // SAFETY: the caller vouches for `to`.
        return unsafe { narrow(from, to, stream) };
    }
    // SAFETY: both have the same shape and dtype, and the caller vouches for `to`.
    unsafe {
        match from.is_dense() {
            true => move_bytes(from, to, stream),
            false => gather(from, to, None, stream),
        }
    }?;
    Ok(Fit::Exact)
}

/// On an idle stream the answer takes microseconds, so it is awaited. Otherwise it comes later.
///
/// # Safety
/// As for [`copy_into`].
unsafe fn narrow(from: &Tensor, to: &Tensor, stream: Stream) -> Result<Fit> {
    if is_capturing(stream) {
        return Err(Error::Capture("would have to be checked for overflow"));
    }
    let from = match can_narrow(from) {
        true => from.clone(),
        false => densified(from, stream)?,
    };
    let flag = Flag::new(stream.device)?;
    // SAFETY: whoever names a stream keeps it alive.
    let idle = within(stream.device, || unsafe {
        Ok(sys::cuStreamQuery(stream.handle()).result().is_ok())
    })?;
    // SAFETY: flags are never freed, and the caller vouches for `to`.
    unsafe { gather(&from, to, Some(flag.address()), stream) }?;
    if !idle {
        return Ok(Fit::Pending(flag.check_after(stream)?));
    }
    synchronize(stream)?;
    Ok(Fit::known(!flag.take()))
}

fn densified(from: &Tensor, stream: Stream) -> Result<Tensor> {
    let dense = allocate(from.spec(), stream)?;
    // SAFETY: `dense` was just allocated in this stream's order.
    unsafe { gather(from, &dense, None, stream) }?;
    Ok(dense)
}

/// # Safety
/// As for [`copy_into`].
unsafe fn upload(from: &Tensor, to: &Tensor, stream: Stream) -> Result<Fit> {
    // The driver has read pageable memory when it returns. It would read pinned memory later,
    // when the caller may have changed it.
    let pageable = matches!(memory_at(from.address())?, Memory::Pageable);
    let (from, fit) = match pageable && from.is_dense() && from.dtype() == to.dtype() {
        true => (from.clone(), Fit::Exact),
        false => {
            let dense = host::allocate(to.spec())?;
            // SAFETY: `dense` was just allocated.
            let fit = Fit::known(unsafe { host::copy_into(from, &dense) });
            (dense, fit)
        }
    };
    // SAFETY: both are dense with one spec, and the caller vouches for `to`.
    blocking(|| unsafe { move_bytes(&from, to, stream) })?;
    Ok(fit)
}

/// # Safety
/// As for [`copy_into`].
unsafe fn download(from: &Tensor, to: &Tensor, stream: Stream) -> Result<Fit> {
    let from = match from.is_dense() {
        true => from.clone(),
        false => densified(from, stream)?,
    };
    let wide = (from.dtype() != to.dtype()).then(|| host::allocate(from.spec()));
    let wide = wide.transpose()?;
    // SAFETY: both are dense with one spec, and the caller vouches for `to`.
    blocking(|| unsafe { move_bytes(&from, wide.as_ref().unwrap_or(to), stream) })?;
    wait_for_stream(stream)?;
    match wide {
        // SAFETY: the caller vouches for `to`.
        Some(wide) => Ok(Fit::known(unsafe { host::copy_into(&wide, to) })),
        None => Ok(Fit::Exact),
    }
}

/// # Safety
/// Both must be dense and of one size, and the caller must vouch for `to`.
unsafe fn move_bytes(from: &Tensor, to: &Tensor, stream: Stream) -> Result<()> {
    let (source, target, bytes) = (from.address(), to.address(), to.spec().nbytes());
    // SAFETY: by the contract. Host and device share one address space.
    within(stream.device, || unsafe {
        Ok(sys::cuMemcpyAsync(target as _, source as _, bytes, stream.handle()).result()?)
    })
}
