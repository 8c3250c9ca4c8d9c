//! Residuals that wait for the backward pass of a compiled program, within a byte budget.
//!
//! That pass may come never, once or many times, and mostly nothing says which. So an entry leaves
//! - when a pass that is known to be the last removes it;
//! - once it has been used and its call runs again (a training loop holds one step);
//! - when it was never used, and its key is known to be gone;
//! - when it was never used, nothing is known of its key, and its call has since run many times;
//! - oldest first, when the budget is exceeded.
//!
//! Methods return the payloads that they remove, for the caller to drop once it holds no lock.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::{Arc, Weak};

use slotmap::{DefaultKey, Key as _, KeyData, SlotMap};

/// For how many program runs an unused entry waits, until a miss shows that it must wait longer.
const FIRST_PATIENCE: u64 = 64;
/// Of how many runs the store remembers that their entries waited in vain.
const MAX_EXPIRED: usize = 4096;
/// After how many runs an unused entry is worth a search for its key: at first, and at most.
const SEARCH_AFTER: [u64; 2] = [2, FIRST_PATIENCE / 2];
/// What an entry is charged at least, so that the budget bounds their number too.
const MINIMUM_BYTES: usize = 4096;

/// Names one entry for ever. The serial number is never reused, whatever happens to the slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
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
    /// Whether [`Store::sweep`] is told of the keys that its programs return.
    pub searchable: bool,
}

struct Entry<P> {
    payload: P,
    serial: u64,
    bytes: usize,
    /// `None` for an entry that its key owns.
    call: Option<u64>,
    /// The run of its call from which it has waited.
    since: u64,
    /// Lives as long as the key's memory, where that is ours.
    holder: Weak<()>,
}

#[derive(Default)]
struct History {
    last_run: Option<i64>,
    runs: u64,
    patience: u64,
    /// For each run whose entries waited in vain, its number and its newest serial number.
    expired: VecDeque<(u64, u64)>,
    /// The newest entry that left within the latest run, because it had been used.
    spent: Option<u64>,
    /// Whether a used entry has been wanted again, later in its own run.
    keeps_whole_run: bool,
    searchable: bool,
    /// The newest entry whose key a search did not find.
    swept: u64,
    /// Whether such a key came back, and so was kept out of sight.
    hides_keys: bool,
    /// The run from which each entry has waited, and its serial number.
    unused: BTreeSet<(u64, u64)>,
    used: BTreeSet<u64>,
}

impl History {
    fn note_expired(&mut self, run: u64, serial: u64) {
        self.expired.pop_back_if(|(last, _)| *last == run);
        self.expired.push_back((run, serial));
        if self.expired.len() > MAX_EXPIRED {
            self.expired.pop_front();
        }
    }

    /// Changes whichever rule may have removed an entry that is still wanted.
    fn learn_from_miss(&mut self, serial: u64) {
        if let Some((run, _)) = self.expired.iter().find(|&&(_, newest)| serial <= newest) {
            self.patience = self.patience.max(self.runs - run + 1);
        } else if self.spent.is_some_and(|newest| serial <= newest) {
            self.keeps_whole_run = true;
        }
        self.hides_keys |= serial <= self.swept;
    }

    fn can_be_swept(&self) -> bool {
        self.searchable && !self.hides_keys
    }
}

