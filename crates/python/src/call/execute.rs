//! Runs a call's body in the target, and records the run.

use std::cell::LazyCell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crossgrad_adapter::cuda::policy::placement;
use crossgrad_adapter::{CopyPolicy, CopyReason, Device, Spec, host, lock};
use crossgrad_tape::{Mask, Recipe};
use pyo3::prelude::*;

use crate::array::aliasing::Spans;
use crate::array::batches::row_specs;
use crate::array::outbound::Outbound;
use crate::call::body::Body;
use crate::call::capture::Capture;
use crate::call::hidden;
use crate::call::hidden::Left;
use crate::call::invocation::Call;
use crate::call::kept::Keeping;
use crate::call::lessons::Signature;
use crate::call::node::{Counted, Exposed, Node, Port};
use crate::call::route::Route;
use crate::call::scope::Scope;
use crate::call::writes::Spares;
use crate::framework::adoption::{Caller, on_callers_stream};
use crate::framework::crossing::{Delivery, export};
use crate::framework::linearization::Linearization;
use crate::framework::loan;
use crate::framework::loan::Loan;
use crate::framework::streams::Reader;
use crate::py::errors::{expect_count, raise};
use crate::py::objects::Object;
use crate::reach::walk::Survey;

/// A finished run.
pub struct Outcome {
    pub outputs: Vec<Outbound>,
    /// Where the outputs belong, if the target could not have them there.
    pub home: Option<Device>,
    pub node: Option<Py<Node>>,
    /// The graphs that ran in the body's place.
    pub capture: Option<Py<Capture>>,
}

impl Call {
    /// Runs the body once. Its outputs are exported for `reader`.
    pub fn execute(
        this: &Bound<'_, Self>,
        recipe: &Recipe,
        inputs: Vec<Outbound>,
        loan: Loan<'_>,
        collect: bool,
        reader: Reader<'_>,
    ) -> PyResult<Outcome> {
        let mut devices = inputs.iter().map(|input| input.tensor.device());
        let home = devices.find(|&device| device != Device::Host);
        if let Some(outputs) = of_no_rows(this, recipe, &inputs, home)? {
            return Ok(Outcome { outputs, home, node: None, capture: None });
        }
        if this.get().function().route == Route::Replay
            && let Some(outcome) = Self::replay(this, recipe, &inputs, collect)?
        {
            return Ok(outcome);
        }
        Self::call_back(this, recipe, inputs, loan, collect, reader)
    }

    /// [`Self::execute`] on the callback route.
    pub fn call_back(
        this: &Bound<'_, Self>,
        recipe: &Recipe,
        inputs: Vec<Outbound>,
        loan: Loan<'_>,
        collect: bool,
        reader: Reader<'_>,
    ) -> PyResult<Outcome> {
        let call = this.get();
        on_callers_stream(this.py(), call.framework(), call.name(), Caller::of(&inputs), || {
            Self::run_once(this, recipe, inputs, loan, collect, reader)
        })
    }

