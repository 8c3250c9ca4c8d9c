//! Arrays that the runtime makes itself.

use crossgrad_adapter::cuda::Owner;
use crossgrad_adapter::{Device, Spec, transfer, values};
use pyo3::prelude::*;

use crate::array::outbound::Outbound;
use crate::array::spec::ordinal_of;
use crate::framework::crossing::Delivery;
use crate::framework::handle::Framework;
use crate::framework::streams;
use crate::py::errors::raise;
use crate::py::objects::Object;

impl Framework {
    pub fn zeros<'py>(&self, py: Python<'py>, spec: &Spec, on: Device) -> PyResult<Object<'py>> {
        let label = || format!("A zero derivative of type {spec}");
        let on = if self.profile.cuda.is_some() { on } else { Device::Host };
        let lane = ordinal_of(on).map(|device| streams::current(py, self, device));
        let lane = lane.transpose()?;
        let stream = lane.as_ref().map(|lane| lane.stream);
        let zeros = transfer::zeros(spec, on, stream).map_err(|error| raise(&error, &label))?;
        Outbound::ready_on(zeros, stream)
            .owned_by(stream.map_or(Owner::Unknown, Owner::Likely))
            .deliver(py, Delivery::to(self), &label)
    }

    /// Data that most functions accept.
    pub fn sample<'py>(&self, py: Python<'py>, spec: &Spec, on: Device) -> PyResult<Object<'py>> {
        let label = || format!("An argument of type {spec}");
        let tensor = values::sample(spec).map_err(|error| raise(&error, &label))?;
        Outbound::ready_on(tensor, None).deliver(py, Delivery::to(self).on(Some(on)), &label)
    }
}
