//! The XLA FFI handler, through which compiled JAX and TF programs reach the runtime.

mod abi;

use std::ffi::{CString, c_void};
use std::panic::catch_unwind;
use std::sync::{Arc, OnceLock};

use crate::cuda::Stream;
use crate::{Device, Dtype, Error, Layout, Spec, Tensor, cuda};

/// One execution of a custom call. Its tensors are XLA's, and die when the handler returns.
pub struct Frame {
    /// The custom call's `site` attribute.
    pub site: i64,
    /// Names the execution of the whole program.
    pub run: i64,
    pub stream: Option<Stream>,
    pub arguments: Vec<Tensor>,
    pub results: Vec<Tensor>,
}

impl Frame {
    /// Fills a result with 32-bit words, for which no GPU is waited for.
    ///
    /// # Safety
    /// `result` must be one of the results of this frame, which must still be executing.
    pub unsafe fn write_words(&self, words: &[u32], result: &Tensor) -> crate::Result<()> {
        if result.spec().nbytes() != size_of_val(words) {
            return Err(Error::Descriptor("its buffer has the wrong size".into()));
        }
        // SAFETY: the buffer is dense, of this size, and ours alone until the handler returns or
        // its stream moves on.
        unsafe {
            match self.stream {
                Some(stream) => return cuda::write_words(words, result, stream),
                None => (result.address() as *mut u32).copy_from(words.as_ptr(), words.len()),
            }
        }
        Ok(())
    }
}

type Outcome<T> = Result<T, String>;

static RUNNER: OnceLock<fn(&Frame) -> Outcome<()>> = OnceLock::new();

/// Sets the function that fills a frame's results. It may keep the frame's tensors, but must read
/// them later only while XLA holds the same values at those addresses.
pub fn set_runner(runner: fn(&Frame) -> Outcome<()>) {
    RUNNER.get_or_init(|| runner);
}

/// The address of the handler for the host or for CUDA.
pub fn handler(cuda: bool) -> *mut c_void {
    entry_point(cuda) as *mut c_void
}

fn entry_point(cuda: bool) -> abi::Handler {
    if cuda { handle::<true> } else { handle::<false> }
}

/// Registers the handler with a runtime that has no Python entry point for that.
///
/// # Safety
/// `api` must point to an `XLA_FFI_Api`.
pub unsafe fn register(api: *const c_void, name: &str, platform: &str) -> Outcome<()> {
    let bytes = |text: &str| abi::Bytes { start: text.as_ptr(), length: text.len() };
    let mut request = abi::Register {
        header: abi::Header::of::<abi::Register>(),
        name: bytes(name),
        platform: bytes(platform),
        earlier_stages: [None; 3],
        execute: entry_point(platform != "Host"),
        later_stage_and_traits: [0; 2],
    };
    // SAFETY: the caller vouches for `api`, and XLA copies both strings.
    unsafe {
        let api = &*api.cast::<abi::Api>();
        check(api, (api.register)(&mut request), "register the handler")
    }
}

/// # Safety
/// `status` must be null, or an error that `api` made and the caller owns.
unsafe fn check(api: &abi::Api, status: abi::Status, action: &str) -> Outcome<()> {
    if status.is_null() {
        return Ok(());
    }
    let mut request =
        abi::DestroyError { header: abi::Header::of::<abi::DestroyError>(), error: status };
    // SAFETY: the error is ours to destroy.
    unsafe { (api.destroy_error)(&mut request) };
    Err(format!("crossgrad: XLA refused to {action}"))
}

unsafe extern "C" fn handle<const CUDA: bool>(frame: *mut abi::CallFrame) -> abi::Status {
    // SAFETY: XLA passes a valid frame. In a metadata query only its header is set.
    unsafe {
        let extension = (*frame).header.extension;
        if !extension.is_null() && (*extension).kind == abi::EXTENSION_METADATA {
            let metadata = (*extension).metadata;
            // The oldest version, which every supported runtime accepts.
            ((*metadata).version.major, (*metadata).version.minor) = (0, 1);
            (*metadata).traits = 0;
            return std::ptr::null_mut();
        }
    }
    // SAFETY: outside a metadata query the whole frame is set.
    let frame = unsafe { &*frame };
    if frame.stage != abi::STAGE_EXECUTE {
        return std::ptr::null_mut();
    }
    let outcome = catch_unwind(|| {
        let runner = RUNNER.get().ok_or("crossgrad: the runtime is not loaded")?;
        // SAFETY: the frame is XLA's, and the runner reads its memory only while that is valid.
        runner(&unsafe { decode(frame, CUDA) }?)
    });
    let message = match outcome {
        Ok(Ok(())) => return std::ptr::null_mut(),
        Ok(Err(message)) => message.replace('\0', " "),
        Err(_) => "crossgrad: internal error (a panic) in a compiled call".into(),
    };
    let message = CString::new(message).unwrap_or_default();
    let mut request = abi::CreateError {
        header: abi::Header::of::<abi::CreateError>(),
        message: message.as_ptr(),
        code: abi::ERROR_UNKNOWN,
    };
    // SAFETY: the API table outlives the call, and XLA copies the message.
    unsafe { ((*frame.api).create_error)(&mut request) }
}

