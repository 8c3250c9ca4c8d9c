//! Lets other threads reach the interpreter until it exits, and keeps them out afterwards.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use crossgrad_adapter::release;
use pyo3::prelude::*;

use crate::py::freezing;

/// How long the exit waits for bodies that are still running on a compiler's own threads.
const GRACE: Duration = Duration::from_secs(30);

static CLOSED: AtomicBool = AtomicBool::new(false);
static INSIDE: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// This thread's share of `INSIDE`, which is all that a forked child has.
    static OWN: Cell<usize> = const { Cell::new(0) };
}

/// While a counted permit exists, the interpreter does not begin to finalize.
pub struct Permit {
    is_counted: bool,
}

impl Permit {
    /// Takes the GIL in a callback from foreign code. `Python::attach` alone would assume it held
    /// when a wrapped call is further up this thread's stack, though that code has released it.
    pub fn attach<T>(&self, callback: impl FnOnce(Python<'_>) -> T) -> T {
        struct Held(pyo3::ffi::PyGILState_STATE);
        impl Drop for Held {
            fn drop(&mut self) {
                // SAFETY: the state is from this thread's matching `PyGILState_Ensure`.
                unsafe { pyo3::ffi::PyGILState_Release(self.0) }
            }
        }
        freezing::protect_this_thread();
        // SAFETY: the permit keeps the interpreter alive, or the thread freezes here.
        let _held = Held(unsafe { pyo3::ffi::PyGILState_Ensure() });
        Python::attach(callback)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if self.is_counted {
            OWN.set(OWN.get() - 1);
            INSIDE.fetch_sub(1, SeqCst);
        }
    }
}

/// Admits a handler of compiled code.
pub fn enter() -> Option<Permit> {
    // SAFETY: this reads a thread-local slot, which is empty once the interpreter is gone.
    if unsafe { pyo3::ffi::PyGILState_GetThisThreadState() }.is_null() {
        return enter_from_outside();
    }
    // Python code on this thread launched the program, so the exit treats it as an eager call.
    Some(Permit { is_counted: false })
}

pub fn enter_from_outside() -> Option<Permit> {
    OWN.set(OWN.get() + 1);
    INSIDE.fetch_add(1, SeqCst);
    let permit = Permit { is_counted: true };
    (!CLOSED.load(SeqCst)).then_some(permit)
}

/// Begins each entry to the runtime, and releases the buffers that consumers have let go of.
pub fn drain(_attached: Python<'_>) {
    freezing::protect_this_thread();
    release::drain();
}

pub fn shut_down(py: Python<'_>) {
    // Each adapter has this run before its framework's exit hooks, but one wait is enough.
    let grace = if CLOSED.swap(true, SeqCst) { Duration::ZERO } else { GRACE };
    let deadline = Instant::now() + grace;
    py.detach(|| {
        while INSIDE.load(SeqCst) > 0 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    });
    drain(py);
    crossgrad_adapter::cuda::shut_down();
}

pub fn is_closed() -> bool {
    CLOSED.load(SeqCst)
}

/// In a forked child, which has none of the other threads.
pub fn reset() {
    INSIDE.store(OWN.get(), SeqCst);
}
