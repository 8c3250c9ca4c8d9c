//! Notices an argument that a body keeps, on which a later write by either side would land.
//!
//! `_runtime/kept.py` gives what the body kept memory of its own. Later calls get a copy.

use std::ops::Range;
use std::sync::Arc;

use crossgrad_adapter::{CopyPolicy, Device};
use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::array::aliasing::overlap;
use crate::call::body::Body;
use crate::call::hidden::Left;
use crate::call::node::Port;
use crate::framework::crossing::inspect;
use crate::framework::loan::{Loan, Receipt};
use crate::py::gate;
use crate::py::invoke::Invoke;
use crate::py::objects::{Object, helper};
use crate::reach::walk::Survey;

pub struct Keeping<'py> {
    plan: Bound<'py, PyDict>,
    /// The arguments that earlier calls kept.
    pub known: Vec<usize>,
    pub receipt: Arc<Receipt>,
    addresses: Vec<usize>,
    /// The memory of each argument, as the body has it.
    spans: Vec<Range<usize>>,
    /// The arguments, for a target that finds its own kept arrays.
    inputs: Option<Vec<Object<'py>>>,
}

impl<'py> Keeping<'py> {
    /// `None` where no write could follow, or where the body has nowhere to keep anything.
    pub fn of(body: &Bound<'py, Body>, loan: Loan<'_>) -> PyResult<Option<Self>> {
        let (py, call) = (body.py(), body.get().call.get());
        let can_write = call.source.get().profile.mutable || call.framework().profile.mutable;
        if !can_write || call.function().policy != CopyPolicy::WhereNeeded {
            return Ok(None);
        }
        let plan = call.function().lessons.plan(py, call.arguments.structure);
        let known: Vec<usize> = match plan.get_item(intern!(py, "kept"))? {
            Some(known) if known.is_none() && call.arguments.statics(py).next().is_none() => {
                return Ok(None);
            }
            Some(known) if !known.is_none() => known.extract()?,
            _ => Vec::new(),
        };
        // Only the guard's own copy would let the body write to what it keeps.
        if call.framework().profile.read_only_views && !known.is_empty() {
            let lesson = body.get().lesson(py)?;
            known.iter().for_each(|&input| lesson.note_write(input));
        }
        let receipt = loan.cloned().unwrap_or_else(|| Receipt::new(false, 0));
        Ok(Some(Self {
            plan,
            known,
            receipt,
            addresses: Vec::new(),
            spans: Vec::new(),
            inputs: None,
        }))
    }

    pub fn note_inputs(
        &mut self,
        body: &Body,
        inputs: &[Object<'py>],
        ports: &[Port],
    ) -> PyResult<()> {
        let has_no_gpu = body.call.get().framework().profile.cuda.is_none();
        let span = |(input, port): (_, &Port)| {
            let is_host_copy = has_no_gpu && port.source_device != Device::Host;
            if is_host_copy { span_of(input) } else { Ok(port.span.clone()) }
        };
        self.spans = inputs.iter().zip(ports).map(span).collect::<PyResult<_>>()?;
        self.addresses = inputs.iter().map(|input| input.as_ptr() as usize).collect();
        self.inputs = body.call.get().framework().target.finds_kept.then(|| inputs.to_vec());
        Ok(())
    }

    /// Whether the target still has some of the arguments' memory.
    pub fn is_suspect(&self, py: Python<'_>) -> bool {
        gate::drain(py);
        Arc::strong_count(&self.receipt.users) > 1
    }

    pub fn settle(
        mut self,
        body: &Bound<'py, Body>,
        before: &Survey<'py>,
        left: Option<&Left<'py>>,
        ports: &[Port],
    ) -> PyResult<()> {
        let (py, call) = (body.py(), body.get().call.get());
        let key = intern!(py, "kept");
        if !self.plan.contains(key)? {
            let is_inert = (!before.has_holders && left.is_none())
                || call.target().is_compiled(body.get().function().bind(py))?;
            self.plan.set_item(key, (!is_inert).then(Vec::<usize>::new))?;
        }
        let Some(left) = left else { return Ok(()) };
        let mut kept: Vec<(usize, Object<'py>)> = match &self.inputs {
            Some(inputs) => call.framework().target.kept(py, &left.all, inputs)?,
            None => self.overlapping(call.framework().profile.mutable, &left.new, ports)?,
        };
        kept.retain(|(input, _)| !self.known.contains(input));
        if kept.is_empty() {
            return Ok(());
        }
        let (inputs, arrays): (Vec<_>, Vec<_>) = kept.into_iter().unzip();
        helper!(py, "_runtime.kept", "unshare")?.invoke((body, arrays))?;
        self.known.extend(inputs);
        self.plan.set_item(key, self.known)
    }

    fn overlapping(
        &self,
        has_views: bool,
        arrays: &[Object<'py>],
        ports: &[Port],
    ) -> PyResult<Vec<(usize, Object<'py>)>> {
        // To export an immutable array from a GPU may make the host wait.
        let is_cheap = has_views || ports.iter().all(|port| port.target_device == Device::Host);
        let mut found = Vec::new();
        for array in arrays {
            if is_cheap || self.addresses.contains(&(array.as_ptr() as usize)) {
                let span = span_of(array)?;
                let inputs = self.spans.iter().enumerate().filter(|(_, own)| overlap(own, &span));
                found.extend(inputs.map(|(input, _)| (input, array.clone())));
            }
        }
        Ok(found)
    }
}

/// Empty for what has no memory to export, as a tracer has not.
fn span_of(array: &Object<'_>) -> PyResult<Range<usize>> {
    match inspect(array, "An array") {
        Ok(data) => Ok(data.tensor.span()),
        Err(error) if error.is_instance_of::<PyException>(array.py()) => Ok(0..0),
        Err(interrupt) => Err(interrupt),
    }
}