    fn run_once(
        this: &Bound<'_, Self>,
        recipe: &Recipe,
        inputs: Vec<Outbound>,
        loan: Loan<'_>,
        collect: bool,
        reader: Reader<'_>,
    ) -> PyResult<Outcome> {
        let (py, call) = (this.py(), this.get());
        expect_count("arguments", inputs.len(), call.arguments.arrays)?;
        let mut devices = inputs.iter().map(|input| input.tensor.device());
        let home = devices.find(|&device| device != Device::Host);

        let signature = inputs.iter().fold(Signature::new(call.arguments.flavor), |s, x| {
            s.with_input(x.tensor.spec(), x.tensor.is_dense())
        });
        let (expected, declared) = match call.function().out {
            Some(_) => {
                let specs = inputs.iter().map(|input| input.tensor.spec().clone()).collect();
                let (specs, sizes) = row_specs(specs, &recipe.levels)?;
                let (tree, specs) = call.declared(py, specs)?.unzip();
                (tree, specs.map(|specs| (specs, sizes)))
            }
            None => (call.staged_tree(py)?, None),
        };

        let body = Body::new(this.clone().unbind(), recipe.levels.clone(), signature, expected);
        let body = Bound::new(py, body)?;
        let collect = collect && call.target().captures;
        // Only a tracked run, or an argument that is no array, can hide a derivative.
        let may_hide =
            collect || recipe.active.contains(&true) || call.arguments.statics(py).next().is_some();
        let mut keeping = Keeping::of(&body, loan)?;
        let is_surveyed = may_hide || keeping.is_some();
        let survey = if is_surveyed { body.get().survey(py)? } else { Survey::default() };
        hidden::refuse_lost(&body, &survey)?;
        if collect || recipe.active.contains(&true) {
            hidden::warn_of_captured(&body, &survey)?;
        }
        let spares = Spares::take(&body, &inputs)?;
        let (arrays, input_ports) =
            call.deliver_inputs(py, inputs, loan, keeping.as_ref(), home)?;
        keeping.iter_mut().try_for_each(|k| k.note_inputs(body.get(), &arrays, &input_ports))?;
        let is_active = |(port, &flag): (&Port, &bool)| flag && port.spec.dtype().is_inexact();
        let active: Mask = input_ports.iter().zip(&recipe.active).map(is_active).collect();
        let is_exposed = (collect || active.contains(&true)) && call.passes_may_write();
        let is_first = is_exposed
            && call.function().policy == CopyPolicy::WhereNeeded
            && lock(&body.get().lesson(py)?.writes).is_none();
        let exposed = is_exposed.then(|| arrays.clone());
        let outcome = spares.check(&body, call.run_target(&body, arrays, &active, collect));
        let (outputs, linearization) = outcome.map_err(|e| hidden::explain(&body, &survey, e))?;
        let may_stash = linearization.is_some() && body.get().exposure.was_entered.load(Relaxed);
        let looks = may_stash || keeping.as_ref().is_some_and(|k| k.is_suspect(py));
        let left = if looks { Left::by(&body, &survey)? } else { None };
        let follow = |run| hidden::follow(&body, run, &survey, left.as_ref());
        let stash = linearization.as_ref().map(follow).transpose()?.flatten();
        keeping.map_or(Ok(()), |k| k.settle(&body, &survey, left.as_ref(), &input_ports))?;
        drop(left);
        let mut differentiable: Mask = match &linearization {
            Some(run) => run.differentiable(py)?,
            None => vec![false; outputs.len()],
        };
        expect_count("differentiable flags", differentiable.len(), outputs.len())?;

        let given = LazyCell::new(|| Spans::of(input_ports.iter().map(|port| port.span.clone())));
        let export_output = |(i, output): (usize, &Object<'_>)| {
            // Asked before the export, which itself refers to the memory.
            let hazard = call.hazard_of(body.get(), output, differentiable[i])?;
            let mut data = export(output, reader, &|| call.output_label(py, i))?;
            differentiable[i] &= data.tensor.dtype().is_inexact();
            if hazard.is_some() && !given.hold(data.tensor.address()) {
                data.fragile = hazard;
            }
            Ok(data)
        };
        let exported = outputs.iter().enumerate().map(export_output);
        let exported = exported.collect::<PyResult<Vec<_>>>()?;
        let exposed = exposed.map(|inputs| Exposed {
            arrays: inputs.into_iter().chain(outputs).map(Bound::unbind).collect(),
            is_first,
        });
        let outputs = exported;
        if let Some((specs, sizes)) = declared {
            call.check_declared(py, &outputs, &specs, &sizes)?;
        }

        let profile = &call.framework().profile;
        let home = match home {
            Some(device) if profile.cuda.is_none() => Some(device),
            None if !profile.host && !input_ports.is_empty() => Some(Device::Host),
            _ => None,
        };
        let linearization = linearization.filter(|_| differentiable.contains(&true));
        let record = |linearization| {
            let port = |data: &Outbound| {
                let device = data.tensor.device();
                Port::new(&data.tensor, home.unwrap_or(device), device)
            };
            let node = Node {
                linearization,
                body: body.unbind(),
                inputs: input_ports,
                outputs: outputs.iter().map(port).collect(),
                active,
                collects: collect,
                receipt: loan.cloned(),
                stash,
                exposed,
                replayed: None,
                differentiable,
                aliases_inputs: AtomicBool::new(false),
                _counted: Counted::new(),
            };
            Py::new(py, node)
        };
        let node = linearization.map(record).transpose()?;
        Ok(Outcome { outputs, home, node, capture: None })
    }

