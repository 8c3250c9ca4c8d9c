//! The replay route: a call launches the graph that was captured for its signature.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};

use crossgrad_adapter::cuda::replay::{Replay, Run};
use crossgrad_adapter::cuda::{Arena, Stream};
use crossgrad_adapter::{CopyPolicy, CopyReason, Device, Error, Tensor, cuda};
use crossgrad_tape::Recipe;
use pyo3::prelude::*;
use pyo3::types::PyWeakrefReference;

use crate::array::outbound::{Outbound, join};
use crate::call::body::Body;
use crate::call::capture::{Capture, Draft, PyArena, Replayed, refusal, stream_of};
use crate::call::execute::Outcome;
use crate::call::invocation::Call;
use crate::call::lessons::Signature;
use crate::call::node::{Counted, Node, Port};
use crate::call::route;
use crate::framework::crossing::inspect;
use crate::framework::linearization::Linearization;
use crate::framework::streams::{Reader, current};
use crate::py::errors::raise;
use crate::py::invoke::{Invoke, ask, items};
use crate::py::objects::{Object, helper, present, with};
use crate::trace::subscriber;
use crate::tree::structure::Tree;

impl Call {
    /// The call's outcome, unless it has to be called back.
    pub fn replay(
        this: &Bound<'_, Self>,
        recipe: &Recipe,
        inputs: &[Outbound],
        collect: bool,
    ) -> PyResult<Option<Outcome>> {
        let (py, call) = (this.py(), this.get());
        let label = || format!("{}: an argument or a result", call.name());
        let Some(Device::Cuda(device)) =
            inputs.iter().map(|input| input.tensor.device()).find(|&on| on != Device::Host)
        else {
            return Ok(call.called_back("no argument is on a GPU"));
        };
        if inputs.iter().find_map(|input| input.ready).is_some_and(cuda::is_capturing) {
            return Ok(call.called_back("the caller is capturing a graph of its own"));
        }
        let given = Signature::new(call.arguments.flavor);
        let body =
            Body::new(this.clone().unbind(), recipe.levels.clone(), given, call.staged_tree(py)?);
        let body = Bound::new(py, body)?;
        let mut key = DefaultHasher::new();
        inputs.iter().for_each(|x| (x.tensor.spec(), x.tensor.device()).hash(&mut key));
        recipe.active.hash(&mut key);
        let collect = collect && call.target().captures;
        let found =
            helper!(py, "_runtime.replay", "find")?.invoke((&body, key.finish(), collect))?;
        let Some(found) = present(found) else {
            return Ok(call.called_back("this run may have to be undone"));
        };

        let given: Vec<_> = inputs.iter().collect();
        let stream = stream_of(&given, device, &label)?;
        let (recording, known): (Object<'_>, Option<Bound<'_, Capture>>) = found.extract()?;
        let is_new = known.is_none();
        let (capture, expected) = match known {
            Some(known) => (known, None),
            None => capture_call(this, &recording, recipe, &given, stream)?,
        };
        let graphs: &Capture = capture.get();
        let mut visit = graphs.visit(py, graphs.lanes(py, call.framework(), stream)?, &label)?;
        let run = visit.begin_run().map_err(|error| raise(&error, &label))?;
        let outputs = graphs.forward.run(py, &visit, stream, &given, &label)?;
        drop(visit);
        if is_new {
            graphs.check(py, &outputs, expected, &label)?;
            ask!(&recording, keep(&capture))?;
        }
        if !call.is_staged() {
            call.set_result(graphs.tree.bind(py).cast::<Tree>()?.clone().unbind());
        }
        body.get().set_result(Some(graphs.tree.bind(py).cast::<Tree>()?.clone().unbind()));
        let stamp = graphs.reads_weights.then(|| ask!(&recording, stamp())).transpose()?;
        let node = node_of(&capture, run, Some(body.unbind()), stamp.map(Bound::unbind))?;
        let outputs = outputs.into_iter().flatten().collect();
        Ok(Some(Outcome { outputs, home: None, node, capture: Some(capture.unbind()) }))
    }

    fn called_back(&self, why: &str) -> Option<Outcome> {
        self.fused.get_or_init(|| route::Outcome::Refused(why.into()));
        subscriber::amend([("route", "callback"), ("why", why)]);
        None
    }
}

