//! Calls into Python with little overhead.
//!
//! Under the limited API of 3.11, pyo3 builds a bound method and a tuple for each call, and an
//! iterator for each list that it reads. The call path makes dozens of both.

use std::ptr::null_mut;

use pyo3::prelude::*;
use pyo3::types::{PyList, PyString, PyTuple};
use pyo3::{IntoPyObjectExt, ffi};

use crate::py::objects::{Object, present};

/// A tuple of up to four values. `None` pads it.
pub trait Arguments<'py> {
    fn objects(self, py: Python<'py>) -> PyResult<[Option<Object<'py>>; 4]>;
}

macro_rules! arguments {
    ($($kind:ident $index:tt),*) => {
        impl<'py, $($kind: IntoPyObject<'py>),*> Arguments<'py> for ($($kind,)*) {
            fn objects(self, py: Python<'py>) -> PyResult<[Option<Object<'py>>; 4]> {
                let mut objects = [const { None }; 4];
                $(objects[$index] = Some(self.$index.into_bound_py_any(py)?);)*
                Ok(objects)
            }
        }
    };
}

impl<'py> Arguments<'py> for () {
    fn objects(self, _: Python<'py>) -> PyResult<[Option<Object<'py>>; 4]> {
        Ok([const { None }; 4])
    }
}

arguments!(A 0);
arguments!(A 0, B 1);
arguments!(A 0, B 1, C 2);
arguments!(A 0, B 1, C 2, D 3);

pub trait Invoke<'py> {
    fn invoke(&self, arguments: impl Arguments<'py>) -> PyResult<Object<'py>>;

    fn method(
        &self,
        name: &Bound<'py, PyString>,
        arguments: impl Arguments<'py>,
    ) -> PyResult<Object<'py>>;
}

impl<'py> Invoke<'py> for Object<'py> {
    fn invoke(&self, arguments: impl Arguments<'py>) -> PyResult<Object<'py>> {
        call(self, None, arguments.objects(self.py())?)
    }

    fn method(
        &self,
        name: &Bound<'py, PyString>,
        arguments: impl Arguments<'py>,
    ) -> PyResult<Object<'py>> {
        call(self, Some(name), arguments.objects(self.py())?)
    }
}

#[inline(never)]
fn call<'py>(
    object: &Object<'py>,
    method: Option<&Bound<'py, PyString>>,
    arguments: [Option<Object<'py>>; 4],
) -> PyResult<Object<'py>> {
    let [a, b, c, d] = arguments.each_ref().map(|x| x.as_ref().map_or(null_mut(), Bound::as_ptr));
    let (this, end) = (object.as_ptr(), null_mut::<ffi::PyObject>());
    // SAFETY: the GIL is held, and the arguments are live objects up to the first null. Both
    // functions return a new reference, or null with an exception set.
    unsafe {
        let result = match method {
            Some(name) => ffi::PyObject_CallMethodObjArgs(this, name.as_ptr(), a, b, c, d, end),
            None => ffi::PyObject_CallFunctionObjArgs(this, a, b, c, d, end),
        };
        Bound::from_owned_ptr_or_err(object.py(), result)
    }
}

#[inline(never)]
pub fn items<'py>(iterable: &Object<'py>) -> PyResult<Vec<Object<'py>>> {
    if let Ok(list) = iterable.cast_exact::<PyList>() {
        Ok(list.iter().collect())
    } else if let Ok(tuple) = iterable.cast_exact::<PyTuple>() {
        Ok(tuple.iter().collect())
    } else {
        iterable.try_iter()?.collect()
    }
}

/// The items, of which Python's `None` stands for zero.
pub fn derivatives<'py>(iterable: &Object<'py>) -> PyResult<Vec<Option<Object<'py>>>> {
    Ok(items(iterable)?.into_iter().map(present).collect())
}

pub fn flags(iterable: &Object<'_>) -> PyResult<Vec<bool>> {
    items(iterable)?.iter().map(PyAnyMethods::is_truthy).collect()
}

pub fn optional_flags(iterable: &Object<'_>) -> PyResult<Option<Vec<bool>>> {
    (!iterable.is_none()).then(|| flags(iterable)).transpose()
}

/// Calls a method by its interned name.
macro_rules! ask {
    ($object:expr, $name:ident($($argument:expr),*)) => {{
        let object: &$crate::py::objects::Object<'_> = $object;
        let name = pyo3::intern!(object.py(), stringify!($name));
        $crate::py::invoke::Invoke::method(object, name, ($($argument,)*))
    }};
}
pub(crate) use ask;
