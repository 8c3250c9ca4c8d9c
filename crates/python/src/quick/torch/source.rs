//! `bind`, and both passes of its `autograd.Function`, where nothing transforms or traces them.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use crossgrad_adapter::{CopyPolicy, lock};
use crossgrad_tape::{Mask, Mode};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit};
use rustc_hash::FxHashSet;

use crate::call::node::Node;
use crate::framework::shortcut::{Answer, QuickSource};
use crate::op::operation::Op;
use crate::op::pass::first_order_in_source;
use crate::py::invoke::{ask, flags, items};
use crate::py::objects::{Object, present};
use crate::quick::objects::{Entry, Held, attr};

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Source {
    /// The adapter's module of entry points, for those that are probed on first use.
    private: Py<PyAny>,
    modules: Py<PyDict>,
    /// The module without which there is no distributed job.
    distributed: Py<PyAny>,
    is_distributed: Entry,
    frame_callback: Entry,
    is_jit_tracing: Entry,
    dispatch_depth: Entry,
    transforms_active: Entry,
    forward_ad: Py<PyAny>,
    saved_tensor_hooks: Entry,
    graph_task: Entry,
    has_forward_mode: Entry,
    is_legacy_batched: Entry,
    is_grad_enabled: Entry,
    storage_of: Entry,
    address_of: Entry,
    anchor: Entry,
    needed: Entry,
    attach: Py<PyAny>,
}

impl Source {
    /// Whether a transform or forward mode is at work, or Dynamo would compile the body's frames.
    fn is_transformed(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(!self.frame_callback.call(py, ())?.is_none()
            || self.transforms_active.holds(py, ())?
            || attr!(self.forward_ad.bind(py), _current_level)?.extract::<i64>()? >= 0)
    }

    fn is_special(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.is_transformed(py)?
            || (self.modules.bind(py).contains(&self.distributed)?
                && self.is_distributed.holds(py, ())?)
            || self.is_jit_tracing.holds(py, ())?
            || self.dispatch_depth.holds(py, ())?
            || !self.saved_tensor_hooks.call(py, (false,))?.is_none()
            || self.graph_task.call(py, ())?.extract::<i64>()? != -1
            || !self.has_forward_mode.holds(py, ())?)
    }

    fn watch(&self, py: Python<'_>, inputs: &[Object<'_>]) -> PyResult<Watch> {
        let read = |input| {
            let storage = self.storage_of.call(py, (input,))?;
            let address: usize = self.address_of.call(py, (&storage,))?.extract()?;
            Ok((storage.unbind(), address))
        };
        match inputs.iter().map(read).collect::<PyResult<_>>() {
            // A symbolic zero has no memory.
            Err(error) if error.is_instance_of::<PyRuntimeError>(py) => Ok(Watch::new()),
            outcome => outcome,
        }
    }
}

impl QuickSource for Source {
    fn bind<'py>(
        &'static self,
        op: &Object<'py>,
        arrays: &[Object<'py>],
    ) -> Answer<Vec<Object<'py>>> {
        let (py, op) = (op.py(), op.cast_exact::<Op>()?);
        if self.is_special(py)? {
            return Ok(None);
        }
        let records = self.is_grad_enabled.holds(py, ())?;
        let mut active = vec![false; arrays.len()];
        for (array, flag) in arrays.iter().zip(&mut active).filter(|_| records) {
            *flag = attr!(array, requires_grad)?.is_truthy()?;
            if !*flag && ask!(array, is_inference())?.is_truthy()? {
                return Ok(None);
            }
        }
        let is_tracked = active.contains(&true);
        let (mut outputs, node) = op.get().run(py, arrays, Some(active), records)?;
        let Some(node) = node else {
            let untracked = |output: Object<'py>| match attr!(output, requires_grad)?.is_truthy()? {
                true => ask!(&output, detach()),
                false => Ok(output),
            };
            return outputs.into_iter().map(untracked).collect::<PyResult<_>>().map(Some);
        };
        if node.get().aliases_inputs.load(Relaxed) {
            let given: FxHashSet<_> = arrays.iter().map(Bound::as_ptr).collect();
            for output in outputs.iter_mut().filter(|output| given.contains(&output.as_ptr())) {
                *output = ask!(output, detach())?;
            }
        }
        let copies = op.get().call.get().function().policy == CopyPolicy::Always;
        let watch = if copies { Watch::new() } else { self.watch(py, arrays)? };
        let state = Mutex::new(Some(State { node, watch, outputs: Held::of(&outputs) }));
        let call = Bound::new(py, TorchCall { source: self, op: op.clone().unbind(), state })?;
        let mut arguments = Vec::with_capacity(arrays.len() + 2);
        arguments.push(call.into_any());
        arguments.extend_from_slice(arrays);
        if !is_tracked {
            arguments.push(self.anchor.call(py, ())?);
        }
        items(&self.attach.bind(py).call1(PyTuple::new(py, arguments)?)?).map(Some)
    }
}

