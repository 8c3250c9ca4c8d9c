//! The keys by which compiled code refers to a run.

use std::hash::{BuildHasher, RandomState};

use crossgrad_adapter::{Dtype, Spec, Tensor, host};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::py::errors::raise;

pub type Words = [u32; 4];

/// What compilers pad with, and what a run that has no derivative returns.
pub const NO_KEY: Words = [0; 4];

pub fn random() -> u64 {
    RandomState::new().hash_one(0)
}

pub fn key_spec() -> Spec {
    Spec::new(&[4], Dtype::I32).expect("four words are a valid shape")
}

pub fn key_tensor(words: Words) -> PyResult<Tensor> {
    let fill = |bytes: &mut [u8]| bytes.copy_from_slice(words.map(u32::to_ne_bytes).as_flattened());
    host::filled(&key_spec(), fill).map_err(|error| raise(&error, &|| "A key".into()))
}

/// The key in a host tensor. Batching may have repeated it, and padded it with [`NO_KEY`].
pub fn read_key(tensor: &Tensor) -> PyResult<Words> {
    let mut words = Vec::with_capacity(4);
    if tensor.dtype().size() == 4 {
        host::for_each_element(tensor, |bytes| {
            words.push(u32::from_ne_bytes(std::array::from_fn(|i| bytes[i])))
        });
    }
    let mut keys = words.as_chunks().0.iter().filter(|&&key| key != NO_KEY);
    let key = keys.next().copied().unwrap_or(NO_KEY);
    if tensor.shape().last() != Some(&4) || keys.any(|&other| other != key) {
        return Err(PyValueError::new_err(
            "crossgrad: one batch mixes the residuals of separate calls. Batch the call together \
             with its derivative.",
        ));
    }
    Ok(key)
}

/// A key for a run that has no residuals. No other process or run has made it.
pub fn new_key() -> Words {
    let [high, low] = [random(), random()];
    [high >> 32 | 1, high, low >> 32, low].map(|word| word as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(keys: &[Words]) -> Option<Words> {
        let spec = Spec::new(&[keys.len() as i64, 4], Dtype::I32).unwrap();
        let bytes: Vec<_> =
            keys.as_flattened().iter().flat_map(|word| word.to_ne_bytes()).collect();
        read_key(&host::filled(&spec, |memory| memory.copy_from_slice(&bytes)).unwrap()).ok()
    }

    #[test]
    fn a_batch_may_repeat_and_pad_one_key() {
        let key = new_key();
        assert_eq!(read(&[NO_KEY, key, key, NO_KEY]), Some(key));
        assert_eq!(read(&[NO_KEY, NO_KEY]), Some(NO_KEY));
        assert_eq!(read(&[key, new_key()]), None);
    }
}
