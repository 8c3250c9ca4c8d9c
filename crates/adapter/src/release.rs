//! Releases memory away from the consumer that let go of it.
//!
//! A consumer calls our deleter on any thread, often under a lock of its own, while the producer's
//! deleter may need the GIL. Running one inside the other can deadlock. So a returned tensor waits
//! in a queue, which the embedder drains at a safe point.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};

use crate::{Tensor, lock};

static QUEUE: Mutex<Vec<Tensor>> = Mutex::new(Vec::new());
static WAITING: AtomicBool = AtomicBool::new(false);
static WAKE: OnceLock<fn()> = OnceLock::new();

/// Sets the function that arranges for [`drain`] to run soon. It is called on any thread.
pub fn set_waker(wake: fn()) {
    WAKE.get_or_init(|| wake);
}

pub(crate) fn enqueue(tensor: Tensor) {
    let Some(wake) = WAKE.get() else {
        return drop(tensor);
    };
    lock(&QUEUE).push(tensor);
    if !WAITING.swap(true, Ordering::AcqRel) {
        wake();
    }
}

/// Drops the queued tensors, and those that their deleters queue in turn.
pub fn drain() {
    while WAITING.load(Ordering::Acquire) {
        WAITING.store(false, Ordering::SeqCst);
        let queued = std::mem::take(&mut *lock(&QUEUE));
        drop(queued);
    }
}
