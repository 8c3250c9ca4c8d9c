//! Takes over and hands out DLPack's managed tensors, versioned and legacy.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use dlpack_rs::ffi::{
    DLDevice, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned,
    DLPACK_FLAG_BITMASK_READ_ONLY, DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION, DLPackVersion,
    DLTensor,
};

use crate::{Device, Dims, Dtype, Error, Layout, MAX_RANK, Result, Spec, Tensor, release};

static LENT: AtomicUsize = AtomicUsize::new(0);

/// How many managed tensors have been handed out and not yet deleted.
pub fn lent() -> usize {
    LENT.load(Relaxed)
}

/// A tensor that a consumer reads with no managed tensor. It counts and ends as other loans do.
pub struct Lent(Option<Tensor>);

impl Lent {
    pub fn new(tensor: Tensor) -> Self {
        LENT.fetch_add(1, Relaxed);
        Self(Some(tensor))
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(take_back);
    }
}

fn take_back(mut tensor: Tensor) {
    tensor.users = None;
    LENT.fetch_sub(1, Relaxed);
    release::enqueue(tensor);
}

/// A producer's managed tensor, which is deleted on drop.
enum Foreign {
    Legacy(NonNull<DLManagedTensor>),
    Versioned(NonNull<DLManagedTensorVersioned>),
}

// SAFETY: DLPack lets any thread call the deleter, and nothing else touches the pointer.
unsafe impl Send for Foreign {}
// SAFETY: a shared reference gives access to nothing.
unsafe impl Sync for Foreign {}

impl Drop for Foreign {
    fn drop(&mut self) {
        // SAFETY: this value is the managed tensor's one owner, so the deleter runs once. Its
        // place in the struct is the same in every DLPack version.
        unsafe {
            match *self {
                Self::Legacy(raw) => raw.as_ref().deleter.map(|delete| delete(raw.as_ptr())),
                Self::Versioned(raw) => raw.as_ref().deleter.map(|delete| delete(raw.as_ptr())),
            };
        }
    }
}

/// # Safety
/// `raw` must be a live managed tensor that the caller owns. It is deleted on failure too.
pub unsafe fn adopt_legacy(raw: NonNull<DLManagedTensor>) -> Result<Tensor> {
    let owner = Arc::new(Foreign::Legacy(raw));
    // SAFETY: the producer keeps the descriptor and its memory valid until `owner` drops.
    unsafe { Ok(Tensor::new(validate(&raw.as_ref().dl_tensor)?, false, owner)) }
}

/// # Safety
/// As for [`adopt_legacy`].
pub unsafe fn adopt_versioned(raw: NonNull<DLManagedTensorVersioned>) -> Result<Tensor> {
    let owner = Arc::new(Foreign::Versioned(raw));
    // SAFETY: every DLPack version starts with this field.
    let DLPackVersion { major, minor } = unsafe { (*raw.as_ptr()).version };
    if major != DLPACK_MAJOR_VERSION {
        let fault = format!("DLPack version {major}.{minor} is not {DLPACK_MAJOR_VERSION}.x");
        return Err(Error::Descriptor(fault));
    }
    // SAFETY: the major version fixes the layout, and all stays valid until `owner` drops.
    unsafe {
        let managed = raw.as_ref();
        let read_only = managed.flags & DLPACK_FLAG_BITMASK_READ_ONLY != 0;
        Ok(Tensor::new(validate(&managed.dl_tensor)?, read_only, owner))
    }
}

/// # Safety
/// Where `shape` and `strides` are not null, they must point to `ndim` values.
unsafe fn validate(tensor: &DLTensor) -> Result<Layout> {
    let fault = Error::Descriptor;
    let rank = usize::try_from(tensor.ndim)
        .ok()
        .filter(|&rank| rank <= MAX_RANK)
        .ok_or_else(|| fault(format!("rank {} is not within 0 to {MAX_RANK}", tensor.ndim)))?;
    let dtype = Dtype::from_dlpack(tensor.dtype).ok_or_else(|| {
        let (code, bits, lanes) = (tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes);
        Error::UnknownDtype(format!("DLPack code {code}, {bits} bits, {lanes} lanes"))
    })?;
    let device = from_dlpack_device(tensor.device.device_type, tensor.device.device_id)?;
    if rank > 0 && tensor.shape.is_null() {
        return Err(fault("the shape pointer is null".into()));
    }
    // SAFETY: called only with a pointer that is not null, to `rank` values by the contract.
    let read = |dims: *mut i64| (0..rank).map(move |i| unsafe { dims.add(i).read_unaligned() });
    let spec = Spec::new(&read(tensor.shape).collect::<Dims>(), dtype)?;
    let strides = (!tensor.strides.is_null()).then(|| {
        // A saturated stride fails the layout's overflow check, unless its axis is never walked.
        let in_bytes = |stride: i64| stride.saturating_mul(dtype.size() as i64);
        read(tensor.strides).map(in_bytes).collect::<Dims>()
    });
    let address = match tensor.data as usize {
        0 => Some(0),
        base => base.checked_add(tensor.byte_offset as usize),
    };
    let address = address.ok_or_else(|| fault("the byte offset overflows".into()))?;
    Layout::new(spec, strides.as_deref(), address, device)
}

