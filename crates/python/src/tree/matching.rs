//! Reads a value along another value's tree.

use std::slice::Iter;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::framework::kinds::framework_of;
use crate::py::invoke::items;
use crate::py::objects::{Object, type_name};
use crate::tree::container::{Container, split_custom};
use crate::tree::fault::Fault;
use crate::tree::structure::{Part, Tree};

impl Tree {
    /// The parts of `value` that stand where this tree has arrays. If `exact`, its other leaves
    /// must equal this tree's. If not, they are ignored, and `None` stands for a whole subtree.
    pub fn pick<'py>(&self, value: &Object<'py>, exact: bool) -> Result<Vec<Object<'py>>, Fault> {
        let mut picked = Vec::with_capacity(self.arrays);
        pick(&mut self.parts.iter(), value, exact, &mut picked)?;
        Ok(picked)
    }
}

fn mismatch(problem: String) -> Fault {
    Fault::of::<PyValueError>(problem)
}

fn pick<'py>(
    parts: &mut Iter<'_, Part>,
    value: &Object<'py>,
    exact: bool,
    picked: &mut Vec<Object<'py>>,
) -> Result<(), Fault> {
    match parts.next() {
        Some(Part::Array) => picked.push(value.clone()),
        Some(Part::Static(expected))
            if exact
                && !value.is(expected)
                && !expected.bind(value.py()).eq(value).unwrap_or(false) =>
        {
            let expected = expected.bind(value.py());
            return Err(mismatch(format!("is {value:?}, where {expected:?} was expected")));
        }
        Some(Part::Branch(container, count)) => {
            let children = match value.is_none() && !exact {
                true => vec![value.clone(); *count],
                false => children(value, container, *count, exact)?,
            };
            for (i, child) in children.iter().enumerate() {
                pick(parts, child, exact, picked)
                    .map_err(|fault| fault.inside(value.py(), container, i))?;
            }
        }
        _ => {}
    }
    Ok(())
}

fn children<'py>(
    value: &Object<'py>,
    container: &Container,
    count: usize,
    exact: bool,
) -> Result<Vec<Object<'py>>, Fault> {
    let py = value.py();
    if let Some(owner) = framework_of(value)?
        && let Some(stand_in) = owner.get().arrays.stand_in(value)?
    {
        return children(&stand_in, container, count, exact);
    }
    let is_sequence = value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyList>();
    let wrong_type = |expected: &str| {
        mismatch(format!("is of type {}, where {expected} was expected", type_name(value)))
    };
    let children = match container {
        Container::Dict(keys) => {
            let dict = value.cast::<PyDict>().map_err(|_| wrong_type("a dict"))?;
            let found = keys.iter().map(|key| dict.get_item(key)).collect::<PyResult<Vec<_>>>()?;
            if found.iter().flatten().count() != dict.len() || (exact && dict.len() != count) {
                let (has, wants) = (dict.keys(), PyList::new(py, keys)?);
                return Err(mismatch(format!("has the keys {has}, where {wants} were expected")));
            }
            found
                .into_iter()
                .map(|child| child.unwrap_or_else(|| py.None().into_bound(py)))
                .collect()
        }
        Container::Custom { class, labels, .. } if !is_sequence => match split_custom(value)? {
            Some((Container::Custom { labels: found, .. }, children))
                if value.get_type().is(class) && found.bind(py).eq(labels)? =>
            {
                children
            }
            _ => return Err(wrong_type(&format!("a like {}", class.bind(py).name()?))),
        },
        _ if is_sequence => items(value)?,
        _ => return Err(wrong_type(&format!("a tuple or list of {count}"))),
    };
    if children.len() != count {
        return Err(mismatch(format!(
            "has {} entries, where {count} were expected",
            children.len()
        )));
    }
    Ok(children)
}
