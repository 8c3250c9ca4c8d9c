//! A differentiated call on the tape, and its first derivatives.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use crossgrad_adapter::cuda::Moment;
use crossgrad_adapter::{CopyReason, Device, Spec, Tensor};
use crossgrad_tape::{Mask, Mode, Rules, Tape, ValueId, marked};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::aliasing::mark_overlaps;
use crate::body::Body;
use crate::buffer::Buffer;
use crate::call::Call;
use crate::crossing::{Delivery, Outbound, export};
use crate::invoke::{Invoke, derivatives, optional_flags};
use crate::lending::Receipt;
use crate::streams::{Caller, Reader};
use crate::support::{Label, Object, expect_count, has_other_references};

static ALIVE: AtomicUsize = AtomicUsize::new(0);

pub fn alive() -> usize {
    ALIVE.load(Relaxed)
}

/// One input or output of a run.
pub struct Slot {
    pub spec: Spec,
    pub source_device: Device,
    pub target_device: Device,
    pub span: Range<usize>,
}

impl Slot {
    pub fn holds(&self, tensor: &Tensor) -> bool {
        self.span.contains(&tensor.address())
    }

    pub fn new(tensor: &Tensor, source_device: Device, target_device: Device) -> Self {
        Self { spec: tensor.spec().clone(), source_device, target_device, span: tensor.span() }
    }
}

pub type Derivatives<'py> = Vec<Option<Object<'py>>>;

#[pyclass(module = "crossgrad._core", frozen)]
pub struct Node {
    /// Holds this one call, whose payload is the target's `Linearization`.
    tape: Tape<Py<PyAny>>,
    /// One per input, and a last one for the weights that the body closes over.
    variables: Vec<Option<ValueId>>,
    results: Vec<ValueId>,
    pub body: Py<Body>,
    pub inputs: Vec<Slot>,
    pub outputs: Vec<Slot>,
    pub active: Mask,
    /// The loan of its inputs, if they came from XLA.
    pub receipt: Option<Arc<Receipt>>,
    /// Stands for the tracked arrays that the run left in objects, until its gradient is taken.
    pub stash: Option<Py<PyAny>>,
    #[pyo3(get)]
    pub differentiable: Mask,
    /// Whether the caller got one of its own arguments back.
    pub aliases_inputs: AtomicBool,
}

/// Sweeps in the target's arrays.
struct InTarget<'py>(Python<'py>);

impl<'py> Rules<&Py<PyAny>> for InTarget<'py> {
    type Value = Object<'py>;
    type Error = PyErr;

    fn vjp(
        &mut self,
        run: &&Py<PyAny>,
        cotangents: Derivatives<'py>,
        wanted: &[bool],
    ) -> PyResult<Derivatives<'py>> {
        let wrt = &wanted[..wanted.len() - 1];
        derivatives(&run.bind(self.0).method(intern!(self.0, "vjp"), (cotangents, wrt))?)
    }

    fn jvp(
        &mut self,
        run: &&Py<PyAny>,
        mut tangents: Derivatives<'py>,
    ) -> PyResult<Derivatives<'py>> {
        tangents.pop();
        derivatives(&run.bind(self.0).method(intern!(self.0, "jvp"), (tangents,))?)
    }

    fn add(&mut self, left: Object<'py>, right: Object<'py>) -> PyResult<Object<'py>> {
        left.add(right)
    }
}

impl Node {
    pub fn record(
        linearization: Object<'_>,
        body: Bound<'_, Body>,
        (inputs, outputs): (Vec<Slot>, Vec<Slot>),
        active: Mask,
        differentiable: Mask,
        collects: bool,
    ) -> Self {
        let mut tape = Tape::default();
        let tracked = active.iter().chain([&collects]);
        let variables: Vec<_> = tracked.map(|flag| flag.then(|| tape.variable())).collect();
        let results = tape.record(linearization.unbind(), variables.clone(), outputs.len());
        ALIVE.fetch_add(1, Relaxed);
        Self {
            tape,
            variables,
            results,
            body: body.unbind(),
            inputs,
            outputs,
            active,
            receipt: None,
            stash: None,
            differentiable,
            aliases_inputs: AtomicBool::new(false),
        }
    }

    /// Whether these are the addresses that the run's inputs had.
    pub fn was_given(&self, addresses: impl Iterator<Item = usize>) -> bool {
        let mut pairs = self.inputs.iter().zip(addresses);
        pairs.all(|(slot, address)| slot.span.is_empty() || slot.span.start == address)
    }

