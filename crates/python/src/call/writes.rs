//! Keeps a body that writes to its arguments away from the caller's memory.
//!
//! The first call with a signature gets copies, and shows which arguments the body writes to.
//! Later calls get copies of those alone, and a write to any other is an error. It shows in the
//! array's version, or else against a spare copy, from which it is undone.

use std::sync::Arc;

use crossgrad_adapter::{CopyPolicy, CopyReason, Device, Error, Spare, lock};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::array::outbound::Outbound;
use crate::call::body::Body;
use crate::call::invocation::Call;
use crate::framework::crossing::inspect;
use crate::py::errors::{noted, raise};
use crate::py::invoke::Invoke;
use crate::py::objects::{Object, helper};

const REMEDY: &str = "Pass copy=True to wrap, or copy the argument in the body.";

/// One argument as the body gets it.
struct Watch<'py> {
    given: Object<'py>,
    is_copy: bool,
    version: Object<'py>,
    /// On a first call, an array with the contents that `given` had.
    before: Option<Object<'py>>,
}

/// Spare copies of one run's inputs.
pub struct Spares(Vec<(usize, Spare)>);

impl Spares {
    pub fn take(body: &Bound<'_, Body>, inputs: &[Outbound]) -> PyResult<Self> {
        let (py, call) = (body.py(), body.get().call.get());
        let policy = call.function().policy;
        if !call.framework().profile.mutable || policy == CopyPolicy::Always {
            return Ok(Self(Vec::new()));
        }
        let on_gpu = inputs.iter().any(|input| input.tensor.device() != Device::Host);
        let lesson = body.get().lesson(py)?;
        let mut may_hide = *lock(&lesson.hides_writes);
        if may_hide.is_none() && (on_gpu || !inputs.iter().all(|x| Spare::is_small(&x.tensor))) {
            let ask = helper!(py, "_runtime.writes", "may_hide_writes")?;
            may_hide = Some(ask.invoke((body,))?.is_truthy()?);
            *lock(&lesson.hides_writes) = may_hide;
        }
        let may_hide = may_hide == Some(true);
        *lock(&body.get().exposure.is_blind) = may_hide && on_gpu && policy != CopyPolicy::Never;
        let spare = |(i, input): (usize, &Outbound)| Some((i, Spare::of(&input.tensor, may_hide)?));
        Ok(Self(inputs.iter().enumerate().filter_map(spare).collect()))
    }

    /// Undoes what the body wrote to an argument that it was not known to write to, and raises.
    pub fn check<T>(self, body: &Bound<'_, Body>, outcome: PyResult<T>) -> PyResult<T> {
        let (py, call) = (body.py(), body.get().call.get());
        let lessons = std::mem::take(&mut *lock(&body.get().exposure.lessons));
        let mut trespass = None;
        for (i, spare) in self.0.iter().filter(|_| !lessons.is_empty()) {
            if spare.differs() {
                let is_restored = spare.restore();
                trespass.get_or_insert((*i, is_restored));
                lessons.iter().for_each(|lesson| lesson.note_write(*i));
            }
        }
        let Some((i, is_restored)) = trespass else {
            return outcome;
        };
        let state = if is_restored { "is as it was" } else { "has changed" };
        let error = outcome.err().unwrap_or_else(|| trespassed(py, call, i));
        Err(noted(py, error, format!("{}: the caller's array {state}.", call.input_label(py, i))))
    }
}

fn trespassed(py: Python<'_>, call: &Call, input: usize) -> PyErr {
    let label = || call.input_label(py, input);
    if call.function().policy == CopyPolicy::Never {
        return raise(&Error::CopyForbidden(CopyReason::Written), &label);
    }
    PyRuntimeError::new_err(format!(
        "{} was written to by the body, which earlier calls did not do, while its memory was \
         shared with the caller. {REMEDY}",
        label()
    ))
}

