//! Finds the CUDA streams of each side of a crossing, and joins them.

use crossgrad_adapter::cuda::{Keeper, Moment, Owner, Stream};
use crossgrad_adapter::{Device, Error, Ordering, Tensor, cuda};
use dlpack_rs::ffi::DLDeviceType;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyInt};

use crate::array::outbound::{Outbound, join_since};
use crate::framework::handle::Framework;
use crate::py::errors::{Label, raise};
use crate::py::objects::{Object, type_name};

/// No stream lies in the first page of memory, so such a handle is a slip.
const LOWEST_HANDLE: usize = 4096;

/// A stream, with whatever keeps its handle valid.
pub struct Lane {
    pub stream: Stream,
    keeper: Option<Keeper>,
}

impl Lane {
    pub fn new(device: i32, named: &Object<'_>) -> PyResult<Self> {
        let stream = Stream::new(device, handle_of(named)?);
        let is_object = !named.is_instance_of::<PyInt>() && stream.raw != Stream::LEGACY;
        let keeper = is_object.then(|| cuda::keep_alive(stream, named.clone().unbind()));
        Ok(Self { stream, keeper })
    }
}

/// The raw handle of a stream object, or of a handle.
pub fn handle_of(stream: &Object<'_>) -> PyResult<usize> {
    let py = stream.py();
    let handle = if stream.is_instance_of::<PyInt>() && !stream.is_instance_of::<PyBool>() {
        stream.clone()
    } else if let Some(describe) = stream.getattr_opt(intern!(py, "__cuda_stream__"))? {
        describe.call0()?.get_item(1)?
    } else if let Some(handle) = stream.getattr_opt(intern!(py, "cuda_stream"))? {
        handle
    } else if let Some(handle) = stream.getattr_opt(intern!(py, "ptr"))? {
        handle
    } else {
        return Err(PyTypeError::new_err(format!(
            "stream must be a torch or CuPy stream, an object with __cuda_stream__, or a raw \
             handle, not {}.",
            type_name(stream)
        )));
    };
    match handle.extract() {
        Ok(raw @ (0..=2 | LOWEST_HANDLE..)) => Ok(raw),
        _ => Err(PyValueError::new_err(format!("{handle} is not the handle of a CUDA stream."))),
    }
}

/// The stream on which `framework` works for `device`, in this thread.
pub fn current(py: Python<'_>, framework: &Framework, device: i32) -> PyResult<Lane> {
    let is_fixed = framework.profile.cuda == Some(Ordering::Own);
    if is_fixed && let Some(stream) = framework.streams.get(device) {
        let keeper = None;
        return Ok(Lane { stream, keeper });
    }
    let Some(named) = framework.arrays.stream(py, device)? else {
        return Ok(Lane { stream: Stream::legacy(device), keeper: None });
    };
    let lane = Lane::new(device, &named)?;
    if is_fixed {
        framework.streams.note(lane.stream);
    }
    Ok(lane)
}

/// Who will read an array that is being exported.
#[derive(Clone, Copy)]
pub enum Reader<'a> {
    Framework(&'a Framework),
    /// The runtime itself, on this stream or else the legacy one.
    Stream(Option<Stream>),
}

/// The stream that an exporter is asked to make `array` ready on, if it does that itself.
pub fn before_export(
    array: &Object<'_>,
    owner: Option<&Framework>,
    reader: Reader<'_>,
) -> PyResult<Option<Stream>> {
    let py = array.py();
    if let Some(owner) = owner {
        if owner.profile.cuda != Some(Ordering::Own) {
            return Ok(None);
        }
        return match owner.arrays.device(array)? {
            Device::Host => Ok(None),
            Device::Cuda(ordinal) => Ok(Some(current(py, owner, ordinal)?.stream)),
        };
    }
    let Some(locate) = array.getattr_opt("__dlpack_device__")? else {
        return Ok(None);
    };
    let (kind, ordinal): (u32, i32) = locate.call0()?.extract()?;
    Ok(match (kind, reader) {
        (DLDeviceType::kDLCUDA | DLDeviceType::kDLCUDAManaged, reader) => Some(match reader {
            Reader::Framework(framework) => current(py, framework, ordinal)?.stream,
            Reader::Stream(stream) => Stream::on(ordinal, stream),
        }),
        _ => None,
    })
}

/// What `framework` has just exported, with the stream on which it is ready.
pub fn after_export(
    py: Python<'_>,
    framework: &Framework,
    tensor: Tensor,
    label: Label<'_>,
) -> PyResult<Outbound> {
    let Device::Cuda(device) = tensor.device() else {
        return Ok(Outbound::ready_on(tensor, None));
    };
    let ordering = framework.profile.cuda.unwrap_or(Ordering::Private);
    if ordering == Ordering::Private {
        cuda::wait_for_device(device).map_err(|error| raise(&error, label))?;
        return Ok(Outbound::ready_on(tensor, None));
    }
    let Lane { stream, keeper } = current(py, framework, device)?;
    let tensor = match keeper {
        Some(keeper) => tensor.guarded_by(keeper),
        None => tensor,
    };
    Ok(Outbound {
        since: cuda::now(),
        owner: Owner::of(ordering, stream),
        ..Outbound::ready_on(tensor, Some(stream))
    })
}

/// The stream on which `receiver` gets data on `device`, once that is ready there.
pub fn handover(
    py: Python<'_>,
    ready: Option<Stream>,
    since: &mut Moment,
    receiver: &Framework,
    device: Device,
    label: Label<'_>,
) -> PyResult<Option<Lane>> {
    let Device::Cuda(ordinal) = device else {
        return Ok(None);
    };
    // Even looking for a hidden stream would break the capture.
    if receiver.profile.cuda != Some(Ordering::Stream) && ready.is_some_and(cuda::is_capturing) {
        return Err(raise(&Error::Capture("would have to change stream"), label));
    }
    let lane = current(py, receiver, ordinal)?;
    join_since(ready, since, lane.stream, label)?;
    Ok(Some(lane))
}

/// The tensor that `receiver` may import. It outlives the receiver's work on it.
pub fn before_load(data: Outbound, receiver: &Framework, label: Label<'_>) -> PyResult<Tensor> {
    match data.tensor.device() {
        Device::Cuda(device) if receiver.profile.cuda == Some(Ordering::Private) => {
            cuda::wait_for_device(device).map_err(|error| raise(&error, label))?;
            Ok(cuda::read_anywhere(&data.tensor, device))
        }
        _ => Ok(data.tensor),
    }
}
