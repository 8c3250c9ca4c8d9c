//! A captured CUDA graph, ready to be launched.

use std::mem::MaybeUninit;
use std::ptr::null_mut;

use cudarc::driver::{result, sys};

use super::Stream;
use super::driver::{self, Memory, memory_at, within};
use super::lifetime::is_closed;
use crate::{Error, Result};

pub struct Graph {
    executable: usize,
    device: i32,
}

impl Graph {
    /// Fails for a graph that copies to or from the host, whose memory it would use unguarded.
    ///
    /// # Safety
    /// `captured` must be a graph of this device's primary context.
    pub unsafe fn new(captured: usize, device: i32) -> Result<Self> {
        let captured = captured as sys::CUgraph;
        // Warp allocates scratch memory by nodes of the graph.
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let mut executable = null_mut();
        // SAFETY: the caller vouches for the graph.
        within(device, || unsafe {
            if copies_with_host(captured)? {
                return Err(Error::HostInGraph);
            }
            Ok(sys::cuGraphInstantiateWithFlags(&mut executable, captured, flags.0.into())
                .result()?)
        })?;
        Ok(Self { executable: executable as usize, device })
    }

    /// # Safety
    /// All memory that the graph uses must be valid, and be its alone, until `stream` has run it.
    pub unsafe fn launch(&self, stream: Stream) -> Result<()> {
        // SAFETY: the executable lives as long as `self`, and the caller vouches for the rest.
        within(self.device, || unsafe {
            Ok(sys::cuGraphLaunch(self.executable as _, stream.handle()).result()?)
        })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if !is_closed() && driver::in_use() {
            // SAFETY: it is destroyed once, and the driver lets pending launches finish.
            let destroy = || Ok(unsafe { sys::cuGraphExecDestroy(self.executable as _) });
            let _ = within(self.device, destroy);
        }
    }
}

/// # Safety
/// `graph` must be valid in the current context.
unsafe fn copies_with_host(graph: sys::CUgraph) -> Result<bool> {
    let is_on_host = |kind, address: sys::CUdeviceptr| {
        Ok::<_, Error>(match kind {
            sys::CUmemorytype::CU_MEMORYTYPE_HOST => true,
            sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED => {
                !matches!(memory_at(address as usize)?, Memory::Device(_))
            }
            _ => false,
        })
    };
    let mut count = 0;
    // SAFETY: each output has the size that the driver expects, and is read only once it is set.
    unsafe {
        sys::cuGraphGetNodes(graph, null_mut(), &mut count).result()?;
        let mut nodes = vec![null_mut(); count];
        if count > 0 {
            sys::cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count).result()?;
        }
        for node in nodes {
            // A later driver has kinds that the bindings lack.
            let (mut kind, mut copy) = (0u32, MaybeUninit::<sys::CUDA_MEMCPY3D>::zeroed());
            sys::cuGraphNodeGetType(node, (&raw mut kind).cast()).result()?;
            if kind == sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMCPY as u32 {
                sys::cuGraphMemcpyNodeGetParams(node, copy.as_mut_ptr()).result()?;
                let copy = copy.assume_init();
                if is_on_host(copy.srcMemoryType, copy.srcDevice)?
                    || is_on_host(copy.dstMemoryType, copy.dstDevice)?
                {
                    return Ok(true);
                }
            }
        }
    }
    Ok(false)
}

/// Whether `stream` is capturing, and nothing has made that fail.
pub fn is_capture_sound(stream: Stream) -> bool {
    // SAFETY: whoever names a stream keeps it alive.
    let ask = || Ok(unsafe { result::stream::is_capturing(stream.handle()) }?);
    within(stream.device, ask) == Ok(sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE)
}

/// Begins the capture on `stream` anew, so that a framework can end in good order one that failed.
pub fn restart_capture(stream: Stream) -> Result<()> {
    let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    let mut graph = null_mut();
    // SAFETY: whoever names a stream keeps it alive, and nothing else has the ended graph.
    within(stream.device, || unsafe {
        if sys::cuStreamEndCapture(stream.handle(), &mut graph).result().is_ok() {
            sys::cuGraphDestroy(graph);
        }
        Ok(sys::cuStreamBeginCapture_v2(stream.handle(), mode).result()?)
    })
}
