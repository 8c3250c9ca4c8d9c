//! Runs a torch body that needs no mode, and takes its first VJP.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crossgrad_tape::Mask;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use crate::call::batching::run_body;
use crate::call::body::Body;
use crate::framework::shortcut::{Answer, Derivatives, QuickRun, QuickTarget, Run};
use crate::py::invoke::{ask, derivatives, items};
use crate::py::objects::{Object, present};
use crate::quick::objects::{Entry, Held, attr};

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Target {
    /// The adapter's module of entry points, for those that are probed on first use.
    private: Py<PyAny>,
    any_autocast: Entry,
    autocast_off: Py<PyAny>,
    is_grad_enabled: Entry,
    is_inference_mode_enabled: Entry,
    transforms_active: Entry,
    /// The key of the lesson that says whether a body needs its labels widened.
    widens: Py<PyAny>,
    host_state: Entry,
    cuda: Py<PyAny>,
    is_frozen: Entry,
    engine_on_gpu: Entry,
    full_run: Py<PyAny>,
}

impl QuickTarget for Target {
    fn settings<'py>(&self, py: Python<'py>) -> Answer<Object<'py>> {
        Ok((!self.any_autocast.holds(py, ())?).then(|| self.autocast_off.bind(py).clone()))
    }

    fn linearize<'py>(
        &'static self,
        body: &Object<'py>,
        inputs: &[Object<'py>],
        active: &[bool],
        collect: bool,
    ) -> Answer<(Vec<Object<'py>>, Run)> {
        let (py, body) = (body.py(), body.cast_exact::<Body>()?);
        let widens = body.get().lesson(py)?.notes(py).get_item(&self.widens)?;
        if !widens.is_some_and(|widens| widens.is(PyBool::new(py, false)))
            || !self.is_grad_enabled.holds(py, ())?
            || self.is_inference_mode_enabled.holds(py, ())?
        {
            return Ok(None);
        }
        // An import is untracked, and the runtime gives this method nothing else.
        for (input, _) in inputs.iter().zip(active).filter(|(_, flag)| **flag) {
            attr!(input, requires_grad = true)?;
        }
        let mut drawn_from = vec![self.host_state.call(py, ())?.unbind()];
        for generator in items(&attr!(self.cuda.bind(py), default_generators)?)? {
            drawn_from.push(ask!(&generator, get_state())?.unbind());
        }
        let outputs = run_body(body, inputs.to_vec())?;
        let is_tracked = |output: &Object<'_>| attr!(output, requires_grad)?.is_truthy();
        let run = Graph {
            target: self,
            body: body.clone().unbind(),
            primals: Held::of(inputs),
            outputs: Held::of(&outputs),
            collect: collect && !self.is_frozen.holds(py, ())?,
            drawn_from,
            differentiable: outputs.iter().map(is_tracked).collect::<PyResult<_>>()?,
            has_pulled: AtomicBool::new(false),
            keeps_graph: AtomicBool::new(true),
        };
        Ok(Some((outputs, Run::Quick(Box::new(run)))))
    }

    fn version<'py>(&self, array: &Object<'py>) -> Answer<Object<'py>> {
        if self.transforms_active.holds(array.py(), ())? {
            return Ok(None);
        }
        match attr!(array, _version) {
            Err(error) if error.is_instance_of::<PyRuntimeError>(array.py()) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    fn views_retained(&self, output: &Object<'_>) -> Answer<bool> {
        let base = present(attr!(output, _base)?);
        Ok((!attr!(base.as_ref().unwrap_or(output), grad_fn)?.is_none()).then_some(false))
    }
}

struct Graph {
    target: &'static Target,
    body: Py<Body>,
    primals: Held,
    outputs: Held,
    collect: bool,
    drawn_from: Vec<Py<PyAny>>,
    differentiable: Mask,
    has_pulled: AtomicBool,
    keeps_graph: AtomicBool,
}

