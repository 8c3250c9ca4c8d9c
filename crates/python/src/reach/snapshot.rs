//! What a walk found, kept so that later changes show.

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use crate::py::invoke::items;
use crate::py::objects::{Object, helper};
use crate::reach::opening::Names;
use crate::reach::slots::{Contents, entries, is_same, named};
use crate::reach::walk::Walk;

/// A slot that differs: its holder, its key (`None` for all of a list), and what it held.
pub type Change<'py> = (Object<'py>, Option<Object<'py>>, Object<'py>);

/// The objects that some roots lead to, with what each held at one moment.
#[pyclass(module = "crossgrad._core", frozen)]
pub struct Snapshot {
    holders: Vec<(Py<PyAny>, Contents)>,
    #[pyo3(get)]
    leaves: Py<PyList>,
    /// Everything that was met, but for numbers and flags.
    #[pyo3(get)]
    objects: Py<PyList>,
}

/// Whether a list has these very items. It touches none of them, which a long list makes dear.
fn holds_the_same(holder: &Object<'_>, items: &[Py<PyAny>]) -> bool {
    let is_as_long = holder.cast_exact::<PyList>().is_ok_and(|list| list.len() == items.len());
    // SAFETY: it is a list of that length, the GIL is held, and the result is only compared.
    let at = |i| unsafe { pyo3::ffi::PyList_GetItem(holder.as_ptr(), i) };
    is_as_long && (0..).zip(items).all(|(i, item)| at(i) == item.as_ptr())
}

impl Snapshot {
    pub fn new<'py>(
        py: Python<'py>,
        roots: Vec<Object<'py>>,
        budget: usize,
        namespaces: Vec<(Object<'py>, Option<Names>)>,
        shut: Vec<Object<'py>>,
    ) -> PyResult<Self> {
        let mut walk = Walk::new(budget, true);
        walk.shut.extend(shut.iter().map(|value| value.as_ptr() as usize));
        for (holder, names) in &namespaces {
            match names {
                Some(names) => walk.names(holder, names),
                None => walk.mapping(holder, false)?,
            }
        }
        walk.run(roots)?;
        Ok(Self {
            holders: walk.holders.unwrap_or_default(),
            leaves: PyList::new(py, walk.survey.leaves)?.unbind(),
            objects: PyList::new(py, walk.met)?.unbind(),
        })
    }

    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        for (holder, contents) in &self.holders {
            visit.call(holder)?;
            match contents {
                Contents::Mapping(pairs) => {
                    pairs.iter().try_for_each(|(key, value)| visit.call(key).and(visit.call(value)))
                }
                Contents::Named(pairs) => pairs.iter().try_for_each(|(_, value)| visit.call(value)),
                Contents::Items(items) => items.iter().try_for_each(|item| visit.call(item)),
            }?;
        }
        visit.call(&self.leaves)?;
        visit.call(&self.objects)
    }

    /// The slots as they were: those that differ now, or all.
    pub fn list<'py>(&self, py: Python<'py>, all: bool) -> PyResult<Vec<Change<'py>>> {
        let unset = helper!(py, "_runtime.reach", "UNSET")?;
        let mut found = Vec::new();
        for (holder, contents) in &self.holders {
            let holder = holder.bind(py);
            let mut compare = |key: &Object<'py>, old: Option<&Py<PyAny>>, new: Option<_>| {
                let old = old.map_or(unset, |old| old.bind(py));
                if all || !is_same(old, new.as_ref().unwrap_or(unset)) {
                    found.push((holder.clone(), Some(key.clone()), old.clone()));
                }
            };
            match contents {
                Contents::Named(pairs) => pairs.iter().for_each(|(key, old)| {
                    compare(key.bind(py), old.as_ref(), named(holder, key.bind(py)))
                }),
                Contents::Mapping(pairs) => {
                    let now = entries(holder)?;
                    let mut remaining = 0;
                    for (key, old) in pairs {
                        let new = now.get_item(key).ok().flatten();
                        remaining += usize::from(new.is_some());
                        compare(key.bind(py), Some(old), new);
                    }
                    if now.len() > remaining {
                        let added = now.copy()?;
                        pairs.iter().for_each(|(key, _)| drop(added.del_item(key)));
                        added.iter().for_each(|(key, new)| compare(&key, None, Some(new)));
                    }
                }
                Contents::Items(old) if !all && holds_the_same(holder, old) => {}
                Contents::Items(old) => {
                    let new = items(holder).unwrap_or_default();
                    let same = |(old, new): (&Py<PyAny>, _)| is_same(old.bind(py), new);
                    if all || old.len() != new.len() || !old.iter().zip(&new).all(same) {
                        found.push((holder.clone(), None, PyTuple::new(py, old)?.into_any()));
                    }
                }
            }
        }
        Ok(found)
    }
}
