//! Runs the derivative of a site: from its residuals, or else from a second run.

use std::sync::atomic::Ordering::Relaxed;

use crossgrad_adapter::lock;
use crossgrad_tape::{Mode, Recipe, Step};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::array::outbound::{Outbound, agree};
use crate::call::invocation::Call;
use crate::call::node::Node;
use crate::compiled::launches::Role;
use crate::compiled::site::Site;
use crate::framework::loan::{Loan, Receipt};
use crate::framework::streams::Reader;
use crate::op::derivative;
use crate::op::derivative::Placed;
use crate::op::keys::{NO_KEY, Words};
use crate::py::errors::expect_count;
use crate::py::objects::with;
use crate::trace::spans::report_lookup;

/// What a derivative has of its call, besides the key.
pub struct Saved<F> {
    /// The addresses of the call's inputs, if XLA holds them.
    pub addresses: Option<Vec<usize>>,
    /// Exports the call's results and inputs, after a miss.
    pub export: F,
}

impl Site {
    /// `None` stands for zeros.
    pub fn run_derivative(
        &self,
        py: Python<'_>,
        key: Words,
        saved: Saved<impl FnOnce() -> PyResult<(Vec<Outbound>, Vec<Outbound>)>>,
        seeds: Vec<Outbound>,
        loan: Loan<'_>,
        reader: Reader<'_>,
    ) -> PyResult<Option<Vec<Placed>>> {
        if key == NO_KEY {
            return Ok(None);
        }
        let (op, call) = (self.op(), self.call());
        let evaluate = |node: Py<Node>| {
            let replayed = node.get().replayed.as_ref();
            let graphs =
                replayed.map(|run| (run.capture.get(), derivative::kind_of(&op.recipe, &seeds)));
            let results = derivative::evaluate(node.bind(py), &op.recipe, seeds, loan, reader)?;
            if let Some((capture, kind)) = graphs
                && let Some(captured) = capture.derivative(&kind)
            {
                let is_followed = self.is_followed.load(Relaxed);
                let role = Role::Derivative {
                    is_followed,
                    may_be_last: self.follows_call && !is_followed,
                };
                self.offer_launch(py, capture, &captured, role, reader)?;
            }
            Ok(Some(results))
        };
        let node = op
            .ledger
            .fetch(py, key, self.is_followed.load(Relaxed))
            .filter(|node| derivative::serves(node.get(), &op.recipe))
            .filter(|node| self.is_readable(node.get(), saved.addresses, loan));
        let first_run = op.ledger.first_run(key);
        report_lookup(call.name(), &call.source.get().name, &call.framework().name, node.is_some());
        if let Some(node) = node {
            let is_vjp = matches!(op.recipe.steps[..], [Step::Derive { mode: Mode::Vjp, .. }]);
            if self.is_last_pass() {
                op.ledger.remove(key);
                first_run.map_or(Ok(()), |record| record.ticket.forget_objects(py))?;
                if is_vjp {
                    node.get().linearization.expect_last_vjp(py)?;
                }
            }
            if self.is_followed.load(Relaxed) && is_vjp {
                node.get().linearization.expect_higher_order(py)?;
            }
            return evaluate(node);
        }
        let _span = call.span(py, "recompute");
        let (witnesses, inputs) = (saved.export)()?;
        let sandbox = call.second_run(py, first_run.as_ref().map(|record| &record.ticket.0))?;
        let recipe = Recipe { steps: Vec::new(), ..op.recipe.clone() };
        let copies = loan.map(|receipt| Receipt::new(true, receipt.run));
        let loan = copies.as_ref();
        with(&sandbox.0, || {
            let execute = || Call::execute(op.call.bind(py), &recipe, inputs, loan, false, reader);
            let outcome = call.in_settings(py, execute)?;
            let has_generators =
                first_run.as_ref().map_or(Ok(false), |record| record.ticket.has_generators(py))?;
            let drew_anew = !has_generators && sandbox.drew()?;
            if drew_anew || !agree(py, &outcome.outputs, &witnesses)? {
                return Err(PyRuntimeError::new_err(format!(
                    "{}: the residuals of this call are gone, and a second run of the body cannot \
                     reproduce the first. Raise the budget with crossgrad.set_residual_budget, \
                     run the backward pass before the call's next step, or pass the body's random \
                     state as an argument.",
                    call.name()
                )));
            }
            outcome.node.map_or(Ok(None), evaluate)
        })
    }

    /// Whether no other pass will want the residuals that this one reads. The program may also
    /// return the key, so its first pass leaves them, and gives other derivatives time to show up.
    fn is_last_pass(&self) -> bool {
        self.follows_call
            && !self.is_followed.load(Relaxed)
            && std::mem::replace(&mut lock(&self.lesson).has_read, true)
            && !self.op().ledger.has_other_derivatives()
    }

    /// Whether the node's inputs are still where its residuals expect them.
    fn is_readable(&self, node: &Node, addresses: Option<Vec<usize>>, loan: Loan<'_>) -> bool {
        let Some(receipt) = &node.receipt else {
            return true;
        };
        let in_place = addresses.is_some_and(|addresses| node.was_given(addresses.into_iter()));
        // Within one run XLA's buffers have fixed places, so what held once will hold again.
        let same_run = loan.is_some_and(|loan| loan.run == receipt.run);
        self.op().ledger.lesson.note_inputs(in_place && same_run);
        in_place || receipt.copied
    }

    /// A derivative's operands after its key: the call's results, the call's inputs, and the seeds.
    pub fn split<'a, T>(&self, operands: &'a [T]) -> PyResult<[&'a [T]; 3]> {
        let recipe = &self.op().recipe;
        expect_count("operands", operands.len(), 1 + self.witnesses + recipe.arity())?;
        let (witnesses, inputs) = operands[1..].split_at(self.witnesses);
        let (primals, seeds) = inputs.split_at(recipe.primals());
        Ok([witnesses, primals, seeds])
    }
}
