//! The common cases of three adapters, with no Python of ours between the frameworks' own calls.
//!
//! Each part stands in front of the method of the same name in `_adapters/`, which says why each
//! step is taken, and which gets every case that the part's guard turns away. The adapter probes
//! the entry points, and passes them by name. `docs/internals/speed.md` lists the guards.

pub mod connect;
pub mod drjit;
pub mod jax;
mod objects;
pub mod torch;
