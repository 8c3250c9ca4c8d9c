//! Nested values with their arrays taken out.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use crate::py::errors::expect_count;
use crate::py::objects::{Object, has_other_references};
use crate::tree::container::Container;

pub enum Part {
    Array,
    /// A leaf, or a whole subtree with no array in it. It passes as the same object.
    Static(Py<PyAny>),
    /// Followed by this many subtrees.
    Branch(Container, usize),
}

#[pyclass(module = "crossgrad._core", frozen)]
pub struct Tree {
    /// In preorder.
    pub parts: Vec<Part>,
    pub arrays: usize,
    /// A hash of the nesting.
    pub structure: u64,
    /// A hash of the nesting and of the static leaves that could change what a body does.
    pub flavor: u64,
}

impl Tree {
    pub fn build<'py>(
        &self,
        py: Python<'py>,
        mut arrays: Vec<Object<'py>>,
    ) -> PyResult<Object<'py>> {
        expect_count("arrays", arrays.len(), self.arrays)?;
        if let [Part::Array] = self.parts[..] {
            return Ok(arrays.swap_remove(0));
        }
        // Read backwards, a preorder leaves each branch's children on top of the stack.
        let mut built: Vec<Object<'py>> = Vec::new();
        for part in self.parts.iter().rev() {
            match part {
                Part::Array => built.extend(arrays.pop()),
                Part::Static(value) => built.push(value.bind(py).clone()),
                Part::Branch(container, count) => {
                    let children = built.drain(built.len() - count..).rev().collect();
                    built.push(container.build(py, children)?);
                }
            }
        }
        Ok(built.swap_remove(0))
    }

    /// The `args` and `kwargs` of a result of [`Self::of_call`].
    pub fn build_call<'py>(
        &self,
        py: Python<'py>,
        arrays: Vec<Object<'py>>,
    ) -> PyResult<(Bound<'py, PyTuple>, Bound<'py, PyDict>)> {
        match &self.parts[..] {
            // Most calls pass nothing but arrays, by position.
            [_, Part::Branch(_, count), leaves @ .., Part::Branch(_, 0)]
                if [*count, leaves.len(), arrays.len()] == [self.arrays; 3] =>
            {
                Ok((PyTuple::new(py, arrays)?, PyDict::new(py)))
            }
            _ => self.build(py, arrays)?.extract(),
        }
    }

    /// The leaves and subtrees that hold no array.
    pub fn statics<'py>(&self, py: Python<'py>) -> impl Iterator<Item = Object<'py>> {
        self.parts.iter().filter_map(move |part| match part {
            Part::Static(value) => Some(value.bind(py).clone()),
            _ => None,
        })
    }

    /// Whether the nesting is the same, and the static leaves are the same objects.
    pub fn is_like(&self, py: Python<'_>, other: &Self) -> bool {
        self.structure == other.structure
            && self.statics(py).zip(other.statics(py)).all(|(left, right)| left.is(&right))
    }

    /// Calls `visit` with each array's number and the way to it, until that returns a value.
    fn find_array<T>(&self, mut visit: impl FnMut(usize, &Way<'_>) -> Option<T>) -> Option<T> {
        let mut numbers = 0..;
        self.find_leaf(|part, way| match part {
            Part::Array => visit(numbers.next()?, way),
            _ => None,
        })
    }

    fn find_leaf<T>(&self, mut visit: impl FnMut(&Part, &Way<'_>) -> Option<T>) -> Option<T> {
        let mut way: Vec<(&Container, usize, usize)> = Vec::new();
        for part in &self.parts {
            match part {
                Part::Branch(container, count @ 1..) => {
                    way.push((container, 0, *count));
                    continue;
                }
                Part::Branch(..) => {}
                leaf => {
                    if let Some(found) = visit(leaf, &way) {
                        return Some(found);
                    }
                }
            }
            while let Some((_, child, count)) = way.last_mut() {
                *child += 1;
                if child < count {
                    break;
                }
                way.pop();
            }
        }
        None
    }

    /// Whether `structure` says all that there is to say: the tree has only arrays, tuples, lists
    /// and dicts with strings for keys.
    pub fn is_plain(&self, py: Python<'_>) -> bool {
        self.parts.iter().all(|part| match part {
            Part::Static(_) | Part::Branch(Container::Custom { .. }, _) => false,
            Part::Branch(Container::Dict(keys), _) => {
                keys.iter().all(|key| key.bind(py).is_exact_instance_of::<PyString>())
            }
            Part::Array | Part::Branch(..) => true,
        })
    }

    pub fn path(&self, py: Python<'_>, root: &str, array: usize) -> String {
        let found = self.find_array(|number, way| (number == array).then(|| spell(py, root, way)));
        found.unwrap_or_else(|| root.into())
    }

    pub fn paths(&self, py: Python<'_>, root: &str) -> Vec<String> {
        let mut paths = Vec::with_capacity(self.arrays);
        self.find_array(|_, way| {
            paths.push(spell(py, root, way));
            None::<()>
        });
        paths
    }

    /// Each static leaf's path, the leaf, and whether this tree alone refers to it.
    pub fn labelled_statics<'py>(
        &self,
        py: Python<'py>,
        root: &str,
    ) -> Vec<(String, Object<'py>, bool)> {
        let mut found = Vec::new();
        self.find_leaf(|part, way| {
            if let Part::Static(value) = part {
                let is_alone = !has_other_references(value.bind(py));
                found.push((spell(py, root, way), value.bind(py).clone(), is_alone));
            }
            None::<()>
        });
        found
    }

    pub fn with_statics(&self, py: Python<'_>, statics: Vec<Py<PyAny>>) -> Self {
        let mut statics = statics.into_iter();
        let copy = |part: &Part| match part {
            Part::Array => Part::Array,
            Part::Static(old) => Part::Static(statics.next().unwrap_or_else(|| old.clone_ref(py))),
            Part::Branch(container, count) => Part::Branch(container.clone_ref(py), *count),
        };
        Self { parts: self.parts.iter().map(copy).collect(), ..*self }
    }

    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.parts.iter().try_for_each(|part| match part {
            Part::Static(value) => visit.call(value),
            Part::Branch(Container::Dict(keys), _) => {
                keys.iter().try_for_each(|key| visit.call(key))
            }
            Part::Branch(Container::Custom { class, labels, rebuild }, _) => {
                visit.call(class)?;
                visit.call(labels)?;
                visit.call(rebuild)
            }
            _ => Ok(()),
        })
    }
}

/// Each container on the way to a leaf, with the child that is taken and the number of children.
type Way<'a> = [(&'a Container, usize, usize)];

fn spell(py: Python<'_>, root: &str, way: &Way<'_>) -> String {
    let labels = way.iter().map(|(container, child, _)| container.label(py, *child));
    labels.fold(root.into(), |path, label| path + &label)
}
