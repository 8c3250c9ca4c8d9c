//! Carries a derivative from one stage's framework straight to the next, and sums at a fan-out.

use crossgrad_adapter::{CopyReason, Dtype};
use crossgrad_tape::{Mode, Rules};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt};

use super::numbers;
use super::stage::Stage;
use super::tracked::{Value, snapshot};
use crate::aliasing::mark_overlaps;
use crate::crossing::{Delivery, Outbound, export};
use crate::framework::{Framework, framework_of};
use crate::node::{check_spec, export_derivative, pass_name};
use crate::streams::{Caller, Reader};
use crate::support::{Label, Object, type_name};

/// A tangent, or a cotangent in the runtime's convention.
#[derive(Clone)]
pub struct Derivative<'py> {
    pub data: Outbound,
    /// A framework that has its dtype. Only the runtime's own numbers have none.
    holder: Option<Bound<'py, Framework>>,
}

type Flow<'py> = Vec<Option<Derivative<'py>>>;

/// Converts a cotangent between a framework's convention and the runtime's.
pub fn adjoint<'py>(
    owner: &Framework,
    array: Object<'py>,
    mode: Mode,
    dtype: Dtype,
) -> PyResult<Object<'py>> {
    let py = array.py();
    if mode == Mode::Jvp || !dtype.is_complex() {
        return Ok(array);
    }
    owner.arrays.bind(py).call_method1(intern!(py, "adjoint"), (array,))
}

impl<'py> Derivative<'py> {
    /// The caller's tangent or cotangent for `primal`: any framework's array, or a Python number.
    pub fn seed(
        seed: &Object<'py>,
        primal: &Value,
        mode: Mode,
        label: Label<'_>,
    ) -> PyResult<Self> {
        let (py, spec) = (seed.py(), primal.data.tensor.spec());
        let Some(holder) = framework_of(seed)? else {
            return Self::of_number(seed, primal, mode, label);
        };
        let seed = adjoint(holder.get(), seed.clone(), mode, spec.dtype())?;
        let mut data = export(&seed, Reader::Framework(holder.get()), label)?;
        if primal.is_weak && data.tensor.shape().is_empty() && data.tensor.dtype() == Dtype::F32 {
            data = numbers::conform(py, data, spec.dtype(), label)?;
        }
        check_spec(&data, spec, label)?;
        Ok(Self { data, holder: Some(holder) })
    }

    fn of_number(
        number: &Object<'py>,
        primal: &Value,
        mode: Mode,
        label: Label<'_>,
    ) -> PyResult<Self> {
        let (py, spec) = (number.py(), primal.data.tensor.spec());
        if !number.is_instance_of::<PyFloat>() && !number.is_instance_of::<PyInt>() {
            return Err(PyTypeError::new_err(format!(
                "{} is of type {}. Pass an array with no derivative of its own, or None for zero.",
                label(),
                type_name(number)
            )));
        }
        if spec.elements() != 1 {
            return Err(PyValueError::new_err(format!(
                "{} is a number, but must be {spec} like its primal. Pass an array.",
                label()
            )));
        }
        match primal.owner() {
            Some(owner) if !numbers::supports(spec.dtype()) => {
                let array = owner.zeros(py, spec, primal.home)?.add(number)?;
                Self::seed(&array, primal, mode, label)
            }
            _ => Ok(Self {
                data: numbers::filled(spec, [number.extract()?, 0.0], label)?,
                holder: None,
            }),
        }
    }
}

pub struct AcrossFrameworks<'py>(pub Python<'py>);

impl<'py> AcrossFrameworks<'py> {
    fn through(
        &self,
        stage: &Stage,
        mode: Mode,
        seeds: Flow<'py>,
        wrt: &[bool],
    ) -> PyResult<Flow<'py>> {
        let (py, node) = (self.0, stage.node.get());
        let (call, target) = (node.call(), node.call().function().framework.bind(py));
        stage.check_unedited(py)?;
        // Each stage's memory returns before the next one needs its own.
        crate::gate::drain(py);
        let _pass = call.span(pass_name(mode));
        let (seed_slots, result_slots) = mode.orient(&node.inputs, &node.outputs);
        let caller = Caller::of(seeds.iter().flatten().map(|seed| &seed.data));
        // A result may be a view of a seed that others use.
        let shared = seeds.iter().flatten().filter(|seed| seed.data.fragile.is_some());
        let shared: Vec<_> = shared.map(|seed| seed.data.tensor.span()).collect();
        let mut results = call.in_pass(py, caller, || {
            let cross = |(i, seed): (usize, Option<Derivative<'py>>)| {
                let Some(seed) = seed else { return Ok(None) };
                let (slot, label) = (&seed_slots[i], || node.label(py, mode, true, i));
                let delivery = Delivery::to_body_of(call.function()).on(Some(slot.target_device));
                let data = numbers::conform(py, seed.data, slot.spec.dtype(), &label)?;
                data.deliver(py, delivery, &label).map(Some)
            };
            let seeds = seeds.into_iter().enumerate().map(cross).collect::<PyResult<_>>()?;
            let take = |(i, result): (usize, Option<Object<'py>>)| {
                let Some(result) = result else {
                    return Ok(None);
                };
                let (reader, label) =
                    (Reader::Framework(target.get()), || node.label(py, mode, false, i));
                let mut data = export_derivative(&result, &result_slots[i].spec, reader, &label)?;
                // The same rule may run again, into the same buffer, before this is read.
                if data.fragile == Some(CopyReason::Retained) {
                    data = snapshot(py, data, target.get(), &label)?;
                }
                Ok(Some(Derivative { data, holder: Some(target.clone()) }))
            };
            let results = node.sweep(py, mode, seeds, wrt)?;
            results.into_iter().enumerate().map(take).collect::<PyResult<Flow<'py>>>()
        })?;
        let primals = node.inputs.iter().chain(&node.outputs).map(|slot| slot.span.clone());
        mark_overlaps(
            results.iter_mut().flatten().map(|result| &mut result.data),
            primals.chain(shared),
        );
        Ok(results)
    }
}

impl<'py> Rules<Py<Stage>> for AcrossFrameworks<'py> {
    type Value = Derivative<'py>;
    type Error = PyErr;

    fn vjp(
        &mut self,
        stage: &Py<Stage>,
        cotangents: Flow<'py>,
        wanted: &[bool],
    ) -> PyResult<Flow<'py>> {
        self.through(stage.get(), Mode::Vjp, cotangents, wanted)
    }

    fn jvp(&mut self, stage: &Py<Stage>, tangents: Flow<'py>) -> PyResult<Flow<'py>> {
        let stage = stage.get();
        self.through(stage, Mode::Jvp, tangents, &stage.node.get().active)
    }

    fn add(&mut self, left: Derivative<'py>, right: Derivative<'py>) -> PyResult<Derivative<'py>> {
        let (py, label) = (self.0, || "crossgrad: a sum of derivatives".to_string());
        let holder = left.holder.or(right.holder);
        let (left, right) = (left.data, right.data);
        let right = numbers::conform(py, right, left.tensor.dtype(), &label)?;
        if let Some(total) = numbers::sum(&left.tensor, &right.tensor, &label) {
            return Ok(Derivative { data: total?, holder });
        }
        let framework = holder.as_ref().expect("the runtime adds its own numbers").get();
        let delivery = Delivery::to(framework).on(Some(left.tensor.device()));
        let total =
            left.deliver(py, delivery, &label)?.add(right.deliver(py, delivery, &label)?)?;
        let data = export(&total, Reader::Framework(framework), &label)?;
        Ok(Derivative { data, holder })
    }
}
