//! The recent runs of one traced call, by their keys.

use std::collections::VecDeque;

use crate::op::keys::Words;

/// How many of a call's runs stay on record, besides those that still wait for their pass.
const MAX_RECORDS: usize = 1024;
/// For how many program runs a record stays whole: once it has been used, and otherwise.
const FRESH_FOR: [u64; 2] = [2, 64];

struct Entry<R> {
    key: Words,
    record: R,
    run: u64,
    is_used: bool,
    has_objects: bool,
}

/// What has left a [`Log`], for the caller to finish once it holds no lock.
#[must_use]
pub struct Aged<R> {
    pub dropped: Vec<R>,
    /// These stay on record, but should let go of their objects.
    pub stale: Vec<R>,
}

/// The latest runs of one traced call, oldest first.
pub struct Log<R> {
    entries: VecDeque<Entry<R>>,
    last_run: Option<i64>,
    runs: u64,
    /// Where the last search ended. Passes come in or against the order of their runs.
    cursor: usize,
}

impl<R> Default for Log<R> {
    fn default() -> Self {
        Self { entries: VecDeque::new(), last_run: None, runs: 0, cursor: 0 }
    }
}

impl<R: Clone> Log<R> {
    /// `run` is the program's run, if that has a name.
    pub fn add(&mut self, key: Words, record: R, run: Option<i64>) -> Aged<R> {
        let mut aged = Aged { dropped: Vec::new(), stale: Vec::new() };
        if run.is_none() || run != self.last_run {
            (self.last_run, self.runs) = (run, self.runs + 1);
            for entry in self.entries.iter_mut().filter(|entry| entry.has_objects) {
                if entry.run + FRESH_FOR[usize::from(!entry.is_used)] < self.runs {
                    entry.has_objects = false;
                    aged.stale.push(entry.record.clone());
                }
            }
        }
        let is_done = |entry: &mut Entry<R>| entry.is_used || !entry.has_objects;
        while self.entries.len() >= MAX_RECORDS
            && let Some(entry) = self.entries.pop_front_if(is_done)
        {
            aged.dropped.push(entry.record);
        }
        let run = self.runs;
        self.entries.push_back(Entry { key, record, run, is_used: false, has_objects: true });
        aged
    }

    /// The record under `key`, which counts as its use.
    pub fn find(&mut self, key: Words) -> Option<R> {
        let (count, cursor) = (self.entries.len(), self.cursor);
        let outwards =
            (0..count).flat_map(|distance| [cursor + distance, cursor + count - distance]);
        let mut places = (count.checked_sub(1).into_iter()).chain(outwards.map(|at| at % count));
        self.cursor = places.find(|&at| self.entries[at].key == key)?;
        let entry = &mut self.entries[self.cursor];
        entry.is_used = true;
        Some(entry.record.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(number: u32) -> Words {
        [1, 0, 0, number]
    }

    #[test]
    fn records_are_found_in_any_order() {
        let mut log = Log::default();
        assert_eq!(log.find(key(0)), None);
        (0..9).for_each(|i| drop(log.add(key(i), i, Some(1))));
        for i in [8, 0, 4, 3, 7, 1] {
            assert_eq!(log.find(key(i)), Some(i));
        }
        assert_eq!(log.find(key(9)), None);
    }

    #[test]
    fn a_used_record_goes_stale_sooner() {
        let mut log = Log::default();
        (0..2).for_each(|i| drop(log.add(key(i), i, Some(0))));
        log.find(key(1));
        let mut stale_at = [0; 2];
        for run in 1..100 {
            for record in log.add(key(1 + run), 1 + run, Some(run.into())).stale {
                stale_at.get_mut(record as usize).into_iter().for_each(|at| *at = u64::from(run));
            }
        }
        assert_eq!(stale_at, [FRESH_FOR[1] + 1, FRESH_FOR[0] + 1]);
    }

    #[test]
    fn a_long_run_keeps_the_records_that_still_wait() {
        let (mut log, count) = (Log::default(), 2 * MAX_RECORDS as u32);
        assert!((0..count).all(|i| log.add(key(i), i, Some(0)).dropped.is_empty()));
        assert!((0..count).rev().all(|i| log.find(key(i)) == Some(i)));
        assert_eq!(log.add(key(count), count, Some(1)).dropped.len(), MAX_RECORDS + 1);
    }
}
