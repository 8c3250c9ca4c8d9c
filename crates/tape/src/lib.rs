//! The AD tape, the algebra of flat operations, and the store of residuals. Nothing here knows an
//! array type.

#![forbid(unsafe_code)]

mod graph;
mod recipe;
mod store;
mod sweep;

pub use graph::{Tape, ValueId};
pub use recipe::{Batched, Labels, Mask, Mode, Recipe, Step, marked, spread};
pub use store::{Key, Origin, Store};
pub use sweep::{Rules, Sweep};
