//! Carries a derivative from one call's framework straight to the next, and sums at a fan-out.

use crossgrad_adapter::Dtype;
use crossgrad_tape::{Mode, Rules};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt};

use crate::array::outbound::Outbound;
use crate::engine::link::Link;
use crate::engine::numbers;
use crate::engine::value::Value;
use crate::framework::crossing::{Delivery, export};
use crate::framework::handle::Framework;
use crate::framework::kinds::framework_of;
use crate::framework::streams::Reader;
use crate::op::pass::{Destination, Pass, check_spec, each, first_order};
use crate::py::errors::Label;
use crate::py::objects::{Object, type_name};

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
    if mode == Mode::Jvp || !dtype.is_complex() {
        return Ok(array);
    }
    owner.arrays.adjoint(array)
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
        link: &Link,
        mode: Mode,
        seeds: Flow<'py>,
        wrt: &[bool],
    ) -> PyResult<Flow<'py>> {
        let (py, node) = (self.0, link.node.get());
        link.check_unedited(py)?;
        let pass = Pass { node, mode: Some(mode), loan: None, destination: Destination::Tape };
        let _span = pass.begin(py);
        let seeds = each(seeds, |i, seed| {
            let dtype = pass.ports().0[i].spec.dtype();
            numbers::conform(py, seed.data, dtype, &|| pass.label(py, true, i))
        })?;
        let holder = node.call().function().framework.bind(py);
        let results = first_order(py, &pass, mode, seeds, wrt)?;
        each(results, |_, data| Ok(Derivative { data, holder: Some(holder.clone()) }))
    }
}

impl<'py> Rules<Py<Link>> for AcrossFrameworks<'py> {
    type Value = Derivative<'py>;
    type Error = PyErr;

    fn vjp(
        &mut self,
        link: &Py<Link>,
        cotangents: Flow<'py>,
        wanted: &[bool],
    ) -> PyResult<Flow<'py>> {
        self.through(link.get(), Mode::Vjp, cotangents, wanted)
    }

    fn jvp(&mut self, link: &Py<Link>, tangents: Flow<'py>) -> PyResult<Flow<'py>> {
        let link = link.get();
        self.through(link, Mode::Jvp, tangents, &link.node.get().active)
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
