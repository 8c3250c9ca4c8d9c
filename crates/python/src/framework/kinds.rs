//! Says which types are arrays, and whose.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyComplex, PyFloat, PyInt, PyString, PyType};

use crate::framework::handle::Framework;
use crate::py::cache::Cache;
use crate::py::objects::{Object, helper};

pub enum Kind<'py> {
    /// A built-in value that is neither an array nor a container.
    Atom,
    Array(Bound<'py, Framework>),
    /// A framework's own number type, such as NumPy's `float32`.
    Number(Bound<'py, Framework>),
    Other,
}

struct Known {
    /// Keeps the type's address from being reused.
    _class: Py<PyType>,
    framework: Option<Py<Framework>>,
    is_number: bool,
}

static KNOWN: Cache<Known, 1024> = Cache::new();

pub fn classify<'py>(value: &Object<'py>) -> PyResult<Kind<'py>> {
    if value.is_none()
        || value.is_exact_instance_of::<PyFloat>()
        || value.is_exact_instance_of::<PyInt>()
        || value.is_exact_instance_of::<PyBool>()
        || value.is_exact_instance_of::<PyString>()
        || value.is_exact_instance_of::<PyBytes>()
        || value.is_exact_instance_of::<PyComplex>()
    {
        return Ok(Kind::Atom);
    }
    let py = value.py();
    let kind = |known: &Known| match &known.framework {
        Some(framework) if known.is_number => Kind::Number(framework.bind(py).clone()),
        Some(framework) => Kind::Array(framework.bind(py).clone()),
        None => Kind::Other,
    };
    let address = value.get_type_ptr() as u64;
    if let Some(found) = KNOWN.get(address, kind) {
        return Ok(found);
    }
    let class = value.get_type();
    let answer = helper!(py, "_runtime.registry", "classify")?.call1((&class,))?;
    let (framework, is_number) = answer.extract()?;
    let known = Known { _class: class.unbind(), framework, is_number };
    let found = kind(&known);
    KNOWN.insert(address, known);
    Ok(found)
}

pub fn forget_types() {
    KNOWN.clear();
}

pub fn framework_of<'py>(value: &Object<'py>) -> PyResult<Option<Bound<'py, Framework>>> {
    Ok(match classify(value)? {
        Kind::Array(framework) | Kind::Number(framework) => Some(framework),
        Kind::Atom | Kind::Other => None,
    })
}
