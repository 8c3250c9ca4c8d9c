//! `Function` and `Bindable`.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use crate::call::function::Function;
use crate::call::fusion;
use crate::call::lessons::Lessons;
use crate::call::route::Route;
use crate::engine::recording;
use crate::framework::crossing::copy_policy;
use crate::framework::handle::Framework;
use crate::framework::target::Target;
use crate::op::entry;
use crate::op::operation::Op;
use crate::py::gate;
use crate::py::invoke::Invoke;
use crate::py::objects::Object;

#[pymethods]
impl Function {
    #[new]
    #[pyo3(signature = (function, name, source, framework, target, out, copy, ordered=false, route="auto", sharding=None))]
    #[expect(clippy::too_many_arguments, reason = "they are the options of `wrap`")]
    fn new(
        py: Python<'_>,
        function: Py<PyAny>,
        name: String,
        source: Option<Py<Framework>>,
        framework: Py<Framework>,
        target: &Object<'_>,
        out: Option<Py<PyAny>>,
        copy: Option<bool>,
        ordered: bool,
        route: &str,
        sharding: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let (target, policy, lessons) =
            (Target::new(target)?, copy_policy(copy), Lessons::default());
        let is_plain =
            !ordered && out.is_none() && target.object.is(&framework.get().target.object);
        let route = Route::named(route, is_plain && target.is_compiled(function.bind(py))?)?;
        Ok(Self {
            function,
            name,
            source,
            framework,
            target,
            out,
            sharding,
            policy,
            ordered,
            route,
            lessons,
        })
    }

    fn fusion<'py>(
        this: &Bound<'py, Self>,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
    ) -> PyResult<Option<(Object<'py>, Object<'py>)>> {
        let (op, arrays) = entry::prepare(this, this.get().source_of(args, kwargs)?, args, kwargs)?;
        fusion::choose(op.call.bind(this.py()), &arrays)
    }

    #[pyo3(name = "source_of")]
    fn py_source_of(
        &self,
        args: &Bound<'_, PyTuple>,
        kwargs: &Bound<'_, PyDict>,
    ) -> PyResult<Py<Framework>> {
        self.source_of(args, kwargs)
    }

    fn prepare<'py>(
        this: &Bound<'py, Self>,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
    ) -> PyResult<(Op, Vec<Object<'py>>)> {
        fusion::refuse_callback(this.py(), this.get())?;
        entry::prepare(this, this.get().source_of(args, kwargs)?, args, kwargs)
    }

    fn call<'py>(
        this: &Bound<'py, Self>,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
    ) -> PyResult<Object<'py>> {
        gate::drain(this.py());
        recording::intercept(this, args, kwargs)?
            .map_or_else(|| entry::call(this, args, kwargs), Ok)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.traverse(&visit)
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