    pub fn call(&self) -> &Call {
        self.body.get().call.get()
    }

    pub fn linearization<'py>(&self, py: Python<'py>) -> Object<'py> {
        self.tape
            .payloads()
            .next()
            .map_or_else(|| py.None(), |run| run.clone_ref(py))
            .into_bound(py)
    }

    /// A first derivative in the target's arrays. It has a seed and a result for every input or
    /// output, and `wrt` marks the inputs that count.
    pub fn sweep<'py>(
        &self,
        py: Python<'py>,
        mode: Mode,
        mut seeds: Derivatives<'py>,
        wrt: &[bool],
    ) -> PyResult<Derivatives<'py>> {
        let chosen = self.variables.iter().zip(wrt.iter().chain([&true]));
        let chosen: Vec<_> = chosen.map(|(variable, &flag)| variable.filter(|_| flag)).collect();
        let flags: Mask = chosen.iter().map(Option::is_some).collect();
        let chosen: Vec<_> = chosen.into_iter().flatten().collect();
        let sweep = self.tape.between(&chosen, &self.results);
        let mask = |derivatives: &mut Derivatives<'py>| {
            let constants =
                derivatives.iter_mut().zip(&self.differentiable).filter(|(_, flag)| !**flag);
            constants.for_each(|(derivative, _)| *derivative = None);
        };
        match mode {
            Mode::Vjp => {
                if let Some(stash) = &self.stash {
                    stash.call_method0(py, intern!(py, "clear"))?;
                }
                mask(&mut seeds);
                let mut gradients = sweep.reverse(&mut InTarget(py), seeds)?.into_iter();
                let of_input = |&flag: &bool| {
                    if flag { gradients.next().flatten() } else { None }
                };
                Ok(flags[..wrt.len()].iter().map(of_input).collect())
            }
            Mode::Jvp => {
                let mut tangents =
                    sweep.forward(&mut InTarget(py), marked(seeds, &flags).collect())?;
                mask(&mut tangents);
                Ok(tangents)
            }
        }
    }

    /// The name of the `i`th seed (or result, if not `is_seed`) of a first derivative.
    pub fn label(&self, py: Python<'_>, mode: Mode, is_seed: bool, i: usize) -> String {
        let call = self.call();
        let (leaf, kind) = match (mode, is_seed) {
            (Mode::Vjp, true) => (call.output_label(py, i), "cotangent"),
            (Mode::Vjp, false) => (call.input_label(py, i), "gradient"),
            (Mode::Jvp, true) => (call.input_label(py, i), "tangent"),
            (Mode::Jvp, false) => (call.output_label(py, i), "tangent"),
        };
        leaf.replacen(": ", &format!(": the {kind} of "), 1)
    }

    /// Marks the derivatives that a receiver must not write to.
    pub fn mark_shared<'a>(
        &self,
        results: impl Iterator<Item = &'a mut Outbound>,
        seeds: Vec<Range<usize>>,
    ) {
        if self.call().source.get().profile.mutable {
            let primals = self.inputs.iter().chain(&self.outputs).map(|slot| slot.span.clone());
            mark_overlaps(results, primals.chain(seeds));
        }
    }

    fn first_order<'py>(
        &self,
        py: Python<'py>,
        mode: Mode,
        seeds: Derivatives<'py>,
        wrt: &[bool],
    ) -> PyResult<Derivatives<'py>> {
        let call = self.call();
        let (source, target) = (call.source.get(), call.framework());
        let (seed_slots, result_slots) = mode.orient(&self.inputs, &self.outputs);
        let counted = mode.orient(&self.active, &self.differentiable).0;
        expect_count("seeds", seeds.len(), seed_slots.len())?;
        expect_count("flags", wrt.len(), self.inputs.len())?;
        crate::gate::drain(py);
        let _span = call.span(pass_name(mode));
        let mut spans = Vec::new();
        let take_seed = |(i, seed): (usize, Option<Object<'py>>)| {
            let Some(seed) = seed.filter(|_| counted[i]) else {
                return Ok(None);
            };
            let label = || self.label(py, mode, true, i);
            let seed = export(&seed, Reader::Framework(target), &label)?;
            check_spec(&seed, &seed_slots[i].spec, &label)?;
            spans.push(seed.tensor.span());
            Ok(Some(seed))
        };
        let seeds = seeds.into_iter().enumerate().map(take_seed);
        let seeds = seeds.collect::<PyResult<Vec<_>>>()?;
        let mut results = call.in_pass(py, Caller::of(seeds.iter().flatten()), || {
            let cross = |(i, seed): (usize, Option<Outbound>)| {
                let delivery =
                    Delivery::to_body_of(call.function()).on(Some(seed_slots[i].target_device));
                let label = || self.label(py, mode, true, i);
                seed.map(|seed| seed.deliver(py, delivery, &label)).transpose()
            };
            let seeds = seeds.into_iter().enumerate().map(cross).collect::<PyResult<_>>()?;
            let take = |(i, result): (usize, Option<Object<'py>>)| {
                let label = || self.label(py, mode, false, i);
                let take = |result| {
                    export_derivative(
                        &result,
                        &result_slots[i].spec,
                        Reader::Framework(source),
                        &label,
                    )
                };
                result.map(take).transpose()
            };
            self.sweep(py, mode, seeds, wrt)?
                .into_iter()
                .enumerate()
                .map(take)
                .collect::<PyResult<Vec<_>>>()
        })?;
        self.mark_shared(results.iter_mut().flatten(), spans);
        let deliver = |(i, result): (usize, Option<Outbound>)| {
            let delivery = Delivery::to(source).on(Some(result_slots[i].source_device));
            result
                .map(|result| result.deliver(py, delivery, &|| self.label(py, mode, false, i)))
                .transpose()
        };
        results.into_iter().enumerate().map(deliver).collect()
    }
}

