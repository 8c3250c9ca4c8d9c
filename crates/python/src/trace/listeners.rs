//! Keeps records for `crossgrad.trace()` and for `logging`, while either listens.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use crossgrad_adapter::lock;
use pyo3::prelude::*;

use crate::trace::record::Record;

/// What one listener keeps at most.
const MAX_RECORDS: usize = 500_000;

static IS_ON: AtomicBool = AtomicBool::new(false);
static LISTENERS: Mutex<Vec<Weak<Mutex<Inbox>>>> = Mutex::new(Vec::new());

#[derive(Default)]
pub struct Inbox {
    pub records: Vec<Arc<Record>>,
    pub dropped: usize,
}

/// Changes the listeners. With none, `tracing` skips an event after one comparison.
fn listeners(change: impl FnOnce(&mut Vec<Weak<Mutex<Inbox>>>)) {
    let mut listeners = lock(&LISTENERS);
    change(&mut listeners);
    IS_ON.store(!listeners.is_empty(), Relaxed);
    tracing::callsite::rebuild_interest_cache();
}

pub fn is_heard() -> bool {
    IS_ON.load(Relaxed)
}

pub fn publish(record: Record) {
    let record = Arc::new(record);
    for inbox in lock(&LISTENERS).iter().filter_map(Weak::upgrade) {
        let mut inbox = lock(&inbox);
        if inbox.records.len() < MAX_RECORDS {
            inbox.records.push(Arc::clone(&record));
        } else {
            inbox.dropped += 1;
        }
    }
}

/// Keeps the records of every thread, from its creation until `stop`.
#[pyclass(module = "crossgrad._core", frozen)]
pub struct Listener(Arc<Mutex<Inbox>>);

impl Listener {
    pub fn start() -> Self {
        let inbox = Arc::default();
        listeners(|listeners| listeners.push(Arc::downgrade(&inbox)));
        Self(inbox)
    }

    pub fn stop(&self) {
        listeners(|listeners| listeners.retain(|other| other.as_ptr() != Arc::as_ptr(&self.0)));
    }

    pub fn inbox(&self) -> MutexGuard<'_, Inbox> {
        lock(&self.0)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.stop();
    }
}
