//! How far past an array's last element a receiver reads and writes.

use crate::{Device, Dtype, Spec};

/// No system maps or protects memory in smaller pieces.
const PAGE: usize = 4096;

/// `dr.all` and `dr.any` fill a mask up to a whole word, and then reduce words.
const MASK_WORD: usize = 4;
/// On a GPU `dr.compress` fills one up to a power of two, or beyond this length to whole blocks.
const SHORT_MASK: usize = 4096;
const MASK_BLOCK: usize = 2048;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Padding {
    /// It stays inside the array.
    None,
    /// It works on whole vectors, as Dr.Jit does, whose own allocations are rounded up for that.
    Vectors,
}

impl Padding {
    /// The bytes after a dense array that crossgrad allocates, which are enough for any receiver.
    pub(crate) fn room(spec: &Spec, device: Device) -> usize {
        Self::Vectors.written(spec, device).max(Self::Vectors.read(spec, device))
    }

    /// The bytes after a dense array that the receiver may overwrite.
    pub fn written(self, spec: &Spec, device: Device) -> usize {
        if self == Self::None || spec.dtype() != Dtype::Bool {
            return 0;
        }
        let length = spec.elements();
        let filled = match device {
            Device::Host => length.next_multiple_of(MASK_WORD),
            Device::Cuda(_) if length <= SHORT_MASK => length.next_power_of_two().max(MASK_WORD),
            Device::Cuda(_) => length.next_multiple_of(MASK_BLOCK),
        };
        filled - length
    }

    /// The bytes after a dense array that the receiver may load, and then ignores.
    pub fn read(self, spec: &Spec, device: Device) -> usize {
        if self == Self::None || device != Device::Host {
            return 0;
        }
        let length = spec.elements();
        (length.next_multiple_of(lanes()) - length) * spec.dtype().size()
    }
}

/// Whether `bytes` more, after an array that ends at `end`, lie in a page that may not exist.
pub(crate) fn leaves_page(end: usize, bytes: usize) -> bool {
    bytes > end.wrapping_neg() % PAGE
}

/// The most elements that a kernel on this processor loads at once, whatever their type.
fn lanes() -> usize {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512f") {
        return 16;
    }
    8
}
