//! Reads any object that describes memory: DLPack, the array interfaces, the buffer protocol.

use std::ffi::CStr;
use std::sync::Arc;

use crossgrad_adapter::cuda::Stream;
use crossgrad_adapter::{Device, Dtype, Error, Layout, MAX_RANK, Result, Spec, Tensor, cuda};
use dlpack_rs::ffi::{DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyType};
use pyo3::{ffi, intern};

use crate::array::buffer::Buffer;
use crate::array::capsule::from_capsule;
use crate::py::errors::{Label, noted, raise};
use crate::py::objects::{Object, present, type_name};

const CUDA_INTERFACE: &str = "__cuda_array_interface__";
const HOST_INTERFACE: &str = "__array_interface__";

pub fn describes_memory(value: &Object<'_>) -> PyResult<bool> {
    Ok(!value.is_instance_of::<PyType>()
        && (value.is_instance_of::<PyCapsule>()
            || has_buffer(value)
            || value.hasattr("__dlpack__")?
            || value.hasattr(CUDA_INTERFACE)?
            || value.hasattr(HOST_INTERFACE)?))
}

/// The object's memory, and the stream on which it is ready, if the object says. A DLPack producer
/// is asked to make it ready on `reader`.
pub fn ingest(
    value: &Object<'_>,
    reader: Option<Stream>,
    label: Label<'_>,
) -> PyResult<(Tensor, Option<Stream>)> {
    let py = value.py();
    let read = || {
        if value.is_instance_of::<PyCapsule>() {
            Ok(from_capsule(value).map(|tensor| (tensor, None)))
        } else if let Ok(buffer) = value.cast::<Buffer>() {
            Ok(Ok((buffer.get().tensor.clone(), buffer.get().reader)))
        } else if let Some(export) = value.getattr_opt(intern!(py, "__dlpack__"))? {
            Ok(from_capsule(&negotiate(&export, reader)?).map(|tensor| (tensor, reader)))
        } else if let Some(interface) = value.getattr_opt(CUDA_INTERFACE)? {
            from_interface(value, &interface, true)
        } else if let Some(interface) = value.getattr_opt(HOST_INTERFACE)? {
            from_interface(value, &interface, false)
        } else {
            Ok(from_buffer(value)?.map(|tensor| (tensor, None)))
        }
    };
    let label = || format!("{} ({})", label(), type_name(value));
    read()
        .map_err(|error| noted(py, error, format!("{} could not be exported.", label())))?
        .map_err(|error| raise(&error, &label))
}

fn negotiate<'py>(export: &Object<'py>, reader: Option<Stream>) -> PyResult<Object<'py>> {
    let py = export.py();
    let options = PyDict::new(py);
    if let Some(stream) = reader {
        options.set_item(intern!(py, "stream"), stream.raw)?;
    }
    let version = intern!(py, "max_version");
    options.set_item(version, (DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION))?;
    match export.call((), Some(&options)) {
        // A producer from before DLPack 1.0 does not know the keyword.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            options.del_item(version)?;
            export.call((), Some(&options))
        }
        outcome => outcome,
    }
}

fn fault<T>(what: impl Into<String>) -> Result<T> {
    Err(Error::Descriptor(what.into()))
}

/// The dtype for a kind letter, as the array interfaces spell it, and a size in bytes.
fn dtype_for(kind: char, size: usize) -> Option<Dtype> {
    let family = match kind {
        'b' => return (size == 1).then_some(Dtype::Bool),
        'i' => "int",
        'u' => "uint",
        'f' => "float",
        'c' => "complex",
        _ => return None,
    };
    Dtype::from_name(&format!("{family}{}", size.checked_mul(8)?))
}

/// The fields of an array interface that say where its elements lie.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Interface<'py> {
    shape: Vec<i64>,
    typestr: String,
    #[pyo3(default)]
    data: Option<Object<'py>>,
    #[pyo3(default)]
    strides: Option<Vec<i64>>,
    #[pyo3(default)]
    offset: Option<usize>,
    #[pyo3(default)]
    mask: Option<Object<'py>>,
    #[pyo3(default)]
    stream: Option<usize>,
}

impl Interface<'_> {
    fn spec(&self) -> Result<Spec> {
        if self.mask.is_some() {
            return fault("it has a mask, which would be lost; fill the masked entries first");
        }
        let mut letters = self.typestr.chars();
        let (order, kind) = (letters.next(), letters.next().unwrap_or_default());
        match letters.as_str().parse().ok().and_then(|size| dtype_for(kind, size)) {
            Some(dtype) if matches!(order, Some('<' | '|' | '=')) || dtype.size() == 1 => {
                Spec::new(&self.shape, dtype)
            }
            _ => fault(format!("its dtype {:?} is not supported", self.typestr)),
        }
    }

    fn layout(&self, address: usize, device: Device) -> Result<Layout> {
        Layout::new(self.spec()?, self.strides.as_deref(), address, device)
    }

    fn over_pointer(
        &self,
        (address, read_only): (usize, bool),
        on_gpu: bool,
        owner: Arc<dyn Send + Sync>,
    ) -> Result<(Tensor, Option<Stream>)> {
        // A faulty descriptor is refused before the driver is asked about its address.
        self.layout(address, Device::Host)?;
        let elements = self.spec()?.elements();
        let device = match on_gpu {
            true if elements == 0 => Device::Cuda(cuda::current_device()),
            true => cuda::device_of(address)?,
            false => Device::Host,
        };
        let stream = match (device, self.stream) {
            (Device::Cuda(ordinal), Some(raw)) => Some(Stream::new(ordinal, raw)),
            // Pinned memory, which the host may read only once the stream has written it.
            (Device::Host, Some(raw)) if on_gpu => {
                cuda::wait_for_stream(Stream::new(cuda::current_device(), raw))?;
                None
            }
            _ => None,
        };
        // SAFETY: the protocol keeps the memory valid while the object and its interface live.
        Ok((unsafe { Tensor::new(self.layout(address, device)?, read_only, owner) }, stream))
    }

    fn over_buffer(&self, whole: Tensor) -> Result<(Tensor, Option<Stream>)> {
        let address = whole.address().saturating_add(self.offset.unwrap_or(0));
        let (bounds, read_only) = (whole.span(), whole.is_read_only());
        let layout = self.layout(address, Device::Host)?;
        // SAFETY: the buffer keeps its span valid, and a tensor that leaves it is not returned.
        let tensor = unsafe { Tensor::new(layout, read_only, Arc::new(whole)) };
        if tensor.span().start < bounds.start || tensor.span().end > bounds.end {
            return fault("it reaches outside its buffer");
        }
        Ok((tensor, None))
    }
}

