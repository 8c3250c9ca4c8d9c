//! Keeps a derivative pass that writes in place away from the caller's memory.
//!
//! `_runtime/writes.py` guards each pass until one has shown that it writes nothing. From then on
//! the seeds are shared, and a write to one is an error.

use crossgrad_adapter::{CopyPolicy, Device, Spare};
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::array::outbound::Outbound;
use crate::call::node::{Exposed, Node};
use crate::framework::linearization::Derivatives;
use crate::py::invoke::{Invoke, ask, derivatives};
use crate::py::objects::{Object, helper};

pub struct Guard<'a, 'py> {
    node: &'a Node,
    exposed: &'a Exposed,
    notes: Bound<'py, PyDict>,
    /// The kind of pass, under which `notes` has `False` if it writes nothing.
    kind: &'a Bound<'py, PyString>,
    is_trusted: bool,
    /// Per seed, if they are shared: a spare copy, and whether that has all of it.
    spares: Vec<(Option<Spare>, bool)>,
}

impl<'a, 'py> Guard<'a, 'py> {
    pub fn of(
        node: &'a Node,
        kind: &'a Bound<'py, PyString>,
        seeds: &[Option<Outbound>],
    ) -> PyResult<Option<Self>> {
        let Some(exposed) = &node.exposed else { return Ok(None) };
        let notes = node.body.get().lesson(kind.py())?.notes(kind.py());
        let spare = |seed: &Option<Outbound>| match seed {
            Some(Outbound { tensor, .. }) => (
                Spare::of(tensor, false),
                tensor.device() == Device::Host && Spare::is_small(tensor),
            ),
            None => (None, true),
        };
        let always_copies = node.call().function().policy == CopyPolicy::Always;
        let (is_trusted, shares_seeds) = match notes.get_item(kind)? {
            None if always_copies => {
                helper!(kind.py(), "_runtime.writes", "distrust")?.invoke((&notes, kind))?;
                (false, false)
            }
            None => (false, false),
            Some(lesson) if !lesson.is_truthy()? => (true, true),
            Some(lesson) => (false, !lesson.getattr(intern!(kind.py(), "seeds"))?.is_truthy()?),
        };
        let spares = if shares_seeds { seeds.iter().map(spare).collect() } else { Vec::new() };
        Ok(Some(Self { node, exposed, notes, kind, is_trusted, spares }))
    }

    pub fn run(
        self,
        seeds: Derivatives<'py>,
        derive: impl FnOnce(Derivatives<'py>) -> PyResult<Derivatives<'py>>,
        label: impl Fn(usize) -> String,
    ) -> PyResult<Derivatives<'py>> {
        let (py, target) = (self.kind.py(), self.node.call().target());
        let spares = &self.spares;
        let version = |(seed, (_, is_whole)): (&Option<Object<'py>>, &(_, bool))| {
            let seed = seed.clone().filter(|_| !is_whole);
            seed.map(|seed| Ok((target.version(&seed)?, seed))).transpose()
        };
        let versions = seeds.iter().zip(spares).map(version).collect::<PyResult<Vec<_>>>()?;
        let mut outcome = if self.is_trusted { derive(seeds) } else { self.watch(seeds, derive) };
        for (i, ((spare, _), version)) in spares.iter().zip(versions).enumerate() {
            let changed = spare.as_ref().filter(|spare| spare.differs());
            let is_counted = version.map(|(before, seed)| target.version(&seed)?.ne(before));
            if changed.is_some() || is_counted.transpose()? == Some(true) {
                let is_restored = changed.is_some_and(Spare::restore);
                helper!(py, "_runtime.writes", "distrust")?.invoke((&self.notes, self.kind))?;
                outcome = outcome.and(Err(PyRuntimeError::new_err(format!(
                    "{} was written to by the derivative, which earlier passes did not do, while \
                     its memory was shared. The caller's array {}. Pass copy=True to wrap, or \
                     write to a clone.",
                    label(i),
                    if is_restored { "is as it was" } else { "may have changed" },
                ))));
            }
        }
        outcome
    }

    fn watch(
        &self,
        seeds: Derivatives<'py>,
        derive: impl FnOnce(Derivatives<'py>) -> PyResult<Derivatives<'py>>,
    ) -> PyResult<Derivatives<'py>> {
        let (py, body) = (self.kind.py(), &self.node.body);
        let begin = helper!(py, "_runtime.writes", "GuardedPass")?;
        let Exposed { arrays, is_first } = self.exposed;
        let pass = begin.invoke((body, self.kind, arrays, *is_first))?;
        let outcome = derive(derivatives(&ask!(&pass, copies_of(seeds))?)?);
        let (results, error) = match outcome {
            Ok(results) => (Some(results), None),
            Err(error) => (None, Some(error)),
        };
        let (results, written): (Object<'py>, Vec<usize>) =
            ask!(&pass, finish(results))?.extract()?;
        // A copy of an argument is safer than its repair, since a compiler may read it meanwhile.
        let lesson = body.get().lesson(py)?;
        written.into_iter().for_each(|input| lesson.note_write(input));
        error.map_or_else(|| derivatives(&results), Err)
    }
}
