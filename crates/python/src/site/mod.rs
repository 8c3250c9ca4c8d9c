//! An operation's place in compiled code, where a call and its derivatives run apart.

mod arrays;
mod calls;
pub mod handler;

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};

use crossgrad_adapter::Dtype;
use crossgrad_adapter::Subnormals;
use crossgrad_tape::{Mask, Mode, Recipe, Step};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyWeakrefReference;
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::call::Call;
use crate::convert::agree;
use crate::crossing::Outbound;
use crate::derivative::{self, Placed};
use crate::lending::{Lender, Loan, Receipt};
use crate::node::Node;
use crate::op::Op;
use crate::residuals::{NO_KEY, Words, random};
use crate::spec::PySpec;
use crate::streams::Reader;
use crate::support::{Object, expect_count, lock, with};
use crate::word_map::WordMap;

type Sites = WordMap<i64, Option<Py<PyWeakrefReference>>>;
static SITES: LazyLock<Mutex<Sites>> = LazyLock::new(Mutex::default);

/// A site with a `name` gets the same id in each process, so that a compiler's cache knows its
/// program again. Other ids start at random, so that a program saved elsewhere finds no site here.
fn reserve_id(name: Option<u32>) -> i64 {
    static NEXT: LazyLock<AtomicI64> = LazyLock::new(|| AtomicI64::new((random() >> 2) as i64));
    let mut id = name.map_or_else(|| NEXT.fetch_add(1, Relaxed), |name| i64::from(name) << 24);
    let mut sites = lock(&SITES);
    while sites.contains_key(&id) {
        id += 1;
    }
    sites.insert(id, None);
    id
}

/// What earlier runs showed.
#[derive(Clone, Copy, Default)]
struct Lessons {
    draws_random: Option<bool>,
    /// The bytes of the inputs and outputs, and of all residuals, when they were last measured.
    bytes: Option<(usize, usize)>,
    /// Whether it has found residuals before.
    has_read: bool,
}

#[pyclass(module = "crossgrad._core", frozen, weakref)]
pub struct Site {
    #[pyo3(get)]
    id: i64,
    op: Py<Op>,
    keyed: bool,
    /// Whether it is a first run that a checkpoint will repeat, and returns a ticket for that.
    records: bool,
    /// Whether it is that repetition, and takes the ticket.
    replays: bool,
    /// Whether its last operand is there only to make it wait for an earlier call.
    chained: bool,
    witnesses: usize,
    /// Whether it is a derivative that is itself differentiated, so that a later pass follows.
    is_followed: AtomicBool,
    /// Whether it is a derivative that runs once after each run of its call, in the same program.
    follows_call: bool,
    /// The source's setting as it was when the program was traced.
    disabled_64_bit: Option<String>,
    /// As the tracing thread treated them, and so an eager call.
    subnormals: Subnormals,
    recipe: Mutex<Recipe>,
    lessons: Mutex<Lessons>,
    lender: Lender,
}

/// What a derivative has of its call, besides the key.
struct Saved<F> {
    /// The addresses of the call's inputs, if XLA holds them.
    addresses: Option<Vec<usize>>,
    /// Exports the call's results and inputs, after a miss.
    export: F,
}

impl Site {
    fn op(&self) -> &Op {
        self.op.get()
    }

    fn call(&self) -> &Call {
        self.op().call.get()
    }

    fn is_call(&self) -> bool {
        self.op().recipe.steps.is_empty()
    }

    fn lessons(&self) -> Lessons {
        *lock(&self.lessons)
    }

