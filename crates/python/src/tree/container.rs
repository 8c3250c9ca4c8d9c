//! The kinds of value that have children.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple, PyType};

use crate::py::objects::{Object, helper, present};

pub enum Container {
    /// The pair of `args` and `kwargs`.
    Call,
    Tuple,
    List,
    Dict(Vec<Py<PyAny>>),
    /// What `_runtime/containers.py` takes apart.
    Custom {
        class: Py<PyType>,
        labels: Py<PyAny>,
        rebuild: Py<PyAny>,
    },
}

impl Container {
    pub fn clone_ref(&self, py: Python<'_>) -> Self {
        match self {
            Self::Call => Self::Call,
            Self::Tuple => Self::Tuple,
            Self::List => Self::List,
            Self::Dict(keys) => Self::Dict(keys.iter().map(|key| key.clone_ref(py)).collect()),
            Self::Custom { class, labels, rebuild } => Self::Custom {
                class: class.clone_ref(py),
                labels: labels.clone_ref(py),
                rebuild: rebuild.clone_ref(py),
            },
        }
    }

    /// What follows the container's name in the name of a child.
    pub fn label(&self, py: Python<'_>, child: usize) -> String {
        let label = match self {
            Self::Call => return ["args", "kwargs"][child].into(),
            Self::Tuple | Self::List => None,
            Self::Dict(keys) => Some(match keys[child].extract::<String>(py) {
                Ok(key) => format!("[{key:?}]"),
                Err(_) => format!("[{:?}]", keys[child].bind(py)),
            }),
            Self::Custom { labels, .. } => {
                labels.bind(py).get_item(child).map(|label| label.to_string()).ok()
            }
        };
        label.unwrap_or_else(|| format!("[{child}]"))
    }

    pub fn build<'py>(&self, py: Python<'py>, children: Vec<Object<'py>>) -> PyResult<Object<'py>> {
        match self {
            Self::Call | Self::Tuple => Ok(PyTuple::new(py, children)?.into_any()),
            Self::List => Ok(PyList::new(py, children)?.into_any()),
            Self::Dict(keys) => {
                let dict = PyDict::new(py);
                keys.iter().zip(children).try_for_each(|(key, child)| dict.set_item(key, child))?;
                Ok(dict.into_any())
            }
            Self::Custom { rebuild, .. } => rebuild.bind(py).call1((children,)),
        }
    }
}

pub fn entries<'py>(dict: &Bound<'py, PyDict>) -> (Container, Vec<Object<'py>>) {
    let (keys, values) = dict.iter().map(|(key, value)| (key.unbind(), value)).unzip();
    (Container::Dict(keys), values)
}

pub fn split_builtin<'py>(value: &Object<'py>) -> Option<(Container, Vec<Object<'py>>)> {
    if let Ok(tuple) = value.cast_exact::<PyTuple>() {
        Some((Container::Tuple, tuple.iter().collect()))
    } else if let Ok(list) = value.cast_exact::<PyList>() {
        Some((Container::List, list.iter().collect()))
    } else {
        value.cast_exact::<PyDict>().ok().map(entries)
    }
}

pub fn split_custom<'py>(value: &Object<'py>) -> PyResult<Option<(Container, Vec<Object<'py>>)>> {
    let Some(split) =
        present(helper!(value.py(), "_runtime.containers", "split")?.call1((value,))?)
    else {
        return Ok(None);
    };
    let (children, labels, rebuild) = split.extract()?;
    let class = value.get_type().unbind();
    Ok(Some((Container::Custom { class, labels, rebuild }, children)))
}
