//! Takes derivatives through the whole tape.

use crossgrad_adapter::{CopyReason, lock};
use crossgrad_tape::{Mode, ValueId};
use pyo3::prelude::*;
use pyo3::types::PyFloat;

use crate::array::aliasing::mark_overlaps;
use crate::engine::graph::{Graph, Tracked, foreign};
use crate::engine::rules::{AcrossFrameworks, Derivative};
use crate::engine::value::Value;
use crate::engine::{numbers, rules};
use crate::framework::crossing::Delivery;
use crate::framework::linearization::Derivatives;
use crate::op::pass::pass_name;
use crate::py::errors::{Label, expect_count};
use crate::py::objects::Object;
use crate::trace::spans::span;

/// A tracked value, and its name in errors.
pub type Named<'py> = (Bound<'py, Tracked>, String);

impl Graph {
    /// The gradients of `inputs` from the cotangents of `outputs`, or the tangents of `outputs`
    /// from those of `inputs`. The `last` sweep frees each call as soon as it has passed it.
    pub fn sweep<'py>(
        &self,
        py: Python<'py>,
        mode: Mode,
        inputs: Vec<Named<'py>>,
        outputs: Vec<Named<'py>>,
        seeds: Derivatives<'py>,
        last: bool,
    ) -> PyResult<Vec<Object<'py>>> {
        let _span = span(py, &self.name, "", "", pass_name(mode));
        let (seeded, wanted) = mode.orient(&inputs, &outputs);
        let (seed_kind, result_kind) = match mode {
            Mode::Vjp => ("cotangent", "gradient"),
            Mode::Jvp => ("tangent", "tangent"),
        };
        expect_count("seeds", seeds.len(), seeded.len())?;
        let take = |(seed, (of, path)): (Option<Object<'py>>, &Named<'py>)| {
            let label = || self.label(&format!("the {seed_kind} of {path}"));
            seed.map(|seed| Derivative::seed(&seed, &of.get().value, mode, &label)).transpose()
        };
        let seeds = seeds.into_iter().zip(seeded).map(take).collect::<PyResult<Vec<_>>>()?;
        let given: Vec<_> = seeds.iter().flatten().map(|seed| seed.data.tensor.span()).collect();

        let (from, to) = (self.ids(&inputs)?, self.ids(&outputs)?);
        let sweep = lock(&self.tape).between(&from, &to).map(|link| link.clone_ref(py));
        if last {
            let swept = std::mem::take(&mut *lock(&self.tape));
            drop(swept);
        }
        let rules = &mut AcrossFrameworks(py);
        let mut results = match mode {
            Mode::Vjp => sweep.reverse(rules, seeds),
            Mode::Jvp => sweep.forward(rules, seeds),
        }?;

        let found = results.iter_mut().flatten().map(|result| &mut result.data);
        mark_overlaps(found, given.into_iter());
        let deliver = |(result, (of, path)): (Option<Derivative<'py>>, &Named<'py>)| {
            let label = || self.label(&format!("the {result_kind} of {path}"));
            deliver(py, result, &of.get().value, mode, &label)
        };
        results.into_iter().zip(wanted).map(deliver).collect()
    }

    fn ids(&self, values: &[Named<'_>]) -> PyResult<Vec<ValueId>> {
        let id = |(value, path): &Named<'_>| match self.tracks(value) {
            true => Ok(value.get().id),
            false => Err(foreign(&self.label(path))),
        };
        values.iter().map(id).collect()
    }
}

/// A derivative of `primal`, in its framework, on its device and in its convention.
fn deliver<'py>(
    py: Python<'py>,
    derivative: Option<Derivative<'py>>,
    primal: &Value,
    mode: Mode,
    label: Label<'_>,
) -> PyResult<Object<'py>> {
    let spec = primal.data.tensor.spec();
    let data = derivative.map(|found| numbers::conform(py, found.data, spec.dtype(), label));
    let data = data.transpose()?;
    let Some(owner) = primal.owner() else {
        let number = data.map_or(Ok([0.0; 2]), |data| numbers::read(py, &data, label))?;
        return Ok(PyFloat::new(py, number[0]).into_any());
    };
    let Some(mut data) = data else {
        return primal.as_given(owner.zeros(py, spec, primal.home)?);
    };
    // An update in place would go wrong on a broadcast gradient, and fail on a read-only one.
    if data.tensor.strides().contains(&0) {
        data.fragile.get_or_insert(CopyReason::Layout);
    } else if data.tensor.is_read_only() {
        data.fragile.get_or_insert(CopyReason::ReadOnly);
    }
    let delivery = Delivery::to(owner).on(Some(primal.home));
    let array = data.deliver(py, delivery, label)?;
    primal.as_given(rules::adjoint(owner, array, mode, spec.dtype())?)
}
