//! Carries out copies, whichever devices they involve.

pub use crate::cuda::Fit;
use crate::cuda::{self, Stream};
use crate::{Device, Dtype, Result, Spec, Tensor, host};

/// A dense, aligned and padded copy. GPU work joins `stream`, on which `from` must be ready.
pub fn copy(
    from: &Tensor,
    dtype: Dtype,
    device: Device,
    stream: Option<Stream>,
) -> Result<(Tensor, Fit)> {
    let spec = Spec::new(from.shape(), dtype)?;
    let to = match device {
        Device::Host => host::allocate(&spec)?,
        Device::Cuda(ordinal) => cuda::allocate(&spec, Stream::on(ordinal, stream))?,
    };
    // SAFETY: `to` was just allocated.
    let fit = unsafe { copy_into(from, &to, stream) }?;
    Ok((to, fit))
}

/// Like [`copy`], into a dense tensor of the same shape and the same or the narrowed dtype. A host
/// destination is complete on return.
///
/// # Safety
/// Nothing else may use `to`'s memory, but for work ordered after this on `stream`.
pub unsafe fn copy_into(from: &Tensor, to: &Tensor, stream: Option<Stream>) -> Result<Fit> {
    match (from.device(), to.device()) {
        _ if from.spec().elements() == 0 => Ok(Fit::Exact),
        // SAFETY: the caller vouches for `to`.
        (Device::Host, Device::Host) => Ok(Fit::known(unsafe { host::copy_into(from, to) })),
        // SAFETY: the caller vouches for `to`.
        (_, Device::Cuda(ordinal)) | (Device::Cuda(ordinal), _) => unsafe {
            cuda::copy_into(from, to, Stream::on(ordinal, stream))
        },
    }
}

/// The tensor itself if it is on the host, or else a copy there.
pub fn on_host(tensor: &Tensor, stream: Option<Stream>) -> Result<Tensor> {
    match tensor.device() {
        Device::Host => Ok(tensor.clone()),
        Device::Cuda(_) => Ok(copy(tensor, tensor.dtype(), Device::Host, stream)?.0),
    }
}

pub fn zeros(spec: &Spec, device: Device, stream: Option<Stream>) -> Result<Tensor> {
    match device {
        Device::Host => host::filled(spec, |_| ()),
        Device::Cuda(ordinal) => cuda::zeros(spec, Stream::on(ordinal, stream)),
    }
}
