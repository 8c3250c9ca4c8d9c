//! The store, under backward passes that come never, once or many times.

use std::collections::BTreeMap;

use crossgrad_tape::{Key, Origin, Store};

use crate::random::Random;

const MIB: usize = 1 << 20;

/// One forward pass of call 0. Returns its key, and the payloads that left.
fn forward(store: &mut Store<usize>, run: usize, payload: usize) -> (Key, Vec<usize>) {
    let mut gone = store.begin(Origin { call: 0, run: run as i64, searchable: true });
    let (key, evicted) = store.insert(payload, MIB, 0);
    gone.extend(evicted);
    (key, gone)
}

#[test]
fn a_training_loop_holds_one_step() {
    let mut store = Store::new(usize::MAX, 0);
    for step in 0..500 {
        let (key, gone) = forward(&mut store, step, step);
        assert_eq!(gone, Vec::from_iter(step.checked_sub(1)));
        for _ in 0..1 + step % 3 {
            assert_eq!(store.fetch(key, 0), Some(&step));
        }
        assert_eq!((store.len(), store.bytes()), (1, MIB));
    }
}

#[test]
fn entries_that_are_never_used_do_not_pile_up() {
    let mut store = Store::new(usize::MAX, 0);
    let gone: usize = (0..1000).map(|step| forward(&mut store, step, step).1.len()).sum();
    assert_eq!((store.len(), gone), (64, 936));
}

#[test]
fn a_scan_keeps_every_iteration_for_its_backward_pass() {
    let mut store = Store::new(usize::MAX, 0);
    for run in 0..3 {
        let keys: Vec<_> = (0..1000).map(|i| forward(&mut store, run, i).0).collect();
        assert_eq!(store.len(), 1000);
        for (i, &key) in keys.iter().enumerate().rev() {
            assert_eq!(store.fetch(key, 0), Some(&i));
        }
    }
}

#[test]
fn a_miss_teaches_the_store_to_wait_longer() {
    let mut store = Store::new(usize::MAX, 0);
    let hits = [0, 200].map(|start| {
        let keys: Vec<_> = (start..start + 200).map(|i| forward(&mut store, i, i).0).collect();
        keys.iter().rev().filter(|&&key| store.fetch(key, 0).is_some()).count()
    });
    assert_eq!(hits, [64, 200]);
}

#[test]
fn a_late_miss_teaches_only_as_long_a_wait_as_it_took() {
    let mut store = Store::new(usize::MAX, 0);
    let keys: Vec<_> = (0..2000).map(|step| forward(&mut store, step, step).0).collect();
    assert_eq!(store.fetch(keys[1900], 0), None);
    (2000..4000).for_each(|step| drop(forward(&mut store, step, step)));
    assert_eq!(store.len(), 100);
}

#[test]
fn a_pass_that_another_follows_leaves_the_entry() {
    let mut store = Store::new(usize::MAX, 0);
    let step = |i| {
        let key = forward(&mut store, 0, i).0;
        assert_eq!(store.peek(key, 0), Some(&i));
        key
    };
    let keys: Vec<_> = (0..20).map(step).collect();
    assert!(keys.iter().all(|&key| store.fetch(key, 0).is_some()));
    assert_eq!(forward(&mut store, 1, 20).1.len(), 20);
}

#[test]
fn a_miss_within_a_run_teaches_the_store_to_keep_the_whole_run() {
    let mut store = Store::new(usize::MAX, 0);
    let hits = [0, 1].map(|run| {
        let step = |i| {
            let key = forward(&mut store, run, i).0;
            store.fetch(key, 0);
            key
        };
        let keys: Vec<_> = (0..20).map(step).collect();
        keys.iter().filter(|&&key| store.fetch(key, 0).is_some()).count()
    });
    assert_eq!(hits, [2, 20]);
}

#[test]
fn a_held_key_keeps_its_own_entry_and_no_other() {
    let mut store = Store::new(usize::MAX, 0);
    let key = forward(&mut store, 0, 0).0;
    let _holder = store.hold(key);
    (1..1000).for_each(|step| drop(forward(&mut store, step, step)));
    assert_eq!((store.len(), store.fetch(key, 0)), (65, Some(&0)));
}