fn from_interface(
    value: &Object<'_>,
    fields: &Object<'_>,
    on_gpu: bool,
) -> PyResult<Result<(Tensor, Option<Stream>)>> {
    let interface: Interface<'_> = match fields.extract() {
        Ok(interface) => interface,
        Err(error) => return Ok(fault(format!("its array interface is malformed ({error})"))),
    };
    let data = interface.data.clone().and_then(present).unwrap_or_else(|| value.clone());
    if let Ok((address, read_only)) = data.extract::<(usize, Object<'_>)>() {
        let owner = Arc::new((value.clone().unbind(), fields.clone().unbind()));
        Ok(interface.over_pointer((address, read_only.is_truthy()?), on_gpu, owner))
    } else if on_gpu || !has_buffer(&data) {
        Ok(fault("its array interface has no data pointer"))
    } else {
        Ok(from_buffer(&data)?.and_then(|whole| interface.over_buffer(whole)))
    }
}

fn has_buffer(value: &Object<'_>) -> bool {
    // SAFETY: `value` is a live object, and the GIL is held.
    unsafe { ffi::PyObject_CheckBuffer(value.as_ptr()) == 1 }
}

/// An acquired buffer. It is boxed because an exporter may point its fields at each other.
struct View(Box<ffi::Py_buffer>);

// SAFETY: after it is acquired the view is only released, with the GIL held.
unsafe impl Send for View {}
// SAFETY: a shared reference only reads fields that nobody changes.
unsafe impl Sync for View {}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: the buffer was acquired, and is released once.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.0) });
    }
}

fn from_buffer(value: &Object<'_>) -> PyResult<Result<Tensor>> {
    let mut raw = Box::new(ffi::Py_buffer::new());
    // SAFETY: `value` is a live object, the GIL is held, and `raw` is writable.
    if unsafe { ffi::PyObject_GetBuffer(value.as_ptr(), &mut *raw, ffi::PyBUF_RECORDS_RO) } != 0 {
        return Err(PyErr::fetch(value.py()));
    }
    let view = Arc::new(View(raw));
    let read_only = view.0.readonly != 0;
    // SAFETY: the exporter keeps the memory valid until the view is released.
    Ok(view.layout().map(|layout| unsafe { Tensor::new(layout, read_only, view) }))
}

impl View {
    fn dtype(&self) -> Result<Dtype> {
        let format = match self.0.format.is_null() {
            true => c"B",
            // SAFETY: a format that is not null is a C string that lives as long as the view.
            false => unsafe { CStr::from_ptr(self.0.format) },
        };
        let kind = match format.to_str().unwrap_or_default().trim_start_matches(['@', '=', '<']) {
            "?" => 'b',
            "b" | "h" | "i" | "l" | "q" | "n" => 'i',
            "B" | "H" | "I" | "L" | "Q" | "N" => 'u',
            "e" | "f" | "d" => 'f',
            "Zf" | "Zd" | "F" | "D" => 'c',
            _ => '?',
        };
        let dtype = dtype_for(kind, self.0.itemsize as usize);
        dtype.map_or_else(|| fault(format!("its format {format:?} is not supported")), Ok)
    }

    fn layout(&self) -> Result<Layout> {
        let raw = &self.0;
        let rank = raw.ndim as usize;
        if rank > MAX_RANK || (rank > 0 && raw.shape.is_null()) {
            return fault(format!("rank {} or its shape is invalid", raw.ndim));
        }
        let read = |dims: *mut isize| -> Vec<i64> {
            // SAFETY: called only with a pointer that is not null, which has `ndim` values.
            (0..rank).map(|axis| unsafe { *dims.add(axis) } as i64).collect()
        };
        let spec = Spec::new(&read(raw.shape), self.dtype()?)?;
        let strides = (!raw.strides.is_null()).then(|| read(raw.strides));
        Layout::new(spec, strides.as_deref(), raw.buf as usize, Device::Host)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kind_letters_and_sizes_name_dtypes() {
        let named =
            [('b', 1), ('u', 2), ('f', 4), ('c', 16)].map(|(kind, size)| dtype_for(kind, size));
        assert_eq!(named, [Dtype::Bool, Dtype::U16, Dtype::F32, Dtype::C128].map(Some));
        for (kind, size) in [('b', 2), ('f', 16), ('O', 8), ('i', usize::MAX)] {
            assert_eq!(dtype_for(kind, size), None);
        }
    }
}
