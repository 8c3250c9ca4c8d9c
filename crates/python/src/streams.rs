//! Finds the CUDA streams of each side of a crossing, joins them, and lets a body adopt one.

use std::sync::Mutex;

use crossgrad_adapter::cuda::{self, Keeper, Moment, Owner, Stream, policy};
use crossgrad_adapter::{Device, Error, Ordering, Tensor};
use dlpack_rs::ffi::DLDeviceType;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyInt};

use crate::call::Call;
use crate::crossing::Outbound;
use crate::framework::Framework;
use crate::function::Function;
use crate::gpu::explain_gpu_error;
use crate::invoke::Invoke;
use crate::spec::device_from;
use crate::support::{Label, Object, lock, present, raise, type_name, with};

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

/// The streams of a framework that has one for each device, once they are known.
#[derive(Default)]
pub struct FixedStreams(Mutex<Vec<Stream>>);

impl FixedStreams {
    fn get(&self, device: i32) -> Option<Stream> {
        lock(&self.0).iter().copied().find(|s| s.device == device)
    }

    pub fn note(&self, stream: Stream) {
        if self.get(stream.device).is_none() {
            lock(&self.0).push(stream);
        }
    }
}

/// The stream on which `framework` works for `device`, in this thread.
pub fn current(py: Python<'_>, framework: &Framework, device: i32) -> PyResult<Lane> {
    if !framework.names_streams {
        return Ok(Lane { stream: Stream::legacy(device), keeper: None });
    }
    let is_fixed = framework.profile.cuda == Some(Ordering::Own);
    if is_fixed && let Some(stream) = framework.streams.get(device) {
        let keeper = None;
        return Ok(Lane { stream, keeper });
    }
    let arrays = framework.arrays.bind(py);
    let named = arrays.method(intern!(py, "stream"), (device,))?;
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
        let arrays = owner.arrays.bind(py);
        let device = arrays.method(intern!(py, "device"), (array,))?;
        return match device_from(device.extract()?) {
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

/// Makes data that is ready on `ready` safe to read on `reader`.
pub fn join(ready: Option<Stream>, reader: Option<Stream>, label: Label<'_>) -> PyResult<()> {
    match (ready, reader) {
        (Some(ready), Some(reader)) => {
            cuda::order(ready, reader).map_err(|error| raise(&error, label))
        }
        _ => Ok(()),
    }
}

/// Like [`join`], for data that has been ready `since` then. Moves that on to its arrival.
pub fn join_since(
    ready: Option<Stream>,
    since: &mut Moment,
    reader: Stream,
    label: Label<'_>,
) -> PyResult<()> {
    if let Some(ready) = ready {
        *since = cuda::order_since(ready, reader, *since).map_err(|error| raise(&error, label))?;
    }
    Ok(())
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

/// Whether a target with hidden streams reads `function`'s inputs on its working stream alone, so
/// that its importer need not order the others.
pub fn reads_on_one_stream(py: Python<'_>, function: &Function) -> PyResult<bool> {
    if function.framework.get().profile.cuda != Some(Ordering::Own) {
        return Ok(false);
    }
    let (target, name) = (function.target.bind(py), intern!(py, "reads_on_one_stream"));
    target.method(name, (&function.function,))?.extract()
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

/// Lets go of data that a copy, perhaps still queued on `stream`, has read.
pub fn copied(data: Outbound, stream: Option<Stream>) {
    if let (Device::Cuda(_), Some(stream)) = (data.tensor.device(), stream)
        && data.owner.stream() != Some(stream)
    {
        drop(data.read_on(Some(stream)));
    }
}

/// The GPU side of whoever asks for a pass.
#[derive(Clone, Copy)]
pub struct Caller {
    device: i32,
    stream: Option<Stream>,
    owner: Owner,
}

impl Caller {
    /// From the first of the pass's arrays that is on a GPU.
    pub fn of<'a>(arrays: impl IntoIterator<Item = &'a Outbound>) -> Option<Self> {
        arrays.into_iter().find_map(|data| match data.tensor.device() {
            Device::Host => None,
            Device::Cuda(device) => Some(Self { device, stream: data.ready, owner: data.owner }),
        })
    }
}

/// Runs `block`, in which the target works, on the caller's device and if possible its stream.
/// Afterwards the caller's stream is behind all that work, so it may overwrite what it shared.
pub fn pass<T>(
    py: Python<'_>,
    call: &Call,
    caller: Option<Caller>,
    block: impl FnOnce() -> PyResult<T>,
) -> PyResult<T> {
    let outcome = match caller {
        Some(caller) if call.framework().profile.cuda.is_some() => on_gpu(py, call, caller, block),
        _ => block(),
    };
    outcome.inspect_err(|error| explain_gpu_error(py, error))
}

fn on_gpu<T>(
    py: Python<'_>,
    call: &Call,
    caller: Caller,
    block: impl FnOnce() -> PyResult<T>,
) -> PyResult<T> {
    let (target, device) = (call.framework(), caller.device);
    let label = || format!("{}: its {} body", call.name(), target.name);
    let refusal = || raise(&Error::Capture("would have to use another stream"), &label);
    let capturing = caller.stream.is_some_and(cuda::is_capturing);
    if capturing && target.profile.cuda != Some(Ordering::Stream) {
        return Err(refusal());
    }
    if target.profile.cuda == Some(Ordering::Private) {
        let outcome = block();
        let waited = cuda::wait_for_device(device).map_err(|error| raise(&error, &label));
        return outcome.and_then(|value| waited.map(|()| value));
    }
    let home = current(py, target, device)?;
    let away = caller.stream != Some(home.stream);
    if away && !capturing && cuda::is_capturing(home.stream) {
        return Err(refusal());
    }
    let wanted = match cuda::is_ordering() {
        true => policy::stream_for_body(caller.stream, home.stream),
        false => home.stream,
    };
    let arguments = (device, wanted.raw, capturing);
    let arrays = target.arrays.bind(py);
    let switch = || arrays.method(intern!(py, "on_stream"), arguments);
    let scope = target.switches_streams.then(switch).transpose()?.and_then(present);
    let working = if scope.is_some() { wanted } else { home.stream };
    if capturing && caller.stream != Some(working) {
        return Err(refusal());
    }
    let fence =
        (!capturing && policy::needs_fence(caller.owner, home.stream)).then_some(home.stream);
    join(fence, Some(working), &label)?;
    let outcome = match &scope {
        Some(scope) => with(scope, block),
        None => block(),
    };
    let joined = join(Some(working), fence, &label).and(join(Some(working), caller.stream, &label));
    outcome.and_then(|value| joined.map(|()| value))
}
