//! Where the Python object of a Dr.Jit tensor keeps its variable's index.

use pyo3::ffi::PyObject;
use pyo3::prelude::*;

use crate::support::Object;

const WORD: usize = size_of::<u64>();
const HEADER_AT: usize = size_of::<PyObject>();

/// Learned from a sample. The word after Python's own header says where a binding's C++ value
/// lies, so any tensor of floats that has the sample's word has its layout too. The converse does
/// not hold: Dr.Jit 1.3 leaves a bit of that word uninitialised.
pub struct IndexOffset {
    header: u64,
    index_at: usize,
}

/// # Safety
/// The object must be at least `offset + WORD` bytes long.
unsafe fn word(object: &Object<'_>, offset: usize) -> *mut u64 {
    // SAFETY: the caller vouches for the offset.
    unsafe { object.as_ptr().byte_add(offset).cast() }
}

impl IndexOffset {
    /// `None` unless exactly one of the sample's words is `index`.
    pub fn of(sample: &Object<'_>, index: u64) -> PyResult<Option<Self>> {
        let size: usize = sample.get_type().getattr("__basicsize__")?.extract()?;
        // SAFETY: an object is aligned to words, and as long as its type says.
        let read = |offset: usize| unsafe { word(sample, offset).read() };
        let offsets = (HEADER_AT + WORD..size.saturating_sub(WORD - 1)).step_by(WORD);
        Ok(match offsets.filter(|&offset| read(offset) == index).collect::<Vec<_>>()[..] {
            [index_at] => Some(Self { header: read(HEADER_AT), index_at }),
            _ => None,
        })
    }

    /// The index, unless the tensor's value may lie elsewhere, as in a C++ object.
    ///
    /// # Safety
    /// `tensor` must be a differentiable tensor of floats.
    pub unsafe fn index_of(&self, tensor: &Object<'_>) -> Option<u64> {
        // SAFETY: every instance has the header. One with the sample's holds its value in itself,
        // and the values are all of one C++ template.
        unsafe {
            let is_inside = word(tensor, HEADER_AT).read() == self.header;
            is_inside.then(|| word(tensor, self.index_at).read())
        }
    }

    /// Gives the tensor `index`, and returns the one that it had.
    ///
    /// # Safety
    /// As for [`Self::index_of`], and Python must have constructed it, as it did the sample.
    pub unsafe fn replace_index(&self, tensor: &Object<'_>, index: u64) -> u64 {
        // SAFETY: such a tensor holds its value in itself, where the sample does.
        unsafe { word(tensor, self.index_at).replace(index) }
    }
}
