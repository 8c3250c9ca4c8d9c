//! Operations in compiled programs.

pub mod arrays;
pub mod calls;
pub mod derivatives;
pub mod handler;
pub mod launches;
pub mod lending;
pub mod site;
pub mod verdict;
