//! The tape as an engine of its own: a graph of wrapped calls, with no framework in charge.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crossgrad_adapter::{Dtype, Spec, lock};
use crossgrad_tape::{Tape, ValueId};
use pyo3::exceptions::{PyNotImplementedError, PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::call::scope::Scope;
use crate::engine::link::Link;
use crate::engine::numbers;
use crate::engine::value::{Value, secure};
use crate::framework::crossing::export;
use crate::framework::kinds::framework_of;
use crate::framework::streams::Reader;
use crate::py::errors::raise;
use crate::py::objects::Object;
use crate::trace::spans::span;
use crate::tree::fault::Fault;
use crate::tree::flatten::set_tracked;

/// How many graphs are recording, on any thread.
static RECORDING: AtomicUsize = AtomicUsize::new(0);

#[pyclass(module = "crossgrad._core", frozen)]
pub struct Graph {
    /// The public function that it serves.
    #[pyo3(get)]
    pub name: String,
    pub tape: Mutex<Tape<Py<Link>>>,
    recording: AtomicBool,
    outer: Mutex<Option<Scope>>,
}

impl Graph {
    pub fn new(name: String) -> Self {
        Self {
            name,
            tape: Mutex::default(),
            recording: AtomicBool::new(false),
            outer: Mutex::default(),
        }
    }

    pub fn start(&self) -> PyResult<()> {
        Scope::refuse_nesting(&self.name)?;
        if self.recording.swap(true, Relaxed) {
            let message = format!("{} is recording already. Use a new one.", self.name);
            return Err(PyValueError::new_err(message));
        }
        RECORDING.fetch_add(1, Relaxed);
        *lock(&self.outer) = Some(Scope::Recording.set());
        Ok(())
    }

    pub fn stop(&self) {
        if self.recording.swap(false, Relaxed) {
            RECORDING.fetch_sub(1, Relaxed);
        }
        lock(&self.outer).take().map(Scope::set);
    }

    pub fn recording(&self) -> bool {
        self.recording.load(Relaxed)
    }

    pub fn tracks(&self, leaf: &Object<'_>) -> bool {
        let tracked = leaf.cast::<Tracked>();
        tracked.is_ok_and(|tracked| std::ptr::eq(tracked.get().graph.get(), self))
    }

    /// Tracks an array or a Python float. An array with no derivatives gives `None`.
    pub fn watch(
        this: &Bound<'_, Self>,
        leaf: &Object<'_>,
        path: &str,
    ) -> PyResult<Option<Tracked>> {
        let (py, graph) = (this.py(), this.get());
        let label = || graph.label(path);
        let _span = span(py, &graph.name, "", "", "watch");
        let value = match framework_of(leaf)? {
            Some(owner) => {
                let data = export(leaf, Reader::Framework(owner.get()), &label)?;
                if !data.tensor.dtype().is_inexact() {
                    return Ok(None);
                }
                let (data, versioned) = secure(leaf, owner.get(), data, &label)?;
                Value {
                    versioned,
                    caller: Some(owner.clone().unbind()),
                    class: Some(leaf.get_type().unbind()),
                    ..Value::new(data, Some(owner.unbind()))
                }
            }
            None => {
                let spec = Spec::new(&[], Dtype::F64).map_err(|error| raise(&error, &label))?;
                let data = numbers::filled(&spec, [leaf.extract()?, 0.0], &label)?;
                Value { is_weak: true, ..Value::new(data, None) }
            }
        };
        let id = lock(&graph.tape).variable();
        Ok(Some(Tracked::new(this.clone().unbind(), id, value)))
    }

    pub fn any_records() -> bool {
        RECORDING.load(Relaxed) > 0
    }

    pub fn label(&self, path: &str) -> String {
        format!("{}: {path}", self.name)
    }
}

/// A value that crossgrad's tape tracks. Only a wrapped function can take it.
#[pyclass(module = "crossgrad._core", frozen)]
pub struct Tracked {
    pub graph: Py<Graph>,
    pub id: ValueId,
    pub value: Value,
}

impl Drop for Tracked {
    fn drop(&mut self) {
        let unreachable = lock(&self.graph.get().tape).release(self.id);
        drop(unreachable);
    }
}

impl Tracked {
    pub fn new(graph: Py<Graph>, id: ValueId, value: Value) -> Self {
        Self { graph, id, value }
    }

    /// Refuses a value whose tape has stopped recording.
    pub fn check_current(&self) -> Result<(), Fault> {
        let graph = self.graph.get();
        if graph.recording() {
            return Ok(());
        }
        Err(Fault::of::<PyValueError>(format!(
            "was tracked by {}, which has stopped recording. Use it while that records, or pass a \
             plain value, which has_aux=True and Tape.value give",
            graph.name
        )))
    }

    /// The fault in a tree that must hold plain arrays.
    pub fn misplaced(&self) -> Fault {
        if let Err(fault) = self.check_current() {
            return fault;
        }
        Fault::of::<PyTypeError>(
            "is tracked by crossgrad's tape, and would lose its derivative here. Pass it as an \
             argument to a wrapped function, or return it with has_aux=True"
                .into(),
        )
    }
}

pub fn foreign(label: &str) -> PyErr {
    PyNotImplementedError::new_err(format!(
        "{label} is tracked by another tape, and tapes do not nest. Track all the values on one \
         tape. For higher derivatives, use a framework's own transforms on wrapped functions."
    ))
}

pub fn install(py: Python<'_>) {
    let misplaced = |value: &Object<'_>| match value.cast::<Tracked>() {
        Ok(tracked) => tracked.get().misplaced(),
        Err(error) => Fault::Python(error.into()),
    };
    set_tracked(py.get_type::<Tracked>().unbind(), misplaced);
}
