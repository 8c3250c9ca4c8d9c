//! Moves one array: out of its framework, through the planner, and into another.

use std::sync::atomic::AtomicBool;

use crossgrad_adapter::cuda::Owner;
use crossgrad_adapter::{CopyPolicy, CopyReason, Device, Plan, Request, plan, transfer};
use pyo3::exceptions::{PyException, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::array::buffer::Buffer;
use crate::array::ingest::ingest;
use crate::array::narrowing::check_fit;
use crate::array::outbound::{Outbound, report_crossing};
use crate::framework::handle::Framework;
use crate::framework::kinds::framework_of;
use crate::framework::streams;
use crate::framework::streams::Reader;
use crate::py::errors::{Label, noted, raise};
use crate::py::objects::{Object, type_name};

/// A copy this large is worth letting other threads run meanwhile.
const LONG_COPY_BYTES: usize = 1 << 20;

/// What a crossing needs of the wrapped function that it serves.
pub trait Callee {
    fn framework(&self) -> &Framework;

    /// Whether a target with hidden streams reads the inputs on its working stream alone, so that
    /// its importer need not order the others.
    fn reads_on_one_stream(&self, py: Python<'_>) -> PyResult<bool>;

    /// Whether 64-bit integers of one of its calls have fitted 32 bits.
    fn has_narrowed(&self) -> &AtomicBool;
}

/// The receiving side of a crossing.
#[derive(Clone, Copy)]
pub struct Delivery<'a> {
    pub receiver: &'a Framework,
    pub policy: CopyPolicy,
    pub device: Option<Device>,
    /// A reason to copy, whatever the receiver.
    pub hazard: Option<CopyReason>,
    callee: Option<&'a dyn Callee>,
    /// Whether only the callee's body, or its derivative, gets the array.
    to_body: bool,
}

impl<'a> Delivery<'a> {
    pub fn to(receiver: &'a Framework) -> Self {
        Self {
            receiver,
            policy: CopyPolicy::WhereNeeded,
            device: None,
            hazard: None,
            callee: None,
            to_body: false,
        }
    }

    pub fn to_body_of(callee: &'a dyn Callee) -> Self {
        Self { to_body: true, ..Self::to(callee.framework()).in_call_of(callee) }
    }

    pub fn in_call_of(self, callee: &'a dyn Callee) -> Self {
        Self { callee: Some(callee), ..self }
    }

    pub fn under(self, policy: CopyPolicy) -> Self {
        Self { policy, ..self }
    }

    pub fn on(self, device: Option<Device>) -> Self {
        Self { device, ..self }
    }

    pub fn despite(self, hazard: Option<CopyReason>) -> Self {
        Self { hazard, ..self }
    }
}

pub fn copy_policy(copy: Option<bool>) -> CopyPolicy {
    match copy {
        None => CopyPolicy::WhereNeeded,
        Some(true) => CopyPolicy::Always,
        Some(false) => CopyPolicy::Never,
    }
}

/// Exports an array of any framework, or any object that describes memory.
pub fn export(array: &Object<'_>, reader: Reader<'_>, label: Label<'_>) -> PyResult<Outbound> {
    let py = array.py();
    let owner = framework_of(array)?;
    let owner = owner.as_ref().map(Bound::get);
    let refusal = |error| refusal(array, error, label);
    let ask = || streams::before_export(array, owner, reader).map_err(refusal);
    let Some(owner) = owner else {
        let (tensor, ready) = ingest(array, ask()?, label)?;
        return Ok(Outbound::ready_on(tensor, ready));
    };
    let adopt = |exported: Object<'_>| match owner.arrays.table {
        Some(table) if !exported.is_instance_of::<PyCapsule>() => {
            table.export(&exported).map_err(refusal)?.map_err(|error| raise(&error, label))
        }
        _ => Ok(ingest(&exported, None, label)?.0),
    };
    let quickly = match owner.arrays.shortcut(py)? {
        Some(quick) => quick.export(array),
        None => owner.arrays.export_quickly(array).and_then(|found| found.map(adopt).transpose()),
    };
    let tensor = match quickly {
        Ok(Some(tensor)) => tensor,
        Err(interrupt) if !interrupt.is_instance_of::<PyException>(py) => return Err(interrupt),
        // The full export mends what made the shortcut fail, or explains it.
        _ => adopt(owner.arrays.export(array, ask()?).map_err(refusal)?)?,
    };
    let cached = owner.profile.caches_scalars && tensor.shape().is_empty();
    Ok(Outbound {
        fragile: cached.then_some(CopyReason::CachedScalar),
        ..streams::after_export(py, owner, tensor, label)?
    })
}

/// Exports an array that only the runtime will read.
pub fn inspect(array: &Object<'_>, name: &str) -> PyResult<Outbound> {
    export(array, Reader::Stream(None), &|| name.into())
}

