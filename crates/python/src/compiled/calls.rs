//! Runs the call of a site: for the first time, or again for a checkpoint.

use std::sync::Arc;

use crossgrad_adapter::{Error, Tensor, lock};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::array::outbound::Outbound;
use crate::call::capture::{Capture, Captured};
use crate::call::execute::Outcome;
use crate::call::invocation::Call;
use crate::call::node::Node;
use crate::call::second_runs::Footprint;
use crate::compiled::launches::{Launch, Role};
use crate::compiled::site::Site;
use crate::framework::loan::Loan;
use crate::framework::streams::Reader;
use crate::op::keys::{NO_KEY, Words, new_key};
use crate::op::ledger::Record;
use crate::op::residuals::Kept;
use crate::op::samples::Samples;
use crate::py::errors::expect_count;
use crate::py::objects::with;

impl Site {
    /// A call's operands: the ticket if it takes one, and its inputs.
    pub fn split_call<'a, T>(&self, operands: &'a [T]) -> PyResult<(&'a [T], &'a [T])> {
        let (start, count) = (usize::from(self.replays), self.op().recipe.primals());
        expect_count("operands", operands.len(), start + count + usize::from(self.chained))?;
        Ok((&operands[..start], &operands[start..start + count]))
    }

    /// The outcome, and the keys that follow its outputs: to its residuals, and to its ticket.
    pub fn run_call(
        &self,
        py: Python<'_>,
        replayed: Option<Words>,
        inputs: Vec<Outbound>,
        loan: Loan<'_>,
        reader: Reader<'_>,
    ) -> PyResult<(Outcome, Vec<Words>)> {
        let (op, call) = (self.op(), self.call());
        let _span = call.span(py, if self.replays { "recompute" } else { "call" });
        for &i in self.gathered.get().into_iter().flatten() {
            call.report_gather(py, i, inputs[i].tensor.spec().nbytes());
        }
        let mut recipe = lock(&self.recipe).clone();
        if !self.keyed {
            recipe.active.fill(false);
        }
        let execute = || {
            let execute = || Call::execute(op.call.bind(py), &recipe, inputs, loan, false, reader);
            call.in_settings(py, execute)
        };
        let (mut outcome, record) = match replayed {
            Some(key) => self.replay(py, key, execute)?,
            None => self.run_first(py, recipe.active.contains(&true), execute)?,
        };
        if let Some(capture) = outcome.capture.as_ref().map(Py::get) {
            let role = Role::Call { keyed: self.keyed, keeps: outcome.node.is_some() };
            self.offer_launch(py, capture, &capture.forward, role, reader)?;
        }
        let key = match outcome.node.take() {
            Some(node) => {
                let bytes = self.bytes_of(py, node.get())?;
                op.ledger.keep(Kept::Node(node), bytes)
            }
            None => NO_KEY,
        };
        let ticket = if key == NO_KEY && self.records { new_key() } else { key };
        if let Some(record) = record.filter(|_| ticket != NO_KEY) {
            op.ledger.record(py, ticket, record, loan.map(|receipt| receipt.run))?;
        }
        let keys = [self.keyed.then_some(key), self.records.then_some(ticket)];
        Ok((outcome, keys.into_iter().flatten().collect()))
    }

    /// Lets later runs in XLA's handler launch this graph at once, if they need no more than that.
    pub fn offer_launch(
        &self,
        py: Python<'_>,
        capture: &Capture,
        captured: &Captured,
        role: Role,
        reader: Reader<'_>,
    ) -> PyResult<()> {
        let is_plain = !(self.records || self.replays || self.chained || self.reports);
        let (Reader::Stream(Some(stream)), true) = (reader, is_plain) else { return Ok(()) };
        let home = capture.lanes(py, self.call().framework(), stream)?.home;
        let overflow = |(i, output): (usize, &Tensor)| {
            let setting = self.disabled_64_bit.clone().unwrap_or_default();
            let lossy = Error::Narrowing { dtype: output.dtype(), setting };
            format!("{} {lossy}", self.result_label(py, i))
        };
        let overflows = captured.pass.outputs.iter().enumerate().map(overflow).collect();
        Launch::offer(self.id, (capture, captured), &self.op().ledger, home, role, overflows);
        Ok(())
    }

    fn run_first(
        &self,
        py: Python<'_>,
        is_tracked: bool,
        execute: impl FnOnce() -> PyResult<Outcome>,
    ) -> PyResult<(Outcome, Option<Record>)> {
        let (call, lesson) = (self.call(), self.lesson());
        let may_draw = self.records || lesson.draws != Some(false);
        if !self.records && !(is_tracked && (may_draw || self.has(py, Footprint::writes)?)) {
            return Ok((execute()?, None));
        }
        let ticket = call.ticket(py, may_draw, self.records)?;
        let outcome = execute()?;
        // A body that is known to draw is spared the comparison.
        if may_draw && lesson.draws != Some(true) {
            let drew = ticket.settle(py)?;
            lock(&self.lesson).draws = Some(drew || self.has(py, Footprint::draws)?);
        }
        if self.records {
            ticket.note_end(py)?;
        }
        let samples = self.records.then(|| Samples::of(&outcome.outputs)).transpose()?;
        let record = Record { ticket: Arc::new(ticket), samples: samples.map(Arc::new) };
        Ok((outcome, Some(record)))
    }

    fn replay(
        &self,
        py: Python<'_>,
        key: Words,
        execute: impl FnOnce() -> PyResult<Outcome>,
    ) -> PyResult<(Outcome, Option<Record>)> {
        let (call, record) = (self.call(), self.op().ledger.first_run(key));
        let check = |mut outcome: Outcome, record: Option<Record>| {
            if let Some(first) = record.as_ref().and_then(|record| record.samples.as_ref()) {
                if let Some(node) = &outcome.node {
                    first.restore_diagnostics(&mut outcome.outputs, &node.get().differentiable);
                }
                first.check(py, &Samples::of(&outcome.outputs)?, call.name())?;
            }
            Ok((outcome, record))
        };
        if let Some(first) = &record {
            let ticket = &first.ticket;
            ticket.refuse_edits(py, call.name(), call.roots(py).collect())?;
            // With nothing to rewind or to undo, a sandbox would cost more than a small body.
            if !self.has(py, Footprint::has_effects)? && ticket.is_current(py)? {
                return check(execute()?, record);
            }
        }
        let second_run = call.second_run(py, record.as_ref().map(|record| &record.ticket.0))?;
        let outcome = with(&second_run.0, || {
            let outcome = execute()?;
            // With no key, this is a branch under `vmap` that no row took, and that nothing reads.
            if record.is_none()
                && key != NO_KEY
                && (self.has(py, Footprint::has_effects)? || second_run.drew()?)
            {
                return Err(PyRuntimeError::new_err(format!(
                    "{}: a checkpoint is recomputing a run that is too old to be repeated. Take \
                     the backward pass sooner, or call the function outside the checkpoint.",
                    call.name()
                )));
            }
            Ok(outcome)
        })?;
        check(outcome, record)
    }

    /// Asks the call's footprint, if the call was traced.
    fn has(
        &self,
        py: Python<'_>,
        ask: fn(&Footprint, Python<'_>) -> PyResult<bool>,
    ) -> PyResult<bool> {
        self.call().footprint().map_or(Ok(false), |footprint| ask(footprint, py))
    }

    fn bytes_of(&self, py: Python<'_>, node: &Node) -> PyResult<usize> {
        let crossed = node.inputs.iter().chain(&node.outputs).map(|port| port.spec.nbytes()).sum();
        if let Some((_, total)) = self.lesson().bytes.filter(|&(measured, _)| measured == crossed) {
            return Ok(total);
        }
        let inside = node.linearization.nbytes(py)?;
        lock(&self.lesson).bytes = Some((crossed, crossed + inside));
        Ok(crossed + inside)
    }
}
