//! Why a tensor is copied.

use std::fmt;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CopyReason {
    Requested,
    Layout,
    Alignment,
    Padding,
    Donatable,
    ReadOnly,
    Narrowed,
    Device,
    Empty,
    CachedScalar,
    Aliased,
    Retained,
    Borrowed,
    Written,
    FirstCall,
    Editable,
    Replayed,
}

impl fmt::Display for CopyReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Requested => "copy=True asks for one",
            Self::Layout => "the receiver cannot take its strides",
            Self::Alignment => "its address is not aligned as the receiver requires",
            Self::Padding => "the receiver would use memory past its end",
            Self::Donatable => "the receiver could overwrite it by donating it",
            Self::ReadOnly => "it is read-only and the receiver could write to it",
            Self::Narrowed => "its 64-bit integers must become 32-bit ones",
            Self::Device => "the receiver needs it on another device",
            Self::Empty => "it is empty",
            Self::CachedScalar => "it may be a cached constant and the receiver could write to it",
            Self::Aliased => "other arrays use its memory and the receiver could write to it",
            Self::Retained => "the body keeps its memory and could write to it later",
            Self::Borrowed => "compiled code reuses its memory after the call",
            Self::Editable => "it could be edited in place while the tape needs it",
            Self::Replayed => "a replayed graph has memory of its own",
            Self::Written => "the body writes to it",
            Self::FirstCall => "a first call shows whether the body writes to it",
        })
    }
}
