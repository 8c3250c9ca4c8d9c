//! An adapter's `Target`, or the rules that stand in for it. `body` is always a `Body`.

use pyo3::prelude::*;

use crate::framework::arrays::overrides;
use crate::framework::linearization::Linearization;
use crate::framework::shortcut::{Answer, Lazy, Part, QuickTarget};
use crate::py::invoke::{ask, items};
use crate::py::objects::{Object, present};

pub struct Target {
    pub object: Py<PyAny>,
    pub captures: bool,
    /// Whether its own derivatives run the user's code, which may write in place.
    pub passes_write: bool,
    /// Whether its arrays can read an argument that they do not overlap, so that it must be asked.
    pub finds_kept: bool,
    protects: bool,
    has_settings: bool,
    shortcut: Lazy,
}

impl Target {
    pub fn new(object: &Object<'_>) -> PyResult<Self> {
        Ok(Self {
            object: object.clone().unbind(),
            captures: object.getattr("captures")?.extract()?,
            passes_write: object.hasattr("_may_write_seeds")?,
            finds_kept: object.hasattr("_kept")?,
            protects: overrides(object, "protect")?,
            has_settings: overrides(object, "settings")?,
            shortcut: Lazy::default(),
        })
    }

    fn quickly<T>(
        &self,
        py: Python<'_>,
        ask: impl FnOnce(&'static dyn QuickTarget) -> Answer<T>,
    ) -> Answer<T> {
        match self.shortcut.of(self.object.bind(py))? {
            Some(Part::Target(quick)) => ask(quick),
            _ => Ok(None),
        }
    }

    pub fn call<'py>(
        &self,
        body: &Object<'py>,
        inputs: Vec<Object<'py>>,
    ) -> PyResult<Vec<Object<'py>>> {
        if let Some(outputs) = self.quickly(body.py(), |quick| quick.call(body, &inputs))? {
            return Ok(outputs);
        }
        items(&ask!(self.object.bind(body.py()), call(body, inputs))?)
    }

    pub fn linearize<'py>(
        &self,
        body: &Object<'py>,
        inputs: Vec<Object<'py>>,
        active: &[bool],
        collect: bool,
    ) -> PyResult<(Vec<Object<'py>>, Option<Linearization>)> {
        let quickly = self.quickly(body.py(), |x| x.linearize(body, &inputs, active, collect))?;
        if let Some((outputs, run)) = quickly {
            return Ok((outputs, Some(Linearization::new(run))));
        }
        let run = ask!(self.object.bind(body.py()), linearize(body, inputs, active, collect))?;
        let (outputs, linearization): (Object<'py>, Option<Py<PyAny>>) = run.extract()?;
        Ok((items(&outputs)?, linearization.map(Linearization::of)))
    }

    pub fn vectorize<'py>(
        &self,
        function: &Object<'py>,
        mapped: &[bool],
        body: &Object<'py>,
    ) -> PyResult<Option<Object<'py>>> {
        ask!(self.object.bind(body.py()), vectorize(function, mapped, body)).map(present)
    }

    pub fn prefers_loop<'py>(
        &self,
        function: &Object<'py>,
        mapped: &[bool],
        body: &Object<'py>,
        inputs: &[Object<'py>],
    ) -> PyResult<bool> {
        ask!(self.object.bind(body.py()), prefers_loop(function, mapped, body, inputs))?.is_truthy()
    }

    pub fn reads_on_one_stream(&self, function: &Object<'_>) -> PyResult<bool> {
        ask!(self.object.bind(function.py()), reads_on_one_stream(function))?.extract()
    }

    pub fn is_compiled(&self, function: &Object<'_>) -> PyResult<bool> {
        ask!(self.object.bind(function.py()), _is_compiled(function))?.is_truthy()
    }

    pub fn settings<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        if let Some(settings) = self.quickly(py, |quick| quick.settings(py))? {
            return Ok(Some(settings));
        }
        let settings = self.has_settings.then(|| ask!(self.object.bind(py), settings()));
        Ok(settings.transpose()?.and_then(present))
    }

    pub fn ambient_settings<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        ask!(self.object.bind(py), ambient_settings()).map(present)
    }

    /// A context manager.
    pub fn under<'py>(&self, settings: &Object<'py>) -> PyResult<Object<'py>> {
        ask!(self.object.bind(settings.py()), under(settings))
    }

    pub fn keep_output<'py>(&self, output: &Object<'py>) -> PyResult<Object<'py>> {
        ask!(self.object.bind(output.py()), keep_output(output))
    }

    pub fn copy<'py>(&self, array: &Object<'py>) -> PyResult<Object<'py>> {
        ask!(self.object.bind(array.py()), clone(array))
    }

    pub fn protect<'py>(&self, array: &Object<'py>) -> PyResult<Object<'py>> {
        match self.protects {
            true => ask!(self.object.bind(array.py()), protect(array)),
            false => Ok(array.clone()),
        }
    }

    pub fn version<'py>(&self, array: &Object<'py>) -> PyResult<Object<'py>> {
        let quickly = self.quickly(array.py(), |quick| quick.version(array))?;
        quickly.map_or_else(|| ask!(self.object.bind(array.py()), version(array)), Ok)
    }

    pub fn differs<'py>(&self, copy: &Object<'py>, original: &Object<'py>) -> PyResult<bool> {
        ask!(self.object.bind(copy.py()), differs(copy, original))?.is_truthy()
    }

    pub fn restore<'py>(&self, array: &Object<'py>, contents: &Object<'py>) -> PyResult<()> {
        ask!(self.object.bind(array.py()), restore(array, contents)).map(drop)
    }

    /// Each of `arrays` that has an input's memory, after that input's position.
    pub fn kept<'py>(
        &self,
        py: Python<'py>,
        arrays: &[Object<'py>],
        inputs: &[Object<'py>],
    ) -> PyResult<Vec<(usize, Object<'py>)>> {
        ask!(self.object.bind(py), _kept(arrays, inputs))?.extract()
    }

    pub fn views_retained(&self, output: &Object<'_>) -> PyResult<bool> {
        if let Some(views) = self.quickly(output.py(), |quick| quick.views_retained(output))? {
            return Ok(views);
        }
        ask!(self.object.bind(output.py()), views_retained(output))?.is_truthy()
    }

    pub fn refused_write(&self, py: Python<'_>, error: &PyErr) -> PyResult<bool> {
        ask!(self.object.bind(py), refused_write(error.value(py)))?.is_truthy()
    }
}
