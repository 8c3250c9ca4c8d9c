//! Runs the compiled passes of a jitted body, once the adapter has made them its plan.

use crossgrad_tape::Mask;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use crate::call::body::Body;
use crate::framework::shortcut::{Answer, Derivatives, QuickRun, QuickTarget, Run};
use crate::py::invoke::{ask, derivatives, items};
use crate::py::objects::Object;
use crate::quick::objects::{Held, attr};

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Target {
    settings: [Py<PyAny>; 2],
    /// Carries the body into a trace, which a new shape or setting may start.
    running: Py<PyAny>,
    full_run: Py<PyAny>,
}

/// The outputs, the residuals that are not inputs, and what the trace found.
type Forward<'py> = (Vec<Object<'py>>, Bound<'py, PyList>, Object<'py>);

impl Target {
    fn forward<'py>(
        &self,
        body: &Object<'py>,
        inputs: &[Object<'py>],
        active: &[bool],
    ) -> Answer<Forward<'py>> {
        let (py, body) = (body.py(), body.cast_exact::<Body>()?);
        let Some(program) = body.get().program(py, active) else { return Ok(None) };
        let (running, inputs) = (self.running.bind(py), PyTuple::new(py, inputs)?);
        let outer = attr!(running, body)?;
        attr!(running, body = body)?;
        let outcome = program.call1(inputs);
        attr!(running, body = outer)?;
        let (outputs, residuals, found): (Object<'py>, _, Object<'py>) = outcome?.extract()?;
        body.get().set_result(attr!(found, result)?.extract()?);
        Ok(Some((items(&outputs)?, residuals, found)))
    }
}

impl QuickTarget for Target {
    fn settings<'py>(&self, py: Python<'py>) -> Answer<Object<'py>> {
        let [first, second] = self.settings.each_ref().map(|each| attr!(each.bind(py), value));
        Ok(Some(PyTuple::new(py, [first?, second?])?.into_any()))
    }

    fn call<'py>(&self, body: &Object<'py>, inputs: &[Object<'py>]) -> Answer<Vec<Object<'py>>> {
        Ok(self.forward(body, inputs, &vec![false; inputs.len()])?.map(|(outputs, ..)| outputs))
    }

    fn linearize<'py>(
        &'static self,
        body: &Object<'py>,
        inputs: &[Object<'py>],
        active: &[bool],
        _collect: bool,
    ) -> Answer<(Vec<Object<'py>>, Run)> {
        let Some((outputs, residuals, found)) = self.forward(body, inputs, active)? else {
            return Ok(None);
        };
        for place in items(&attr!(found, reused)?)? {
            residuals.append(&inputs[place.extract::<usize>()?])?;
        }
        let run = Passes {
            target: self,
            body: body.clone().unbind(),
            inputs: Held::of(inputs),
            outputs: Held::of(&outputs),
            found: found.unbind(),
            residuals: residuals.unbind(),
        };
        Ok(Some((outputs, Run::Quick(Box::new(run)))))
    }
}

struct Passes {
    target: &'static Target,
    body: Py<PyAny>,
    inputs: Held,
    outputs: Held,
    found: Py<PyAny>,
    residuals: Py<PyList>,
}

impl QuickRun for Passes {
    fn differentiable(&self) -> Mask {
        vec![true; self.outputs.0.len()]
    }

    fn shares_outputs(&self) -> bool {
        false
    }

    fn selective(&self) -> bool {
        false
    }

    fn vjp<'py>(
        &self,
        py: Python<'py>,
        cotangents: &Derivatives<'py>,
        _wrt: &[bool],
        _full: &dyn Fn() -> PyResult<Object<'py>>,
    ) -> Answer<Derivatives<'py>> {
        derivatives(&ask!(self.found.bind(py), vjp(&self.residuals, cotangents))?).map(Some)
    }

    fn to_full<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        let Self { body, inputs, outputs, found, residuals, .. } = self;
        let parts = (body, &inputs.0, &outputs.0, found, residuals, py.None());
        self.target.full_run.bind(py).call1(parts)
    }

    fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.body)?;
        visit.call(&self.found)?;
        visit.call(&self.residuals)
    }
}
