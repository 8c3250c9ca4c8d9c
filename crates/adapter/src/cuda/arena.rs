//! The stream on which a body is captured, and memory whose addresses its graphs can rely on.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use cudarc::driver::{result, sys};

use super::Stream;
use super::driver::within;
use super::memory::{allocate_unpooled, redirect, stop_redirecting};
use crate::{Device, Dtype, Layout, Padding, Result, Spec, Tensor, lock};

const ALIGNMENT: usize = 512;
/// A slab is as large as all before it, within these bounds, unless one array needs more.
const SLAB_BYTES: [usize; 2] = [256 << 10, 64 << 20];
/// A small finite number in every floating-point type.
const POISON: u8 = 0x3c;

/// Streams are used again, because libraries keep a workspace for each one that they have seen.
static IDLE_STREAMS: Mutex<Vec<Stream>> = Mutex::new(Vec::new());

pub struct Arena {
    pub stream: Stream,
    /// Each with the bytes that are taken.
    slabs: Mutex<Vec<(Tensor, usize)>>,
}

impl Arena {
    /// What crossgrad allocates during a capture on its stream comes from it too.
    pub fn new(device: i32) -> Result<Arc<Self>> {
        let idle = {
            let mut idle = lock(&IDLE_STREAMS);
            idle.iter().rposition(|stream| stream.device == device).map(|at| idle.remove(at))
        };
        // Work of other threads on the default stream would break a blocking one's capture.
        let create = || Ok(result::stream::create(result::stream::StreamKind::NonBlocking)? as _);
        let stream =
            idle.map_or_else(|| within(device, create).map(|s| Stream::new(device, s)), Ok)?;
        let arena = Arc::new(Self { stream, slabs: Mutex::default() });
        let weak = Arc::downgrade(&arena);
        redirect(stream, move |spec| weak.upgrade().map(|arena| arena.take(spec)));
        Ok(arena)
    }

    /// A dense tensor, whose memory is never handed out again.
    pub fn take(&self, spec: &Spec) -> Result<Tensor> {
        let slack = Padding::room(spec, Device::Cuda(self.stream.device));
        let bytes = (spec.nbytes() + slack).max(1).next_multiple_of(ALIGNMENT);
        let mut slabs = lock(&self.slabs);
        if slabs.last().is_none_or(|(slab, used)| used + bytes > slab.spec().nbytes()) {
            let so_far: usize = slabs.iter().map(|(slab, _)| slab.spec().nbytes()).sum();
            let size = so_far.clamp(SLAB_BYTES[0], SLAB_BYTES[1]).max(bytes);
            slabs
                .push((allocate_unpooled(&Spec::new(&[size as i64], Dtype::U8)?, self.stream)?, 0));
        }
        let (slab, used) = slabs.last_mut().expect("there is one with room");
        let layout = Layout::new(spec.clone(), None, slab.address() + *used, slab.device())?;
        *used += bytes;
        // SAFETY: the slab holds the layout and its slack, which nothing else was given.
        Ok(unsafe { Tensor::new(layout, false, Arc::new(slab.clone())).padded_by(slack) })
    }

    /// An input for a capture. Work that escapes the graph then computes something else than the
    /// real call does, and shows in the check. Integers are zero, which is safe as an index.
    pub fn take_poisoned(&self, spec: &Spec) -> Result<Tensor> {
        let tensor = self.take(spec)?;
        let value = if spec.dtype().is_inexact() { POISON } else { 0 };
        let (address, bytes) = (tensor.address() as sys::CUdeviceptr, spec.nbytes().max(1));
        // SAFETY: the memory was just taken, and has at least one byte.
        within(self.stream.device, || unsafe {
            Ok(result::memset_d8_async(address, value, bytes, self.stream.handle())?)
        })?;
        Ok(tensor)
    }

    /// The addresses that have been handed out so far.
    pub fn taken(&self) -> Vec<Range<usize>> {
        lock(&self.slabs).iter().map(|(slab, used)| slab.address()..slab.address() + used).collect()
    }

    pub fn nbytes(&self) -> usize {
        lock(&self.slabs).iter().map(|(slab, _)| slab.spec().nbytes()).sum()
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        stop_redirecting(self.stream);
        lock(&IDLE_STREAMS).push(self.stream);
    }
}
