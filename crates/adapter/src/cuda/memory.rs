//! Allocates device memory in stream order, from a pool that no framework shares.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys;

use super::driver::{self, within};
use super::lifetime::{self, Keeper};
use super::process::COUNTERS;
use super::{Stream, is_capturing};
use crate::{Device, Error, Layout, Padding, Result, Spec, Tensor, lock, release};

/// An idle pool keeps up to this fraction of its device, since mapping memory again is slow.
const KEPT_FRACTION: usize = 64;

/// Each device's pool, or `None` where its driver has no pools.
static POOLS: Mutex<Vec<(i32, Option<usize>)>> = Mutex::new(Vec::new());

type Allocator = Arc<dyn Fn(&Spec) -> Option<Result<Tensor>> + Send + Sync>;

/// The streams that have an allocator of their own while they capture.
static REDIRECTED: Mutex<Vec<(Stream, Allocator)>> = Mutex::new(Vec::new());

pub(super) fn redirect(
    stream: Stream,
    allocator: impl Fn(&Spec) -> Option<Result<Tensor>> + Send + Sync + 'static,
) {
    lock(&REDIRECTED).push((stream, Arc::new(allocator)));
}

pub(super) fn stop_redirecting(stream: Stream) {
    lock(&REDIRECTED).retain(|(owner, _)| *owner != stream);
}

/// Must run in the device's context.
fn pool(device: i32) -> Option<sys::CUmemoryPool> {
    let mut pools = lock(&POOLS);
    let known = pools.iter().find(|(owner, _)| *owner == device).copied();
    let (_, pool) = known.unwrap_or_else(|| {
        let entry = (device, create_pool(device).ok().map(|pool| pool as usize));
        pools.push(entry);
        entry
    });
    pool.map(|pool| pool as sys::CUmemoryPool)
}

fn create_pool(device: i32) -> Result<sys::CUmemoryPool> {
    let properties = sys::CUmemPoolProps {
        allocType: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        handleTypes: sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
        location: sys::CUmemLocation {
            type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
            id: device,
        },
        win32SecurityAttributes: null_mut(),
        reserved: [0; 64],
    };
    let mut kept = (result::mem_get_info()?.1 / KEPT_FRACTION) as u64;
    let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // Memory then changes streams only behind an event, which compute-sanitizer can follow, and
    // the driver never makes one stream wait for another.
    let (mut off, shortcuts) = (
        0i32,
        [
            sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC,
            sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES,
        ],
    );
    // SAFETY: the properties are complete, and each value has its attribute's type.
    unsafe {
        let pool = result::mem_pool::create(&properties)?;
        result::mem_pool::set_attribute(pool, threshold, (&raw mut kept).cast())?;
        for shortcut in shortcuts {
            result::mem_pool::set_attribute(pool, shortcut, (&raw mut off).cast())?;
        }
        Ok(pool)
    }
}

pub fn total_memory(device: i32) -> Result<usize> {
    within(device, || Ok(result::mem_get_info()?.1))
}

struct Block {
    address: sys::CUdeviceptr,
    bytes: usize,
    stream: Stream,
    pooled: bool,
    keeper: Option<Keeper>,
}

impl Drop for Block {
    fn drop(&mut self) {
        if lifetime::is_closed() || !driver::in_use() {
            return;
        }
        if self.pooled && is_capturing(self.stream) {
            // The free would become a node of the graph.
            let keeper = self.keeper.take();
            let _ = lifetime::drop_after(Self { keeper, ..*self }, self.stream);
            return;
        }
        COUNTERS.allocated.fetch_sub(self.bytes, Relaxed);
        // SAFETY: the block is freed once, and its keeper holds the stream. A failure means that
        // the context is gone, and the memory with it.
        let _ = within(self.stream.device, || unsafe {
            Ok(match self.pooled {
                true => result::free_async(self.address, self.stream.handle()),
                false => result::free_sync(self.address),
            }?)
        });
    }
}

/// A dense tensor that work on `stream` must fill. Any other reader needs [`super::read_on`].
///
/// Memory allocated during a graph capture lives at least as long as the graph.
pub(crate) fn allocate(spec: &Spec, stream: Stream) -> Result<Tensor> {
    if !is_capturing(stream) {
        return allocate_block(spec, stream, true);
    }
    let own = lock(&REDIRECTED).iter().find(|(owner, _)| *owner == stream).cloned();
    own.and_then(|(_, allocator)| allocator(spec)).unwrap_or_else(|| {
        let tensor = allocate_unpooled(spec, stream)?;
        keep_with_graph(tensor.clone(), stream).map(|()| tensor)
    })
}