impl Graph {
    /// Differentiates with respect to `inputs`, or with none, accumulates into every leaf.
    fn run_engine<'py>(
        &self,
        engine: &Object<'py>,
        (roots, seeds): (Vec<&Object<'py>>, Vec<&Object<'py>>),
        inputs: Vec<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let (py, on_gpu) = (engine.py(), attr!(roots[0], is_cuda)?.is_truthy()?);
        let (accumulates, keeps_graph) =
            (inputs.is_empty(), self.collect || self.keeps_graph.load(Relaxed));
        let (roots, seeds) = (PyTuple::new(py, roots)?, PyTuple::new(py, seeds)?);
        let inputs = PyTuple::new(py, inputs)?;
        if on_gpu {
            return self.target.engine_on_gpu.call(py, (roots, seeds, inputs, keeps_graph));
        }
        attr!(engine, run_backward)?.call1((
            roots,
            seeds,
            keeps_graph,
            false,
            inputs,
            true,
            accumulates,
        ))
    }

    fn pull<'py>(
        &self,
        engine: &Object<'py>,
        seeded: (Vec<&Object<'py>>, Vec<&Object<'py>>),
        wrt: &[bool],
    ) -> PyResult<Derivatives<'py>> {
        let primals = || self.primals.iter(engine.py());
        if !self.collect {
            let chosen = primals().zip(wrt).filter(|(_, flag)| **flag).map(|(primal, _)| primal);
            let mut found =
                derivatives(&self.run_engine(engine, seeded, chosen.collect())?)?.into_iter();
            return wrt
                .iter()
                .map(|&flag| dense(flag.then(|| found.next()).flatten().flatten()))
                .collect();
        }
        let none = engine.py().None().into_bound(engine.py());
        // The body may have run a backward pass of its own.
        primals().try_for_each(|primal| attr!(primal, grad = &none))?;
        self.run_engine(engine, seeded, Vec::new())?;
        let take = |primal: &Object<'py>| {
            let gradient = present(attr!(primal, grad)?);
            attr!(primal, grad = &none)?;
            dense(gradient)
        };
        primals().map(take).collect()
    }
}

fn dense(gradient: Option<Object<'_>>) -> Answer<Object<'_>> {
    match gradient {
        Some(sparse) if attr!(sparse, is_sparse)?.is_truthy()? => {
            ask!(&sparse, to_dense()).map(Some)
        }
        gradient => Ok(gradient),
    }
}

impl QuickRun for Graph {
    fn differentiable(&self) -> Mask {
        self.differentiable.clone()
    }

    fn shares_outputs(&self) -> bool {
        true
    }

    fn selective(&self) -> bool {
        true
    }

    fn vjp<'py>(
        &self,
        py: Python<'py>,
        cotangents: &Derivatives<'py>,
        wrt: &[bool],
        full: &dyn Fn() -> PyResult<Object<'py>>,
    ) -> Answer<Derivatives<'py>> {
        let private = self.target.private.bind(py);
        let Some(engine) = present(attr!(private, engine)?) else { return Ok(None) };
        if self.collect {
            let fills_all_leaves = present(attr!(private, fills_all_leaves)?);
            if !fills_all_leaves.map_or(Ok(true), |ask| ask.call0()?.is_truthy())? {
                return Ok(None);
            }
        } else if !wrt.contains(&true) {
            return Ok(None);
        }
        let mut seeded = (Vec::new(), Vec::new());
        for (output, seed) in self.outputs.iter(py).zip(cotangents) {
            if let Some(seed) = seed
                && attr!(output, requires_grad)?.is_truthy()?
            {
                seeded.extend([(output, seed)]);
            }
        }
        if seeded.0.is_empty() || self.has_pulled.swap(true, Relaxed) {
            return Ok(None);
        }
        match self.pull(&engine, seeded, wrt) {
            Err(error) if error.is_instance_of::<PyRuntimeError>(py) => {
                if !ask!(&full()?, recovers_from(error.value(py)))?.is_truthy()? {
                    return Err(error);
                }
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    fn expect_last_vjp(&self) {
        self.keeps_graph.store(false, Relaxed);
    }

    fn to_full<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        let parts = (&self.body, &self.primals.0, &self.outputs.0, self.collect, &self.drawn_from);
        let run = self.target.full_run.bind(py).call1(parts)?;
        attr!(run, _has_pulled = self.has_pulled.load(Relaxed))?;
        attr!(run, _keeps_graph = self.keeps_graph.load(Relaxed))?;
        Ok(run)
    }

    fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.primals.traverse(visit)?;
        self.outputs.traverse(visit)?;
        visit.call(&self.body)
    }
}
