//! Lets a body work on its caller's device and stream.

use crossgrad_adapter::cuda::{Owner, Stream, policy};
use crossgrad_adapter::{Device, Error, Ordering, cuda};
use pyo3::prelude::*;

use crate::array::outbound::{Outbound, join};
use crate::framework::handle::Framework;
use crate::framework::streams::current;
use crate::py::errors::{explain_gpu_error, raise};
use crate::py::objects::with;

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
pub fn on_callers_stream<T>(
    py: Python<'_>,
    target: &Framework,
    name: &str,
    caller: Option<Caller>,
    block: impl FnOnce() -> PyResult<T>,
) -> PyResult<T> {
    let outcome = match caller {
        Some(caller) if target.profile.cuda.is_some() => on_gpu(py, target, name, caller, block),
        _ => block(),
    };
    outcome.inspect_err(|error| explain_gpu_error(py, error))
}

fn on_gpu<T>(
    py: Python<'_>,
    target: &Framework,
    name: &str,
    caller: Caller,
    block: impl FnOnce() -> PyResult<T>,
) -> PyResult<T> {
    let device = caller.device;
    let label = || format!("{name}: its {} body", target.name);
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
    let scope = target.arrays.on_stream(py, wanted, capturing)?;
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
