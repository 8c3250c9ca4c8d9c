//! The objects of `_runtime/second_runs.py`, by which a run is repeated or undone.

use pyo3::intern;
use pyo3::prelude::*;

use crate::py::invoke::{Invoke, ask, items};
use crate::py::objects::{Object, helper, present};

/// The state from which a run can be repeated.
pub struct Ticket(pub Py<PyAny>);

impl Ticket {
    /// Only a body that `may_draw` needs the global generators saved.
    pub fn new(
        py: Python<'_>,
        roots: Vec<Object<'_>>,
        may_draw: bool,
        is_for_checkpoint: bool,
    ) -> PyResult<Self> {
        let ticket = helper!(py, "_runtime.second_runs", "Ticket")?.call1((
            roots,
            may_draw,
            is_for_checkpoint,
        ))?;
        Ok(Self(ticket.unbind()))
    }

    /// Whether the run has drawn. If not, the ticket lets go of the generators.
    pub fn settle(&self, py: Python<'_>) -> PyResult<bool> {
        ask!(self.0.bind(py), settle())?.is_truthy()
    }

    pub fn note_end(&self, py: Python<'_>) -> PyResult<()> {
        ask!(self.0.bind(py), note_end()).map(drop)
    }

    pub fn refuse_edits<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        roots: Vec<Object<'py>>,
    ) -> PyResult<()> {
        ask!(self.0.bind(py), refuse_edits(name, roots)).map(drop)
    }

    pub fn is_current(&self, py: Python<'_>) -> PyResult<bool> {
        ask!(self.0.bind(py), is_current())?.is_truthy()
    }

    pub fn has_generators(&self, py: Python<'_>) -> PyResult<bool> {
        ask!(self.0.bind(py), has_generators())?.is_truthy()
    }

    pub fn forget_objects(&self, py: Python<'_>) -> PyResult<()> {
        ask!(self.0.bind(py), forget_objects()).map(drop)
    }
}

/// What a traced call's body does besides returning.
pub struct Footprint(pub Py<PyAny>);

impl Footprint {
    pub fn draws(&self, py: Python<'_>) -> PyResult<bool> {
        self.0.bind(py).getattr(intern!(py, "draws"))?.is_truthy()
    }

    pub fn writes(&self, py: Python<'_>) -> PyResult<bool> {
        self.0.bind(py).getattr(intern!(py, "writes"))?.is_truthy()
    }

    pub fn has_effects(&self, py: Python<'_>) -> PyResult<bool> {
        self.0.bind(py).getattr(intern!(py, "has_effects"))?.is_truthy()
    }
}

/// A context manager for a run that leaves no trace.
pub struct Sandbox<'py>(pub Object<'py>);

impl<'py> Sandbox<'py> {
    pub fn new(
        py: Python<'py>,
        ticket: Option<&Py<PyAny>>,
        roots: Vec<Object<'py>>,
        footprint: Option<&Footprint>,
    ) -> PyResult<Self> {
        let arguments = (ticket, roots, footprint.map(|footprint| &footprint.0));
        helper!(py, "_runtime.second_runs", "second_run")?.call1(arguments).map(Self)
    }

    pub fn drew(&self) -> PyResult<bool> {
        ask!(&self.0, drew())?.is_truthy()
    }
}

/// The outputs of `function`, or `None` with all undone if it raises. One that `is_trusted` is
/// expected to work.
pub fn attempt<'py>(
    function: &Object<'py>,
    arrays: &[Object<'py>],
    roots: Vec<Object<'py>>,
    is_trusted: bool,
) -> PyResult<Option<Vec<Object<'py>>>> {
    let attempt = helper!(function.py(), "_runtime.second_runs", "attempt")?;
    present(attempt.invoke((function, arrays, roots, is_trusted))?).as_ref().map(items).transpose()
}
