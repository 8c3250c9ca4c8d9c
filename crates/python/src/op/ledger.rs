//! One traced call's part of the store, and its runs on record.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};

use crossgrad_adapter::cuda::replay::Run;
use crossgrad_adapter::lock;
use crossgrad_tape::{Key, Origin, Store};
use pyo3::prelude::*;

use crate::call::lessons::PassLesson;
use crate::call::node::Node;
use crate::call::second_runs::Ticket;
use crate::op::keys::Words;
use crate::op::log::Log;
use crate::op::residuals;
use crate::op::residuals::{Kept, STORE, fit_budget_to};
use crate::op::samples::Samples;

/// One run of a body.
#[derive(Clone)]
pub struct Record {
    /// The state that it began with.
    pub ticket: Arc<Ticket>,
    pub samples: Option<Arc<Samples>>,
}

/// The only key that a call has written in a program's run so far, and where.
#[derive(Clone, Copy)]
struct Written {
    run: i64,
    only: Option<(usize, Words)>,
}

/// One traced call's part of the store.
#[derive(Default)]
pub struct Ledger {
    id: OnceLock<u64>,
    first_runs: Mutex<Log<Record>>,
    written: Mutex<Option<Written>>,
    pub lesson: PassLesson,
    /// Whether there is a derivative other than one that directly follows the call.
    other_derivatives: AtomicBool,
    /// Whether the key finder sees the keys that its programs return.
    searchable: AtomicBool,
}

impl Ledger {
    fn id(&self) -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        *self.id.get_or_init(|| NEXT.fetch_add(1, Relaxed))
    }

    /// Makes room for the residuals of a run that is about to start. Where a program does not name
    /// its runs, each call counts as one.
    pub fn begin(&self, py: Python<'_>, run: Option<i64>) -> PyResult<()> {
        if self.make_room(run) && run.is_some() {
            residuals::sweep(py, run)?;
        }
        Ok(())
    }

    /// The part of [`Self::begin`] that needs no GIL. Returns whether a sweep is due.
    pub fn make_room(&self, run: Option<i64>) -> bool {
        static UNNAMED: AtomicI64 = AtomicI64::new(i64::MIN);
        let origin = Origin {
            call: self.id(),
            run: run.unwrap_or_else(|| UNNAMED.fetch_add(1, Relaxed)),
            searchable: self.searchable.load(Relaxed),
        };
        let mut store = lock(&STORE);
        let (old, has_piled_up) = (store.begin(origin), store.wants_sweep(Some(origin.call)));
        drop(store);
        drop(old);
        has_piled_up
    }

    pub fn keep(&self, kept: Kept, bytes: usize) -> Words {
        if let Kept::Node(node) = &kept {
            fit_budget_to(node.get());
        }
        let (key, evicted) = lock(&STORE).insert(kept, bytes, self.id());
        drop(evicted);
        key.to_words()
    }

    /// The residuals under `key`. A pass that `is_followed` by another does not use them up.
    pub fn fetch(&self, py: Python<'_>, key: Words, is_followed: bool) -> Option<Py<Node>> {
        self.look_up(key, is_followed, |kept| kept.clone_ref(py))?.into_node(py)
    }

    /// [`Self::fetch`] for a replayed run, with no need of the GIL.
    pub fn fetch_run(&self, key: Words, is_followed: bool) -> Option<Arc<Run>> {
        self.look_up(key, is_followed, |kept| kept.run().cloned())?
    }

    fn look_up<T>(
        &self,
        key: Words,
        is_followed: bool,
        read: impl FnOnce(&Kept) -> T,
    ) -> Option<T> {
        let look_up = if is_followed { Store::peek } else { Store::fetch };
        look_up(&mut lock(&STORE), Key::from_words(key), self.id()).map(read)
    }

    pub fn remove(&self, key: Words) {
        let node = lock(&STORE).remove(Key::from_words(key));
        drop(node);
    }

    pub fn note_searchable(&self) {
        self.searchable.store(true, Relaxed);
    }

    pub fn note_other_derivative(&self) {
        self.other_derivatives.store(true, Relaxed);
    }

    pub fn has_other_derivatives(&self) -> bool {
        self.other_derivatives.load(Relaxed)
    }

    pub fn record(
        &self,
        py: Python<'_>,
        key: Words,
        record: Record,
        run: Option<i64>,
    ) -> PyResult<()> {
        let aged = lock(&self.first_runs).add(key, record, run);
        drop(aged.dropped);
        // An old ticket keeps its generators, which are small, but not all that the body stored.
        aged.stale.iter().try_for_each(|record| record.ticket.forget_objects(py))
    }

    pub fn first_run(&self, key: Words) -> Option<Record> {
        lock(&self.first_runs).find(key)
    }

    pub fn note_written(&self, run: i64, address: usize, key: Words) {
        let mut written = lock(&self.written);
        let is_first = written.is_none_or(|written| written.run != run);
        *written = Some(Written { run, only: is_first.then_some((address, key)) });
    }

    /// The key at a device address, where that is certain without reading it: the call ran once in
    /// this run, and wrote its key there.
    pub fn written_at(&self, run: i64, address: usize) -> Option<Words> {
        let written = (*lock(&self.written)).filter(|written| written.run == run)?;
        written.only.filter(|(at, _)| *at == address).map(|(_, key)| key)
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        if let Some(&id) = self.id.get() {
            let forgotten = lock(&STORE).forget(id);
            drop(forgotten);
        }
    }
}
