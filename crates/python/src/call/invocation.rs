//! One call of a wrapped function, and what all of its passes share.

use std::sync::{Mutex, OnceLock};
use std::thread;
use std::thread::ThreadId;

use crossgrad_adapter::{CopyPolicy, Spec, lock};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use crate::array::outbound::Outbound;
use crate::call::function::Function;
use crate::call::lull;
use crate::call::route::Outcome;
use crate::call::second_runs::{Footprint, Sandbox, Ticket};
use crate::framework::adoption::{Caller, on_callers_stream};
use crate::framework::crossing::export;
use crate::framework::handle::Framework;
use crate::framework::streams::Reader;
use crate::framework::target::Target;
use crate::py::invoke::ask;
use crate::py::objects::{Object, present, with};
use crate::trace::spans;
use crate::trace::spans::Span;
use crate::tree::structure::Tree;

/// What the first inference found besides the results.
pub struct Traced {
    pub footprint: Footprint,
    /// The values that the call saw, and that the traced program has changed since.
    pub moment: Py<PyAny>,
    pub thread: ThreadId,
    /// Whether its settings were those around its first run too, and so follow each later one.
    pub is_ambient: OnceLock<bool>,
}

#[pyclass(module = "crossgrad._core", frozen)]
pub struct Call {
    pub function: Py<Function>,
    pub source: Py<Framework>,
    pub arguments: Tree,
    settings: Mutex<Option<Py<PyAny>>>,
    result: Mutex<Option<Py<Tree>>>,
    /// Pairs of argument and result specs. With any, the result tree is fixed.
    pub inferred: Mutex<Vec<(Vec<Spec>, Vec<Spec>)>>,
    pub traced: OnceLock<Traced>,
    pub fused: OnceLock<Outcome>,
    /// The caller's arrays, while its framework binds them. Some may be constants of a trace.
    pub given: Mutex<Vec<Py<PyAny>>>,
}

impl Call {
    pub fn new(
        function: &Bound<'_, Function>,
        source: Py<Framework>,
        arguments: Tree,
    ) -> PyResult<Py<Self>> {
        let py = function.py();
        let settings = function.get().target.settings(py)?;
        let call = Self {
            function: function.clone().unbind(),
            source,
            arguments,
            settings: Mutex::new(settings.map(Bound::unbind)),
            result: Mutex::default(),
            inferred: Mutex::default(),
            traced: OnceLock::new(),
            fused: OnceLock::new(),
            given: Mutex::default(),
        };
        Py::new(py, call)
    }

    pub fn function(&self) -> &Function {
        self.function.get()
    }

    pub fn name(&self) -> &str {
        &self.function().name
    }

    pub fn framework(&self) -> &Framework {
        self.function().framework.get()
    }

    pub fn target(&self) -> &Target {
        &self.function().target
    }

    pub fn is_staged(&self) -> bool {
        !lock(&self.inferred).is_empty()
    }

    pub fn result_tree(&self, py: Python<'_>) -> PyResult<Py<Tree>> {
        let tree = lock(&self.result).as_ref().map(|tree| tree.clone_ref(py));
        tree.ok_or_else(|| {
            PyRuntimeError::new_err(format!("{}: the body has not run.", self.name()))
        })
    }

    pub fn input_label(&self, py: Python<'_>, input: usize) -> String {
        format!("{}: {}", self.name(), self.arguments.path(py, "", input))
    }

    pub fn output_label(&self, py: Python<'_>, output: usize) -> String {
        let path = self.result_tree(py).map(|tree| tree.get().path(py, "result", output));
        format!("{}: {}", self.name(), path.as_deref().unwrap_or("result"))
    }

    pub fn span(&self, py: Python<'_>, pass: &'static str) -> Span {
        let (source, target) = (&self.source.get().name, &self.framework().name);
        let route = self.function().route.taken(self.fused.get());
        spans::routed_span(py, [self.name(), source, target], pass, Some(route))
    }

    /// Says that an input's shards were brought together, so that the body could see `bytes` of it.
    pub fn report_gather(&self, py: Python<'_>, input: usize, bytes: usize) {
        let copied = match self.function().sharding {
            Some(_) => "it is gathered along an axis that sharding= does not split",
            None => "it is gathered on one device, for want of a rule in sharding=",
        };
        tracing::debug!(target: "crossgrad", leaf = self.input_label(py, input), bytes, copied, "gather");
    }

    /// Says that the source copies an input before the call, or raises if `copy=False` forbids it.
    pub fn report_copy(
        &self,
        py: Python<'_>,
        input: usize,
        bytes: usize,
        copied: &str,
    ) -> PyResult<()> {
        let leaf = self.input_label(py, input);
        if self.function().policy == CopyPolicy::Never {
            let message = format!("{leaf} must be copied, because {copied}. Drop copy=False.");
            return Err(PyValueError::new_err(message));
        }
        tracing::debug!(target: "crossgrad", leaf, bytes, copied, "guard");
        Ok(())
    }

    /// For the tracing and checking that come before the route is known.
    pub fn tracing_span(&self, py: Python<'_>) -> Span {
        spans::span(py, self.name(), &self.source.get().name, &self.framework().name, "trace")
    }

