//! `Spec` and `Profile`.

use crossgrad_adapter::{Layouts, Ordering, Padding, Profile, Spec};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};

use crate::array::spec::{PyProfile, PySpec, dtype_of};
use crate::py::errors::raise;
use crate::py::objects::Object;

#[pymethods]
impl PySpec {
    #[new]
    fn new(shape: &Object<'_>, dtype: &Object<'_>) -> PyResult<Self> {
        let extents = shape.try_iter()?.map(|extent| extent?.extract());
        let spec = Spec::new(&extents.collect::<PyResult<Vec<i64>>>()?, dtype_of(dtype)?);
        spec.map(Self).map_err(|error| raise(&error, &|| "Spec".into()))
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    #[getter]
    fn inexact(&self) -> bool {
        self.0.dtype().is_inexact()
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        Ok(format!("Spec({}, '{}')", self.shape(py)?, self.dtype()))
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (Vec<i64>, &'static str)) {
        (py.get_type::<Self>(), (self.0.shape().to_vec(), self.dtype()))
    }
}

#[pymethods]
impl PyProfile {
    #[new]
    #[pyo3(signature = (
        dtypes, *, layouts="dense", alignment=1, mutable=true, cuda=false, streams="named",
        host=true, read_only_views=false, caches_scalars=false, takes_numpy=false,
        keeps_int32_on_host=false, loads_packets=false, pads=false
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        dtypes: Vec<Object<'_>>,
        layouts: &str,
        alignment: usize,
        mutable: bool,
        cuda: bool,
        streams: &str,
        host: bool,
        read_only_views: bool,
        caches_scalars: bool,
        takes_numpy: bool,
        keeps_int32_on_host: bool,
        loads_packets: bool,
        pads: bool,
    ) -> PyResult<Self> {
        let refuse = |message| Err(PyValueError::new_err(message));
        let layouts = match layouts {
            "dense" => Layouts::Dense,
            "forward" => Layouts::Forward,
            "any" => Layouts::Any,
            _ => return refuse("layouts must be 'dense', 'forward' or 'any'."),
        };
        let ordering = match streams {
            "named" => Ordering::Stream,
            "hidden" => Ordering::Own,
            "private" => Ordering::Private,
            _ => return refuse("streams must be 'named', 'hidden' or 'private'."),
        };
        if !alignment.is_power_of_two() || alignment > 64 {
            return refuse("alignment must be a power of two, at most 64.");
        }
        if !host && !cuda {
            return refuse("A profile needs host=True or cuda=True.");
        }
        let dtypes = dtypes.iter().map(dtype_of).collect::<PyResult<Vec<_>>>()?;
        Ok(Self(Profile {
            layouts,
            alignment,
            loads_packets,
            padding: if pads { Padding::Vectors } else { Padding::None },
            mutable,
            read_only_views,
            caches_scalars,
            takes_numpy,
            host,
            keeps_int32_on_host,
            cuda: cuda.then_some(ordering),
            ..Profile::new(&dtypes)
        }))
    }

    #[staticmethod]
    fn builtin(name: &str) -> PyResult<Self> {
        let unknown = || PyValueError::new_err(format!("There is no built-in profile {name:?}."));
        Profile::builtin(name).map(Self).ok_or_else(unknown)
    }
}
