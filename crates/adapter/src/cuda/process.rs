//! The process's counters and switches.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::Result;

pub(super) struct Counters {
    pub waits: AtomicUsize,
    pub transfers: AtomicUsize,
    pub allocated: AtomicUsize,
}

pub(super) static COUNTERS: Counters = Counters {
    waits: AtomicUsize::new(0),
    transfers: AtomicUsize::new(0),
    allocated: AtomicUsize::new(0),
};

static ORDERING: AtomicBool = AtomicBool::new(true);

/// Turns joins and deferred release off or on. Off gives wrong results: the race tests use it to
/// prove that they can fail.
pub fn set_ordering(on: bool) {
    ORDERING.store(on, Relaxed);
}

pub fn is_ordering() -> bool {
    ORDERING.load(Relaxed)
}

type Blocker = fn(&mut (dyn FnMut() + Send));

static BLOCKER: OnceLock<Blocker> = OnceLock::new();

/// Sets the function that runs each call that may wait for the GPU. Queued work can include host
/// callbacks, so it must give up any lock that those need.
pub fn set_blocker(blocker: Blocker) {
    BLOCKER.get_or_init(|| blocker);
}

pub(super) fn blocking<T: Send>(mut call: impl FnMut() -> Result<T> + Send) -> Result<T> {
    let Some(blocker) = BLOCKER.get() else {
        return call();
    };
    let mut outcome = None;
    blocker(&mut || outcome = Some(call()));
    outcome.unwrap_or_else(call)
}