    /// Where the objects that the body can reach begin.
    pub fn roots<'py>(&self, py: Python<'py>) -> impl Iterator<Item = Object<'py>> {
        self.arguments.statics(py).chain([self.function().function.bind(py).clone()])
    }

    pub fn footprint(&self) -> Option<&Footprint> {
        self.traced.get().map(|traced| &traced.footprint)
    }

    pub fn ticket(
        &self,
        py: Python<'_>,
        may_draw: bool,
        is_for_checkpoint: bool,
    ) -> PyResult<Ticket> {
        Ticket::new(py, self.roots(py).collect(), may_draw, is_for_checkpoint)
    }

    pub fn second_run<'py>(
        &self,
        py: Python<'py>,
        ticket: Option<&Py<PyAny>>,
    ) -> PyResult<Sandbox<'py>> {
        Sandbox::new(py, ticket, self.roots(py).collect(), self.footprint())
    }

    /// Runs `block`, in which the source binds `arrays` and may ask for the results' shapes.
    pub fn binding<T>(&self, arrays: &[Object<'_>], block: impl FnOnce() -> T) -> T {
        *lock(&self.given) = arrays.iter().map(|array| array.clone().unbind()).collect();
        let outcome = block();
        let given = std::mem::take(&mut *lock(&self.given));
        drop(given);
        outcome
    }

    pub fn settings(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        lock(&self.settings).as_ref().map(|settings| settings.clone_ref(py))
    }

    /// Runs `block`, a run of the body, as an eager call at this point of the program would be.
    pub fn in_settings<T>(
        &self,
        py: Python<'_>,
        block: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<T> {
        if let Some(traced) = self.traced.get()
            && traced.is_ambient.get() != Some(&false)
            && traced.thread == thread::current().id()
        {
            self.follow_ambient(py, traced)?;
        }
        self.as_traced(py, true, block)
    }

    fn follow_ambient(&self, py: Python<'_>, traced: &Traced) -> PyResult<()> {
        if traced.is_ambient.get().is_some() {
            let now = self.target().settings(py)?.map(Bound::unbind);
            let earlier = std::mem::replace(&mut *lock(&self.settings), now);
            drop(earlier);
        } else {
            let around = self.target().ambient_settings(py)?;
            let is_ambient = around.map_or(Ok(false), |around| around.eq(self.settings(py)))?;
            traced.is_ambient.get_or_init(|| is_ambient);
        }
        Ok(())
    }

    /// Runs `block` under the target's settings and the values that the call saw.
    pub fn as_traced<T>(
        &self,
        py: Python<'_>,
        is_run: bool,
        block: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<T> {
        let lapsed = self.lapsed_settings(py)?;
        let run = || match &lapsed {
            Some(saved) => with(&self.target().under(saved)?, block),
            None => block(),
        };
        let values = match self.traced.get().map(|traced| traced.moment.bind(py)) {
            Some(moment) if !lull::lasts(moment, is_run, lapsed.is_none())? => {
                present(ask!(moment, scope(is_run))?)
            }
            _ => None,
        };
        match values {
            Some(values) => with(&values, run),
            None => run(),
        }
    }

    /// The target's settings that the call saw, unless the thread has them now.
    fn lapsed_settings<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        let Some(saved) = self.settings(py).map(|saved| saved.into_bound(py)) else {
            return Ok(None);
        };
        Ok(match self.target().settings(py)? {
            Some(now) if now.is(&saved) || !now.ne(&saved)? => None,
            _ => Some(saved),
        })
    }

    /// Runs a derivative pass's `block` under the call's settings, ordered against `caller`.
    pub fn in_pass<T>(
        &self,
        py: Python<'_>,
        caller: Option<Caller>,
        block: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<T> {
        on_callers_stream(py, self.framework(), self.name(), caller, || {
            self.as_traced(py, false, block)
        })
    }

    pub fn export_inputs(&self, py: Python<'_>, arrays: &[Object<'_>]) -> PyResult<Vec<Outbound>> {
        let reader = Reader::Framework(self.framework());
        let export = |(i, array)| export(array, reader, &|| self.input_label(py, i));
        arrays.iter().enumerate().map(export).collect()
    }

    pub fn build_arguments<'py>(
        &self,
        py: Python<'py>,
        arrays: Vec<Object<'py>>,
    ) -> PyResult<(Bound<'py, PyTuple>, Bound<'py, PyDict>)> {
        self.arguments.build_call(py, arrays)
    }

    pub fn build_result<'py>(
        &self,
        py: Python<'py>,
        arrays: Vec<Object<'py>>,
    ) -> PyResult<Object<'py>> {
        self.result_tree(py)?.get().build(py, arrays)
    }

    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.function)?;
        visit.call(&*lock(&self.settings))?;
        visit.call(self.traced.get().map(|traced| &traced.moment))?;
        visit.call(&*lock(&self.result))?;
        self.arguments.traverse(visit)
    }

    pub fn staged_tree(&self, py: Python<'_>) -> PyResult<Option<Py<Tree>>> {
        self.is_staged().then(|| self.result_tree(py)).transpose()
    }

    pub fn set_result(&self, tree: Py<Tree>) {
        let replaced = lock(&self.result).replace(tree);
        drop(replaced);
    }
}
