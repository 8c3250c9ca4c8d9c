//! Hashes that grow by one word at a time.

use std::hash::BuildHasher;

use rustc_hash::FxSeededState;

pub fn mix(hash: &mut u64, word: usize) {
    // With the default seed, leading zeros such as `False` would leave no mark.
    *hash = FxSeededState::with_seed(1).hash_one((*hash, word));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_sequences_of_small_words_all_differ() {
        let (mut seen, mut frontier) = (std::collections::HashSet::from([0]), vec![0]);
        for _ in 0..7 {
            let extended = |hash: u64| {
                (0..5).map(move |word| {
                    let mut longer = hash;
                    mix(&mut longer, word);
                    longer
                })
            };
            frontier = frontier.into_iter().flat_map(extended).collect();
            assert!(frontier.iter().all(|&hash| seen.insert(hash)));
        }
    }
}