/// A managed tensor with everything that it points to. `managed` comes first, so that the deleter
/// can cast back.
#[repr(C)]
struct Loan<Managed> {
    managed: Managed,
    tensor: Tensor,
    strides: Dims,
}

/// The two kinds of managed tensor.
pub trait Managed: Sized {
    #[doc(hidden)]
    fn new(described: DLTensor, read_only: bool) -> Self;
    #[doc(hidden)]
    fn described(&mut self) -> &mut DLTensor;
}

impl Managed for DLManagedTensor {
    fn new(dl_tensor: DLTensor, _read_only: bool) -> Self {
        Self { dl_tensor, manager_ctx: std::ptr::null_mut(), deleter: Some(end_loan::<Self>) }
    }

    fn described(&mut self) -> &mut DLTensor {
        &mut self.dl_tensor
    }
}

impl Managed for DLManagedTensorVersioned {
    fn new(dl_tensor: DLTensor, read_only: bool) -> Self {
        Self {
            version: DLPackVersion { major: DLPACK_MAJOR_VERSION, minor: DLPACK_MINOR_VERSION },
            manager_ctx: std::ptr::null_mut(),
            deleter: Some(end_loan::<Self>),
            flags: if read_only { DLPACK_FLAG_BITMASK_READ_ONLY } else { 0 },
            dl_tensor,
        }
    }

    fn described(&mut self) -> &mut DLTensor {
        &mut self.dl_tensor
    }
}

pub fn from_dlpack_device(kind: u32, ordinal: i32) -> Result<Device> {
    match kind {
        DLDeviceType::kDLCPU | DLDeviceType::kDLCUDAHost => Ok(Device::Host),
        DLDeviceType::kDLCUDA | DLDeviceType::kDLCUDAManaged => Ok(Device::Cuda(ordinal)),
        other => Err(Error::Descriptor(format!("device type {other} is neither CPU nor CUDA"))),
    }
}

pub fn to_dlpack_device(device: Device) -> DLDevice {
    let (device_type, device_id) = match device {
        Device::Host => (DLDeviceType::kDLCPU, 0),
        Device::Cuda(ordinal) => (DLDeviceType::kDLCUDA, ordinal),
    };
    DLDevice { device_type, device_id }
}

/// Hands `tensor`, whose strides are whole elements, to a consumer.
pub fn lend<M: Managed>(tensor: Tensor) -> NonNull<M> {
    let size = tensor.dtype().size() as i64;
    let described = DLTensor {
        data: tensor.address() as *mut c_void,
        device: to_dlpack_device(tensor.device()),
        ndim: tensor.shape().len() as i32,
        dtype: tensor.dtype().to_dlpack(),
        shape: std::ptr::null_mut(),
        strides: std::ptr::null_mut(),
        byte_offset: 0,
    };
    let loan = Box::leak(Box::new(Loan {
        managed: M::new(described, tensor.is_read_only()),
        strides: tensor.strides().iter().map(|bytes| bytes / size).collect(),
        tensor,
    }));
    let described = loan.managed.described();
    described.shape = loan.tensor.shape().as_ptr().cast_mut();
    described.strides = loan.strides.as_mut_ptr();
    LENT.fetch_add(1, Relaxed);
    NonNull::from(loan).cast()
}

/// The deleter of what [`lend`] returns.
///
/// # Safety
/// `managed` must come from [`lend`], and must not be used again.
pub unsafe extern "C" fn end_loan<M: Managed>(managed: *mut M) {
    // SAFETY: `lend` leaked this box, whose first field `managed` points to.
    take_back(unsafe { Box::from_raw(managed.cast::<Loan<M>>()) }.tensor);
}
