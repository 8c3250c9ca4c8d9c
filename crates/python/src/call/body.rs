//! The user's function with flat inputs and outputs, as a target runs it.

use crate::reach::walk::Survey;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crossgrad_adapter::{CopyPolicy, lock};
use crossgrad_tape::Mask;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use crate::call::invocation::Call;
use crate::call::lessons::{Lesson, Signature};
use crate::framework::crossing::{Delivery, export};
use crate::framework::kinds::framework_of;
use crate::framework::streams::Reader;
use crate::py::objects::{Object, has_other_references, type_name};
use crate::tree::flatten::Take;
use crate::tree::hashing::mix;
use crate::tree::structure::Tree;

/// What the guard of one run, and of its rows, has let the body see of the caller's memory.
#[derive(Default)]
pub struct Exposure {
    /// The lessons under which some arguments were not copied.
    pub lessons: Mutex<Vec<Arc<Lesson>>>,
    /// Whether no argument may be shared, since a write could be neither seen nor ruled out.
    pub is_blind: Mutex<bool>,
    /// Whether the user's function was entered at all. A compiled target may have no need to.
    pub was_entered: AtomicBool,
}

#[pyclass(module = "crossgrad._core", frozen)]
pub struct Body {
    pub call: Py<Call>,
    pub levels: Vec<Mask>,
    /// Of the arguments alone.
    given: Signature,
    /// The whole signature and its lesson. The walk that they need is put off until one is used.
    surveyed: OnceLock<(Signature, Arc<Lesson>)>,
    pub exposure: Arc<Exposure>,
    /// The tree that the result must have, once it is declared or compiled in.
    expected: Option<Py<Tree>>,
    /// A trial's arguments are its own, and it teaches nothing about what the body writes.
    pub is_trial: bool,
    /// A function that the target runs in place of the user's, and the body to report back to.
    substitute: Option<(Py<PyAny>, Py<Body>)>,
    result: Mutex<Option<Py<Tree>>>,
    /// The addresses of the last run's outputs that something else refers to as well.
    held: Mutex<Vec<usize>>,
}

impl Body {
    pub fn new(
        call: Py<Call>,
        levels: Vec<Mask>,
        given: Signature,
        expected: Option<Py<Tree>>,
    ) -> Self {
        Self {
            given,
            surveyed: OnceLock::new(),
            exposure: Arc::default(),
            call,
            levels,
            expected,
            is_trial: false,
            substitute: None,
            result: Mutex::default(),
            held: Mutex::default(),
        }
    }

    pub fn trial(call: Py<Call>, given: Signature, expected: Option<Py<Tree>>) -> Self {
        Self { is_trial: true, ..Self::new(call, Vec::new(), given, expected) }
    }

