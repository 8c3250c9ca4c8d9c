//! A wrapped function: the start of the call path, and what it learns from call to call.

use std::sync::atomic::AtomicBool;

use crossgrad_adapter::CopyPolicy;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use crate::call::Call;
use crate::crossing::copy_policy;
use crate::framework::{Framework, framework_of};
use crate::invoke::{Invoke, items};
use crate::lessons::{Lessons, MAX_SIGNATURES};
use crate::op::Op;
use crate::support::{Object, helper, present};
use crate::tree::{Take, Tree};

#[pyclass(module = "crossgrad._core", frozen)]
pub struct Function {
    pub function: Py<PyAny>,
    pub name: String,
    source: Option<Py<Framework>>,
    pub framework: Py<Framework>,
    pub target: Py<PyAny>,
    pub captures: bool,
    pub out: Option<Py<PyAny>>,
    pub policy: CopyPolicy,
    pub ordered: bool,
    /// Whether rules stand in for the target's own derivatives.
    pub has_rules: bool,
    /// Whether the target overrides `protect`, and `settings`. The defaults are not worth a call.
    pub protects: bool,
    pub has_settings: bool,
    /// Whether 64-bit integers of one of its calls have fitted 32 bits.
    pub has_narrowed: AtomicBool,
    pub lessons: Lessons,
    plans: Py<PyDict>,
}

impl Function {
    pub fn plan<'py>(&self, py: Python<'py>, signature: u64) -> PyResult<Object<'py>> {
        let plans = self.plans.bind(py);
        if let Some(plan) = plans.get_item(signature)? {
            return Ok(plan);
        }
        if plans.len() >= MAX_SIGNATURES {
            plans.clear();
        }
        let plan = PyDict::new(py);
        plans.set_item(signature, &plan)?;
        Ok(plan.into_any())
    }

    fn begin<'py>(
        this: &Bound<'py, Self>,
        source: Py<Framework>,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
    ) -> PyResult<(Op, Vec<Object<'py>>)> {
        let take = Take::Arguments {
            source: source.get(),
            target: this.get().framework.get(),
            strays: true,
        };
        let (tree, arrays) = Tree::of_call(args, kwargs, take, &this.get().name)?;
        Ok((Op::new(Call::new(this, source, tree)?), arrays))
    }
}

#[pymethods]
impl Function {
    #[new]
    #[pyo3(signature = (function, name, source, framework, target, out, copy, ordered=false))]
    #[expect(clippy::too_many_arguments, reason = "they are the options of `wrap`")]
    fn new(
        function: Py<PyAny>,
        name: String,
        source: Option<Py<Framework>>,
        framework: Py<Framework>,
        target: &Object<'_>,
        out: Object<'_>,
        copy: Option<bool>,
        ordered: bool,
    ) -> PyResult<Self> {
        let py = target.py();
        let overrides = |name| helper!(py, "_runtime.registry", "overrides")?.invoke((target, name));
        Ok(Self {
            protects: overrides("protect")?.is_truthy()?,
            has_settings: overrides("settings")?.is_truthy()?,
            function,
            name,
            source,
            has_rules: !framework.get().adapter.getattr(py, "target")?.is(target),
            framework,
            target: target.clone().unbind(),
            captures: target.getattr("captures")?.extract()?,
            out: present(out).map(Bound::unbind),
            policy: copy_policy(copy),
            ordered,
            has_narrowed: AtomicBool::new(false),
            lessons: Lessons::default(),
            plans: PyDict::new(py).unbind(),
        })
    }

    /// The framework of the arguments' arrays. The target's and NumPy's may stand beside another.
    fn source_of(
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

    pub fn prepare<'py>(
        this: &Bound<'py, Self>,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
    ) -> PyResult<(Op, Vec<Object<'py>>)> {
        Self::begin(this, this.get().source_of(args, kwargs)?, args, kwargs)
    }

    fn call<'py>(
        this: &Bound<'py, Self>,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
    ) -> PyResult<Object<'py>> {
        let (py, function) = (this.py(), this.get());
        crate::gate::drain(py);
        if let Some(result) = crate::engine::intercept(this, args, kwargs)? {
            return Ok(result);
        }
        let source = function.source_of(args, kwargs)?;
        if source.is(&function.framework) && !function.has_rules {
            return function.function.bind(py).call(args, Some(kwargs));
        }
        let bind = source.get().bind.bind(py).clone();
        let (op, arrays) = Self::begin(this, source, args, kwargs)?;
        let op = Bound::new(py, op)?;
        let results = op.get().call.get().binding(&arrays, || bind.invoke((&op, &arrays)))?;
        op.get().result(py, items(&results)?)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.function)?;
        visit.call(&self.target)?;
        visit.call(&self.out)?;
        visit.call(&self.plans)
    }
}

/// A base class whose instances bind as methods, as functions do.
#[pyclass(module = "crossgrad._core", frozen, subclass)]
pub struct Bindable;

#[pymethods]
impl Bindable {
    #[new]
    #[pyo3(signature = (*_args))]
    fn new(_args: &Bound<'_, PyTuple>) -> Self {
        Self
    }

    fn __get__<'py>(
        this: Bound<'py, Self>,
        instance: Option<Object<'py>>,
        _owner: Option<Object<'py>>,
    ) -> PyResult<Object<'py>> {
        match instance {
            Some(instance) => {
                let method = this.py().import("types")?.getattr("MethodType")?;
                method.invoke((this, instance))
            }
            None => Ok(this.into_any()),
        }
    }
}
