//! `bind`, and the passes of its custom operation, for tracked float tensors on the host.

use std::sync::Mutex;

use crossgrad_adapter::lock;
use crossgrad_tape::Mode;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::call::node::{Node, Port};
use crate::drjit::tensors::{DrJit, TensorType};
use crate::framework::shortcut::{Answer, QuickSource};
use crate::op::operation::Op;
use crate::op::pass::first_order_in_source;
use crate::py::invoke::{Invoke, ask, items};
use crate::py::objects::Object;
use crate::quick::objects::{Entry, attr};

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Source {
    native: Py<DrJit>,
    current: Py<PyAny>,
    schedule: Entry,
    on_host: Entry,
    custom: Entry,
    operation: Py<PyAny>,
    failure: Entry,
    refuse_deferring: Entry,
}

impl Source {
    fn host_type(&'static self, tensor: &Object<'_>) -> Option<&'static TensorType> {
        self.native.get().kind(tensor).filter(|kind| !kind.on_gpu)
    }

    fn on_host<'py>(&'static self, tensor: Object<'py>) -> PyResult<Object<'py>> {
        match self.host_type(&tensor) {
            Some(_) => Ok(tensor),
            None => self.on_host.call(tensor.py(), (tensor,)),
        }
    }

    /// The marked tensors, but for the empty ones, which Dr.Jit cannot track.
    fn flatten<'py>(
        &'static self,
        tensors: &[Object<'py>],
        marked: impl Iterator<Item = bool>,
        ports: &[Port],
    ) -> PyResult<(Vec<Object<'py>>, Vec<Place>)> {
        let (mut flats, mut places) = (Vec::new(), Vec::new());
        for (index, (tensor, is_marked)) in tensors.iter().zip(marked).enumerate() {
            if let Some(kind) = self.host_type(tensor)
                && is_marked
                && ports[index].spec.elements() > 0
            {
                flats.push(attr!(tensor, array)?);
                places.push(Place { index, kind });
            }
        }
        Ok((flats, places))
    }
}

impl QuickSource for Source {
    fn bind<'py>(
        &'static self,
        op: &Object<'py>,
        arrays: &[Object<'py>],
    ) -> Answer<Vec<Object<'py>>> {
        let (py, op, native) = (op.py(), op.cast_exact::<Op>()?.get(), self.native.get());
        if native.is_deferring()
            || arrays.iter().any(|array| self.host_type(array).is_none())
            || !attr!(self.current.bind(py), run)?.is_none()
        {
            return Ok(None);
        }
        let is_tracked = |array| Ok(native.variable(array)?.is_some_and(|x| x.is_tracked()));
        let active = arrays.iter().map(is_tracked).collect::<PyResult<Vec<_>>>()?;
        if !active.contains(&true) {
            return Ok(None);
        }
        native.pins.tidy();
        if arrays.len() > 1 {
            self.schedule.call(py, (arrays,))?;
        }
        let (results, node) = match op.run(py, arrays, Some(active), true) {
            Err(error) if error.is_instance_of::<PyException>(py) => {
                let failure = self.failure.call(py, (op.call.get().name(), error.value(py)))?;
                let failure = PyErr::from_value(failure);
                failure.set_cause(py, Some(error));
                return Err(failure);
            }
            outcome => outcome?,
        };
        let results = results.into_iter().map(|result| self.on_host(result));
        let mut results = results.collect::<PyResult<Vec<_>>>()?;
        let Some(node) = node.map(|node| node.into_bound(py)) else { return Ok(Some(results)) };
        let run = node.get();
        let (flats, inputs) = self.flatten(arrays, run.active.iter().copied(), &run.inputs)?;
        let marked = run.differentiable.iter().copied();
        let (values, outputs) = self.flatten(&results, marked, &run.outputs)?;
        if values.is_empty() {
            return Ok(Some(results));
        }
        let values = Mutex::new(values.into_iter().map(Bound::unbind).collect());
        let call = DrJitCall { source: self, node: node.clone().unbind(), inputs, outputs, values };
        let call = Bound::new(py, call)?;
        let attached = items(&self.custom.call(py, (&self.operation, &call, flats))?)?;
        for (place, flat) in call.get().outputs.iter().zip(attached) {
            results[place.index] = place.tensor(flat, &run.outputs)?;
        }
        Ok(Some(results))
    }
}

/// An array that has a derivative.
struct Place {
    index: usize,
    kind: &'static TensorType,
}

impl Place {
    fn tensor<'py>(&self, flat: Object<'py>, ports: &[Port]) -> PyResult<Object<'py>> {
        let shape = PyTuple::new(flat.py(), ports[self.index].spec.shape())?;
        self.kind.class.bind(flat.py()).invoke((flat, shape))
    }
}

/// A finished run in Dr.Jit's graph.
#[pyclass(module = "crossgrad._core", frozen)]
pub struct DrJitCall {
    source: &'static Source,
    node: Py<Node>,
    inputs: Vec<Place>,
    outputs: Vec<Place>,
    values: Mutex<Vec<Py<PyAny>>>,
}

impl DrJitCall {
    pub fn take_values(&self) -> Vec<Py<PyAny>> {
        std::mem::take(&mut *lock(&self.values))
    }

    /// A pass of `operation`, the `dr.CustomOp` that holds this call.
    pub fn derive(&self, operation: &Object<'_>, mode: Mode) -> PyResult<()> {
        let (py, node, source) = (operation.py(), self.node.get(), self.source);
        let (native, name) = (source.native.get(), intern!(py, "inputs"));
        if native.is_deferring() {
            source.refuse_deferring.call(py, (node.call().name(),))?;
        }
        let flats = match mode {
            Mode::Vjp => ask!(operation, grad_out())?,
            Mode::Jvp => ask!(operation, grad_in(name))?,
        };
        let (seeded, wanted) = mode.orient(&self.inputs, &self.outputs);
        let ports = mode.orient(&node.inputs, &node.outputs).0;
        let (mut seeds, mut found) = (vec![None; ports.len()], 0);
        for (place, flat) in seeded.iter().zip(items(&flats)?) {
            if native.variable(&flat)?.is_some_and(|seed| !seed.is_zero()) {
                seeds[place.index] = Some(place.tensor(flat, ports)?);
                found += 1;
            }
        }
        match found {
            0 => return Ok(()),
            1 => {}
            _ => drop(source.schedule.call(py, (&seeds,))?),
        }
        let mut results = first_order_in_source(py, node, mode, seeds, &node.active)?;
        let flat = |place: &Place| match results[place.index].take() {
            Some(tensor) => attr!(source.on_host(tensor)?, array),
            None => place.kind.flat.bind(py).invoke((0,)),
        };
        let flats = wanted.iter().map(flat).collect::<PyResult<Vec<_>>>()?;
        match mode {
            Mode::Vjp => ask!(operation, set_grad_in(name, flats)).map(drop),
            Mode::Jvp => ask!(operation, set_grad_out(flats)).map(drop),
        }
    }

    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.node)
    }
}
