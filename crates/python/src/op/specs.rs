//! The specs of what a derivative returns.

use crossgrad_adapter::Spec;
use crossgrad_tape::{Mode, Step, marked};
use pyo3::prelude::*;

use crate::array::batches::{reshaped, row_specs};

/// The result specs of the operation that `steps` make of a call.
pub fn result_specs(steps: &[Step], specs: &[Spec], call_results: &[Spec]) -> PyResult<Vec<Spec>> {
    match steps.split_last() {
        None => Ok(call_results.to_vec()),
        Some((Step::Derive { mode: Mode::Vjp, inputs, .. }, _)) => {
            Ok(marked(specs, inputs).cloned().collect())
        }
        Some((Step::Derive { inputs, outputs, .. }, inner)) => {
            let results = result_specs(inner, &specs[..inputs.len()], call_results)?;
            Ok(marked(results, outputs).collect())
        }
        Some((Step::Map(mapped), inner)) => {
            let (rows, size) = row_specs(specs.to_vec(), std::slice::from_ref(mapped))?;
            let stacked = |spec: &Spec| reshaped(spec, &[&size, spec.shape()].concat());
            result_specs(inner, &rows, call_results)?.iter().map(stacked).collect()
        }
    }
}

#[cfg(test)]
mod tests {
    use crossgrad_adapter::Dtype;
    use crossgrad_tape::Recipe;

    use super::*;

    fn specs(shapes: &[&[i64]]) -> Vec<Spec> {
        shapes.iter().map(|shape| Spec::new(shape, Dtype::F32).unwrap()).collect()
    }

    #[test]
    fn a_vjp_is_like_its_inputs_and_a_jvp_like_its_outputs() {
        let (outputs, flags) = (specs(&[&[4], &[5]]), [false, true]);
        let of = |mode, seed| {
            let steps = Recipe::call(2).derive(mode, &flags, &flags).steps;
            result_specs(&steps, &specs(&[&[2], &[3], seed]), &outputs).ok()
        };
        assert_eq!(of(Mode::Vjp, &[5]), Some(specs(&[&[3]])));
        assert_eq!(of(Mode::Jvp, &[3]), Some(specs(&[&[5]])));
    }

    #[test]
    fn a_batch_of_seeds_adds_an_axis() {
        let vjp = Recipe::call(1).derive(Mode::Vjp, &[true], &[true]);
        let steps = vjp.batched(&[false, true]).recipe.steps;
        let found = result_specs(&steps, &specs(&[&[2], &[7, 4]]), &specs(&[&[4]])).ok();
        assert_eq!(found, Some(specs(&[&[7, 2]])));
    }
}
