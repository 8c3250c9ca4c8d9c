//! Walks the Python objects that a body can reach: its closure, globals, attributes and arguments.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyModule, PyString};
use rustc_hash::FxHashSet;

use crate::py::invoke::items;
use crate::py::objects::{Object, helper};
use crate::reach::opening::{Form, Names, Opening, opening_of_code, opening_of_type};
use crate::reach::slots::{Contents, attribute, entries, is_flag, is_number, named};
use crate::tree::hashing::mix;

/// How many values a walk looks at when it is part of every call.
const QUICK_BUDGET: usize = 1024;
/// A longer container is taken for a data set: its own entries are kept, and not opened.
const LONGEST_OPENED: usize = 4096;
const FEW: usize = 16;

/// A status line or a path, which changes often and seldom chooses a branch.
fn is_prose(text: &str) -> bool {
    text.len() > 32 || text.bytes().any(|c| c == b' ' || c == b'/')
}

fn is_text(value: &Object<'_>) -> bool {
    value.cast_exact::<PyString>().is_ok_and(|text| text.to_str().is_ok_and(is_prose))
}

/// One list may not use up the budget of all that lies behind it.
fn opens_items(length: usize, budget: usize) -> bool {
    length <= (budget / 4).min(LONGEST_OPENED)
}

/// What a quick walk shows of the state that chooses a body's branches.
#[derive(Default)]
pub struct Survey<'py> {
    /// A hash of the flags and strings.
    pub flags: u64,
    /// A hash of the numbers.
    pub numbers: u64,
    /// Arrays, and other objects that are not opened.
    pub leaves: Vec<Object<'py>>,
    /// Whether anything was met that a body could assign to.
    pub has_holders: bool,
}

impl<'py> Survey<'py> {
    pub fn of(roots: impl IntoIterator<Item = Object<'py>>) -> PyResult<Self> {
        let mut walk = Walk::new(QUICK_BUDGET, false);
        walk.run(roots)?;
        Ok(walk.survey)
    }
}

pub struct Walk<'py> {
    /// A longer container is passed over.
    longest: usize,
    budget: usize,
    pub met: Vec<Object<'py>>,
    /// Of `met`, once that is too long to search.
    addresses: FxHashSet<usize>,
    /// What is not to be opened.
    pub shut: FxHashSet<usize>,
    pub survey: Survey<'py>,
    /// The contents of each holder, if they are kept.
    pub holders: Option<Vec<(Py<PyAny>, Contents)>>,
}

impl<'py> Walk<'py> {
    pub fn new(budget: usize, keeps: bool) -> Self {
        Self {
            longest: budget,
            budget,
            met: Vec::with_capacity(FEW),
            addresses: FxHashSet::default(),
            shut: FxHashSet::default(),
            survey: Survey::default(),
            holders: keeps.then(Vec::new),
        }
    }

    /// Breadth first, so that a budget cuts off what lies farthest away.
    pub fn run(&mut self, roots: impl IntoIterator<Item = Object<'py>>) -> PyResult<()> {
        roots.into_iter().for_each(|root| self.meet(root, true));
        for next in 0.. {
            let Some(value) = self.met.get(next).cloned() else { break };
            self.open(&value)?;
        }
        Ok(())
    }

    /// A list's own flags and numbers do not `count`, since it is more often a log than an option.
    fn meet(&mut self, value: Object<'py>, counts: bool) {
        if value.is_none() {
            return;
        }
        let hash = match (is_flag(&value), is_number(&value)) {
            (true, _) if !is_text(&value) => &mut self.survey.flags,
            (true, _) | (_, true) => &mut self.survey.numbers,
            _ => return self.enqueue(value),
        };
        if counts {
            mix(hash, value.hash().unwrap_or(0) as usize);
        }
    }

    fn enqueue(&mut self, value: Object<'py>) {
        if self.holders.is_none() {
            if value.cast::<PyDict>().is_ok_and(|dict| dict.is_empty()) {
                self.survey.has_holders = true;
                return;
            } else if value.is_exact_instance_of::<PyModule>() {
                return;
            }
        } else if self.shut.contains(&(value.as_ptr() as usize)) {
            return;
        }
        if self.met.len() == FEW && self.addresses.is_empty() {
            self.addresses.extend(self.met.iter().map(|seen| seen.as_ptr() as usize));
        }
        let is_new = match self.met.len() < FEW {
            true => !self.met.iter().any(|seen| seen.is(&value)),
            false => self.addresses.insert(value.as_ptr() as usize),
        };
        if is_new && self.budget > 0 {
            self.budget -= 1;
            self.met.push(value);
        }
    }

    fn keep(&mut self, holder: &Object<'py>, contents: impl FnOnce() -> Contents) {
        if let Some(holders) = &mut self.holders {
            holders.push((holder.clone().unbind(), contents()));
        }
    }

