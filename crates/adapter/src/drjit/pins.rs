//! A second reference to each variable that maps foreign memory.
//!
//! It does two jobs. Dr.Jit scatters in place only into a variable with one reference, so a pinned
//! one is copied first. And the last reference dies here: elsewhere Dr.Jit may run the memory's
//! deleter while it holds its autodiff lock, which deadlocks against the GIL.

use std::sync::Mutex;
use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::Relaxed;

use super::{Reference, Variable};
use crate::lock;

// A sweep is due once the new pins outweigh those that the last one kept, and a few more. A pin
// weighs 1, and 1 more for each so many elements, so that large buffers do not linger.
const SLACK: isize = 16;
const ELEMENTS_PER_WEIGHT: usize = 4096;

#[derive(Default)]
pub struct Pins {
    held: Mutex<Vec<Reference>>,
    allowance: AtomicIsize,
}

impl Pins {
    pub fn pin(&self, variable: Variable<'_>) {
        self.tidy();
        let (pin, weight) = (variable.detached(), 1 + variable.size() / ELEMENTS_PER_WEIGHT);
        lock(&self.held).push(pin);
        self.allowance.fetch_sub(weight as isize, Relaxed);
    }

    /// Sweeps, if that is due.
    pub fn tidy(&self) {
        if self.allowance.load(Relaxed) <= 0 {
            self.sweep();
        }
    }

    /// Lets go of the variables that nothing else uses.
    pub fn sweep(&self) {
        let mut pins = std::mem::take(&mut *lock(&self.held));
        pins.retain(Reference::is_shared);
        self.allowance.store(pins.len() as isize + SLACK, Relaxed);
        lock(&self.held).append(&mut pins);
    }

    pub fn clear(&self) {
        let pins = std::mem::take(&mut *lock(&self.held));
        drop(pins);
    }
}
