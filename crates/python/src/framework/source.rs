//! An adapter's `Source`.

use pyo3::prelude::*;

use crate::framework::shortcut::{Lazy, Part};
use crate::py::invoke::{Invoke, ask, items};
use crate::py::objects::{Object, present};

pub struct Source {
    object: Py<PyAny>,
    bind: Py<PyAny>,
    fuse: Option<Py<PyAny>>,
    callback: Py<PyAny>,
    shortcut: Lazy,
}

impl Source {
    pub fn new(object: &Object<'_>) -> PyResult<Self> {
        Ok(Self {
            object: object.clone().unbind(),
            bind: object.getattr("bind")?.unbind(),
            fuse: object.getattr_opt("_fuse")?.and_then(present).map(Bound::unbind),
            callback: object.getattr("callback")?.unbind(),
            shortcut: Lazy::default(),
        })
    }

    pub fn bind<'py>(
        &self,
        op: &Object<'py>,
        arrays: &[Object<'py>],
    ) -> PyResult<Vec<Object<'py>>> {
        if let Some(Part::Source(quick)) = self.shortcut.of(self.object.bind(op.py()))?
            && let Some(results) = quick.bind(op, arrays)?
        {
            return Ok(results);
        }
        items(&self.bind.bind(op.py()).invoke((op, arrays))?)
    }

    /// Whether it binds a call that must be fused by itself, through `Op.fuse`.
    pub fn fuses(&self) -> bool {
        self.fuse.is_some()
    }

    pub fn fuse<'py>(
        &self,
        op: &Object<'py>,
        arrays: &[Object<'py>],
    ) -> PyResult<Vec<Object<'py>>> {
        items(&self.fuse.as_ref().unwrap_or(&self.bind).bind(op.py()).invoke((op, arrays))?)
    }

    /// A context manager for a body that one of its XLA programs runs, if that needs one.
    pub fn callback<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        self.callback.bind(py).call0().map(present)
    }

    pub fn known_value<'py>(&self, array: &Object<'py>) -> PyResult<Option<Object<'py>>> {
        ask!(self.object.bind(array.py()), known_value(array)).map(present)
    }
}
