//! An error that names its place in a tree.

use pyo3::prelude::*;

use crate::tree::container::Container;

/// What went wrong somewhere in a tree.
pub enum Fault {
    Python(PyErr),
    At {
        /// The labels on the way to it, innermost first.
        way: Vec<String>,
        /// The rest of a sentence that starts with its name.
        problem: String,
        raise: fn(String) -> PyErr,
    },
}

impl From<PyErr> for Fault {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl Fault {
    pub fn of<E: pyo3::PyTypeInfo>(problem: String) -> Self {
        Self::At { way: Vec::new(), problem, raise: PyErr::new::<E, String> }
    }

    pub fn inside(mut self, py: Python<'_>, container: &Container, child: usize) -> Self {
        if let Self::At { way, .. } = &mut self {
            way.push(container.label(py, child));
        }
        self
    }

    pub fn raise(self, root: &str, ending: &str) -> PyErr {
        match self {
            Self::Python(error) => error,
            Self::At { way, problem, raise } => {
                const SHOWN: usize = 12;
                let path: String = way.iter().rev().take(SHOWN).map(String::as_str).collect();
                let more = if way.len() > SHOWN { "..." } else { "" };
                raise(format!("{root}{path}{more} {problem}{ending}"))
            }
        }
    }
}