pub struct Store<P> {
    entries: SlotMap<DefaultKey, Entry<P>>,
    /// The entries that no key owns, by serial number.
    by_age: BTreeMap<u64, DefaultKey>,
    calls: HashMap<u64, History>,
    serial: u64,
    bytes: usize,
    budget: usize,
    search_after: u64,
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
            search_after: SEARCH_AFTER[0],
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
        history.searchable = origin.searchable;
        let mut old: Vec<u64> = match (same_run, history.keeps_whole_run) {
            (true, true) => Vec::new(),
            // Within one program, the latest used entry may still have another pass to come.
            _ => history.used.iter().rev().skip(usize::from(same_run)).copied().collect(),
        };
        history.spent = old.first().copied().or(history.spent).filter(|_| same_run);
        let patience = history.patience.max(FIRST_PATIENCE);
        while let Some(&(since, serial)) = history.unused.first()
            && since + patience <= history.runs
        {
            history.unused.pop_first();
            let entry = &mut self.entries[self.by_age[&serial]];
            if entry.holder.strong_count() > 0 {
                // The more of them wait, the less often each is looked at.
                entry.since = history.runs + history.unused.len() as u64;
                history.unused.insert((entry.since, serial));
            } else {
                history.note_expired(since, serial);
                old.push(serial);
            }
        }
        old.into_iter().filter_map(|serial| self.evict(serial)).collect()
    }

    #[must_use]
    pub fn insert(&mut self, payload: P, bytes: usize, call: u64) -> (Key, Vec<P>) {
        let key = self.add(payload, bytes.max(MINIMUM_BYTES), Some(call));
        self.by_age.insert(key.serial, slot_of(key));
        let history = self.calls.entry(call).or_default();
        self.entries[slot_of(key)].since = history.runs;
        history.unused.insert((history.runs, key.serial));
        (key, self.enforce_budget())
    }

    /// An unused entry does not age while the result lives.
    pub fn hold(&mut self, key: Key) -> Arc<()> {
        let holder = Arc::new(());
        if let Some(entry) = self.entries.get_mut(slot_of(key)).filter(|e| e.serial == key.serial) {
            entry.holder = Arc::downgrade(&holder);
        }
        holder
    }

    /// Whether `call`, or any if `None`, has entries that a [`Self::sweep`] is likely to free.
    pub fn wants_sweep(&self, call: Option<u64>) -> bool {
        let has_waited = |history: &History, runs| {
            let oldest = history.unused.first();
            history.can_be_swept() && oldest.is_some_and(|(since, _)| since + runs <= history.runs)
        };
        match call {
            Some(call) => self.calls.get(&call).is_some_and(|h| has_waited(h, self.search_after)),
            None => self.calls.values().any(|history| has_waited(history, 0)),
        }
    }

    /// Removes the unused entries whose keys are gone, but for those of the program that is
    /// `running`. The others wait anew.
    #[must_use]
    pub fn sweep(&mut self, is_alive: impl Fn(Key) -> bool, running: Option<i64>) -> Vec<P> {
        let mut dead = Vec::new();
        for history in self.calls.values_mut().filter(|history| history.can_be_swept()) {
            let current = history.runs + u64::from(history.last_run != running);
            let spared = history.unused.split_off(&(current, 0));
            for (_, serial) in std::mem::replace(&mut history.unused, spared) {
                let slot = self.by_age[&serial];
                if is_alive(Key { slot: slot.data().as_ffi(), serial }) {
                    self.entries[slot].since = history.runs;
                    history.unused.insert((history.runs, serial));
                } else {
                    history.swept = history.swept.max(serial);
                    dead.push(serial);
                }
            }
        }
        let [first, most] = SEARCH_AFTER;
        self.search_after = if dead.is_empty() { most.min(2 * self.search_after) } else { first };
        dead.into_iter().filter_map(|serial| self.evict(serial)).collect()
    }

    /// Adds an entry that stays, outside the budget, until it is removed.
    pub fn insert_owned(&mut self, payload: P) -> Key {
        self.add(payload, 0, None)
    }

    #[must_use]
    pub fn remove(&mut self, key: Key) -> Option<P> {
        self.entries.get(slot_of(key)).filter(|entry| entry.serial == key.serial)?;
        self.remove_slot(slot_of(key))
    }

    /// Looks up an entry for a backward pass of `call`, which counts as its use.
    pub fn fetch(&mut self, key: Key, call: u64) -> Option<&P> {
        let since = self.look_up(key, call)?.since;
        if let Some(history) = self.calls.get_mut(&call)
            && history.unused.remove(&(since, key.serial))
        {
            history.used.insert(key.serial);
        }
        Some(&self.entries[slot_of(key)].payload)
    }

    /// Looks up an entry for a pass that another will follow.
    pub fn peek(&mut self, key: Key, call: u64) -> Option<&P> {
        self.look_up(key, call).map(|entry| &entry.payload)
    }

    fn look_up(&mut self, key: Key, call: u64) -> Option<&Entry<P>> {
        let is_ours = |entry: &&Entry<P>| {
            entry.serial == key.serial && entry.call.is_none_or(|owner| owner == call)
        };
        let entry = self.entries.get(slot_of(key)).filter(is_ours);
        if let (None, Some(history)) = (entry, self.calls.get_mut(&call)) {
            history.learn_from_miss(key.serial);
        }
        entry
    }

    /// Removes all that a call left, once no program can refer to it.
    #[must_use]
    pub fn forget(&mut self, call: u64) -> Vec<P> {
        let history = self.calls.remove(&call).unwrap_or_default();
        let serials = history.unused.into_iter().map(|(_, serial)| serial).chain(history.used);
        serials.filter_map(|serial| self.evict(serial)).collect()
    }

    fn add(&mut self, payload: P, bytes: usize, call: Option<u64>) -> Key {
        self.serial += 1;
        self.bytes += bytes;
        let serial = self.serial;
        let entry = Entry { payload, serial, bytes, call, since: 0, holder: Weak::new() };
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
            history.unused.remove(&(entry.since, entry.serial));
            history.used.remove(&entry.serial);
        }
        Some(entry.payload)
    }
}

fn slot_of(key: Key) -> DefaultKey {
    KeyData::from_ffi(key.slot).into()
}
