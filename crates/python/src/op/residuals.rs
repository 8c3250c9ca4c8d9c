//! The process's store of residuals.

use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use crossgrad_adapter::{Device, Tensor, cuda, lock};
use crossgrad_tape::{Key, Store};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::call::node::Node;
use crate::call::replay::node_of;
use crate::op::keys::{Words, key_tensor, random};
use crate::py::objects::present;
use crossgrad_adapter::cuda::replay::Run;

const DEFAULT_BUDGET: usize = 4 << 30;

pub enum Kept {
    Node(Py<Node>),
    /// A run that was made without the GIL, and a weak reference to its `Capture`.
    Replayed(Arc<Run>, Arc<Py<PyAny>>),
}

impl Kept {
    pub fn clone_ref(&self, py: Python<'_>) -> Self {
        match self {
            Self::Node(node) => Self::Node(node.clone_ref(py)),
            Self::Replayed(run, capture) => Self::Replayed(Arc::clone(run), Arc::clone(capture)),
        }
    }

    pub fn run(&self) -> Option<&Arc<Run>> {
        match self {
            Self::Node(node) => node.get().replayed.as_ref().map(|replayed| &replayed.run),
            Self::Replayed(run, _) => Some(run),
        }
    }

    /// There is none once a replayed run's capture is gone.
    pub fn into_node(self, py: Python<'_>) -> Option<Py<Node>> {
        match self {
            Self::Node(node) => Some(node),
            Self::Replayed(run, capture) => {
                let capture = capture.bind(py).call0().ok()?.cast_into().ok()?;
                node_of(&capture, run, None, None).ok()?
            }
        }
    }
}

pub static STORE: LazyLock<Mutex<Store<Kept>>> =
    LazyLock::new(|| Mutex::new(Store::new(DEFAULT_BUDGET, random())));

/// Whether the budget was set by the user, or has been fitted to a GPU.
static BUDGET_CHOSEN: AtomicBool = AtomicBool::new(false);

/// A GPU's usual step holds more than the host's default, and would then be recomputed each time.
pub fn fit_budget_to(node: &Node) {
    if BUDGET_CHOSEN.load(Relaxed) {
        return;
    }
    let mut devices = node.outputs.iter().map(|port| port.target_device);
    if let Some(Device::Cuda(device)) = devices.find(|&device| device != Device::Host) {
        set_budget(DEFAULT_BUDGET.max(cuda::total_memory(device).unwrap_or(0) / 2));
    }
}

struct Owner(Key);

impl Drop for Owner {
    fn drop(&mut self) {
        let node = lock(&STORE).remove(self.0);
        drop(node);
    }
}

/// A key that keeps `node` for as long as the key's own memory lives.
pub fn owning_key(node: Py<Node>) -> PyResult<Tensor> {
    let owner = Owner(lock(&STORE).insert_owned(Kept::Node(node)));
    Ok(key_tensor(owner.0.to_words())?.guarded_by(owner))
}

/// The node that [`owning_key`] made this key for, while the key's memory lives.
pub fn owned_by(py: Python<'_>, key: Words) -> Option<Py<Node>> {
    // No ledger has this number, and an entry that its key owns answers to any.
    let kept = lock(&STORE).fetch(Key::from_words(key), u64::MAX).map(|kept| kept.clone_ref(py));
    kept?.into_node(py)
}

/// A key whose entry does not age for as long as the key's own memory lives.
pub fn holding(words: Words) -> PyResult<Tensor> {
    let holder = lock(&STORE).hold(Key::from_words(words));
    Ok(key_tensor(words)?.guarded_by(holder))
}

/// Returns the bytes of all arrays that may be keys, or `None` if some may be out of its sight.
static KEY_FINDER: OnceLock<Py<PyAny>> = OnceLock::new();

pub fn set_key_finder(finder: Py<PyAny>) {
    KEY_FINDER.get_or_init(|| finder);
}

/// How many programs are inside a call, on all threads.
pub static IN_FLIGHT: AtomicUsize = AtomicUsize::new(0);

/// Frees the unused residuals whose keys are gone. `running` is the program that asks, if one does.
pub fn sweep(py: Python<'_>, running: Option<i64>) -> PyResult<()> {
    // The keys inside a program cannot be seen, so no other may be under way.
    let is_alone = || IN_FLIGHT.load(Relaxed) == usize::from(running.is_some());
    let finder = KEY_FINDER.get().filter(|_| is_alone() && lock(&STORE).wants_sweep(None));
    let found = finder.map(|finder| finder.bind(py).call1((running.is_some(),))).transpose()?;
    let Some(found) = found.and_then(present).filter(|_| is_alone()) else {
        return Ok(());
    };
    let words = found.cast::<PyBytes>()?.as_bytes().as_chunks().0.as_chunks::<4>().0.iter();
    let alive: HashSet<_> = words.map(|key| Key::from_words(key.map(u32::from_ne_bytes))).collect();
    let dead = lock(&STORE).sweep(|key| alive.contains(&key), running);
    drop(dead);
    Ok(())
}

/// Returns the previous budget.
pub fn set_budget(nbytes: usize) -> usize {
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
