//! Short forms of what the shortcuts do with Python objects.

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::py::invoke::{Arguments, Invoke};
use crate::py::objects::Object;

/// One of a framework's functions.
#[derive(FromPyObject)]
pub struct Entry(Py<PyAny>);

impl Entry {
    pub fn call<'py>(&self, py: Python<'py>, with: impl Arguments<'py>) -> PyResult<Object<'py>> {
        self.0.bind(py).invoke(with)
    }

    pub fn holds<'py>(&self, py: Python<'py>, with: impl Arguments<'py>) -> PyResult<bool> {
        self.call(py, with)?.is_truthy()
    }
}

/// Objects that outlast a call.
pub struct Held(pub Vec<Py<PyAny>>);

impl Held {
    pub fn of(objects: &[Object<'_>]) -> Self {
        Self(objects.iter().map(|object| object.clone().unbind()).collect())
    }

    pub fn iter<'a, 'py>(&'a self, py: Python<'py>) -> impl Iterator<Item = &'a Object<'py>>
    where
        'py: 'a,
    {
        self.0.iter().map(move |object| object.bind(py))
    }

    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.0.iter().try_for_each(|object| visit.call(object))
    }
}

/// Reads or sets an attribute by its interned name.
macro_rules! attr {
    ($object:expr, $name:ident) => {{
        let object = &$object;
        object.getattr(pyo3::intern!(object.py(), stringify!($name)))
    }};
    ($object:expr, $name:ident = $value:expr) => {{
        let object = &$object;
        object.setattr(pyo3::intern!(object.py(), stringify!($name)), $value)
    }};
}
pub(crate) use attr;
