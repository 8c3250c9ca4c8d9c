//! An operation, its derivative passes, and the residuals that they read.

pub mod derivative;
pub mod entry;
pub mod guard;
pub mod keys;
pub mod ledger;
pub mod log;
pub mod operation;
pub mod pass;
pub mod replay;
pub mod residuals;
pub mod samples;
pub mod specs;
