//! Finds a call's result specs before it runs, and holds its results to `out=`.

use std::sync::OnceLock;
use std::thread;

use crossgrad_adapter::{CopyPolicy, Device, Spec, lock};
use crossgrad_tape::Recipe;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::array::batches::{reshaped, row_specs};
use crate::array::outbound::Outbound;
use crate::array::spec::{PySpec, ordinal_of, unwrap_specs, wrap_specs};
use crate::call::body::Body;
use crate::call::invocation::{Call, Traced};
use crate::call::lessons::Signature;
use crate::call::second_runs::Footprint;
use crate::framework::crossing::{Delivery, export};
use crate::framework::handle::Framework;
use crate::framework::streams::Reader;
use crate::py::errors::{Label, raise};
use crate::py::objects::{Object, helper};
use crate::tree::flatten::Take;
use crate::tree::structure::Tree;

/// The spec that an array has once `receiver` has got it.
fn received(py: Python<'_>, receiver: &Framework, spec: &Spec, label: Label<'_>) -> PyResult<Spec> {
    let setting = receiver.setting_against(py, spec.dtype())?;
    let dtype = receiver.request(setting.as_deref()).received(spec.dtype());
    let spec = dtype.and_then(|dtype| Spec::new(spec.shape(), dtype));
    spec.map_err(|error| raise(&error, label))
}

impl Call {
    /// The result specs for these argument specs, as the source will get them.
    pub fn infer(
        this: &Bound<'_, Self>,
        recipe: &Recipe,
        specs: Vec<Spec>,
        device: Device,
    ) -> PyResult<Vec<Spec>> {
        let (py, call) = (this.py(), this.get());
        let (specs, sizes) = row_specs(specs, &recipe.levels)?;
        let known = lock(&call.inferred).iter().find(|(seen, _)| *seen == specs).cloned();
        let results = match known {
            Some((_, results)) => results,
            None => {
                let (tree, results) = Self::find_results(this, &specs, &recipe.active, device)?;
                call.set_result(tree);
                lock(&call.inferred).push((specs, results.clone()));
                results
            }
        };
        let receive = |(i, spec): (usize, &Spec)| {
            let spec = reshaped(spec, &[&sizes, spec.shape()].concat())?;
            received(py, call.source.get(), &spec, &|| call.output_label(py, i))
        };
        results.iter().enumerate().map(receive).collect()
    }

    fn find_results(
        this: &Bound<'_, Self>,
        specs: &[Spec],
        active: &[bool],
        device: Device,
    ) -> PyResult<(Py<Tree>, Vec<Spec>)> {
        let (py, call) = (this.py(), this.get());
        let body = Self::trial(this)?;
        if let Some(declared) = call.declared(py, specs.to_vec())? {
            if call.traced.get().is_none() {
                call.note(&helper!(py, "_runtime.inference", "declared")?.call1((body,))?)?;
            }
            return Ok(declared);
        }
        let _span = call.span(py, "infer");
        let receive = |(i, spec)| received(py, call.framework(), spec, &|| call.input_label(py, i));
        let findings = call.as_traced(py, false, || {
            let specs = specs.iter().enumerate().map(receive).collect::<PyResult<_>>()?;
            let arguments = (&body, wrap_specs(specs), ordinal_of(device), active);
            helper!(py, "_runtime.inference", "infer")?.call1(arguments)
        })?;
        call.note(&findings)?;
        Ok((body.get().result_tree(py)?, unwrap_specs(findings.getattr("specs")?.extract()?)))
    }

    fn note(&self, findings: &Object<'_>) -> PyResult<()> {
        let traced = Traced {
            footprint: Footprint(findings.getattr("footprint")?.unbind()),
            moment: findings.getattr("moment")?.unbind(),
            thread: thread::current().id(),
            is_ambient: OnceLock::new(),
        };
        // A call that is inferred again, for other shapes, is still the one that was traced first.
        drop(self.traced.set(traced));
        Ok(())
    }

    /// The body as it is traced, or run on made-up data.
    pub fn trial<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, Body>> {
        let (py, call) = (this.py(), this.get());
        let given = Signature::new(call.arguments.flavor);
        let body = Body::trial(this.clone().unbind(), given, call.staged_tree(py)?);
        body.survey(py)?;
        Bound::new(py, body)
    }

    /// A copy of an argument for the target, if its value is known while it is traced.
    pub fn constant<'py>(
        &self,
        py: Python<'py>,
        input: usize,
        spec: &Spec,
        device: Device,
    ) -> PyResult<Option<Object<'py>>> {
        let Some(array) = lock(&self.given).get(input).map(|array| array.clone_ref(py)) else {
            return Ok(None);
        };
        let Some(value) = self.source.get().source.known_value(array.bind(py))? else {
            return Ok(None);
        };
        let label = || self.input_label(py, input);
        let data = export(&value, Reader::Framework(self.framework()), &label)?;
        if received(py, self.framework(), data.tensor.spec(), &label)? != *spec {
            return Ok(None);
        }
        let delivery = Delivery::to(self.framework()).under(CopyPolicy::Always).on(Some(device));
        data.deliver(py, delivery, &label).map(Some)
    }

    /// The tree and specs that `out=` gives for these arguments.
    pub fn declared(
        &self,
        py: Python<'_>,
        specs: Vec<Spec>,
    ) -> PyResult<Option<(Py<Tree>, Vec<Spec>)>> {
        let Some(out) = &self.function().out else {
            return Ok(None);
        };
        let mut out = out.bind(py).clone();
        if out.is_callable() {
            let specs = specs.into_iter().map(|spec| Ok(Bound::new(py, PySpec(spec))?.into_any()));
            let (args, kwargs) = self.build_arguments(py, specs.collect::<PyResult<_>>()?)?;
            out = out.call(args, Some(&kwargs))?;
        }
        let (tree, specs) = Tree::of(&out, Take::Specs, self.name(), "out")?;
        let specs = specs.iter().map(|spec| Ok(spec.cast::<PySpec>()?.get().0.clone()));
        Ok(Some((Py::new(py, tree)?, specs.collect::<PyResult<_>>()?)))
    }

    pub fn check_declared(
        &self,
        py: Python<'_>,
        outputs: &[Outbound],
        specs: &[Spec],
        sizes: &[i64],
    ) -> PyResult<()> {
        for (i, (output, declared)) in outputs.iter().zip(specs).enumerate() {
            let found = output.tensor.spec();
            let narrows = found.dtype().narrowed() == Some(declared.dtype())
                && self.source.get().setting_against(py, found.dtype())?.is_some();
            let typed = found.dtype() == declared.dtype() || narrows;
            if !typed || found.shape() != [sizes, declared.shape()].concat() {
                return Err(self.unexpected(&self.output_label(py, i), found, declared));
            }
        }
        Ok(())
    }

    /// The error for a result that is not what was declared or inferred.
    pub fn unexpected(&self, label: &str, found: &Spec, expected: &Spec) -> PyErr {
        let origin = match self.function().out {
            _ if self.function().sharding.is_some() => {
                "as sharding= or out= implies. The body sees one shard, so its shapes must follow \
                 the rule, and out= must be a function of the arguments"
            }
            Some(_) => "as out= declares. Correct out= or the body",
            None => {
                "as inferred when it was compiled. Compiled code needs shapes that do not depend \
                 on the data: pad the result, and declare its shape with out=. A dtype must not \
                 change either: enter autocast inside the compiled function"
            }
        };
        PyValueError::new_err(format!("{label} is {found}, not {expected} {origin}."))
    }
}