/// Memory that any stream may use at once, and whose release waits for the whole device.
pub(super) fn allocate_unpooled(spec: &Spec, stream: Stream) -> Result<Tensor> {
    allocate_block(spec, stream, false)
}

fn allocate_block(spec: &Spec, stream: Stream, may_pool: bool) -> Result<Tensor> {
    let device = Device::Cuda(stream.device);
    let slack = Padding::room(spec, device);
    // Some importers refuse a null pointer, even for an empty array.
    let bytes = (spec.nbytes() + slack).max(1);
    within(stream.device, || {
        let pool = pool(stream.device).filter(|_| may_pool);
        // SAFETY: the pool is never destroyed, and whoever names a stream keeps it alive.
        let address = unsafe {
            match pool {
                Some(pool) => result::mem_pool::alloc_async(pool, bytes, stream.handle()),
                None => result::malloc_sync(bytes),
            }
        };
        let address = address.map_err(|error| match error {
            DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY) => Error::OutOfDeviceMemory(bytes),
            other => other.into(),
        })?;
        COUNTERS.allocated.fetch_add(bytes, Relaxed);
        let block = Arc::new(Block {
            address,
            bytes,
            stream,
            pooled: pool.is_some(),
            keeper: lifetime::keeper_of(stream),
        });
        let layout = Layout::new(spec.clone(), None, address as usize, device)?;
        // SAFETY: the block holds the dense layout and the slack bytes.
        Ok(unsafe { Tensor::new(layout, false, block).padded_by(slack) })
    })
}

/// Keeps `tensor` for as long as the graph that `stream` is capturing can be replayed.
fn keep_with_graph(tensor: Tensor, stream: Stream) -> Result<()> {
    unsafe extern "C" fn let_go(tensor: *mut c_void) {
        // SAFETY: the driver calls this once, with the box that was leaked below.
        let tensor = *unsafe { Box::from_raw(tensor.cast::<Tensor>()) };
        match lifetime::is_closed() {
            true => std::mem::forget(tensor),
            false => release::enqueue(tensor),
        }
    }
    let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let (mut graph, mut object) = (null_mut(), null_mut());
    let unsynchronized = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
    // SAFETY: the optional outputs are null, and our one reference to the object is given up.
    within(stream.device, || unsafe {
        let (id, nodes, count) = (null_mut(), null_mut(), null_mut());
        sys::cuStreamGetCaptureInfo_v2(stream.handle(), &mut status, id, &mut graph, nodes, count)
            .result()?;
        let boxed = Box::into_raw(Box::new(tensor)).cast();
        sys::cuUserObjectCreate(&mut object, boxed, Some(let_go), 1, unsynchronized).result()?;
        let retained = sys::cuGraphRetainUserObject(graph, object, 1, 0);
        sys::cuUserObjectRelease(object, 1);
        Ok(retained.result()?)
    })
}

pub(crate) fn zeros(spec: &Spec, stream: Stream) -> Result<Tensor> {
    let tensor = allocate(spec, stream)?;
    let address = tensor.address() as sys::CUdeviceptr;
    if spec.nbytes() > 0 {
        // SAFETY: the tensor is dense, and was allocated in this stream's order.
        within(stream.device, || unsafe {
            let cleared = result::memset_d8_async(address, 0, spec.nbytes(), stream.handle());
            Ok(cleared?)
        })?;
    }
    Ok(tensor)
}

/// Writes a few words to the dense `to`, in `stream`'s order, with no host memory involved.
///
/// # Safety
/// As for [`crate::transfer::copy_into`].
pub unsafe fn write_words(words: &[u32], to: &Tensor, stream: Stream) -> Result<()> {
    assert!(to.is_dense() && size_of_val(words) <= to.spec().nbytes());
    let mut address = to.address() as sys::CUdeviceptr;
    within(stream.device, || {
        for run in words.chunk_by(|left, right| left == right) {
            // SAFETY: the run lies inside `to`, for which the caller vouches.
            unsafe { sys::cuMemsetD32Async(address, run[0], run.len(), stream.handle()) }
                .result()?;
            address += size_of_val(run) as u64;
        }
        Ok(())
    })
}
