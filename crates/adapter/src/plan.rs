//! Decides whether a tensor is shared, copied or refused.

use crate::Padding;
use crate::padding::leaves_page;
use crate::{CopyReason, Device, Dtype, Error, Layouts, Profile, Result, Tensor, cuda};

/// Device allocators align further, but kernels assume no more than this.
const CUDA_ALIGNMENT: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum CopyPolicy {
    #[default]
    WhereNeeded,
    Always,
    Never,
}

/// The receiving side of one transfer.
#[derive(Debug, Clone, Copy)]
pub struct Request<'a> {
    pub receiver: &'a Profile,
    pub receiver_name: &'a str,
    pub policy: CopyPolicy,
    /// The setting that keeps the receiver's 64-bit types off, while it does.
    pub disabled_64_bit: Option<&'a str>,
    /// Where the data must end up, if not where it is.
    pub device: Option<Device>,
    /// A reason to copy that the tensor itself does not show.
    pub hazard: Option<CopyReason>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Plan {
    Share,
    /// Make a dense, aligned and padded copy with this dtype on this device.
    Copy {
        reason: CopyReason,
        dtype: Dtype,
        device: Device,
    },
}

pub fn plan(tensor: &Tensor, request: &Request<'_>) -> Result<Plan> {
    let receiver = request.receiver;
    let dtype = request.received(tensor.dtype())?;
    let device = match request.device.unwrap_or(tensor.device()) {
        Device::Cuda(_) if receiver.cuda.is_none() => Device::Host,
        Device::Cuda(_) if receiver.keeps_int32_on_host && dtype == Dtype::I32 => Device::Host,
        Device::Host if !receiver.host => Device::Cuda(cuda::current_device()),
        device => device,
    };
    let reason = if tensor.spec().elements() == 0 {
        // Producers give empty arrays null or stray pointers, which some receivers refuse.
        CopyReason::Empty
    } else if device != tensor.device() {
        CopyReason::Device
    } else if dtype != tensor.dtype() {
        CopyReason::Narrowed
    } else if !takes_strides(receiver, tensor) {
        CopyReason::Layout
    } else if !tensor.address().is_multiple_of(alignment(request, tensor)) {
        CopyReason::Alignment
    } else if lacks_padding(request, tensor) {
        CopyReason::Padding
    } else if tensor.is_read_only() && receiver.mutable && !receiver.read_only_views {
        CopyReason::ReadOnly
    } else if let Some(hazard) = request.hazard {
        hazard
    } else if request.policy == CopyPolicy::Always {
        CopyReason::Requested
    } else {
        return Ok(Plan::Share);
    };
    if request.policy == CopyPolicy::Never && reason != CopyReason::Empty {
        return Err(Error::CopyForbidden(reason));
    }
    Ok(Plan::Copy { reason, dtype, device })
}

impl Request<'_> {
    /// The dtype in which the receiver gets data of `dtype`.
    pub fn received(&self, dtype: Dtype) -> Result<Dtype> {
        if !self.receiver.has(dtype) {
            let receiver = self.receiver_name.into();
            return Err(Error::Dtype { dtype, receiver });
        }
        match self.disabled_64_bit {
            Some(_) if dtype.is_64_bit() => dtype.narrowed().ok_or_else(|| self.lossy(dtype)),
            _ => Ok(dtype),
        }
    }

    /// The error for 64-bit data that does not fit the receiver's 32 bits.
    pub fn lossy(&self, dtype: Dtype) -> Error {
        let setting = self.disabled_64_bit.unwrap_or("64-bit mode").into();
        Error::Narrowing { dtype, setting }
    }
}

fn takes_strides(receiver: &Profile, tensor: &Tensor) -> bool {
    let size = tensor.dtype().size() as i64;
    let fits = |&stride: &i64| {
        stride % size == 0
            && match receiver.layouts {
                Layouts::Dense => false,
                Layouts::Forward => stride >= 0,
                Layouts::Any => true,
            }
    };
    tensor.is_dense() || tensor.strides().iter().all(fits)
}

/// With copy=False the receiver's adapter shields a [tight](is_tight) tensor instead, and a read
/// past the end is let be: an error for that mere chance would come and go with the address.
fn lacks_padding(request: &Request<'_>, tensor: &Tensor) -> bool {
    let (padding, spec, device) = (request.receiver.padding, tensor.spec(), tensor.device());
    let read = padding.read(spec, device);
    // A read is harmless unless the next page is missing.
    let may_fault = read > tensor.slack() && leaves_page(tensor.span().end, read);
    (may_fault || padding.written(spec, device) > tensor.slack())
        && request.policy != CopyPolicy::Never
}

/// Whether a receiver that pads masks or loads packets must not do so on this very memory.
pub fn is_tight(tensor: &Tensor) -> bool {
    let is_aligned = |ordinal| tensor.address().is_multiple_of(cuda::widest_load(ordinal));
    Padding::Vectors.written(tensor.spec(), tensor.device()) > tensor.slack()
        || matches!(tensor.device(), Device::Cuda(ordinal) if !is_aligned(ordinal))
}

fn alignment(request: &Request<'_>, tensor: &Tensor) -> usize {
    let receiver = request.receiver;
    let wanted = match tensor.device() {
        Device::Host => receiver.alignment,
        Device::Cuda(ordinal) if receiver.loads_packets && request.policy != CopyPolicy::Never => {
            cuda::widest_load(ordinal)
        }
        Device::Cuda(_) => receiver.alignment.min(CUDA_ALIGNMENT),
    };
    wanted.max(tensor.dtype().size())
}
