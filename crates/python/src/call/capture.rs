//! A body's graphs for one signature, and the steps by which any of its passes is captured and run.
//!
//! A pass is captured by taking the callback's own route on the arena's stream, so a replay has no
//! derivative logic of its own. `_runtime/replay/` prepares the frameworks for that.

use std::sync::{Arc, Mutex, OnceLock};

use crossgrad_adapter::cuda::replay::{Lanes, Pass, Replay, Run, Visit};
use crossgrad_adapter::cuda::{Arena, Graph, Owner, Stream};
use crossgrad_adapter::{CopyReason, Device, Error, Spec, Tensor, lock, transfer, values};
use crossgrad_tape::{Mask, Mode, Step};
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use pyo3::{PyTraverseError, PyVisit};

use crate::array::outbound::{Outbound, join, report_crossing};
use crate::framework::handle::Framework;
use crate::framework::streams::current;
use crate::py::errors::{Label, raise};
use crate::py::invoke::ask;
use crate::py::objects::{Object, present, with};

#[pyclass(name = "Arena", module = "crossgrad._core", frozen)]
pub struct PyArena(pub Arc<Arena>);

/// Which derivative a graph computes.
#[derive(Clone, PartialEq)]
pub enum Kind {
    /// With the inputs that count, and the seeds that are not zero.
    First(Mode, Mask, Mask),
    Steps(Vec<Step>, Vec<Spec>),
}

pub struct Captured {
    pub pass: Arc<Pass>,
    /// Which of its results are not zero, and so are outputs of the graph.
    pub results: Mask,
    /// Launches the graph in our place, if it draws: only its framework can move the generator on.
    pub launcher: Option<Py<PyAny>>,
}

/// A captured pass that no replay has yet, and on the host the results of its trial.
pub struct Draft {
    pass: Pass,
    results: Mask,
    launcher: Option<Py<PyAny>>,
    expected: Option<Vec<Tensor>>,
}

#[pyclass(module = "crossgrad._core", frozen, weakref)]
pub struct Capture {
    /// `Recording` in `_runtime/replay/`.
    pub recording: Py<PyAny>,
    pub replay: Arc<Replay>,
    pub forward: Captured,
    /// The `Tree` of the captured run's result, and its `Node` if it has a derivative.
    pub tree: Py<PyAny>,
    pub template: Option<Py<PyAny>>,
    pub derivatives: Mutex<Vec<(Kind, Arc<Captured>)>>,
    /// Whether the body closes over arrays on the GPU.
    pub reads_weights: bool,
    /// A weak reference to this, for what must not hold the GIL.
    pub name: OnceLock<Arc<Py<PyAny>>>,
}

/// What a node has in place of a target's linearization.
pub struct Replayed {
    pub capture: Py<Capture>,
    pub run: Arc<Run>,
    /// The versions that the arrays in the body's closure had.
    pub stamp: Option<Py<PyAny>>,
}

pub type Results = Vec<Option<Outbound>>;

/// The stream of the first array, which all others then follow.
pub fn stream_of(arrays: &[&Outbound], device: i32, label: Label<'_>) -> PyResult<Stream> {
    let stream = Stream::on(device, arrays.iter().find_map(|data| data.ready));
    arrays.iter().try_for_each(|data| join(data.ready, Some(stream), label))?;
    Ok(stream)
}