pub fn pass_name(mode: Mode) -> &'static str {
    match mode {
        Mode::Vjp => "vjp",
        Mode::Jvp => "jvp",
    }
}

pub fn check_spec(derivative: &Outbound, expected: &Spec, label: Label<'_>) -> PyResult<()> {
    match derivative.tensor.spec() {
        found if found == expected => Ok(()),
        found => Err(PyValueError::new_err(format!(
            "{} is {found}, but must be {expected} like its primal. Reshape or cast it.",
            label()
        ))),
    }
}

/// Exports a derivative that the target returned.
pub fn export_derivative(
    derivative: &Object<'_>,
    expected: &Spec,
    reader: Reader<'_>,
    label: Label<'_>,
) -> PyResult<Outbound> {
    // A rule may return a constant or a buffer of its own, and either side may write to that.
    let held = has_other_references(derivative);
    let mut data = export(derivative, reader, label)?;
    check_spec(&data, expected, label)?;
    data.fragile = held.then_some(CopyReason::Retained).or(data.fragile);
    Ok(data)
}

#[pymethods]
impl Node {
    #[getter]
    fn shares_outputs<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        self.linearization(py).getattr(intern!(py, "shares_outputs"))
    }

    #[getter]
    fn aliases_inputs(&self) -> bool {
        self.aliases_inputs.load(Relaxed)
    }

    #[getter]
    fn reaches_weights<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        self.linearization(py).getattr(intern!(py, "reaches_weights"))
    }

    #[getter]
    fn selective<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        self.linearization(py).getattr(intern!(py, "selective"))
    }

    #[pyo3(signature = (cotangents, wrt=None))]
    fn vjp<'py>(
        &self,
        py: Python<'py>,
        #[pyo3(from_py_with = derivatives)] cotangents: Derivatives<'py>,
        #[pyo3(from_py_with = optional_flags)] wrt: Option<Mask>,
    ) -> PyResult<Derivatives<'py>> {
        self.first_order(py, Mode::Vjp, cotangents, wrt.as_ref().unwrap_or(&self.active))
    }

    fn jvp<'py>(
        &self,
        py: Python<'py>,
        #[pyo3(from_py_with = derivatives)] tangents: Derivatives<'py>,
    ) -> PyResult<Derivatives<'py>> {
        self.first_order(py, Mode::Jvp, tangents, &self.active)
    }

    fn key(this: Py<Self>) -> PyResult<Buffer> {
        Ok(Buffer { tensor: crate::residuals::pin(this)?, reader: None, since: Moment::UNKNOWN })
    }

    fn op(&self, py: Python<'_>) -> crate::op::Op {
        crate::op::Op::new(self.body.get().call.clone_ref(py))
    }

    #[staticmethod]
    fn find(py: Python<'_>, key: [i32; 4]) -> Option<Py<Self>> {
        crate::residuals::pinned(py, key.map(i32::cast_unsigned))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.tape.payloads().try_for_each(|run| visit.call(run))?;
        visit.call(&self.body)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        ALIVE.fetch_sub(1, Relaxed);
    }
}
