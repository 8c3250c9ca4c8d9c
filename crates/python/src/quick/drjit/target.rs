//! Runs a Dr.Jit body whose derivatives will be asked for.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::call::batching::run_body;
use crate::call::body::Body;
use crate::framework::shortcut::{Answer, QuickTarget, Run};
use crate::py::invoke::{Invoke, items};
use crate::py::objects::Object;
use crate::quick::drjit::graph::{Graph, Tools};
use crate::quick::objects::{Entry, attr};

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Target {
    tools: Tools,
    modules: Py<PyDict>,
    setting_bits: u32,
    current: Py<PyAny>,
    /// The packages whose functions `install` has replaced.
    replaced: Py<PyAny>,
    install: Entry,
    new_run: Entry,
    enable_grad: Entry,
    as_tensors: Entry,
    schedule: Entry,
    finish: Entry,
    sync_thread: Entry,
    full_graph: Entry,
}

impl Target {
    fn has_mitsuba(&self, py: Python<'_>) -> PyResult<bool> {
        self.modules.bind(py).contains(intern!(py, "mitsuba"))
    }

    fn outputs<'py>(
        &self,
        body: &Bound<'py, Body>,
        inputs: &[Object<'py>],
    ) -> PyResult<Vec<Object<'py>>> {
        let py = body.py();
        let handles = inputs.iter().map(|tensor| tensor.get_type().as_any().invoke((tensor,)));
        let mut outputs = run_body(body, handles.collect::<PyResult<_>>()?)?;
        if outputs.iter().any(|output| self.tools.native.get().kind(output).is_none()) {
            outputs = items(&self.as_tensors.call(py, (outputs,))?)?;
        }
        match &outputs[..] {
            [output] => self.schedule.call(py, (output,))?,
            outputs => self.schedule.call(py, (outputs,))?,
        };
        Ok(outputs)
    }

    fn run<'py>(
        &self,
        body: &Bound<'py, Body>,
        inputs: &[Object<'py>],
        run: &Object<'py>,
    ) -> PyResult<Vec<Object<'py>>> {
        let (py, tools) = (body.py(), &self.tools);
        tools.follow_other_threads();
        if self.replaced.bind(py).len()? < 1 + usize::from(self.has_mitsuba(py)?) {
            self.install.call(py, ())?;
        }
        attr!(run, inputs = inputs)?;
        let current = self.current.bind(py);
        let outer = attr!(current, run)?;
        attr!(current, run = run)?;
        let outputs = self.outputs(body, inputs);
        attr!(current, run = outer)?;
        match inputs.first().and_then(|first| tools.native.get().kind(first)) {
            Some(kind) if !attr!(run, tables)?.is_truthy()? => {
                tools.evaluate.call(py, ())?;
                if !kind.on_gpu {
                    self.sync_thread.call(py, ())?;
                }
            }
            _ => drop(self.finish.call(py, (run,))?),
        }
        outputs
    }
}

impl QuickTarget for Target {
    fn settings<'py>(&self, py: Python<'py>) -> Answer<Object<'py>> {
        if self.has_mitsuba(py)? {
            return Ok(None);
        }
        let bits = self.tools.native.get().library.flags() & self.setting_bits;
        Ok(Some((bits, None::<bool>).into_pyobject(py)?.into_any()))
    }

    fn linearize<'py>(
        &'static self,
        body: &Object<'py>,
        inputs: &[Object<'py>],
        active: &[bool],
        collect: bool,
    ) -> Answer<(Vec<Object<'py>>, Run)> {
        let (py, body) = (body.py(), body.cast_exact::<Body>()?);
        let run = self.new_run.call(py, (collect, true))?;
        self.tools.tracking(py, || {
            for (tensor, _) in inputs.iter().zip(active).filter(|(_, flag)| **flag) {
                self.enable_grad.call(py, (tensor,))?;
            }
            let outputs = self.run(body, inputs, &run)?;
            let is_plain = !attr!(run, ran_a_pass)?.is_truthy()?
                && !attr!(run, anchors)?.is_truthy()?
                && !attr!(run, renders)?.is_truthy()?;
            let graph = is_plain.then(|| Graph::of(&self.tools, body, inputs, &outputs));
            let graph = match graph.transpose()?.flatten() {
                Some(graph) => Run::Quick(Box::new(graph)),
                None => Run::Full(self.full_graph.call(py, (body, &run, &outputs))?.unbind()),
            };
            Ok(Some((outputs, graph)))
        })
    }
}
