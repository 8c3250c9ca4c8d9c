//! A bounded map whose values may be Python objects, and so are dropped outside its lock.

use std::sync::Mutex;

use crossgrad_adapter::lock;
use rustc_hash::{FxBuildHasher, FxHashMap};

pub struct Cache<V, const LIMIT: usize>(Mutex<FxHashMap<u64, V>>);

impl<V, const LIMIT: usize> Cache<V, LIMIT> {
    pub const fn new() -> Self {
        Self(Mutex::new(FxHashMap::with_hasher(FxBuildHasher)))
    }

    /// `read` runs under the lock, so it must not call Python.
    pub fn get<T>(&self, key: u64, read: impl FnOnce(&V) -> T) -> Option<T> {
        lock(&self.0).get(&key).map(read)
    }

    /// A full cache starts afresh.
    pub fn insert(&self, key: u64, value: V) {
        let mut entries = lock(&self.0);
        let forgotten = (entries.len() >= LIMIT).then(|| std::mem::take(&mut *entries));
        let replaced = entries.insert(key, value);
        drop(entries);
        drop((forgotten, replaced));
    }

    pub fn clear(&self) {
        let forgotten = std::mem::take(&mut *lock(&self.0));
        drop(forgotten);
    }

    pub fn try_for_each<E>(&self, visit: impl FnMut(&V) -> Result<(), E>) -> Result<(), E> {
        lock(&self.0).values().try_for_each(visit)
    }
}

impl<V, const LIMIT: usize> Default for Cache<V, LIMIT> {
    fn default() -> Self {
        Self::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_cache_starts_afresh() {
        let cache = Cache::<u64, 3>::new();
        (0..3).for_each(|key| cache.insert(key, 10 + key));
        assert_eq!(cache.get(0, u64::clone), Some(10));
        cache.insert(3, 13);
        assert_eq!([2, 3].map(|key| cache.get(key, u64::clone)), [None, Some(13)]);
    }

    #[test]
    fn a_value_may_use_the_cache_as_it_is_dropped() {
        struct Reentrant;
        static CACHE: Cache<Reentrant, 2> = Cache::new();
        impl Drop for Reentrant {
            fn drop(&mut self) {
                assert!(CACHE.0.try_lock().is_ok());
            }
        }
        [0, 0, 1, 2].into_iter().for_each(|key| CACHE.insert(key, Reentrant));
        CACHE.clear();
    }
}