    /// Makes room for a run's residuals, and runs `block` with the loan that its memory needs.
    fn begin<T>(
        &self,
        py: Python<'_>,
        run: Option<i64>,
        block: impl FnOnce(Loan<'_>) -> PyResult<T>,
    ) -> PyResult<T> {
        let ledger = &self.op().ledger;
        let keeps = self.keyed && lock(&self.recipe).active.contains(&true);
        if keeps {
            ledger.begin(py, run)?;
        }
        let may_share = !keeps || ledger.inputs_stay_put();
        match run {
            Some(run) => self.lender.lend(py, self.call(), run, may_share, block),
            None => block(None),
        }
    }

    /// `None` stands for zeros.
    fn run_derivative(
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
            derivative::evaluate(node.bind(py), &op.recipe, seeds, loan, reader).map(Some)
        };
        let node = op
            .ledger
            .fetch(py, key, self.is_followed.load(Relaxed))
            .filter(|node| derivative::serves(node.get(), &op.recipe))
            .filter(|node| self.is_readable(node.get(), saved.addresses, loan));
        let first_run = op.ledger.first_run(key);
        crate::trace::residuals(call, node.is_some());
        if let Some(node) = node {
            let is_vjp = matches!(op.recipe.steps[..], [Step::Derive { mode: Mode::Vjp, .. }]);
            if self.is_last_pass() {
                op.ledger.remove(key);
                if is_vjp {
                    node.get().linearization(py).call_method0(intern!(py, "expect_last_vjp"))?;
                }
            }
            if self.is_followed.load(Relaxed) && is_vjp {
                node.get().linearization(py).call_method0(intern!(py, "expect_higher_order"))?;
            }
            return evaluate(node);
        }
        let _span = call.span("recompute");
        let (witnesses, inputs) = (saved.export)()?;
        let sandbox = call.second_run(py, first_run.as_ref().map(|record| &*record.ticket))?;
        let recipe = Recipe { steps: Vec::new(), ..op.recipe.clone() };
        let copies = loan.map(|receipt| Receipt::new(true, receipt.run));
        let loan = copies.as_ref();
        with(&sandbox, || {
            let execute = || Call::execute(op.call.bind(py), &recipe, inputs, loan, false, reader);
            let outcome = call.in_settings(py, execute)?;
            let has_generators = match &first_run {
                Some(record) => {
                    record.ticket.bind(py).call_method0("has_generators")?.is_truthy()?
                }
                None => false,
            };
            let drew_anew = !has_generators && sandbox.call_method0("drew")?.is_truthy()?;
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
            && std::mem::replace(&mut lock(&self.lessons).has_read, true)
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
        self.op().ledger.note_inputs(in_place && same_run);
        in_place || receipt.copied
    }

    fn result_label(&self, py: Python<'_>, i: usize) -> String {
        match self.is_call() {
            true => self.call().output_label(py, i),
            false => format!("{}: a derivative", self.call().name()),
        }
    }

    /// Whether the program takes results of type `found` as `expected`.
    fn narrows(&self, found: Dtype, expected: Dtype) -> bool {
        self.disabled_64_bit.is_some() && found.narrowed() == Some(expected)
    }

    /// A derivative's operands after its key: the call's results, the call's inputs, and the seeds.
    fn split<'a, T>(&self, operands: &'a [T]) -> PyResult<[&'a [T]; 3]> {
        let recipe = &self.op().recipe;
        expect_count("operands", operands.len(), 1 + self.witnesses + recipe.arity())?;
        let (witnesses, inputs) = operands[1..].split_at(self.witnesses);
        let (primals, seeds) = inputs.split_at(recipe.primals());
        Ok([witnesses, primals, seeds])
    }

    fn find(py: Python<'_>, id: i64) -> PyResult<Bound<'_, Self>> {
        let reference = lock(&SITES).get(&id).and_then(Option::as_ref).map(|r| r.bind(py).clone());
        let site = reference.map(|reference| reference.upgrade_as::<Self>()).transpose()?;
        site.flatten().ok_or_else(|| {
            PyValueError::new_err(
                "crossgrad: this program calls a wrapped function that does not exist in this \
                 process. A compiled program cannot be saved with its wrapped calls: trace it again.",
            )
        })
    }
}

#[pymethods]
impl Site {
    #[new]
    #[pyo3(signature = (
        op, *, keyed=false, records=false, replays=false, chained=false, witnesses=0,
        follows_call=false, searchable=false, name=None
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        op: Bound<'_, Op>,
        keyed: bool,
        records: bool,
        replays: bool,
        chained: bool,
        witnesses: usize,
        follows_call: bool,
        searchable: bool,
        name: Option<u32>,
    ) -> PyResult<Bound<'_, Self>> {
        let py = op.py();
        if !follows_call && !op.get().recipe.steps.is_empty() {
            op.get().ledger.note_other_derivative();
        }
        if searchable {
            op.get().ledger.note_searchable();
        }
        let site = Self {
            disabled_64_bit: op.get().call.get().source.get().setting_against(py, Dtype::I64)?,
            recipe: Mutex::new(op.get().recipe.clone()),
            id: reserve_id(name),
            op: op.unbind(),
            keyed,
            records,
            replays,
            chained,
            witnesses,
            is_followed: AtomicBool::new(false),
            follows_call,
            lessons: Mutex::default(),
            subnormals: Subnormals::of_this_thread(),
            lender: Lender::default(),
        };
        let site = Bound::new(py, site)?;
        let reference = PyWeakrefReference::new(&site)?.unbind();
        lock(&SITES).insert(site.get().id, Some(reference));
        Ok(site)
    }

    fn expect_later_pass(&self) {
        self.is_followed.store(true, Relaxed);
    }

    fn track(&self, mut inputs: Mask) {
        let mut recipe = lock(&self.recipe);
        inputs.resize(recipe.primals(), false);
        *recipe = recipe.clone().tracking(&inputs);
    }

    #[pyo3(signature = (arrays, specs=None))]
    fn run<'py>(
        &self,
        py: Python<'py>,
        arrays: Vec<Object<'py>>,
        specs: Option<Vec<PySpec>>,
    ) -> PyResult<Vec<Object<'py>>> {
        self.run_on_arrays(py, &arrays, specs)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.op)
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let reference = lock(&SITES).remove(&self.id);
        drop(reference);
    }
}