    /// Walks what the body can reach now, which settles its signature.
    pub fn survey<'py>(&self, py: Python<'py>) -> PyResult<Survey<'py>> {
        let survey = Survey::of(self.call.get().roots(py))?;
        self.settle(self.given.with_reach(&survey));
        Ok(survey)
    }

    fn settle(&self, signature: Signature) {
        drop(self.surveyed.set((signature, self.call.get().function().lessons.of(signature))));
    }

    fn surveyed(&self, py: Python<'_>) -> PyResult<&(Signature, Arc<Lesson>)> {
        match self.surveyed.get() {
            Some(surveyed) => Ok(surveyed),
            None => self.survey(py).and_then(|_| self.surveyed(py)),
        }
    }

    pub fn signature(&self, py: Python<'_>) -> PyResult<Signature> {
        Ok(self.surveyed(py)?.0)
    }

    pub fn lesson(&self, py: Python<'_>) -> PyResult<&Arc<Lesson>> {
        Ok(&self.surveyed(py)?.1)
    }

    /// The same call, inside its `skipped` outermost batches.
    pub fn inner(&self, py: Python<'_>, skipped: usize) -> Self {
        let expected = self.expected.as_ref().map(|tree| tree.clone_ref(py));
        let levels = self.levels[skipped..].to_vec();
        let substitute = self.substitute.as_ref();
        let batched =
            |outer| self.levels[..skipped].iter().fold(outer, |s: Signature, m| s.in_batch(m));
        let inner = Self {
            exposure: Arc::clone(&self.exposure),
            substitute: substitute
                .map(|(function, body)| (function.clone_ref(py), body.clone_ref(py))),
            ..Self::new(self.call.clone_ref(py), levels, batched(self.given), expected)
        };
        self.surveyed.get().inspect(|(signature, _)| inner.settle(batched(*signature)));
        inner
    }

    pub fn result_tree(&self, py: Python<'_>) -> PyResult<Py<Tree>> {
        self.result(py).ok_or_else(|| {
            let name = self.call.get().name();
            PyRuntimeError::new_err(format!("{name}: the target's adapter did not run the body."))
        })
    }

    pub fn is_held(&self, output: &Object<'_>) -> bool {
        lock(&self.held).binary_search(&(output.as_ptr() as usize)).is_ok()
    }

    pub fn invoke<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
    ) -> PyResult<Vec<Object<'py>>> {
        let (py, call) = (args.py(), self.call.get());
        let framework = call.framework();
        self.exposure.was_entered.store(true, Relaxed);
        let value = self.function().bind(py).call(args, Some(kwargs).filter(|k| !k.is_empty()))?;
        let (tree, mut outputs) = self.flatten_result(value)?;
        for (i, output) in outputs.iter_mut().enumerate() {
            // A NumPy constant, which this target takes for an array of its own.
            if framework_of(output)?.is_some_and(|owner| !owner.get().is(framework)) {
                let label = || format!("{}: {}", call.name(), tree.get().path(py, "result", i));
                let delivery = Delivery::to(framework).under(CopyPolicy::Always);
                *output = export(output, Reader::Framework(framework), &label)?
                    .deliver(py, delivery, &label)?;
            }
        }
        let held = outputs.iter().filter(|output| has_other_references(output));
        let mut held: Vec<_> = held.map(|output| output.as_ptr() as usize).collect();
        held.sort_unstable();
        *lock(&self.held) = held;
        if let Some((_, original)) = &self.substitute {
            original.get().set_result(Some(tree.clone_ref(py)));
        }
        self.set_result(Some(tree));
        Ok(outputs)
    }

    pub fn function(&self) -> &Py<PyAny> {
        match &self.substitute {
            Some((function, _)) => function,
            None => &self.call.get().function().function,
        }
    }

    pub fn result(&self, py: Python<'_>) -> Option<Py<Tree>> {
        lock(&self.result).as_ref().map(|tree| tree.clone_ref(py))
    }

    pub fn set_result(&self, tree: Option<Py<Tree>>) {
        let replaced = std::mem::replace(&mut *lock(&self.result), tree);
        drop(replaced);
    }

    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.call)?;
        visit.call(&self.expected)?;
        if let Some((function, original)) = &self.substitute {
            visit.call(function)?;
            visit.call(original)?;
        }
        visit.call(&*lock(&self.result))
    }

    /// This call with an equivalent function, whose runs set this body's result too.
    pub fn with_function(this: &Bound<'_, Self>, function: Py<PyAny>) -> Self {
        Self {
            substitute: Some((function, this.clone().unbind())),
            ..this.get().inner(this.py(), 0)
        }
    }

    /// Extends a hash of the arguments' tree by the batching and the expected result.
    pub fn plan_key(&self, arguments: u64) -> u64 {
        if self.levels.is_empty() && self.expected.is_none() {
            return arguments;
        }
        let mut hasher = DefaultHasher::new();
        let expected = self.expected.as_ref().map(|tree| tree.get().structure);
        (arguments, &self.levels, expected).hash(&mut hasher);
        hasher.finish()
    }

    /// `None` unless the key says all that there is to know of the arguments and the function.
    fn program_key(&self, py: Python<'_>, active: &[bool]) -> Option<u64> {
        let arguments = &self.call.get().arguments;
        (self.substitute.is_none() && arguments.is_plain(py)).then(|| {
            let mut key = self.plan_key(arguments.structure);
            active.iter().for_each(|&flag| mix(&mut key, 1 + usize::from(flag)));
            key
        })
    }

    /// The program that an earlier run with this nesting and mask has left for later ones.
    pub fn program<'py>(&self, py: Python<'py>, active: &[bool]) -> Option<Object<'py>> {
        let programs = &self.call.get().function().lessons.programs;
        programs.get(self.program_key(py, active)?, |program| program.bind(py).clone())
    }

    pub fn keep_program(&self, active: &[bool], program: Object<'_>) {
        if let Some(key) = self.program_key(program.py(), active) {
            self.call.get().function().lessons.programs.insert(key, program.unbind());
        }
    }

    fn flatten_result<'py>(&self, value: Object<'py>) -> PyResult<(Py<Tree>, Vec<Object<'py>>)> {
        let (py, call) = (value.py(), self.call.get());
        let take = Take::Results(call.framework());
        let (tree, outputs) = Tree::of(&value, take, call.name(), "result")?;
        let Some(expected) = &self.expected else {
            return Ok((Py::new(py, tree)?, outputs));
        };
        let ending = match call.function().out {
            Some(_) => ". Make out= describe the whole result.",
            None => {
                ". A compiled call's result must keep its structure and its leaves other than \
                 arrays: return data as arrays, or declare the result with out=."
            }
        };
        let root = format!("{}: result", call.name());
        let picked =
            expected.get().pick(&value, true).map_err(|fault| fault.raise(&root, ending))?;
        for (i, output) in picked.iter().enumerate() {
            if framework_of(output)?.is_none() {
                let (path, found) = (expected.get().path(py, &root, i), type_name(output));
                let message =
                    format!("{path} is of type {found}, where an array was expected{ending}");
                return Err(PyValueError::new_err(message));
            }
        }
        Ok((expected.clone_ref(py), picked))
    }
}
