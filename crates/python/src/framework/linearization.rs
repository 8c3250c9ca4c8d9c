//! A target's `Linearization` and `Calculus`.

use std::sync::OnceLock;

use crossgrad_tape::{Mask, Mode};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit, intern};

pub use crate::framework::shortcut::Derivatives;
use crate::framework::shortcut::{QuickRun, Run};
use crate::py::invoke::{ask, derivatives, flags, items};
use crate::py::objects::{Object, present};

pub struct Linearization {
    quick: Option<Box<dyn QuickRun>>,
    /// The adapter's. Once it exists, it serves every pass.
    full: OnceLock<Py<PyAny>>,
}

impl Linearization {
    pub fn new(run: Run) -> Self {
        match run {
            Run::Full(full) => Self::of(full),
            Run::Quick(quick) => Self { quick: Some(quick), full: OnceLock::new() },
        }
    }

    pub fn of(full: Py<PyAny>) -> Self {
        Self { quick: None, full: full.into() }
    }

    fn quick(&self) -> Option<&dyn QuickRun> {
        self.quick.as_deref().filter(|_| self.full.get().is_none())
    }

    pub fn full<'py>(&self, py: Python<'py>) -> PyResult<&Object<'py>> {
        if let Some(quick) = self.quick() {
            drop(self.full.set(quick.to_full(py)?.unbind()));
        }
        Ok(self.full.get().expect("a run is quick or full").bind(py))
    }

    pub fn differentiable(&self, py: Python<'_>) -> PyResult<Mask> {
        match self.quick() {
            Some(quick) => Ok(quick.differentiable()),
            None => flags(&self.full(py)?.getattr(intern!(py, "differentiable"))?),
        }
    }

    pub fn shares_outputs(&self, py: Python<'_>) -> PyResult<bool> {
        match self.quick() {
            Some(quick) => Ok(quick.shares_outputs()),
            None => self.full(py)?.getattr(intern!(py, "shares_outputs"))?.is_truthy(),
        }
    }

    pub fn selective(&self, py: Python<'_>) -> PyResult<bool> {
        match self.quick() {
            Some(quick) => Ok(quick.selective()),
            None => self.full(py)?.getattr(intern!(py, "selective"))?.is_truthy(),
        }
    }

    pub fn reaches_weights(&self, py: Python<'_>) -> PyResult<bool> {
        self.full(py)?.getattr(intern!(py, "reaches_weights"))?.is_truthy()
    }

    pub fn vjp<'py>(
        &self,
        py: Python<'py>,
        cotangents: Derivatives<'py>,
        wrt: &[bool],
    ) -> PyResult<Derivatives<'py>> {
        if let Some(quick) = self.quick()
            && let Some(gradients) = quick.vjp(py, &cotangents, wrt, &|| self.full(py).cloned())?
        {
            return Ok(gradients);
        }
        derivatives(&ask!(self.full(py)?, vjp(cotangents, wrt))?)
    }

    pub fn jvp<'py>(
        &self,
        py: Python<'py>,
        tangents: Derivatives<'py>,
    ) -> PyResult<Derivatives<'py>> {
        derivatives(&ask!(self.full(py)?, jvp(tangents))?)
    }

    pub fn calculus(&self, py: Python<'_>) -> PyResult<Option<Calculus>> {
        Ok(present(ask!(self.full(py)?, calculus())?).map(|found| Calculus(found.unbind())))
    }

    pub fn nbytes(&self, py: Python<'_>) -> PyResult<usize> {
        ask!(self.full(py)?, nbytes())?.extract()
    }

    pub fn expect_last_vjp(&self, py: Python<'_>) -> PyResult<()> {
        let Some(quick) = self.quick() else {
            return ask!(self.full(py)?, expect_last_vjp()).map(drop);
        };
        quick.expect_last_vjp();
        Ok(())
    }

    pub fn expect_higher_order(&self, py: Python<'_>) -> PyResult<()> {
        ask!(self.full(py)?, expect_higher_order()).map(drop)
    }

    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(self.full.get())?;
        self.quick.as_ref().map_or(Ok(()), |quick| quick.traverse(visit))
    }
}

pub struct Calculus(pub Py<PyAny>);

impl Calculus {
    pub fn primals<'py>(&self, py: Python<'py>) -> PyResult<Vec<Object<'py>>> {
        items(&self.0.bind(py).getattr(intern!(py, "primals"))?)
    }

    pub fn function<'py>(
        &self,
        py: Python<'py>,
        primals: Vec<Object<'py>>,
    ) -> PyResult<Vec<Object<'py>>> {
        items(&self.0.bind(py).call_method1(intern!(py, "function"), PyTuple::new(py, primals)?)?)
    }

    pub fn derive<'py>(
        &self,
        mode: Mode,
        function: Object<'py>,
        inputs: Vec<Object<'py>>,
        seeds: Derivatives<'py>,
        wrt: &[bool],
    ) -> PyResult<Derivatives<'py>> {
        let calculus = self.0.bind(function.py());
        derivatives(&match mode {
            Mode::Vjp => ask!(calculus, vjp(function, inputs, seeds, wrt))?,
            Mode::Jvp => ask!(calculus, jvp(function, inputs, seeds))?,
        })
    }
}
