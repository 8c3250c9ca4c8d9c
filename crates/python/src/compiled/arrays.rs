//! Runs a site on the source's own arrays, for a program that calls back through Python.

use crossgrad_adapter::{Device, Spec};
use pyo3::prelude::*;

use crate::array::aliasing::mark_overlaps;
use crate::array::outbound::Outbound;
use crate::array::spec::PySpec;
use crate::compiled::derivatives::Saved;
use crate::compiled::site::Site;
use crate::framework::crossing::{Delivery, inspect, inspect_all};
use crate::framework::streams::Reader;
use crate::op::derivative::Placed;
use crate::op::keys::{Words, read_key};
use crate::op::residuals::holding;
use crate::op::specs::result_specs;
use crate::py::gate;
use crate::py::objects::Object;

fn key_in(array: &Object<'_>) -> PyResult<Words> {
    read_key(&inspect(array, "A key")?.on_host(array.py(), &|| "A key".into())?)
}

impl Site {
    pub fn run_on_arrays<'py>(
        &self,
        py: Python<'py>,
        arrays: &[Object<'py>],
        specs: Option<Vec<PySpec>>,
    ) -> PyResult<Vec<Object<'py>>> {
        gate::drain(py);
        let _restore = self.subnormals.apply();
        let (call, source) = (self.call(), self.call().source.get());
        let reader = Reader::Framework(source);
        let results = match self.is_call() {
            true => self.call_on_arrays(py, arrays, reader)?,
            false => self.derivative_on_arrays(py, arrays, reader)?,
        };
        let deliver = |(i, (result, device)): (usize, (Outbound, _))| {
            let label = || self.result_label(py, i);
            let result = result.fit(py, Delivery::to(source).on(device), &label)?;
            match specs.as_ref().and_then(|specs| specs.get(i)) {
                Some(spec) if spec.0 != *result.tensor.spec() => {
                    Err(call.unexpected(&label(), result.tensor.spec(), &spec.0))
                }
                _ => result.load(py, source, &label),
            }
        };
        results.into_iter().enumerate().map(deliver).collect()
    }

    fn call_on_arrays<'py>(
        &self,
        py: Python<'py>,
        arrays: &[Object<'py>],
        reader: Reader<'_>,
    ) -> PyResult<Vec<Placed>> {
        let (ticket, arrays) = self.split_call(arrays)?;
        let ticket = ticket.first().map(key_in).transpose()?;
        let inputs = self.call().export_inputs(py, arrays)?;
        let spans: Vec<_> = inputs.iter().map(|input| input.tensor.span()).collect();
        let (mut outcome, keys) =
            self.begin(py, None, |loan| self.run_call(py, ticket, inputs, loan, reader))?;
        mark_overlaps(outcome.outputs.iter_mut(), spans.into_iter());
        let mut results: Vec<_> =
            outcome.outputs.into_iter().map(|output| (output, outcome.home)).collect();
        for key in keys {
            results.push((Outbound::ready_on(holding(key)?, None), None));
        }
        Ok(results)
    }

    fn derivative_on_arrays<'py>(
        &self,
        py: Python<'py>,
        arrays: &[Object<'py>],
        reader: Reader<'_>,
    ) -> PyResult<Vec<Placed>> {
        let (op, call) = (self.op(), self.call());
        let [witnesses, primals, seeds] = self.split(arrays)?;
        let name = format!("{}: a saved value", call.name());
        let inspect_all = |arrays| inspect_all(arrays, &name);
        let key = key_in(&arrays[0])?;
        let saved = Saved {
            addresses: None,
            export: || Ok((inspect_all(witnesses)?, call.export_inputs(py, primals)?)),
        };
        if let Some(results) =
            self.run_derivative(py, key, saved, op.export_seeds(seeds)?, None, reader)?
        {
            return Ok(results);
        }
        let (witnesses, inputs) =
            (inspect_all(witnesses)?, inspect_all(&arrays[1 + self.witnesses..])?);
        let specs = |data: &[Outbound]| {
            data.iter().map(|data| data.tensor.spec().clone()).collect::<Vec<_>>()
        };
        let device = inputs.last().map(|seed| seed.tensor.device()).unwrap_or(Device::Host);
        let zeros =
            |spec: Spec| Ok((inspect(&call.source.get().zeros(py, &spec, device)?, &name)?, None));
        result_specs(&op.recipe.steps, &specs(&inputs), &specs(&witnesses))?
            .into_iter()
            .map(zeros)
            .collect()
    }
}
