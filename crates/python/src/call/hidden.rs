//! Notices tracked arrays inside objects that do not cross. `_runtime/hidden.py` judges them.

use pyo3::intern;
use pyo3::prelude::*;

use crate::call::body::Body;
use crate::framework::handle::Framework;
use crate::framework::kinds::{Kind, classify};
use crate::framework::linearization::Linearization;
use crate::py::invoke::Invoke;
use crate::py::objects::{Object, helper, present};
use crate::reach::walk::Survey;

/// A recurrence starts from a constant, so one look is too few. Each costs a call per array.
const LOOKS: usize = 16;

fn arrays_of<'a, 'py>(
    survey: &'a Survey<'py>,
    framework: &'a Framework,
) -> impl Iterator<Item = &'a Object<'py>> {
    let is_own = |leaf: &&Object<'_>| matches!(classify(leaf), Ok(Kind::Array(of)) if of.get().is(framework));
    survey.leaves.iter().filter(is_own)
}

fn may_hide_arguments(body: &Bound<'_, Body>, survey: &Survey<'_>) -> bool {
    let call = body.get().call.get();
    call.arguments.statics(body.py()).next().is_some()
        && !call.source.get().is(call.framework())
        && arrays_of(survey, call.source.get()).next().is_some()
}

/// Raises if the body would read an array that the caller tracks, out of an opaque argument.
pub fn refuse_lost(body: &Bound<'_, Body>, survey: &Survey<'_>) -> PyResult<()> {
    if may_hide_arguments(body, survey) {
        helper!(body.py(), "_runtime.hidden", "refuse_lost")?.invoke((body,))?;
    }
    Ok(())
}

/// Warns if the body closes over an array that the caller tracks. Only early calls are looked at.
pub fn warn_of_captured(body: &Bound<'_, Body>, survey: &Survey<'_>) -> PyResult<()> {
    let (py, call) = (body.py(), body.get().call.get());
    let source = call.source.get();
    if source.is(call.framework()) || arrays_of(survey, source).next().is_none() {
        return Ok(());
    }
    let (notes, key) = (body.get().lesson(py)?.notes(py), intern!(py, "looks left"));
    let left = notes.get_item(key)?.map_or(Ok(LOOKS), |left| left.extract())?;
    if left > 0 {
        let warn = helper!(py, "_runtime.captured", "warn_of_tracked")?;
        let arrays: Vec<_> = arrays_of(survey, source).collect();
        let has_warned = warn.invoke((body, arrays))?.is_truthy()?;
        notes.set_item(key, if has_warned { 0 } else { left - 1 })?;
    }
    Ok(())
}

/// Says in a body's error which of the caller's arrays have not crossed.
pub fn explain(body: &Bound<'_, Body>, survey: &Survey<'_>, error: PyErr) -> PyErr {
    let py = body.py();
    if may_hide_arguments(body, survey) {
        let arguments = (body, error.value(py));
        // The error says what went wrong even without the note.
        let _ = helper!(py, "_runtime.hidden", "explain").and_then(|note| note.invoke(arguments));
    }
    error
}

/// The target's arrays in a body's reach and in its result's objects, after a run.
pub struct Left<'py> {
    pub all: Vec<Object<'py>>,
    /// Those that were not there before.
    pub new: Vec<Object<'py>>,
}

impl<'py> Left<'py> {
    /// `None` if the body had nowhere to leave one.
    pub fn by(body: &Bound<'py, Body>, before: &Survey<'py>) -> PyResult<Option<Self>> {
        let (py, call) = (body.py(), body.get().call.get());
        let result = body.get().result_tree(py)?;
        let mut statics = result.get().statics(py).peekable();
        if !before.has_holders && statics.peek().is_none() {
            return Ok(None);
        }
        let after = Survey::of(statics.chain(call.roots(py)))?;
        let mut old: Vec<_> = before.leaves.iter().map(|leaf| leaf.as_ptr()).collect();
        old.sort_unstable();
        let is_new = |array: &&Object<'_>| old.binary_search(&array.as_ptr()).is_err();
        let all: Vec<_> = arrays_of(&after, call.framework()).cloned().collect();
        Ok(Some(Self { new: all.iter().filter(is_new).cloned().collect(), all }))
    }
}

/// Raises if a differentiated run used what an earlier one tracks, and notes what it left itself.
pub fn follow<'py>(
    body: &Bound<'py, Body>,
    run: &Linearization,
    before: &Survey<'py>,
    left: Option<&Left<'py>>,
) -> PyResult<Option<Py<PyAny>>> {
    let (py, call) = (body.py(), body.get().call.get());
    let old: Vec<_> = arrays_of(before, call.framework()).collect();
    if !old.is_empty() && helper!(py, "_runtime.hidden", "STASHED")?.is_truthy()? {
        helper!(py, "_runtime.hidden", "refuse_stashed")?.invoke((body, run.full(py)?, &old))?;
    }
    let Some(Left { new, .. }) = left.filter(|left| !left.new.is_empty()) else {
        return Ok(None);
    };
    let stash =
        helper!(py, "_runtime.hidden", "note_stashed")?.invoke((body, run.full(py)?, new))?;
    Ok(present(stash).map(Bound::unbind))
}
