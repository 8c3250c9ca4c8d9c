//! A second reference to each variable that maps foreign memory.
//!
//! It does two jobs. Dr.Jit scatters in place only into a variable with one reference, so a pinned
//! one is copied first. And the last reference dies here: elsewhere Dr.Jit may run the memory's
//! deleter while it holds its autodiff lock, which deadlocks against the GIL.

use std::sync::Mutex;
use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::Relaxed;

use super::{Library, Reference, Variable};
use crate::dlpack::Lent;
use crate::{Tensor, is_tight, lock};

// A sweep is due once the new pins outweigh those that the last one kept, and a few more. A pin
// weighs 1, and 1 more for each so many elements, so that large buffers do not linger.
const SLACK: isize = 16;
const ELEMENTS_PER_WEIGHT: usize = 4096;

struct Pin {
    variable: Reference,
    /// Its memory, unless Dr.Jit has imported that itself.
    memory: Option<Lent>,
}

#[derive(Default)]
pub struct Pins {
    held: Mutex<Vec<Pin>>,
    allowance: AtomicIsize,
}

impl Pins {
    pub fn pin(&self, variable: Variable<'_>) {
        self.hold(variable, None);
    }

    /// A pinned variable of the LLVM backend over `memory`, if it can take that as it is.
    ///
    /// # Safety
    /// The backend must have started, and `code` must be the `VarType` of the memory's dtype.
    pub unsafe fn map(
        &self,
        library: &'static Library,
        memory: &Tensor,
        code: u32,
    ) -> Option<Reference> {
        // SAFETY: the pin has the last reference, and keeps the memory until the kernels have run.
        let mapped = unsafe { library.map(memory, code) }.filter(|_| !is_tight(memory))?;
        self.hold(mapped.variable(), Some(Lent::new(memory.clone())));
        Some(mapped)
    }

    fn hold(&self, variable: Variable<'_>, memory: Option<Lent>) {
        self.tidy();
        let weight = 1 + variable.size() / ELEMENTS_PER_WEIGHT;
        let pin = Pin { variable: variable.detached(), memory };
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
        let library = pins.first().map(|pin| pin.variable.library());
        let unused = pins.extract_if(.., |pin| !pin.variable.is_shared());
        let memory: Vec<_> = unused.filter_map(|pin| pin.memory).collect();
        if let Some(library) = library.filter(|_| !memory.is_empty()) {
            library.drop_after_kernels(memory);
        }
        self.allowance.store(pins.len() as isize + SLACK, Relaxed);
        lock(&self.held).append(&mut pins);
    }

    /// For the exit. Memory that a variable still maps is left to the operating system.
    pub fn clear(&self) {
        self.sweep();
        let pins = std::mem::take(&mut *lock(&self.held));
        pins.into_iter().for_each(|pin| std::mem::forget(pin.memory));
    }
}
