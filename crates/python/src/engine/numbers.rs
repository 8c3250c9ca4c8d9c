//! The engine's own arithmetic, on 32-bit and 64-bit floats in host memory.

use crossgrad_adapter::{Device, Dtype, Spec, Tensor, host};
use pyo3::prelude::*;

use crate::array::outbound::Outbound;
use crate::py::errors::{Label, raise};

pub fn supports(dtype: Dtype) -> bool {
    matches!(dtype, Dtype::F32 | Dtype::F64 | Dtype::C64 | Dtype::C128)
}

fn part_size(dtype: Dtype) -> usize {
    if dtype.is_64_bit() { 8 } else { 4 }
}

fn decode(part: &[u8]) -> f64 {
    match part.try_into() {
        Ok(wide) => f64::from_ne_bytes(wide),
        Err(_) => f32::from_ne_bytes(std::array::from_fn(|i| part[i])).into(),
    }
}

fn encode(number: f64, part: &mut [u8]) {
    match part.len() {
        8 => part.copy_from_slice(&number.to_ne_bytes()),
        _ => part.copy_from_slice(&(number as f32).to_ne_bytes()),
    }
}

fn made(spec: &Spec, label: Label<'_>, fill: impl FnOnce(&mut [u8])) -> PyResult<Outbound> {
    let tensor = host::filled(spec, fill).map_err(|error| raise(&error, label))?;
    Ok(Outbound::ready_on(tensor, None))
}

/// An array whose elements all have this real and imaginary part.
pub fn filled(spec: &Spec, number: [f64; 2], label: Label<'_>) -> PyResult<Outbound> {
    made(spec, label, |bytes| {
        for element in bytes.chunks_exact_mut(spec.dtype().size()) {
            let parts = element.chunks_exact_mut(part_size(spec.dtype()));
            parts.zip(number).for_each(|(part, number)| encode(number, part));
        }
    })
}

/// The real and imaginary part of a scalar.
pub fn read(py: Python<'_>, scalar: &Outbound, label: Label<'_>) -> PyResult<[f64; 2]> {
    let mut number = [0.0; 2];
    host::for_each_element(&scalar.on_host(py, label)?, |element| {
        let parts = element.chunks_exact(part_size(scalar.tensor.dtype()));
        parts.zip(&mut number).for_each(|(part, number)| *number = decode(part));
    });
    Ok(number)
}

/// A weak scalar or its derivative in another precision. All else has the right dtype already.
pub fn conform(
    py: Python<'_>,
    data: Outbound,
    dtype: Dtype,
    label: Label<'_>,
) -> PyResult<Outbound> {
    if data.tensor.dtype() == dtype {
        return Ok(data);
    }
    let spec = Spec::new(&[], dtype).map_err(|error| raise(&error, label))?;
    filled(&spec, read(py, &data, label)?, label)
}

/// The sum of two tensors of one spec, or `None` if a framework must add them.
pub fn sum(left: &Tensor, right: &Tensor, label: Label<'_>) -> Option<PyResult<Outbound>> {
    let on_host = left.device() == Device::Host && right.device() == Device::Host;
    (on_host && supports(left.dtype())).then(|| {
        made(left.spec(), label, |total| {
            for term in [left, right] {
                match part_size(term.dtype()) {
                    8 => accumulate::<8>(total, term),
                    _ => accumulate::<4>(total, term),
                }
            }
        })
    })
}

fn accumulate<const SIZE: usize>(total: &mut [u8], term: &Tensor) {
    let mut totals = total.as_chunks_mut::<SIZE>().0.iter_mut();
    host::for_each_element(term, |element| {
        for (part, total) in element.as_chunks::<SIZE>().0.iter().zip(&mut totals) {
            encode(decode(total) + decode(part), total);
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn complex_numbers_add_part_by_part_in_either_precision() {
        for dtype in [Dtype::C64, Dtype::C128] {
            let spec = Spec::new(&[3], dtype).unwrap();
            let array = |number| filled(&spec, number, &String::new).ok().unwrap().tensor;
            let total = sum(&array([1.5, -2.0]), &array([0.25, 8.0]), &String::new).unwrap();
            let mut parts = Vec::new();
            host::for_each_element(&total.ok().unwrap().tensor, |element| {
                parts.extend(element.chunks(part_size(dtype)).map(decode));
            });
            assert_eq!(parts, [1.75, 6.0].repeat(3));
        }
    }
}
