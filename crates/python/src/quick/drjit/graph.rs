//! The graph of a Dr.Jit body that has left no derivative behind, and its VJPs.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crossgrad_adapter::drjit::Reference;
use crossgrad_tape::Mask;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::call::body::Body;
use crate::drjit::tensors::{DrJit, TensorType};
use crate::framework::shortcut::{Answer, Derivatives, QuickRun};
use crate::py::invoke::ask;
use crate::py::objects::Object;
use crate::quick::objects::{Entry, Held, attr};

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Tools {
    pub native: Py<DrJit>,
    pub evaluate: Entry,
    resume_grad: Entry,
    restore_grad: Entry,
    pull: Entry,
    new_lock: Entry,
    resumed: Py<PyAny>,
}

impl Tools {
    pub fn follow_other_threads(&self) {
        self.native.get().library.scopes(true);
    }

    /// Runs `block` whatever the caller has suspended.
    pub fn tracking<T>(&self, py: Python<'_>, block: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        self.resume_grad.call(py, ())?;
        let outcome = block();
        self.restore_grad.call(py, (None::<bool>, None::<bool>, None::<bool>))?;
        outcome
    }
}

/// A tracked output, with the nodes at each end of its last edge.
struct End {
    position: usize,
    kind: &'static TensorType,
    shape: Py<PyAny>,
    near: Reference,
    leaf: Reference,
}

pub struct Graph {
    tools: &'static Tools,
    body: Py<Body>,
    inputs: Held,
    /// The tracked inputs, by position.
    roots: Vec<(usize, Reference)>,
    ends: Vec<End>,
    outputs: usize,
    lock: Py<PyAny>,
    is_littered: AtomicBool,
    has_scraps: AtomicBool,
    is_handed_over: AtomicBool,
}

impl Graph {
    /// `None` if an input or an output holds a derivative.
    pub fn of(
        tools: &'static Tools,
        body: &Bound<'_, Body>,
        inputs: &[Object<'_>],
        outputs: &[Object<'_>],
    ) -> Answer<Self> {
        let (native, mut roots, mut ends) = (tools.native.get(), Vec::new(), Vec::new());
        for (position, input) in inputs.iter().enumerate() {
            match native.tracked(input)? {
                Some((_, root)) if root.variable().derivative().is_some() => return Ok(None),
                Some((_, root)) => roots.push((position, root)),
                None => {}
            }
        }
        for (position, output) in outputs.iter().enumerate().filter(|_| !roots.is_empty()) {
            let Some((kind, tracked)) = native.tracked(output)? else { continue };
            if tracked.variable().derivative().is_some() {
                return Ok(None);
            }
            let near = tracked.variable().branch();
            let (leaf, shape) = (near.variable().branch(), attr!(output, shape)?.unbind());
            ends.push(End { position, kind, shape, near, leaf });
        }
        Ok(Some(Self {
            tools,
            body: body.clone().unbind(),
            inputs: Held::of(inputs),
            roots,
            ends,
            outputs: outputs.len(),
            lock: tools.new_lock.call(body.py(), ())?.unbind(),
            is_littered: AtomicBool::new(false),
            has_scraps: AtomicBool::new(false),
            is_handed_over: AtomicBool::new(false),
        }))
    }

    fn locked<T>(&self, py: Python<'_>, block: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        ask!(self.lock.bind(py), acquire())?;
        let outcome = block();
        ask!(self.lock.bind(py), release())?;
        outcome
    }

    fn pull<'py>(
        &self,
        py: Python<'py>,
        cotangents: &Derivatives<'py>,
        wrt: &[bool],
        full: &dyn Fn() -> PyResult<Object<'py>>,
    ) -> PyResult<Derivatives<'py>> {
        let (tools, native) = (self.tools, self.tools.native.get());
        let seeded =
            || self.ends.iter().filter_map(|end| Some((end, cotangents[end.position].as_ref()?)));
        for (end, seed) in seeded() {
            native.seed_variable(end.kind.class.bind(py), Some(end.leaf.variable()), seed)?;
        }
        self.roots.iter().for_each(|(_, root)| root.variable().enqueue(false));
        let before = native.library.scopes(false);
        let outcome = tools.pull.call(py, ());
        self.is_littered.store(outcome.is_err(), Relaxed);
        self.has_scraps.store(native.library.scopes(false) != before, Relaxed);
        outcome?;
        let mut gradients = vec![None; self.inputs.0.len()];
        for (position, root) in self.roots.iter().filter(|(position, _)| wrt[*position]) {
            if let Some(gradient) = root.variable().derivative() {
                gradients[*position] =
                    Some(native.like(self.inputs.0[*position].bind(py), &gradient)?);
            }
        }
        if seeded().count() != 1 || gradients.first().is_none_or(Option::is_none) {
            for (end, _) in seeded().filter(|(end, _)| end.leaf.variable().derivative().is_some()) {
                ask!(&full()?, check_reached(end.position))?;
            }
        }
        Ok(gradients)
    }

    fn clear(&self) {
        let (roots, leaves) = (self.roots.iter().map(|x| &x.1), self.ends.iter().map(|x| &x.leaf));
        roots.chain(leaves).for_each(|node| node.variable().clear_derivative());
    }
}

impl QuickRun for Graph {
    fn differentiable(&self) -> Mask {
        let mut differentiable = vec![false; self.outputs];
        self.ends.iter().for_each(|end| differentiable[end.position] = true);
        differentiable
    }

    fn shares_outputs(&self) -> bool {
        true
    }

    fn selective(&self) -> bool {
        false
    }

    fn vjp<'py>(
        &self,
        py: Python<'py>,
        cotangents: &Derivatives<'py>,
        wrt: &[bool],
        full: &dyn Fn() -> PyResult<Object<'py>>,
    ) -> Answer<Derivatives<'py>> {
        let gradients = self.locked(py, || {
            let flags = [&self.is_littered, &self.has_scraps, &self.is_handed_over];
            if flags.iter().any(|flag| flag.load(Relaxed)) {
                return Ok(None);
            }
            self.tools.tracking(py, || {
                self.tools.follow_other_threads();
                let outcome = self.pull(py, cotangents, wrt, full);
                self.clear();
                outcome.map(Some)
            })
        })?;
        match gradients.as_deref() {
            Some([gradient]) => drop(self.tools.evaluate.call(py, (gradient,))?),
            Some(gradients) => drop(self.tools.evaluate.call(py, (gradients,))?),
            None => {}
        }
        Ok(gradients)
    }

    fn to_full<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        let native = self.tools.native.get();
        let end = |end: &End| {
            let tensor = |node| native.tensor(end.kind, node, end.shape.bind(py));
            Ok((end.position, tensor(&end.near)?, tensor(&end.leaf)?))
        };
        // A tensor that is made where gradients are suspended would lose its node.
        let ends: Vec<_> = self.tools.tracking(py, || self.ends.iter().map(end).collect())?;
        let roots: Vec<_> =
            self.roots.iter().map(|(position, _)| &self.inputs.0[*position]).collect();
        self.locked(py, || {
            self.is_handed_over.store(true, Relaxed);
            let state = (self.is_littered.load(Relaxed), self.has_scraps.load(Relaxed));
            let name = self.body.get().call.get().name();
            let parts =
                (name, &self.inputs.0, roots, ends, self.differentiable(), &self.lock, state);
            self.tools.resumed.bind(py).call1(parts)
        })
    }

    fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.body)
    }
}
