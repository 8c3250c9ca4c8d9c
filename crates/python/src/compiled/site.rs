//! An operation's place in compiled code, where a call and its derivatives run apart.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use crossgrad_adapter::{Dtype, Subnormals, lock};
use crossgrad_tape::Recipe;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyWeakrefReference;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::call::invocation::Call;
use crate::call::lessons::SiteLesson;
use crate::compiled::launches::Launch;
use crate::framework::loan::Receipt;
use crate::op::keys::random;
use crate::op::operation::Op;

static SITES: Mutex<FxHashMap<i64, Option<Py<PyWeakrefReference>>>> =
    Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

/// A site with a `name` gets the same id in each process, so that a compiler's cache knows its
/// program again. Other ids start at random, so that a program saved elsewhere finds no site here.
pub fn reserve_id(name: Option<u32>) -> i64 {
    static NEXT: LazyLock<AtomicI64> = LazyLock::new(|| AtomicI64::new((random() >> 2) as i64));
    let mut id = name.map_or_else(|| NEXT.fetch_add(1, Relaxed), |name| i64::from(name) << 24);
    let mut sites = lock(&SITES);
    while sites.contains_key(&id) {
        id += 1;
    }
    sites.insert(id, None);
    id
}

#[pyclass(module = "crossgrad._core", frozen, weakref)]
pub struct Site {
    #[pyo3(get)]
    pub id: i64,
    pub op: Py<Op>,
    pub keyed: bool,
    /// Whether it is a first run that a checkpoint will repeat, and returns a ticket for that.
    pub records: bool,
    /// Whether it is that repetition, and takes the ticket.
    pub replays: bool,
    /// Whether its last operand is there only to make it wait for an earlier call.
    pub chained: bool,
    /// Whether it returns a status last in place of failing, as one device of several must.
    pub reports: bool,
    pub witnesses: usize,
    /// Whether it is a derivative that is itself differentiated, so that a later pass follows.
    pub is_followed: AtomicBool,
    /// Whether it is a derivative that runs once after each run of its call, in the same program.
    pub follows_call: bool,
    /// The source's setting as it was when the program was traced.
    pub disabled_64_bit: Option<String>,
    /// As the tracing thread treated them, and so an eager call.
    pub subnormals: Subnormals,
    /// The inputs that the program gathers from several devices.
    pub gathered: OnceLock<Vec<usize>>,
    pub recipe: Mutex<Recipe>,
    pub lesson: Mutex<SiteLesson>,
    /// The latest loan whose node outlived its run.
    pub unsettled: Mutex<Option<Arc<Receipt>>>,
}

impl Site {
    /// Makes the site known by its id, for as long as it lives.
    pub fn register(self, py: Python<'_>) -> PyResult<Bound<'_, Self>> {
        let site = Bound::new(py, self)?;
        if !site.get().follows_call && !site.get().is_call() {
            site.get().op().ledger.note_other_derivative();
        }
        let reference = PyWeakrefReference::new(&site)?.unbind();
        lock(&SITES).insert(site.get().id, Some(reference));
        Ok(site)
    }

    pub fn op(&self) -> &Op {
        self.op.get()
    }

    pub fn call(&self) -> &Call {
        self.op().call.get()
    }

    pub fn is_call(&self) -> bool {
        self.op().recipe.steps.is_empty()
    }

    pub fn lesson(&self) -> SiteLesson {
        *lock(&self.lesson)
    }

    pub fn result_label(&self, py: Python<'_>, i: usize) -> String {
        match self.is_call() {
            true => self.call().output_label(py, i),
            false => format!("{}: a derivative", self.call().name()),
        }
    }

    /// Whether the program takes results of type `found` as `expected`.
    pub fn narrows(&self, found: Dtype, expected: Dtype) -> bool {
        self.disabled_64_bit.is_some() && found.narrowed() == Some(expected)
    }

    pub fn find(py: Python<'_>, id: i64) -> PyResult<Bound<'_, Self>> {
        let reference = lock(&SITES).get(&id).and_then(Option::as_ref).map(|r| r.bind(py).clone());
        let site = reference.map(|reference| reference.upgrade_as::<Self>()).transpose()?;
        site.flatten().ok_or_else(|| {
            PyValueError::new_err(
                "crossgrad: this program calls a wrapped function that does not exist in this \
                 process. A compiled program cannot be saved with its wrapped calls: trace it again.",
            )
        })
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        Launch::withdraw(self.id);
        let reference = lock(&SITES).remove(&self.id);
        drop(reference);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sites_of_one_name_are_numbered_in_order_from_that_name() {
        let ids = [7, 7, 8, 7].map(|name| reserve_id(Some(name)));
        assert_eq!(ids, [7 << 24, (7 << 24) + 1, 8 << 24, (7 << 24) + 2]);
    }

    #[test]
    fn no_id_is_taken_for_one_of_the_handlers_own_negative_ones() {
        let ids = [None, None, Some(u32::MAX)].map(reserve_id);
        assert!(ids.iter().all(|&id| id >= 0) && ids[0] != ids[1]);
    }
}
