//! Residuals that wait for the backward pass of a compiled program, within a byte budget.
//!
//! That pass may come never, once or many times, and mostly nothing says which. So an entry leaves
//! - when a pass that is known to be the last removes it;
//! - once it has been used and its call runs again (a training loop holds one step);
//! - when it was never used and its call has since run in many more programs;
//! - oldest first, when the budget is exceeded.
//!
//! Methods return the payloads that they remove, for the caller to drop once it holds no lock.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use slotmap::{DefaultKey, Key as _, KeyData, SlotMap};

/// For how many program runs an unused entry waits, until a miss shows that it must wait longer.
const FIRST_PATIENCE: u64 = 64;
/// What an entry is charged at least, so that the budget bounds their number too.
const MINIMUM_BYTES: usize = 4096;

/// Names one entry for ever. The serial number is never reused, whatever happens to the slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Key {
    slot: u64,
    serial: u64,
}

impl Key {
    pub fn to_words(self) -> [u32; 4] {
        let Self { slot, serial } = self;
        [slot, slot >> 32, serial, serial >> 32].map(|word| word as u32)
    }

    pub fn from_words(words: [u32; 4]) -> Self {
        let join = |low: u32, high: u32| u64::from(high) << 32 | u64::from(low);
        Self { slot: join(words[0], words[1]), serial: join(words[2], words[3]) }
    }
}

/// Where an entry comes from.
#[derive(Debug, Clone, Copy)]
pub struct Origin {
    /// The traced call.
    pub call: u64,
    /// The run of the program around it.
    pub run: i64,
}

struct Entry<P> {
    payload: P,
    serial: u64,
    bytes: usize,
    /// `None` for a pinned entry.
    call: Option<u64>,
}

#[derive(Default)]
struct History {
    last_run: Option<i64>,
    runs: u64,
    patience: u64,
    /// The newest entry that waited in vain.
    expired: u64,
    /// By serial number, the run that made each entry.
    unused: BTreeMap<u64, u64>,
    used: BTreeSet<u64>,
}

pub struct Store<P> {
    entries: SlotMap<DefaultKey, Entry<P>>,
    /// The entries that are not pinned, by serial number.
    by_age: BTreeMap<u64, DefaultKey>,
    calls: HashMap<u64, History>,
    serial: u64,
    bytes: usize,
    budget: usize,
}

impl<P> Store<P> {
    /// A random `first_serial` keeps the keys of other processes from matching.
    pub fn new(budget: usize, first_serial: u64) -> Self {
        Self {
            entries: SlotMap::new(),
            by_age: BTreeMap::new(),
            calls: HashMap::new(),
            serial: first_serial >> 1,
            bytes: 0,
            budget,
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn budget(&self) -> usize {
        self.budget
    }

    #[must_use]
    pub fn set_budget(&mut self, budget: usize) -> Vec<P> {
        self.budget = budget;
        self.enforce_budget()
    }

    /// Announces that a call is about to run, so that its old entries go before the new one comes.
    #[must_use]
    pub fn begin(&mut self, origin: Origin) -> Vec<P> {
        let history = self.calls.entry(origin.call).or_default();
        let same_run = Some(origin.run) == history.last_run;
        history.last_run = Some(origin.run);
        history.runs += u64::from(!same_run);
        // Within one program, the latest used entry may still have another backward pass to come.
        let used = history.used.iter().rev().skip(usize::from(same_run));
        let mut old: Vec<u64> = used.copied().collect();
        let patience = history.patience.max(FIRST_PATIENCE);
        for (&serial, &run) in &history.unused {
            if history.runs - run < patience {
                break;
            }
            history.expired = serial;
            old.push(serial);
        }
        old.into_iter().filter_map(|serial| self.evict(serial)).collect()
    }

    #[must_use]
    pub fn insert(&mut self, payload: P, bytes: usize, call: u64) -> (Key, Vec<P>) {
        let key = self.add(payload, bytes.max(MINIMUM_BYTES), Some(call));
        self.by_age.insert(key.serial, slot_of(key));
        let history = self.calls.entry(call).or_default();
        history.unused.insert(key.serial, history.runs);
        (key, self.enforce_budget())
    }

    /// Adds an entry that stays, outside the budget, until it is removed.
    pub fn pin(&mut self, payload: P) -> Key {
        self.add(payload, 0, None)
    }

    #[must_use]
    pub fn remove(&mut self, key: Key) -> Option<P> {
        self.entries.get(slot_of(key)).filter(|entry| entry.serial == key.serial)?;
        self.remove_slot(slot_of(key))
    }

    /// Looks up an entry for a backward pass of `call`.
    pub fn fetch(&mut self, key: Key, call: u64) -> Option<&P> {
        let is_ours = |entry: &&Entry<P>| {
            entry.serial == key.serial && entry.call.is_none_or(|owner| owner == call)
        };
        let entry = self.entries.get(slot_of(key)).filter(is_ours);
        if let Some(history) = self.calls.get_mut(&call) {
            if entry.is_some() && history.unused.remove(&key.serial).is_some() {
                history.used.insert(key.serial);
            } else if entry.is_none() && key.serial <= history.expired {
                history.patience = history.patience.max(history.runs + 1);
            }
        }
        entry.map(|entry| &entry.payload)
    }

    /// Removes all that a call left, once no program can refer to it.
    #[must_use]
    pub fn forget(&mut self, call: u64) -> Vec<P> {
        let history = self.calls.remove(&call).unwrap_or_default();
        let serials = history.unused.into_keys().chain(history.used);
        serials.filter_map(|serial| self.evict(serial)).collect()
    }

    fn add(&mut self, payload: P, bytes: usize, call: Option<u64>) -> Key {
        self.serial += 1;
        self.bytes += bytes;
        let serial = self.serial;
        let entry = Entry { payload, serial, bytes, call };
        let slot = self.entries.insert(entry).data().as_ffi();
        Key { slot, serial }
    }

    fn enforce_budget(&mut self) -> Vec<P> {
        let mut evicted = Vec::new();
        while self.bytes > self.budget
            && let Some((&oldest, _)) = self.by_age.first_key_value()
        {
            evicted.extend(self.evict(oldest));
        }
        evicted
    }

    fn evict(&mut self, serial: u64) -> Option<P> {
        self.remove_slot(*self.by_age.get(&serial)?)
    }

    fn remove_slot(&mut self, slot: DefaultKey) -> Option<P> {
        let entry = self.entries.remove(slot)?;
        self.bytes -= entry.bytes;
        self.by_age.remove(&entry.serial);
        if let Some(history) = entry.call.and_then(|call| self.calls.get_mut(&call)) {
            history.unused.remove(&entry.serial);
            history.used.remove(&entry.serial);
        }
        Some(entry.payload)
    }
}

fn slot_of(key: Key) -> DefaultKey {
    KeyData::from_ffi(key.slot).into()
}