    fn open(&mut self, value: &Object<'py>) -> PyResult<()> {
        let py = value.py();
        if value.is_exact_instance_of::<PyDict>() {
            return self.mapping(value, true);
        }
        let class = value.get_type().into_any();
        if class.is(helper!(py, "_runtime.reach", "FUNCTION")?) {
            return self.function(value);
        }
        let how = opening_of_type(&class)?;
        if !how.shared.is_empty() {
            self.enqueue(class.clone());
        }
        match how.form {
            Form::Mapping => self.mapping(value, true)?,
            Form::Items | Form::Frozen => self.items(value, how.form == Form::Items),
            // A lazy module changes its class when it is built.
            Form::Object if !how.links.is_empty() => self.keep(value, || {
                let name = intern!(py, "__class__").clone().into_any().unbind();
                Contents::Named(vec![(name, Some(class.unbind()))])
            }),
            Form::Class => self.shared(py, &*opening_of_type(value)?),
            Form::Leaf => self.survey.leaves.push(value.clone()),
            _ => {}
        }
        self.survey.has_holders |= !how.assigned.is_empty();
        self.names(value, &how.assigned);
        self.links(value, &how.links);
        Ok(())
    }

    fn shared(&mut self, py: Python<'py>, how: &Opening) {
        how.shared.iter().for_each(|(holder, names)| self.names(holder.bind(py), names));
    }

    fn links(&mut self, holder: &Object<'py>, links: &Names) {
        let found = links.iter().filter_map(|link| attribute(holder, link.bind(holder.py())));
        found.for_each(|next| self.meet(next, true));
    }

    pub fn mapping(&mut self, holder: &Object<'py>, descends: bool) -> PyResult<()> {
        let dict = entries(holder)?;
        self.survey.has_holders = true;
        if dict.len() > self.longest {
            return Ok(());
        }
        let pairs = || dict.iter().map(|(key, value)| (key.unbind(), value.unbind())).collect();
        self.keep(holder, || Contents::Mapping(pairs()));
        if descends && dict.len() <= self.budget.min(LONGEST_OPENED) {
            dict.iter().for_each(|(_, value)| self.meet(value, true));
        }
        Ok(())
    }

    fn items(&mut self, holder: &Object<'py>, is_mutable: bool) {
        self.survey.has_holders |= is_mutable;
        let length = holder.len().unwrap_or(usize::MAX);
        let descends = opens_items(length, self.budget);
        if length > self.longest || (!descends && self.holders.is_none()) {
            return;
        }
        let found = items(holder).unwrap_or_default();
        if is_mutable {
            self.keep(holder, || {
                Contents::Items(found.iter().map(|x| x.clone().unbind()).collect())
            });
        }
        if descends {
            found.into_iter().for_each(|item| self.meet(item, !is_mutable));
        }
    }

    pub fn names(&mut self, holder: &Object<'py>, names: &[Py<PyString>]) {
        if names.is_empty() {
            return;
        }
        let py = holder.py();
        let read = |name: &Py<PyString>| named(holder, name.bind(py));
        let pair = |name: &Py<_>| (name.clone_ref(py).into_any(), read(name).map(Bound::unbind));
        self.keep(holder, || Contents::Named(names.iter().map(pair).collect()));
        names.iter().filter_map(read).for_each(|value| self.meet(value, true));
    }

    fn function(&mut self, function: &Object<'py>) -> PyResult<()> {
        let py = function.py();
        let how = opening_of_code(function)?;
        if !how.assigned.is_empty() {
            self.names(&function.getattr(intern!(py, "__globals__"))?, &how.assigned);
        }
        self.shared(py, &how);
        self.survey.has_holders |= how.form == Form::Assigning;
        let content = [intern!(py, "cell_contents").clone().unbind()];
        for link in how.links.iter().map(|link| link.bind(py)) {
            match attribute(function, link) {
                // Unlike other holders, a cell is safe from all code but that which names it.
                Some(cells) if link.is(intern!(py, "__closure__")) => {
                    items(&cells)?.iter().for_each(|cell| self.names(cell, &content));
                }
                Some(next) if self.holders.is_some() || next.is_truthy().unwrap_or(true) => {
                    self.meet(next, true);
                }
                _ => {}
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mode_is_a_flag_and_a_path_or_a_sentence_is_not() {
        assert!(!["", "train", "channels_last", &"x".repeat(32)].into_iter().any(is_prose));
        assert!(["runs/3", "epoch 3", &"x".repeat(33)].into_iter().all(is_prose));
    }

    #[test]
    fn a_list_takes_at_most_a_quarter_of_the_budget() {
        assert!(opens_items(256, QUICK_BUDGET) && !opens_items(257, QUICK_BUDGET));
        assert!(opens_items(0, 0) && !opens_items(1, 3));
    }

    #[test]
    fn a_data_set_stays_shut_whatever_the_budget() {
        assert!(opens_items(LONGEST_OPENED, usize::MAX));
        assert!(!opens_items(LONGEST_OPENED + 1, usize::MAX));
    }
}