#[test]
fn a_sweep_spares_living_keys_and_the_running_program() {
    let mut store = Store::new(usize::MAX, 0);
    let keys: Vec<_> = (0..4).map(|step| forward(&mut store, step, step).0).collect();
    assert!(store.wants_sweep(Some(0)));
    assert_eq!(store.sweep(|key| key == keys[1], Some(3)), [0, 2]);
    assert!(!store.wants_sweep(Some(0)));
    // A key that comes back was out of sight, so the others may be too.
    assert_eq!(store.fetch(keys[2], 0), None);
    assert_eq!((store.sweep(|_| false, None), store.len()), (vec![], 2));
}

#[test]
fn the_budget_evicts_oldest_first_and_spares_owned_entries() {
    let mut store = Store::new(3 * MIB, 0);
    let owned = store.insert_owned(99);
    let gone: Vec<_> = (0..5).flat_map(|i| forward(&mut store, 0, i).1).collect();
    assert_eq!(gone, [0, 1]);
    assert_eq!(store.set_budget(MIB), [2, 3]);
    assert_eq!(store.insert(5, 2 * MIB, 0).1, [4, 5]);
    assert_eq!((store.bytes(), store.fetch(owned, 7)), (0, Some(&99)));
    assert_eq!((store.remove(owned), store.remove(owned)), (Some(99), None));
    assert!(store.is_empty());
}

#[test]
fn the_budget_bounds_the_number_of_empty_entries() {
    let mut store = Store::new(MIB, 0);
    (0..10_000).for_each(|i| drop(store.insert(i, 0, 0)));
    assert_eq!(store.len(), 256);
}

#[test]
fn a_key_of_another_store_finds_nothing() {
    let (mut ours, mut theirs) = (Store::new(MIB, u64::MAX), Store::new(MIB, 1 << 40));
    let (_, foreign) = (forward(&mut ours, 0, 1), forward(&mut theirs, 0, 2).0);
    assert_eq!(ours.fetch(foreign, 0), None);
    assert_eq!(ours.fetch(Key::from_words([0; 4]), 0), None);
}

#[test]
fn a_key_reaches_its_own_payload_or_nothing_and_each_payload_leaves_once() {
    for seed in 0..50 {
        let random = &mut Random::new(seed);
        let mut store = Store::new(8 * MIB, random.word());
        let mut issued: Vec<(Key, u64)> = vec![(store.insert_owned(0), 0)];
        assert_eq!(store.remove(issued[0].0), Some(0));
        let mut sizes = BTreeMap::new();
        for _ in 0..500 {
            let call = random.below(3) as u64;
            let recent = issued.len() - 1 - random.below(issued.len().min(12));
            let (key, owner) = issued[recent];
            let gone = match random.below(20) {
                0 => store.forget(call),
                1 => store.set_budget(random.below(16 * MIB)),
                2 => Vec::from_iter(store.remove(key).inspect(|&found| assert_eq!(found, recent))),
                3..6 => store.begin(Origin { call, run: random.below(3) as i64, searchable: true }),
                6 => store.sweep(|key| key.to_words()[2] % 3 > 0, Some(random.below(3) as i64)),
                7..12 => {
                    let (payload, bytes) = (issued.len(), MIB + random.below(MIB));
                    let (key, evicted) = store.insert(payload, bytes, call);
                    assert_ne!(key.to_words(), [0; 4], "zeros stand for no key");
                    issued.push((Key::from_words(key.to_words()), call));
                    sizes.insert(payload, bytes);
                    evicted
                }
                _ => {
                    let expected =
                        (owner == call && sizes.contains_key(&recent)).then_some(&recent);
                    assert_eq!(store.fetch(key, call), expected, "seed {seed}");
                    let garbage = Key::from_words([(); 4].map(|()| random.word() as u32));
                    assert_eq!(store.fetch(garbage, call), None);
                    Vec::new()
                }
            };
            assert!(gone.iter().all(|payload| sizes.remove(payload).is_some()));
            assert_eq!((store.len(), store.bytes()), (sizes.len(), sizes.values().sum()));
            assert!(store.bytes() <= store.budget(), "seed {seed}");
        }
        assert_eq!((0..3).flat_map(|call| store.forget(call)).count(), sizes.len());
    }
}