fn capture_call<'py>(
    this: &Bound<'py, Call>,
    recording: &Object<'py>,
    recipe: &Recipe,
    given: &[&Outbound],
    stream: Stream,
) -> PyResult<(Bound<'py, Capture>, Option<Vec<Tensor>>)> {
    let (py, call) = (this.py(), this.get());
    let label = || format!("{}: an argument or a result", call.name());
    let fault = |error| raise(&error, &label);
    if let Some(i) = given.iter().position(|x| x.tensor.device() != Device::Cuda(stream.device)) {
        let path = call.arguments.path(py, "", i);
        return Err(refusal(
            recording,
            &format!("{path} is not on the GPU of the other arguments"),
        ));
    }
    if call.function().policy == CopyPolicy::Never {
        return Err(fault(Error::CopyForbidden(CopyReason::Replayed)));
    }
    let _span = call.tracing_span(py);
    let arena = Arena::new(stream.device).map_err(fault)?;
    let keeper = ask!(recording, open(PyArena(Arc::clone(&arena))))?;
    for earlier in [stream, current(py, call.framework(), stream.device)?.stream] {
        join(Some(earlier), Some(arena.stream), &label)?;
    }
    let run = |inputs| {
        let reader = Reader::Stream(Some(arena.stream));
        let outcome = Call::call_back(this, recipe, inputs, None, false, reader)?;
        Ok((outcome.outputs.into_iter().map(Some).collect(), outcome.node))
    };
    let drafted =
        with(&ask!(recording, turn())?, || Draft::of(recording, &arena, given, &label, run));
    join(Some(arena.stream), Some(stream), &label)?;
    let (draft, template) = drafted?;
    let run = template.as_ref().map(|node| node.get().linearization.full(py)).transpose()?;
    let held: Vec<(usize, usize)> = ask!(recording, settle(run))?.extract()?;
    let held = held.into_iter().map(|(start, end)| start..end).collect();
    // The graphs read these by address, whatever becomes of the objects that have them now.
    let weights = items(&recording.getattr("weights")?)?;
    let memory: Vec<_> = weights.iter().filter_map(|x| inspect(x, "A weight").ok()).collect();
    // SAFETY: the adapter's capturer owns the framework's part of the graphs' memory.
    let replay = unsafe { Replay::new(arena, held, Arc::new((keeper.unbind(), memory))) };
    let replay = replay.map_err(fault)?;
    let (forward, expected) = draft.add_to(&replay, recording)?;
    let capture = Capture {
        recording: recording.clone().unbind(),
        tree: call.result_tree(py)?.into_any(),
        template: template.map(Py::into_any),
        derivatives: Mutex::default(),
        reads_weights: !weights.is_empty(),
        name: OnceLock::new(),
        replay,
        forward,
    };
    let capture = Bound::new(py, capture)?;
    let name = PyWeakrefReference::new(&capture)?.into_any().unbind();
    capture.get().name.get_or_init(|| Arc::new(name));
    Ok((capture, expected))
}

/// The node of one run of a capture, if that has a derivative. By default it has the captured body.
pub fn node_of(
    capture: &Bound<'_, Capture>,
    run: Arc<Run>,
    body: Option<Py<Body>>,
    stamp: Option<Py<PyAny>>,
) -> PyResult<Option<Py<Node>>> {
    let py = capture.py();
    let Some(template) = &capture.get().template else { return Ok(None) };
    let template = template.bind(py).cast::<Node>()?.get();
    // A caller's arrays never overlap the graphs' memory.
    let ports = |ports: &[Port]| {
        ports.iter().map(|port| Port { spec: port.spec.clone(), span: 0..0, ..*port }).collect()
    };
    let node = Node {
        linearization: Linearization::of(capture.get().recording.clone_ref(py)),
        body: body.unwrap_or_else(|| template.body.clone_ref(py)),
        inputs: ports(&template.inputs),
        outputs: ports(&template.outputs),
        active: template.active.clone(),
        collects: false,
        receipt: None,
        stash: None,
        exposed: None,
        replayed: Some(Replayed { capture: capture.clone().unbind(), run, stamp }),
        differentiable: template.differentiable.clone(),
        aliases_inputs: AtomicBool::new(false),
        _counted: Counted::new(),
    };
    Py::new(py, node).map(Some)
}
