//! A wrapped function: the options of `wrap`, and what its calls have taught.

use std::sync::atomic::AtomicBool;

use crossgrad_adapter::{CopyPolicy, Ordering};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use crate::call::lessons::Lessons;
use crate::call::route::Route;
use crate::framework::crossing::Callee;
use crate::framework::handle::Framework;
use crate::framework::kinds::framework_of;
use crate::framework::target::Target;
use crate::tree::flatten::Take;
use crate::tree::structure::Tree;

#[pyclass(module = "crossgrad._core", frozen)]
pub struct Function {
    pub function: Py<PyAny>,
    pub name: String,
    pub source: Option<Py<Framework>>,
    pub framework: Py<Framework>,
    pub target: Target,
    pub out: Option<Py<PyAny>>,
    pub sharding: Option<Py<PyAny>>,
    pub policy: CopyPolicy,
    pub ordered: bool,
    pub route: Route,
    pub lessons: Lessons,
}

impl Function {
    /// Whether rules stand in for the target's own derivatives.
    pub fn has_rules(&self) -> bool {
        !self.target.object.is(&self.framework.get().target.object)
    }

    /// The framework of the arguments' arrays. The target's and NumPy's may stand beside another.
    pub fn source_of(
        &self,
        args: &Bound<'_, PyTuple>,
        kwargs: &Bound<'_, PyDict>,
    ) -> PyResult<Py<Framework>> {
        if let Some(source) = &self.source {
            return Ok(source.clone_ref(args.py()));
        }
        let (_, arrays) = Tree::of_call(args, kwargs, Take::Every, &self.name)?;
        let owners = arrays.iter().map(framework_of).collect::<PyResult<Vec<_>>>()?;
        let rank = |owner: &Bound<'_, Framework>| match owner.get() {
            owner if owner.is_numpy() => 2,
            owner => u8::from(owner.is(self.framework.get())),
        };
        owners.into_iter().flatten().min_by_key(rank).map(Bound::unbind).ok_or_else(|| {
            PyTypeError::new_err(format!(
                "{}: no argument is an array, so the source framework is unknown. Pass source= \
                 to wrap.",
                self.name
            ))
        })
    }

    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.function)?;
        visit.call(&self.target.object)?;
        visit.call(&self.out)?;
        self.lessons.traverse(visit)
    }
}

impl Callee for Function {
    fn framework(&self) -> &Framework {
        self.framework.get()
    }

    fn reads_on_one_stream(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.framework.get().profile.cuda == Some(Ordering::Own)
            && self.target.reads_on_one_stream(self.function.bind(py))?)
    }

    fn has_narrowed(&self) -> &AtomicBool {
        &self.lessons.has_narrowed
    }
}
