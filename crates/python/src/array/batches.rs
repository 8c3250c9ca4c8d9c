//! The specs of a batch, and of its rows.

use crossgrad_adapter::Spec;
use crossgrad_tape::{Mask, marked};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::py::errors::raise;

/// The specs of one row of nested batches, and the batches' sizes, outermost first.
pub fn row_specs(mut specs: Vec<Spec>, levels: &[Mask]) -> PyResult<(Vec<Spec>, Vec<i64>)> {
    let mut sizes = Vec::new();
    for mapped in levels {
        let mut size = None;
        for spec in marked(&mut specs, mapped) {
            match spec.shape().split_first() {
                Some((&rows, row)) if *size.get_or_insert(rows) == rows => {
                    *spec = reshaped(spec, row)?;
                }
                _ => {
                    return Err(PyValueError::new_err("crossgrad: a batch's sizes disagree."));
                }
            }
        }
        sizes.extend(size);
    }
    Ok((specs, sizes))
}

pub fn reshaped(spec: &Spec, shape: &[i64]) -> PyResult<Spec> {
    Spec::new(shape, spec.dtype()).map_err(|error| raise(&error, &|| "A batch".into()))
}

#[cfg(test)]
mod tests {
    use crossgrad_adapter::Dtype;

    use super::*;

    fn specs(shapes: &[&[i64]]) -> Vec<Spec> {
        shapes.iter().map(|shape| Spec::new(shape, Dtype::F32).unwrap()).collect()
    }

    #[test]
    fn each_batch_takes_one_axis_from_the_inputs_that_it_maps() {
        let levels = [vec![true, false, true], vec![true, true, false]];
        let found = row_specs(specs(&[&[2, 3, 5], &[3], &[2, 7]]), &levels).ok();
        assert_eq!(found, Some((specs(&[&[5], &[], &[7]]), vec![2, 3])));
    }

    #[test]
    fn unequal_sizes_and_scalars_are_refused() {
        assert!(row_specs(specs(&[&[2], &[3]]), &[vec![true, true]]).is_err());
        assert!(row_specs(specs(&[&[]]), &[vec![true]]).is_err());
    }
}
