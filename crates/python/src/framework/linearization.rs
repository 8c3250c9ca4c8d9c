//! A target's `Linearization` and `Calculus`.

use crossgrad_tape::{Mask, Mode};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::py::invoke::{ask, derivatives, flags, items};
use crate::py::objects::{Object, present};

/// `None` stands for zero.
pub type Derivatives<'py> = Vec<Option<Object<'py>>>;

pub struct Linearization(pub Py<PyAny>);

impl Linearization {
    pub fn differentiable(&self, py: Python<'_>) -> PyResult<Mask> {
        flags(&self.0.bind(py).getattr(intern!(py, "differentiable"))?)
    }

    pub fn shares_outputs(&self, py: Python<'_>) -> PyResult<bool> {
        self.0.bind(py).getattr(intern!(py, "shares_outputs"))?.is_truthy()
    }

    pub fn selective(&self, py: Python<'_>) -> PyResult<bool> {
        self.0.bind(py).getattr(intern!(py, "selective"))?.is_truthy()
    }

    pub fn reaches_weights(&self, py: Python<'_>) -> PyResult<bool> {
        self.0.bind(py).getattr(intern!(py, "reaches_weights"))?.is_truthy()
    }

    pub fn vjp<'py>(
        &self,
        py: Python<'py>,
        cotangents: Derivatives<'py>,
        wrt: &[bool],
    ) -> PyResult<Derivatives<'py>> {
        derivatives(&ask!(self.0.bind(py), vjp(cotangents, wrt))?)
    }

    pub fn jvp<'py>(
        &self,
        py: Python<'py>,
        tangents: Derivatives<'py>,
    ) -> PyResult<Derivatives<'py>> {
        derivatives(&ask!(self.0.bind(py), jvp(tangents))?)
    }

    pub fn calculus(&self, py: Python<'_>) -> PyResult<Option<Calculus>> {
        Ok(present(ask!(self.0.bind(py), calculus())?).map(|found| Calculus(found.unbind())))
    }

    pub fn nbytes(&self, py: Python<'_>) -> PyResult<usize> {
        ask!(self.0.bind(py), nbytes())?.extract()
    }

    pub fn expect_last_vjp(&self, py: Python<'_>) -> PyResult<()> {
        ask!(self.0.bind(py), expect_last_vjp()).map(drop)
    }

    pub fn expect_higher_order(&self, py: Python<'_>) -> PyResult<()> {
        ask!(self.0.bind(py), expect_higher_order()).map(drop)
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
