//! Sees to it that queued buffers are released, though nothing enters the runtime.
//!
//! The main thread does that in a pending call. While it is blocked, a thread of ours steps in. That
//! thread polls, since waking it would cost each call a system call, and ends when nothing is queued.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use crossgrad_adapter::release;
use pyo3::prelude::*;

use crate::py::gate::{drain, enter_from_outside, is_closed};

const POLL: Duration = Duration::from_millis(20);
/// The thread outlasts the gaps of a training loop.
const IDLE_POLLS: usize = 100;
/// How long a fork waits for the thread, whose deleter may need a lock that the forking thread has.
const PATIENCE: Duration = Duration::from_secs(1);

static IS_SCHEDULED: AtomicBool = AtomicBool::new(false);
static IS_POLLING: AtomicBool = AtomicBool::new(false);
/// How often the queue has gone from empty to waiting.
static WAKES: AtomicUsize = AtomicUsize::new(0);
static FORKS: AtomicUsize = AtomicUsize::new(0);

/// Runs on any thread. Once the gate is closed, queued buffers are left to the operating system.
pub fn wake() {
    let Some(_permit) = enter_from_outside() else { return };
    WAKES.fetch_add(1, SeqCst);
    if !IS_POLLING.load(SeqCst) {
        start();
    }
    // CPython's queue of pending calls is short and shared, so at most one of ours is in it.
    if IS_SCHEDULED.swap(true, SeqCst) {
        return;
    }
    // SAFETY: this may be called without the GIL, and the permit keeps the interpreter alive.
    if unsafe { pyo3::ffi::Py_AddPendingCall(Some(pending_drain), std::ptr::null_mut()) } != 0 {
        IS_SCHEDULED.store(false, SeqCst);
    }
}

extern "C" fn pending_drain(_: *mut c_void) -> c_int {
    IS_SCHEDULED.store(false, SeqCst);
    if !is_closed() {
        let _ = std::panic::catch_unwind(|| Python::attach(drain));
    }
    0
}

fn is_wanted() -> bool {
    FORKS.load(SeqCst) == 0 && !is_closed()
}

#[cold]
fn start() {
    if is_wanted() && !IS_POLLING.swap(true, SeqCst) {
        let spawned = thread::Builder::new().name("crossgrad-free".into()).spawn(|| {
            let _ = std::panic::catch_unwind(poll);
            IS_POLLING.store(false, SeqCst);
            // What was queued just now has not started a thread.
            if release::is_waiting() {
                start();
            }
        });
        if spawned.is_err() {
            IS_POLLING.store(false, SeqCst);
        }
    }
}

fn poll() {
    let (mut seen, mut idle) = (WAKES.load(SeqCst), 0);
    while idle < IDLE_POLLS && is_wanted() {
        thread::sleep(POLL);
        let wakes = WAKES.load(SeqCst);
        // The GIL is taken only for buffers that have waited for a whole period.
        if wakes == seen
            && release::is_waiting()
            && let Some(permit) = enter_from_outside()
        {
            permit.attach(drain);
        }
        (seen, idle) = (wakes, if wakes == seen { idle + 1 } else { 0 });
    }
}

/// Ends the thread before a fork, so that the child inherits no deleter that is half done.
pub fn pause() {
    FORKS.fetch_add(1, SeqCst);
    let deadline = Instant::now() + PATIENCE;
    while IS_POLLING.load(SeqCst) && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(1));
    }
}

pub fn resume() {
    // This library may have been loaded while the fork was under way.
    let _ = FORKS.fetch_update(SeqCst, SeqCst, |forks| forks.checked_sub(1));
    if release::is_waiting() {
        start();
    }
}

/// In a forked child, which has none of the other threads.
pub fn reset() {
    FORKS.store(0, SeqCst);
    IS_POLLING.store(false, SeqCst);
    IS_SCHEDULED.store(false, SeqCst);
    if release::is_waiting() {
        wake();
    }
}
