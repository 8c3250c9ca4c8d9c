//! What this thread is in the middle of, which decides whether the engine may nest.

use std::cell::Cell;

use pyo3::exceptions::PyNotImplementedError;
use pyo3::prelude::*;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Plain,
    /// A function whose calls the engine records.
    Recording,
    /// A body that its own framework differentiates.
    Differentiated,
}

thread_local! {
    static CURRENT: Cell<Scope> = const { Cell::new(Scope::Plain) };
}

/// Restores the outer scope when it is dropped.
pub struct Entered(Scope);

impl Drop for Entered {
    fn drop(&mut self) {
        self.0.set();
    }
}

impl Scope {
    pub fn current() -> Self {
        CURRENT.get()
    }

    /// Returns the scope that it replaces.
    pub fn set(self) -> Self {
        CURRENT.replace(self)
    }

    /// Enters the scope of a body whose derivatives will be asked for.
    pub fn of_body(has_rules: bool) -> Entered {
        let scope = if has_rules { Self::Plain } else { Self::Differentiated };
        Entered(scope.set())
    }

    pub fn refuse_nesting(name: &str) -> PyResult<()> {
        if Self::current() != Self::Differentiated {
            return Ok(());
        }
        Err(PyNotImplementedError::new_err(format!(
            "{name}: it cannot run inside a body that is being differentiated, since its results \
             have no derivatives of their own. Use the body's framework to differentiate there, or \
             give wrap vjp= and jvp= rules."
        )))
    }
}
