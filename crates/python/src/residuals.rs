//! The process's store of residuals, and the keys by which compiled code refers to it.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, OnceLock, Weak};

use crossgrad_adapter::{Device, Dtype, Spec, Tensor, cuda, host};
use crossgrad_tape::{Key, Origin, Store};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::node::Node;
use crate::support::{lock, raise};

const DEFAULT_BUDGET: usize = 4 << 30;
/// How many of a call's latest runs can be replayed with their random state.
const MAX_TICKETS: usize = 1024;

pub type Words = [u32; 4];

/// What compilers pad with, and what a run that has no derivative returns.
pub const NO_KEY: Words = [0; 4];

static STORE: LazyLock<Mutex<Store<Py<Node>>>> =
    LazyLock::new(|| Mutex::new(Store::new(DEFAULT_BUDGET, random())));

/// Whether the budget was set by the user, or has been fitted to a GPU.
static BUDGET_CHOSEN: AtomicBool = AtomicBool::new(false);

/// A GPU's usual step holds more than the host's default, and would then be recomputed each time.
fn fit_budget_to(node: &Node) {
    if BUDGET_CHOSEN.load(Relaxed) {
        return;
    }
    let mut devices = node.outputs.iter().map(|slot| slot.target_device);
    if let Some(Device::Cuda(device)) = devices.find(|&device| device != Device::Host) {
        set_residual_budget(DEFAULT_BUDGET.max(cuda::total_memory(device).unwrap_or(0) / 2));
    }
}

pub fn random() -> u64 {
    RandomState::new().hash_one(0)
}

pub fn key_spec() -> Spec {
    Spec::new(&[4], Dtype::I32).expect("four words are a valid shape")
}

pub fn key_tensor(words: Words) -> PyResult<Tensor> {
    let fill = |bytes: &mut [u8]| bytes.copy_from_slice(words.map(u32::to_ne_bytes).as_flattened());
    host::filled(&key_spec(), fill).map_err(|error| raise(&error, &|| "A key".into()))
}

/// The key in a host tensor. Batching may have repeated it, and padded it with [`NO_KEY`].
pub fn read_key(tensor: &Tensor) -> PyResult<Words> {
    let mut words = Vec::with_capacity(4);
    if tensor.dtype().size() == 4 {
        host::for_each_element(tensor, |bytes| {
            words.push(u32::from_ne_bytes(std::array::from_fn(|i| bytes[i])))
        });
    }
    let mut keys = words.as_chunks().0.iter().filter(|&&key| key != NO_KEY);
    let key = keys.next().copied().unwrap_or(NO_KEY);
    if tensor.shape().last() != Some(&4) || keys.any(|&other| other != key) {
        return Err(PyValueError::new_err(
            "crossgrad: one batch mixes the residuals of separate calls. Batch the call together \
             with its derivative.",
        ));
    }
    Ok(key)
}

struct Pin(Key);

impl Drop for Pin {
    fn drop(&mut self) {
        let node = lock(&STORE).remove(self.0);
        drop(node);
    }
}

/// A key that keeps `node` for as long as the key's own memory lives.
pub fn pin(node: Py<Node>) -> PyResult<Tensor> {
    let pin = Pin(lock(&STORE).pin(node));
    Ok(key_tensor(pin.0.to_words())?.guarded_by(pin))
}

/// The node that [`pin`] made this key for, while the key's memory lives.
pub fn pinned(py: Python<'_>, key: Words) -> Option<Py<Node>> {
    // No ledger has this number, and a pinned entry answers to any.
    lock(&STORE).fetch(Key::from_words(key), u64::MAX).map(|node| node.clone_ref(py))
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
    /// The random states that the latest runs began with.
    tickets: Mutex<VecDeque<(Words, Py<PyAny>)>>,
    written: Mutex<Option<Written>>,
    /// Whether every derivative so far found the call's inputs where the call had them.
    inputs_stay_put: Mutex<Option<bool>>,
    /// Whether there is a derivative other than one that directly follows the call.
    other_derivatives: AtomicBool,
    /// For a program that does not name its runs: a number for the latest one, which lasts for as
    /// long as the memory of its first key. So the steps of a long loop are one run.
    unnamed_run: Mutex<(i64, Weak<()>)>,
}

impl Ledger {
    fn id(&self) -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        *self.id.get_or_init(|| NEXT.fetch_add(1, Relaxed))
    }

    /// Makes room for the residuals of a run that is about to start.
    pub fn begin(&self, run: Option<i64>) {
        let run = run.unwrap_or_else(|| {
            let (number, first_key) = &mut *lock(&self.unnamed_run);
            *number -= i64::from(first_key.strong_count() == 0);
            *number
        });
        let old = lock(&STORE).begin(Origin { call: self.id(), run });
        drop(old);
    }

    /// A key for a program that does not name its runs.
    pub fn key_of_unnamed_run(&self, words: Words) -> PyResult<Tensor> {
        let key = key_tensor(words)?;
        let (_, first_key) = &mut *lock(&self.unnamed_run);
        if words == NO_KEY || first_key.strong_count() > 0 {
            return Ok(key);
        }
        let alive = Arc::new(());
        *first_key = Arc::downgrade(&alive);
        Ok(key.guarded_by(alive))
    }

    pub fn keep(&self, node: Py<Node>, bytes: usize, ticket: Option<Py<PyAny>>) -> Words {
        fit_budget_to(node.get());
        let (key, evicted) = lock(&STORE).insert(node, bytes, self.id());
        drop(evicted);
        if let Some(ticket) = ticket {
            let mut tickets = lock(&self.tickets);
            tickets.push_back((key.to_words(), ticket));
            let oldest = (tickets.len() > MAX_TICKETS).then(|| tickets.pop_front());
            drop(tickets);
            drop(oldest);
        }
        key.to_words()
    }

    pub fn fetch(&self, py: Python<'_>, key: Words) -> Option<Py<Node>> {
        lock(&STORE).fetch(Key::from_words(key), self.id()).map(|node| node.clone_ref(py))
    }

    pub fn remove(&self, key: Words) {
        let node = lock(&STORE).remove(Key::from_words(key));
        drop(node);
    }

    pub fn note_other_derivative(&self) {
        self.other_derivatives.store(true, Relaxed);
    }

    pub fn has_other_derivatives(&self) -> bool {
        self.other_derivatives.load(Relaxed)
    }

    pub fn ticket(&self, py: Python<'_>, key: Words) -> Option<Py<PyAny>> {
        let tickets = lock(&self.tickets);
        tickets.iter().rev().find(|(of, _)| *of == key).map(|(_, ticket)| ticket.clone_ref(py))
    }

    pub fn note_inputs(&self, stayed_put: bool) {
        *lock(&self.inputs_stay_put).get_or_insert(true) &= stayed_put;
    }

    pub fn inputs_stay_put(&self) -> bool {
        *lock(&self.inputs_stay_put) == Some(true)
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

/// Sets how many bytes of residuals compiled calls may hold, and returns the previous budget.
#[pyfunction]
pub fn set_residual_budget(nbytes: usize) -> usize {
    BUDGET_CHOSEN.store(true, Relaxed);
    let mut store = lock(&STORE);
    let (previous, evicted) = (store.budget(), store.set_budget(nbytes));
    drop(store);
    drop(evicted);
    previous
}

/// The number of entries in the store, and their bytes.
pub fn held() -> (usize, usize) {
    let store = lock(&STORE);
    (store.len(), store.bytes())
}
