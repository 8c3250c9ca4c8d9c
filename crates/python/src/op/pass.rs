//! The derivative pass: carries seeds into the target, and their results out again.

use crossgrad_adapter::{CopyReason, Spec};
use crossgrad_tape::Mode;
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::array::aliasing::mark_overlaps;
use crate::array::outbound::Outbound;
use crate::call::capture::Kind;
use crate::call::node::{Node, Port, only};
use crate::framework::adoption::Caller;
use crate::framework::crossing::{Delivery, export};
use crate::framework::linearization::Derivatives;
use crate::framework::loan;
use crate::framework::loan::Loan;
use crate::framework::streams::Reader;
use crate::op::guard::Guard;
use crate::op::replay;
use crate::py::errors::{Label, expect_count};
use crate::py::gate;
use crate::py::objects::{Object, has_other_references};
use crate::trace::spans::Span;

pub fn pass_name(mode: Mode) -> &'static str {
    match mode {
        Mode::Vjp => "vjp",
        Mode::Jvp => "jvp",
    }
}

/// Where a pass's results go.
#[derive(Clone, Copy)]
pub enum Destination<'a> {
    Source(Reader<'a>),
    /// Into other passes of crossgrad's own tape.
    Tape,
}

pub struct Pass<'a> {
    pub node: &'a Node,
    /// With a mode it is of first order, and has a seed and a result for each input or output.
    pub mode: Option<Mode>,
    pub loan: Loan<'a>,
    pub destination: Destination<'a>,
}

impl Pass<'_> {
    /// Begins the pass, before its seeds are exported.
    pub fn begin(&self, py: Python<'_>) -> Span {
        // An earlier pass's memory returns before this one needs its own.
        gate::drain(py);
        self.node.call().span(py, self.mode.map_or("higher order", pass_name))
    }

    /// The ports of the seeds and of the results. A higher order has none.
    pub fn ports(&self) -> (&[Port], &[Port]) {
        let ports = |mode: Mode| mode.orient(&*self.node.inputs, &*self.node.outputs);
        self.mode.map_or((&[], &[]), ports)
    }

    pub fn label(&self, py: Python<'_>, is_seed: bool, i: usize) -> String {
        match self.mode {
            Some(mode) => self.node.label(py, mode, is_seed, i),
            None => format!("{}: a higher derivative", self.node.call().name()),
        }
    }

    /// `derive` works in the target's arrays, and its `i`th result must be like `spec_of(i)`.
    pub fn run<'py, 's>(
        &self,
        py: Python<'py>,
        seeds: Vec<Option<Outbound>>,
        derive: impl FnOnce(Derivatives<'py>) -> PyResult<Derivatives<'py>>,
        spec_of: impl Fn(usize) -> Option<&'s Spec>,
    ) -> PyResult<Vec<Option<Outbound>>> {
        let (node, call) = (self.node, self.node.call());
        let (reader, is_on_tape) = match self.destination {
            Destination::Source(reader) => (reader, false),
            Destination::Tape => (Reader::Framework(call.framework()), true),
        };
        // On the tape, a seed is the pass's own unless it is marked.
        let shared = seeds.iter().flatten().filter(|seed| !is_on_tape || seed.fragile.is_some());
        let shared: Vec<_> = shared.map(|seed| seed.tensor.span()).collect();
        let enter = |i, seed| {
            let device = self.ports().0.get(i).map(|port: &Port| port.target_device);
            let delivery = Delivery::to_body_of(call.function()).on(device);
            loan::deliver(py, seed, self.loan, delivery, &|| self.label(py, true, i))
        };
        let leave = |i, result: Object<'py>| {
            let label = || self.label(py, false, i);
            // A rule may return a constant or a buffer of its own, and either side may write to that.
            let is_held = has_other_references(&result);
            let mut data = export(&result, reader, &label)?;
            spec_of(i).map_or(Ok(()), |spec| check_spec(&data, spec, &label))?;
            data.fragile = is_held.then_some(CopyReason::Retained).or(data.fragile);
            // The same rule may run again, into the same buffer, before the tape reads this.
            if is_held && is_on_tape {
                data.secured(py, call.framework(), &label)
            } else {
                Ok(data)
            }
        };
        let kind = match self.mode {
            Some(Mode::Vjp) => intern!(py, "a vjp writes"),
            Some(Mode::Jvp) => intern!(py, "a jvp writes"),
            None => intern!(py, "a higher order writes"),
        };
        let guard = Guard::of(node, kind, &seeds)?;
        let derive = |seeds| match guard {
            Some(guard) => guard.run(seeds, derive, |i| self.label(py, true, i)),
            None => derive(seeds),
        };
        let caller = Caller::of(seeds.iter().flatten());
        let mut results = call.in_pass(py, caller, || each(derive(each(seeds, enter)?)?, leave))?;
        if is_on_tape || call.source.get().profile.mutable {
            let primals = node.inputs.iter().chain(&node.outputs).map(|port| port.span.clone());
            mark_overlaps(results.iter_mut().flatten(), primals.chain(shared));
        }
        Ok(results)
    }
}