pub fn inspect_all(arrays: &[Object<'_>], name: &str) -> PyResult<Vec<Outbound>> {
    arrays.iter().map(|array| inspect(array, name)).collect()
}

fn refusal(array: &Object<'_>, error: PyErr, label: Label<'_>) -> PyErr {
    let py = array.py();
    let subject = format!("{} ({}) cannot cross", label(), type_name(array));
    if !error.get_type(py).is(py.get_type::<PyTypeError>()) {
        return noted(py, error, format!("{subject}."));
    }
    PyTypeError::new_err(format!("{subject}: {}", error.value(py)))
}

impl Outbound {
    pub fn deliver<'py>(
        self,
        py: Python<'py>,
        delivery: Delivery<'_>,
        label: Label<'_>,
    ) -> PyResult<Object<'py>> {
        self.fit(py, delivery, label)?.load(py, delivery.receiver, label)
    }

    /// This memory or a copy, in a form and on a stream that the receiver can take.
    pub fn fit(self, py: Python<'_>, delivery: Delivery<'_>, label: Label<'_>) -> PyResult<Self> {
        let on_gpu = delivery.device.unwrap_or(self.tensor.device()) != Device::Host;
        let only_read = match delivery.callee {
            Some(callee) if on_gpu && delivery.to_body => callee.reads_on_one_stream(py)?,
            _ => false,
        };
        let donatable = on_gpu
            && delivery.receiver.arrays.overwrites_donated
            && !only_read
            && delivery.policy == CopyPolicy::WhereNeeded;
        let hazard = delivery.hazard.or(donatable.then_some(CopyReason::Donatable));
        let mut data = self.share_or_copy(py, delivery.despite(hazard), label)?;
        if only_read {
            data.ready = None;
        }
        Ok(data)
    }

    fn share_or_copy(
        mut self,
        py: Python<'_>,
        delivery: Delivery<'_>,
        label: Label<'_>,
    ) -> PyResult<Self> {
        let (tensor, fragile) = (&self.tensor, self.fragile);
        let receiver = delivery.receiver;
        // With copy=False the caller prefers sharing to a copy that is only a precaution.
        let cautious = (receiver.profile.mutable || fragile == Some(CopyReason::Retained))
            && delivery.policy != CopyPolicy::Never;
        let setting = receiver.setting_against(py, tensor.dtype())?;
        let request = Request {
            policy: delivery.policy,
            device: delivery.device,
            hazard: delivery.hazard.or(fragile.filter(|_| cautious)),
            ..receiver.request(setting.as_deref())
        };
        let plan = plan(tensor, &request).map_err(|error| raise(&error, label))?;
        let Plan::Copy { reason, dtype, device } = plan else {
            report_crossing(tensor, &receiver.name, None, label);
            let lane = streams::handover(
                py,
                self.ready,
                &mut self.since,
                receiver,
                tensor.device(),
                label,
            )?;
            self.tensor.set_exclusive(false);
            let shared = Self { fragile: None, ..self };
            return Ok(shared.read_on(lane.as_ref().map(|lane| lane.stream)));
        };
        report_crossing(tensor, &receiver.name, Some(reason), label);
        let lane = streams::handover(py, self.ready, &mut self.since, receiver, device, label)?;
        let stream = lane.as_ref().map(|lane| lane.stream);
        let copy = || transfer::copy(tensor, dtype, device, stream.or(self.ready));
        let long = device == Device::Host && tensor.spec().nbytes() >= LONG_COPY_BYTES;
        let copied = if long { py.detach(copy) } else { copy() };
        let wide = tensor.dtype();
        self.copied(stream);
        let (mut copy, fit) = copied.map_err(|error| raise(&error, label))?;
        copy.set_exclusive(true);
        if dtype != wide {
            check_fit(
                fit,
                delivery.callee.map(Callee::has_narrowed),
                || request.lossy(wide),
                label,
            )?;
        }
        let owner = stream.map_or(Owner::Unknown, Owner::Likely);
        Ok(Self::ready_on(copy, None).owned_by(owner).read_on(stream))
    }

    /// A copy that later writes by `owner` do not reach.
    pub fn secured(self, py: Python<'_>, owner: &Framework, label: Label<'_>) -> PyResult<Self> {
        let reason = self.fragile.unwrap_or(CopyReason::Editable);
        self.fit(py, Delivery::to(owner).despite(Some(reason)), label)
    }

    /// Imports a result of [`Self::fit`].
    pub fn load<'py>(
        self,
        py: Python<'py>,
        receiver: &Framework,
        label: Label<'_>,
    ) -> PyResult<Object<'py>> {
        let buffer = Buffer {
            reader: self.ready,
            since: self.since,
            tensor: streams::before_load(self, receiver, label)?,
        };
        let note = || format!("{} could not be imported by {}.", label(), receiver.name);
        receiver.arrays.load(py, buffer).map_err(|error| noted(py, error, note()))
    }
}