impl Draft {
    /// Runs `block` for real and then under capture, both on the arena's stream. `given` is ready
    /// there. `block` returns the pass's results, and something that only the capture keeps.
    pub fn of<T>(
        recording: &Object<'_>,
        arena: &Arena,
        given: &[&Outbound],
        label: Label<'_>,
        mut block: impl FnMut(Vec<Outbound>) -> PyResult<(Results, T)>,
    ) -> PyResult<(Self, T)> {
        let (py, stream) = (recording.py(), arena.stream);
        let fault = |error| raise(&error, label);
        let ours =
            |tensor| Outbound::ready_on(tensor, Some(stream)).owned_by(Owner::Likely(stream));
        let copy = |Outbound { tensor, .. }: &&Outbound| {
            let copy = transfer::copy(tensor, tensor.dtype(), tensor.device(), Some(stream));
            Ok(ours(copy.map_err(fault)?.0))
        };
        let mut expected = None;
        // The first run is guarded against writes, and so takes another path than the capture.
        for _ in 0..2 {
            let copies = given.iter().map(copy).collect::<PyResult<_>>()?;
            expected = Some(with(&ask!(recording, trial())?, || {
                let (results, _kept) = block(copies)?;
                results.iter().flatten().map(|result| result.on_host(py, label)).collect()
            })?);
        }
        let take = |data: &&Outbound| arena.take_poisoned(data.tensor.spec()).map_err(fault);
        let inputs = given.iter().map(take).collect::<PyResult<Vec<_>>>()?;
        let statics = inputs.iter().cloned().map(ours).collect();
        let (results, kept) = with(&ask!(recording, capture())?, || block(statics))?;
        let outputs: Vec<_> = results.iter().flatten().map(|data| data.tensor.clone()).collect();
        if outputs.iter().any(|output| output.device() != Device::Cuda(stream.device)) {
            return Err(refusal(recording, "it returns an array that is not on its GPU"));
        }
        let (handle, launcher): (usize, Object<'_>) = ask!(recording, graph())?.extract()?;
        // SAFETY: the adapter has just captured this graph on the arena's stream, and keeps it.
        let graph = match unsafe { Graph::new(handle, stream.device) } {
            Err(Error::HostInGraph) => {
                return Err(refusal(recording, &Error::HostInGraph.to_string()));
            }
            graph => graph.map_err(fault)?,
        };
        let draft = Self {
            pass: Pass { graph, inputs, outputs },
            results: results.iter().map(Option::is_some).collect(),
            launcher: present(launcher).map(Bound::unbind),
            expected: expected.filter(|_| is_checking(recording)),
        };
        Ok((draft, kept))
    }

    /// The pass as a part of `replay`, and what its first launch must give.
    pub fn add_to(
        self,
        replay: &Replay,
        recording: &Object<'_>,
    ) -> PyResult<(Captured, Option<Vec<Tensor>>)> {
        let pass = replay.add(self.pass, ask!(recording, graph_bytes())?.extract()?);
        Ok((Captured { pass, results: self.results, launcher: self.launcher }, self.expected))
    }
}

fn is_checking(recording: &Object<'_>) -> bool {
    recording.getattr("is_checked").and_then(|flag| flag.is_truthy()).unwrap_or(true)
}

pub fn refusal(recording: &Object<'_>, cause: &str) -> PyErr {
    ask!(recording, refusal(cause)).map_or_else(|error| error, PyErr::from_value)
}

impl Capture {
    pub fn lanes(&self, py: Python<'_>, target: &Framework, stream: Stream) -> PyResult<Lanes> {
        let home = self.reads_weights.then(|| current(py, target, stream.device)).transpose()?;
        Ok(Lanes { stream, home: home.map(|lane| lane.stream).filter(|&home| home != stream) })
    }

    pub fn visit(&self, py: Python<'_>, lanes: Lanes, label: Label<'_>) -> PyResult<Visit<'_>> {
        // Whoever has the turn may need the GIL, so it is waited for without.
        let turn = self.replay.turn.lock_py_attached(py).unwrap_or_else(|held| held.into_inner());
        self.replay.visit(turn, lanes).map_err(|error| raise(&error, label))
    }

    pub fn derivative(&self, kind: &Kind) -> Option<Arc<Captured>> {
        lock(&self.derivatives)
            .iter()
            .find(|(known, _)| known == kind)
            .map(|(_, pass)| pass.clone())
    }

    /// Raises unless a first launch has given what the real framework did.
    pub fn check(
        &self,
        py: Python<'_>,
        results: &Results,
        expected: Option<Vec<Tensor>>,
        label: Label<'_>,
    ) -> PyResult<()> {
        let Some(expected) = expected else { return Ok(()) };
        let found = results.iter().flatten().map(|result| result.on_host(py, label));
        let found = found.collect::<PyResult<Vec<_>>>()?;
        let is_same = |(left, right)| values::agree(left, right);
        if found.len() == expected.len() && found.iter().zip(&expected).all(is_same) {
            return Ok(());
        }
        Err(PyErr::from_value(ask!(self.recording.bind(py), mismatch())?))
    }

    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.recording)?;
        visit.call(&self.tree)?;
        visit.call(&self.template)
    }
}

impl Captured {
    /// Launches the pass on `given`, which is ready on `stream`, and copies its results out.
    pub fn run(
        &self,
        py: Python<'_>,
        visit: &Visit<'_>,
        stream: Stream,
        given: &[&Outbound],
        label: Label<'_>,
    ) -> PyResult<Results> {
        let fault = |error| raise(&error, label);
        visit.fill(&self.pass, given.iter().map(|data| &data.tensor)).map_err(fault)?;
        for &data in given {
            report_crossing(&data.tensor, "a graph", Some(CopyReason::Replayed), label);
            // The owner may overwrite it at once.
            join(Some(stream), data.ready, label)?;
            data.clone().copied(Some(stream));
        }
        match &self.launcher {
            Some(launcher) => launcher.bind(py).call1((stream.raw,)).map(drop)?,
            None => visit.launch(&self.pass).map_err(fault)?,
        }
        let copy = |output: &Tensor| {
            let copy = transfer::copy(output, output.dtype(), output.device(), Some(stream));
            Ok(Outbound::ready_on(copy.map_err(fault)?.0, Some(stream))
                .owned_by(Owner::Likely(stream)))
        };
        let copies = self.pass.outputs.iter().map(copy).collect::<PyResult<Vec<_>>>()?;
        Ok(crossgrad_tape::spread(copies, &self.results))
    }
}