/// Each input's storage, and the address that it had.
pub type Watch = Vec<(Py<PyAny>, usize)>;

struct State {
    node: Py<Node>,
    watch: Watch,
    /// Until the forward pass takes them. They would keep their own graph alive.
    outputs: Held,
}

/// A finished run in torch's graph.
#[pyclass(module = "crossgrad._core", frozen)]
pub struct TorchCall {
    source: &'static Source,
    pub op: Py<Op>,
    /// Until the last backward pass.
    state: Mutex<Option<State>>,
}

impl TorchCall {
    pub fn forward<'py>(
        this: &Bound<'py, Self>,
        context: &Object<'py>,
        arrays: &Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, PyTuple>> {
        let py = this.py();
        let take =
            |state: &mut State| (state.node.clone_ref(py), std::mem::take(&mut state.outputs.0));
        let taken = lock(&this.get().state).as_mut().map(take);
        let (node, outputs) = taken.ok_or_else(|| PyRuntimeError::new_err("It has been freed."))?;
        let (node, outputs) = (node.get(), PyTuple::new(py, outputs)?);
        match node.linearization.shares_outputs(py)? {
            true => attr!(context, to_save = arrays.as_sequence().concat(outputs.as_sequence())?)?,
            false => attr!(context, to_save = arrays)?,
        }
        attr!(context, call = this)?;
        attr!(context, materialize_grads = false)?;
        if node.differentiable.contains(&false) {
            let unmarked = outputs.iter().zip(&node.differentiable).filter(|(_, flag)| !**flag);
            let unmarked: Vec<_> = unmarked.map(|(output, _)| output).collect();
            attr!(context, non_differentiable = PyTuple::new(py, unmarked)?)?;
        }
        Ok(outputs)
    }

    /// The node and the watch, for a pass that the adapter takes.
    pub fn parts(&self, py: Python<'_>) -> Option<(Py<Node>, Watch)> {
        let copy = |(storage, address): &(Py<PyAny>, usize)| (storage.clone_ref(py), *address);
        let state = lock(&self.state);
        state
            .as_ref()
            .map(|state| (state.node.clone_ref(py), state.watch.iter().map(copy).collect()))
    }

    pub fn release(&self) {
        let state = lock(&self.state).take();
        drop(state);
    }

    pub fn backward<'py>(
        &self,
        context: &Object<'py>,
        cotangents: &Bound<'py, PyTuple>,
    ) -> Answer<Bound<'py, PyTuple>> {
        let (py, source) = (context.py(), self.source);
        if source.is_grad_enabled.holds(py, ())? || source.is_transformed(py)? {
            return Ok(None);
        }
        let seeds: Vec<_> = cotangents.iter().map(present).collect();
        for seed in seeds.iter().flatten() {
            if source.is_legacy_batched.holds(py, (seed,))? {
                return Ok(None);
            }
        }
        // torch raises here if one has been edited or freed.
        attr!(context, saved_tensors)?;
        let Some((node, watch)) = self.parts(py) else { return Ok(None) };
        for (storage, address) in watch {
            let storage = storage.into_bound(py);
            if source.address_of.call(py, (storage,))?.extract::<usize>()? != address {
                return Ok(None);
            }
        }
        let node = node.into_bound(py);
        let (node, mut needed) = (node.get(), None::<Mask>);
        if node.inputs.len() > 1 && node.linearization.selective(py)? {
            needed
                .insert(flags(&source.needed.call(py, (context, 1))?)?)
                .truncate(node.inputs.len());
        }
        let wrt = needed.as_ref().unwrap_or(&node.active);
        let mut gradients = first_order_in_source(py, node, Mode::Vjp, seeds, wrt)?;
        if let Some(keeps_graph) = present(attr!(source.private.bind(py), keeps_graph)?)
            && !keeps_graph.call0()?.is_truthy()?
        {
            self.release();
        }
        // torch ignores a last `None` where there is no anchor.
        gradients.insert(0, None);
        gradients.push(None);
        PyTuple::new(py, gradients).map(Some)
    }

    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.op)?;
        lock(&self.state).as_ref().map_or(Ok(()), |state| {
            state.outputs.traverse(visit)?;
            visit.call(&state.node)
        })
    }
}