/// A first derivative of one run, with respect to the inputs in `wrt`.
pub fn first_order(
    py: Python<'_>,
    pass: &Pass<'_>,
    mode: Mode,
    seeds: Vec<Option<Outbound>>,
    wrt: &[bool],
) -> PyResult<Vec<Option<Outbound>>> {
    if let Some(replayed) = &pass.node.replayed {
        let seeds = only(seeds, mode.orient(&pass.node.active, &pass.node.differentiable).0);
        if seeds.iter().all(Option::is_none) {
            return Ok(pass.ports().1.iter().map(|_| None).collect());
        }
        let kind = Kind::First(mode, wrt.to_vec(), seeds.iter().map(Option::is_some).collect());
        return replay::derive(py, pass.node, replayed, kind, seeds, |node, seeds, reader| {
            let (node, destination) = (node.get(), Destination::Source(reader));
            first_order(py, &Pass { node, loan: None, destination, ..*pass }, mode, seeds, wrt)
        });
    }
    let spec_of = |i| pass.ports().1.get(i).map(|port: &Port| &port.spec);
    pass.run(py, seeds, |seeds| pass.node.derive(py, mode, seeds, wrt), spec_of)
}

/// [`first_order`], from and to the source's arrays.
pub fn first_order_in_source<'py>(
    py: Python<'py>,
    node: &Node,
    mode: Mode,
    seeds: Derivatives<'py>,
    wrt: &[bool],
) -> PyResult<Derivatives<'py>> {
    let (source, target) = (node.call().source.get(), node.call().framework());
    let destination = Destination::Source(Reader::Framework(source));
    let pass = Pass { node, mode: Some(mode), loan: None, destination };
    let (seed_ports, result_ports) = pass.ports();
    expect_count("seeds", seeds.len(), seed_ports.len())?;
    expect_count("flags", wrt.len(), node.inputs.len())?;
    let _span = pass.begin(py);
    let seeds = only(seeds, mode.orient(&node.active, &node.differentiable).0);
    let seeds = each(seeds, |i, seed| {
        let label = || pass.label(py, true, i);
        let seed = export(&seed, Reader::Framework(target), &label)?;
        check_spec(&seed, &seed_ports[i].spec, &label).map(|()| seed)
    })?;
    each(first_order(py, &pass, mode, seeds, wrt)?, |i, result| {
        let delivery = Delivery::to(source).on(Some(result_ports[i].source_device));
        result.deliver(py, delivery, &|| pass.label(py, false, i))
    })
}

/// Converts the derivatives that are not zero.
pub fn each<T, U>(
    derivatives: Vec<Option<T>>,
    mut convert: impl FnMut(usize, T) -> PyResult<U>,
) -> PyResult<Vec<Option<U>>> {
    let convert = |(i, found): (usize, Option<T>)| found.map(|found| convert(i, found)).transpose();
    derivatives.into_iter().enumerate().map(convert).collect()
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