pub fn guarded<'py>(
    py: Python<'py>,
    body: &Body,
    arrays: Vec<Object<'py>>,
    run: impl FnOnce(Vec<Object<'py>>) -> PyResult<Vec<Object<'py>>>,
) -> PyResult<Vec<Object<'py>>> {
    let call = body.call.get();
    let (target, policy) = (call.target(), call.function().policy);
    let clone = |i: usize, array: &Object<'py>, reason: CopyReason| {
        tracing::debug!(
            target: "crossgrad",
            leaf = call.input_label(py, i),
            bytes = size_in_bytes(array),
            copied = %reason,
            "guard"
        );
        target.copy(array)
    };
    if policy == CopyPolicy::Always || *lock(&body.exposure.is_blind) {
        let is_asked = policy == CopyPolicy::Always;
        let reason = if is_asked { CopyReason::Requested } else { CopyReason::Written };
        let copies = arrays.iter().enumerate().map(|(i, array)| clone(i, array, reason));
        return run(copies.collect::<PyResult<_>>()?);
    }
    let lesson = body.lesson(py)?;
    let known = lock(&lesson.writes).clone().filter(|writes| writes.len() == arrays.len());
    let watch = |(i, array): (usize, Object<'py>)| {
        let (given, is_copy, before) = match (known.as_ref().map(|writes| writes[i]), policy) {
            (Some(false), _) => (target.protect(&array)?, false, None),
            (_, CopyPolicy::Never) if call.framework().profile.read_only_views => {
                (target.protect(&array)?, false, None)
            }
            // The body gets the caller's memory, and a spare copy undoes what it writes.
            (_, CopyPolicy::Never) => {
                (target.protect(&array)?, false, Some(clone(i, &array, CopyReason::FirstCall)?))
            }
            (Some(true), _) => (clone(i, &array, CopyReason::Written)?, true, None),
            (None, _) => (clone(i, &array, CopyReason::FirstCall)?, true, Some(array)),
        };
        Ok(Watch { version: target.version(&given)?, given, is_copy, before })
    };
    let watches = arrays.into_iter().enumerate().map(watch).collect::<PyResult<Vec<_>>>()?;
    if watches.iter().any(|watch| !watch.is_copy) {
        lock(&body.exposure.lessons).push(Arc::clone(lesson));
    }

    let outcome = run(watches.iter().map(|watch| watch.given.clone()).collect());

    let mut writes = Vec::with_capacity(watches.len());
    let mut trespass = None;
    for (i, watch) in watches.iter().enumerate() {
        let differs = |before| target.differs(&watch.given, before);
        let wrote = target.version(&watch.given)?.ne(&watch.version)?
            || watch.before.as_ref().map_or(Ok(watch.is_copy), differs)?;
        if wrote && !watch.is_copy {
            trespass.get_or_insert(i);
            if let Some(before) = &watch.before {
                target.restore(&watch.given, before)?;
            }
        }
        writes.push(wrote);
    }
    let refused = match &outcome {
        Err(error) if watches.iter().any(|watch| !watch.is_copy) => {
            target.refused_write(py, error)?
        }
        _ => false,
    };
    if refused {
        writes.fill(true);
    }
    if refused || trespass.is_some() || (known.is_none() && outcome.is_ok()) {
        *lock(&lesson.writes) = Some(writes.into());
    }
    match (outcome, trespass) {
        (Err(error), _) if refused => {
            let note = format!("{}: the body writes to a shared argument. {REMEDY}", call.name());
            Err(noted(py, error, note))
        }
        (Ok(_), Some(i)) => Err(trespassed(py, call, i)),
        (outcome, _) => outcome,
    }
}

fn size_in_bytes(array: &Object<'_>) -> Option<usize> {
    let stated = array.getattr("nbytes").and_then(|size| size.extract());
    stated.or_else(|_| inspect(array, "An argument").map(|data| data.tensor.spec().nbytes())).ok()
}
