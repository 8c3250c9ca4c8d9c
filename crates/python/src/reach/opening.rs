//! How each type is opened, as `_runtime/reach.py` says.

use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::py::cache::Cache;
use crate::py::invoke::Invoke;
use crate::py::objects::{Object, helper};

pub type Names = Vec<Py<PyString>>;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Mapping,
    Items,
    /// A tuple or a frozenset.
    Frozen,
    /// Of a code object: one that assigns to its cells or globals.
    Assigning,
    Object,
    /// Of a metaclass.
    Class,
    Leaf,
    Inert,
}

fn form(name: &Object<'_>) -> PyResult<Form> {
    Ok(match name.extract()? {
        "mapping" => Form::Mapping,
        "items" => Form::Items,
        "frozen" => Form::Frozen,
        "assigning" => Form::Assigning,
        "object" => Form::Object,
        "class" => Form::Class,
        "leaf" => Form::Leaf,
        _ => Form::Inert,
    })
}

/// How instances of one type are opened, or the functions of one code object.
#[derive(FromPyObject)]
pub struct Opening {
    #[pyo3(item(0), from_py_with = form)]
    pub form: Form,
    /// Attributes that may be assigned, or a function's global names.
    #[pyo3(item(1))]
    pub assigned: Names,
    /// Attributes that only lead on.
    #[pyo3(item(2))]
    pub links: Names,
    /// The data that the user's classes or modules hold for it.
    #[pyo3(item(3))]
    pub shared: Vec<(Py<PyAny>, Names)>,
}

/// By the address of a type or a code object, which the entry keeps from being reused.
static OPENINGS: Cache<(Py<PyAny>, Arc<Opening>), 2048> = Cache::new();

fn opening<'py>(
    key: &Object<'py>,
    ask: impl FnOnce() -> PyResult<Object<'py>>,
) -> PyResult<Arc<Opening>> {
    let address = key.as_ptr() as u64;
    if let Some(known) = OPENINGS.get(address, |(_, known)| Arc::clone(known)) {
        return Ok(known);
    }
    let found = Arc::new(ask()?.extract()?);
    OPENINGS.insert(address, (key.clone().unbind(), Arc::clone(&found)));
    Ok(found)
}

pub fn opening_of_type(class: &Object<'_>) -> PyResult<Arc<Opening>> {
    opening(class, || helper!(class.py(), "_runtime.reach", "opening_of_type")?.invoke((class,)))
}

pub fn opening_of_code(function: &Object<'_>) -> PyResult<Arc<Opening>> {
    let py = function.py();
    let code = function.getattr(intern!(py, "__code__"))?;
    opening(&code, || helper!(py, "_runtime.reach", "opening_of_code")?.invoke((function,)))
}
