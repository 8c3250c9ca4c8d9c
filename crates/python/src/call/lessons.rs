//! All that earlier runs have shown of a body. A lesson holds only for the signature that taught it.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};

use crossgrad_adapter::{Spec, lock};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{PyTraverseError, PyVisit};

use crate::py::cache::Cache;
use crate::reach::walk::Survey;
use crate::tree::hashing::mix;

const MAX_SIGNATURES: usize = 256;
/// Each holds its programs, and copies of its constants.
const MAX_FUSIONS: usize = 64;
const MAX_PROGRAMS: usize = 32;

/// The circumstances of a run.
#[derive(Clone, Copy, Default)]
pub struct Signature {
    /// A hash of what usually chooses a body's branches: the arguments' nesting, dtypes, ranks and
    /// layouts, every flag in its reach, and the batches around it.
    pub flags: u64,
    /// Hashes of what may do so too.
    pub shapes: u64,
    pub numbers: u64,
}

impl Signature {
    pub fn new(arguments: u64) -> Self {
        Self { flags: arguments, ..Self::default() }
    }

    pub fn with_reach(mut self, survey: &Survey<'_>) -> Self {
        mix(&mut self.flags, survey.flags as usize);
        Self { numbers: survey.numbers, ..self }
    }

    pub fn with_input(mut self, spec: &Spec, is_dense: bool) -> Self {
        mix(&mut self.flags, spec.dtype() as usize | spec.shape().len() << 8);
        mix(&mut self.flags, is_dense.into());
        spec.shape().iter().for_each(|&size| mix(&mut self.shapes, size as usize));
        self
    }

    pub fn in_batch(mut self, mapped: &[bool]) -> Self {
        mapped.iter().for_each(|&flag| mix(&mut self.flags, 2 + usize::from(flag)));
        self
    }
}

/// What one function has learned.
#[derive(Default)]
pub struct Lessons {
    by_flags: Cache<Arc<Lesson>, MAX_SIGNATURES>,
    /// The target's own caches, by the nesting of the arguments alone.
    plans: Cache<Py<PyDict>, MAX_SIGNATURES>,
    /// Compiled forward passes that take the inputs as they are, by the nesting and the mask.
    pub programs: Cache<Py<PyAny>, MAX_PROGRAMS>,
    /// The bodies that have been traced for the fused route, by their fingerprints.
    pub fusions: Cache<Py<PyAny>, MAX_FUSIONS>,
    /// Whether 64-bit integers of one of its calls have fitted 32 bits.
    pub has_narrowed: AtomicBool,
}

impl Lessons {
    pub fn of(&self, signature: Signature) -> Arc<Lesson> {
        self.by_flags.get(signature.flags, Arc::clone).unwrap_or_else(|| {
            let lesson = Arc::default();
            self.by_flags.insert(signature.flags, Arc::clone(&lesson));
            lesson
        })
    }

    pub fn plan<'py>(&self, py: Python<'py>, nesting: u64) -> Bound<'py, PyDict> {
        self.plans.get(nesting, |plan| plan.bind(py).clone()).unwrap_or_else(|| {
            let plan = PyDict::new(py);
            self.plans.insert(nesting, plan.clone().unbind());
            plan
        })
    }

    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.fusions.try_for_each(|fusion| visit.call(fusion))?;
        self.programs.try_for_each(|program| visit.call(program))?;
        self.plans.try_for_each(|plan| visit.call(plan))
    }
}

/// What the runs with one signature showed. `None` is not known yet.
#[derive(Default)]
pub struct Lesson {
    /// The arguments that it writes to.
    pub writes: Mutex<Option<Arc<[bool]>>>,
    /// Whether its target could vectorise it, and the shapes and numbers that the last run left.
    pub vectorizes: Mutex<Option<(bool, (u64, u64))>>,
    /// Whether its code has a way to write that its framework does not count.
    pub hides_writes: Mutex<Option<bool>>,
    /// What Python has learned, which refers to none of the user's objects.
    notes: OnceLock<Py<PyDict>>,
}

impl Lesson {
    pub fn note_write(&self, input: usize) {
        if let Some(writes) = &mut *lock(&self.writes) {
            *writes = writes.iter().enumerate().map(|(i, &flag)| flag || i == input).collect();
        }
    }

    pub fn notes<'py>(&self, py: Python<'py>) -> Bound<'py, PyDict> {
        if self.notes.get().is_none() {
            drop(self.notes.set(PyDict::new(py).unbind()));
        }
        self.notes.get().expect("it was just set").bind(py).clone()
    }
}

/// What the runs at one site showed, whose program fixes their signature.
#[derive(Clone, Copy, Default)]
pub struct SiteLesson {
    pub draws: Option<bool>,
    pub keeps_arguments: Option<bool>,
    /// The bytes of the inputs and outputs, and of all residuals, when they were last measured.
    pub bytes: Option<(usize, usize)>,
    /// Whether it has found residuals before.
    pub has_read: bool,
}

/// What the derivatives of one traced call showed, for the sites of that call.
#[derive(Default)]
pub struct PassLesson(Mutex<Option<bool>>);

impl PassLesson {
    pub fn note_inputs(&self, stayed_put: bool) {
        *lock(&self.0).get_or_insert(true) &= stayed_put;
    }

    /// Whether there were some, and each found the call's inputs where the call had them.
    pub fn inputs_stay_put(&self) -> bool {
        *lock(&self.0) == Some(true)
    }
}

#[cfg(test)]
mod tests {
    use crossgrad_adapter::Dtype;

    use super::*;

    fn of(shape: &[i64], dtype: Dtype, is_dense: bool) -> Signature {
        Signature::default().with_input(&Spec::new(shape, dtype).unwrap(), is_dense)
    }

    #[test]
    fn sizes_share_a_lesson_but_ranks_dtypes_layouts_and_batches_do_not() {
        let (plain, resized) = (of(&[2], Dtype::F32, true), of(&[3], Dtype::F32, true));
        assert!(plain.flags == resized.flags && plain.shapes != resized.shapes);
        let others = [
            of(&[2, 1], Dtype::F32, true),
            of(&[2], Dtype::F64, true),
            of(&[2], Dtype::F32, false),
            plain.in_batch(&[true]),
            plain.in_batch(&[false]),
        ];
        let distinct: std::collections::HashSet<_> =
            others.iter().chain([&plain]).map(|each| each.flags).collect();
        assert_eq!(distinct.len(), 6);
    }

    #[test]
    fn inputs_that_once_moved_are_never_trusted() {
        let lesson = PassLesson::default();
        let mut trusted = vec![lesson.inputs_stay_put()];
        for stayed_put in [true, false, true] {
            lesson.note_inputs(stayed_put);
            trusted.push(lesson.inputs_stay_put());
        }
        assert_eq!(trusted, [false, true, false, false]);
    }
}