/// # Safety
/// `frame` must be in its execute stage, after which XLA may reuse the result's memory.
unsafe fn decode(frame: &abi::CallFrame, cuda: bool) -> Outcome<Frame> {
    // SAFETY: the caller vouches for the frame, and so for all that it points to.
    unsafe {
        let api = &*frame.api;
        let stream = match cuda {
            true => Some(Stream::new(
                query(frame, api.device_ordinal, "name its device")?,
                query(frame, api.stream, "name its stream")?,
            )),
            false => None,
        };
        let device = stream.map_or(Device::Host, |stream| Device::Cuda(stream.device));
        Ok(Frame {
            site: site(&frame.attributes)?,
            run: query(frame, api.run_id, "name its run")?,
            stream,
            arguments: tensors(&frame.arguments, device)?,
            results: tensors(&frame.results, device)?,
        })
    }
}

/// # Safety
/// `entry` must belong to the API table of the executing `frame`.
unsafe fn query<T: Default>(
    frame: &abi::CallFrame,
    entry: unsafe extern "C" fn(*mut abi::Query<T>) -> abi::Status,
    action: &str,
) -> Outcome<T> {
    let mut request = abi::Query {
        header: abi::Header::of::<abi::Query<T>>(),
        context: frame.context,
        answer: T::default(),
    };
    // SAFETY: the context is live while the frame executes.
    unsafe { check(&*frame.api, entry(&mut request), action) }?;
    Ok(request.answer)
}

/// # Safety
/// `start` must point to `count` values that outlive the slice, unless `count` is zero.
unsafe fn slice<'a, T>(start: *const T, count: i64) -> &'a [T] {
    match count {
        ..=0 => &[],
        // SAFETY: by the contract.
        _ => unsafe { std::slice::from_raw_parts(start, count as usize) },
    }
}

/// # Safety
/// `attributes` must belong to an executing frame.
unsafe fn site(attributes: &abi::Attributes) -> Outcome<i64> {
    for i in 0..attributes.count as usize {
        // SAFETY: the three arrays have `count` entries, and the kind gives each value's type.
        unsafe {
            let name = &**attributes.names.add(i);
            if slice(name.start, name.length as i64) == b"site"
                && *attributes.kinds.add(i) == abi::ATTRIBUTE_SCALAR
            {
                let scalar = &*(*attributes.values.add(i)).cast::<abi::Scalar>();
                if scalar.dtype == abi::DTYPE_S64 {
                    return Ok(scalar.value.cast::<i64>().read_unaligned());
                }
            }
        }
    }
    Err("crossgrad: the custom call has no 64-bit `site` attribute".into())
}

/// # Safety
/// `list` must belong to an executing frame, after which XLA may reuse the tensors' memory.
unsafe fn tensors(list: &abi::Buffers, device: Device) -> Outcome<Vec<Tensor>> {
    let fault = |error| format!("crossgrad: a buffer of the compiled call {error}");
    // SAFETY: every entry is a buffer, which is dense and lives as long as the frame.
    let borrow = |&buffer: &*const abi::Buffer| unsafe {
        let buffer = &*buffer;
        let dtype = Dtype::from_xla(buffer.dtype)
            .ok_or_else(|| format!("crossgrad: XLA type {} is not supported", buffer.dtype))?;
        let spec = Spec::new(slice(buffer.dims, buffer.rank), dtype).map_err(fault)?;
        let layout = Layout::new(spec, None, buffer.data as usize, device).map_err(fault)?;
        Ok(Tensor::new(layout, false, Arc::new(())))
    };
    // SAFETY: the list has `count` entries.
    let buffers = unsafe { slice(list.buffers, list.count) }.iter();
    // SAFETY: as above. A token only orders the call, and holds nothing.
    buffers.filter(|&&buffer| unsafe { (*buffer).dtype } != abi::DTYPE_TOKEN).map(borrow).collect()
}
