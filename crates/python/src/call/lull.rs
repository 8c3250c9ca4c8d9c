//! Tells, without running Python code, that a traced call's `Moment` has nothing to do for a pass.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyIterator;

use crate::py::objects::{Object, present};
use crate::reach::snapshot::Snapshot;

/// `Lull` in `_runtime/late.py`.
type Lull<'py> = (Object<'py>, Option<Bound<'py, Snapshot>>, Bound<'py, PyIterator>);

/// Counts the run, if it is one. `has_own_settings` says that the thread has those of the call.
pub fn lasts(moment: &Object<'_>, is_run: bool, has_own_settings: bool) -> PyResult<bool> {
    let py = moment.py();
    let Some(lull) = present(moment.getattr(intern!(py, "lull"))?) else { return Ok(false) };
    if !is_run {
        return Ok(true);
    }
    let (busy, flags, mut runs): Lull<'_> = lull.extract()?;
    let changes = flags.map(|flags| flags.get().list(py, false)).transpose()?.unwrap_or_default();
    Ok(has_own_settings && changes.is_empty() && !busy.is_truthy()? && runs.next().is_some())
}
