//! Every way in which a transfer can fail.

use std::fmt;

use crate::{CopyReason, Dtype};

pub type Result<T> = std::result::Result<T, Error>;

/// Messages continue a sentence that starts with the leaf's name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Error {
    /// A foreign descriptor breaks its protocol, so nothing may be read through it.
    Descriptor(String),
    /// A foreign descriptor has a dtype that no receiver can take.
    UnknownDtype(String),
    /// The receiver has no such dtype.
    Dtype { dtype: Dtype, receiver: String },
    /// A 64-bit value would lose bits while the named setting is off.
    Narrowing { dtype: Dtype, setting: String },
    /// A copy is needed, and the caller forbade copies.
    CopyForbidden(CopyReason),
    /// An allocation of this many bytes failed.
    OutOfMemory(usize),
    /// An allocation of this many bytes failed on a GPU.
    OutOfDeviceMemory(usize),
    /// What a transfer would have to do, which the capture of a CUDA graph rules out.
    Capture(&'static str),
    /// A captured graph reads or writes host memory.
    HostInGraph,
    /// The CUDA driver is missing, or reported an error.
    Cuda(String),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Descriptor(fault) => write!(f, "has an unusable descriptor: {fault}"),
            Self::UnknownDtype(dtype) => write!(
                f,
                "has a dtype that cannot cross ({dtype}). Cast it to a dtype that both sides have"
            ),
            Self::Dtype { dtype, receiver } => write!(
                f,
                "has dtype {dtype}, which cannot cross to {receiver}. Cast it to a dtype that both \
                 sides have"
            ),
            Self::Narrowing { dtype, setting } => write!(
                f,
                "holds {dtype} data, which would lose bits while {setting} is off. Turn {setting} \
                 on, or cast the data to 32 bits"
            ),
            Self::CopyForbidden(reason) => write!(
                f,
                "needs a copy, because {reason}, but copy=False forbids it. Use copy=None"
            ),
            Self::OutOfMemory(bytes) => {
                write!(f, "needs {bytes} bytes, which could not be allocated")
            }
            Self::OutOfDeviceMemory(bytes) => {
                write!(f, "needs {bytes} bytes, but the GPU is out of memory")
            }
            Self::Capture(need) => write!(
                f,
                "{need}, which cannot happen while a CUDA graph is being captured. Make this call \
                 outside the capture, or wrap a JAX body with route=\"fused\""
            ),
            Self::HostInGraph => write!(f, "it copies between the host and the GPU"),
            Self::Cuda(fault) => write!(f, "met a CUDA error: {fault}"),
        }
    }
}

impl std::error::Error for Error {}
