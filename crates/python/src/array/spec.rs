//! `Spec` and `Profile`, as Python sees them.

use crossgrad_adapter::{Device, Dtype, Profile, Spec};
use pyo3::exceptions::{PyException, PyTypeError};
use pyo3::prelude::*;

use crate::py::objects::Object;

/// The shape and dtype of an array, as `wrap(out=...)` takes and gives them.
///
/// Args:
///     shape: The length of each axis.
///     dtype: A name, or any framework's dtype. It reads back as a name.
///
/// Examples:
///     >>> import crossgrad as cg, numpy as np
///     >>> spec = cg.Spec([2, 3], np.float32)
///     >>> spec.shape, spec.dtype, spec.inexact
///     ((2, 3), 'float32', True)
#[pyclass(name = "Spec", module = "crossgrad", frozen, eq, hash, from_py_object)]
#[derive(Clone, PartialEq, Hash)]
pub struct PySpec(pub Spec);

pub fn unwrap_specs(specs: Vec<PySpec>) -> Vec<Spec> {
    specs.into_iter().map(|spec| spec.0).collect()
}

pub fn wrap_specs(specs: Vec<Spec>) -> Vec<PySpec> {
    specs.into_iter().map(PySpec).collect()
}

/// Frameworks spell a dtype's name in one of three places.
pub fn dtype_of(dtype: &Object<'_>) -> PyResult<Dtype> {
    for attribute in [None, Some("name"), Some("__name__")] {
        let spelling = attribute.map_or_else(|| Ok(dtype.clone()), |name| dtype.getattr(name));
        let text = match spelling.and_then(|spelling| spelling.str()) {
            Ok(text) => text,
            Err(error) if error.is_instance_of::<PyException>(dtype.py()) => continue,
            Err(interrupt) => return Err(interrupt),
        };
        let name = text.to_str()?.rsplit('.').next().unwrap_or_default();
        if let Some(found) = Dtype::from_name(&name.to_lowercase()) {
            return Ok(found);
        }
    }
    let message = format!("{dtype:?} is not a supported dtype. Use a name such as 'float32'.");
    Err(PyTypeError::new_err(message))
}

pub fn device_from(ordinal: Option<i32>) -> Device {
    ordinal.map_or(Device::Host, Device::Cuda)
}

pub fn ordinal_of(device: Device) -> Option<i32> {
    match device {
        Device::Host => None,
        Device::Cuda(ordinal) => Some(ordinal),
    }
}

/// The memory that a framework can take without a copy. crossgrad copies or refuses the rest.
///
/// Args:
///     dtypes: The dtypes that the framework has.
///     layouts: `"dense"` is row-major with no gaps, `"forward"` allows any strides that are not
///         negative, and `"any"` allows all.
///     alignment: What host addresses must be a multiple of: a power of two, up to 64 bytes.
///     mutable: Whether a body can write to an array in place.
///     cuda: Whether the framework has GPU arrays. Without them, it gets host copies of GPU data.
///     streams: How its GPU work is ordered. It works on a `"named"` stream, which
///         `Arrays.stream` gives; on a `"hidden"` one, which never changes and which its export
///         must be told of; or on `"private"` ones, so that crossgrad waits for the whole device.
///     host: Whether it has host arrays. Without them, it gets GPU copies of host data.
///     read_only_views: Whether it honours DLPack's read-only flag.
///     caches_scalars: Whether its scalars may be cached constants, which nobody must write to.
///     takes_numpy: Whether its functions take NumPy arrays in place of its own.
///     keeps_int32_on_host: Whether its kernels want int32 data on the host, beside GPU data.
///     loads_packets: Whether its GPU kernels use the widest loads, whatever an array's address.
///     pads: Whether it reads whole vectors past an array's end, and pads masks, as Dr.Jit does.
///
/// Examples:
///     >>> import crossgrad as cg
///     >>> class MyArrays(cg.Arrays):
///     ...     profile = cg.Profile(["float32", "float64"], layouts="any", mutable=False)
#[pyclass(name = "Profile", module = "crossgrad", frozen, eq, hash)]
#[derive(PartialEq, Hash)]
pub struct PyProfile(pub Profile);