    /// The body's outputs, and the target's `Linearization` if anything is tracked.
    fn run_target<'py>(
        &self,
        body: &Bound<'py, Body>,
        arrays: Vec<Object<'py>>,
        active: &[bool],
        collect: bool,
    ) -> PyResult<(Vec<Object<'py>>, Option<Linearization>)> {
        let py = body.py();
        let (outputs, linearization) = if collect || active.contains(&true) {
            let _scope = Scope::of_body(self.function().has_rules());
            self.target().linearize(body, arrays, active, collect)?
        } else {
            (self.target().call(body, arrays)?, None)
        };
        let tree = body.get().result_tree(py)?;
        expect_count("results", outputs.len(), tree.get().arrays)?;
        if !self.is_staged() {
            self.set_result(tree);
        }
        Ok((outputs, linearization))
    }

    /// Whether a derivative runs the user's code on arrays that it can write to.
    fn passes_may_write(&self) -> bool {
        let profile = &self.framework().profile;
        self.target().passes_write
            || (profile.mutable && !profile.read_only_views && self.function().has_rules())
    }

    /// Why an output that lives on in the target, as a weight or a constant does, is unsafe to share.
    fn hazard_of(
        &self,
        body: &Body,
        output: &Object<'_>,
        differentiable: bool,
    ) -> PyResult<Option<CopyReason>> {
        if !self.framework().profile.mutable {
            // The target's own tape may hold a differentiable output, and the source guards those.
            return Ok((!differentiable && body.is_held(output)).then_some(CopyReason::Aliased));
        }
        Ok((body.is_held(output) || self.target().views_retained(output)?)
            .then_some(CopyReason::Retained))
    }

    fn deliver_inputs<'py>(
        &self,
        py: Python<'py>,
        inputs: Vec<Outbound>,
        loan: Loan<'_>,
        keeping: Option<&Keeping<'_>>,
        home: Option<Device>,
    ) -> PyResult<(Vec<Object<'py>>, Vec<Port>)> {
        let framework = self.framework();
        let policy = match self.function().policy {
            // The body's guard makes that copy, and in a form that the body can write to.
            CopyPolicy::Always if framework.profile.mutable => CopyPolicy::WhereNeeded,
            policy => policy,
        };
        let loan = keeping.map(|keeping| &keeping.receipt).or(loan);
        let deliver = |(i, input): (usize, Outbound)| {
            let given = input.tensor.device();
            let place = home.and_then(|home| {
                placement(&self.source.get().profile, &framework.profile, &input.tensor, home)
            });
            let port = Port::new(&input.tensor, given, place.unwrap_or(given));
            let delivery = Delivery::to_body_of(self.function()).under(policy).on(place);
            let is_kept = keeping.is_some_and(|keeping| keeping.known.contains(&i));
            let delivery = delivery.despite(is_kept.then_some(CopyReason::Retained));
            // That copy is the body's own, and no part of a loan.
            let loan = loan.filter(|_| !is_kept);
            Ok((loan::deliver(py, input, loan, delivery, &|| self.input_label(py, i))?, port))
        };
        inputs.into_iter().enumerate().map(deliver).collect()
    }
}

/// The results of a call over an empty batch, where no row can show their shapes.
fn of_no_rows(
    call: &Bound<'_, Call>,
    recipe: &Recipe,
    inputs: &[Outbound],
    home: Option<Device>,
) -> PyResult<Option<Vec<Outbound>>> {
    let levels = &recipe.levels;
    if levels.is_empty() {
        return Ok(None);
    }
    let specs: Vec<_> = inputs.iter().map(|input| input.tensor.spec().clone()).collect();
    if !row_specs(specs.clone(), levels)?.1.contains(&0) {
        return Ok(None);
    }
    let empty = |spec: &Spec| {
        let tensor =
            host::filled(spec, |_| ()).map_err(|error| raise(&error, &|| "A batch".into()));
        Ok(Outbound::ready_on(tensor?, None))
    };
    let results = Call::infer(call, recipe, specs, home.unwrap_or(Device::Host))?;
    results.iter().map(empty).collect::<PyResult<_>>().map(Some)
}
