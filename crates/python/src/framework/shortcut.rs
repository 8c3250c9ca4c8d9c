//! The hooks by which `quick/` stands in front of an adapter's Python.
//!
//! A method answers `None` to leave the work to the adapter, and has then changed nothing.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crossgrad_adapter::Tensor;
use crossgrad_tape::Mask;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::array::buffer::Buffer;
use crate::py::objects::{Object, present};

static IS_ON: AtomicBool = AtomicBool::new(true);

/// Lets a test compare the shortcuts with the full route.
pub fn switch(on: bool) {
    IS_ON.store(on, Relaxed);
}

/// `None` stands for zero.
pub type Derivatives<'py> = Vec<Option<Object<'py>>>;

pub type Answer<T> = PyResult<Option<T>>;

pub trait QuickArrays: Send + Sync {
    /// An exception counts as `None`, since the full export mends or explains its cause.
    fn export(&self, array: &Object<'_>) -> Answer<Tensor>;

    fn load<'py>(&self, _py: Python<'py>, _buffer: &Buffer) -> Answer<Object<'py>> {
        Ok(None)
    }
}

pub trait QuickSource: Send + Sync {
    fn bind<'py>(
        &'static self,
        op: &Object<'py>,
        arrays: &[Object<'py>],
    ) -> Answer<Vec<Object<'py>>>;
}

/// What a target keeps of a run.
pub enum Run {
    Full(Py<PyAny>),
    Quick(Box<dyn QuickRun>),
}

pub trait QuickTarget: Send + Sync {
    fn settings<'py>(&self, py: Python<'py>) -> Answer<Object<'py>>;

    fn call<'py>(&self, _body: &Object<'py>, _inputs: &[Object<'py>]) -> Answer<Vec<Object<'py>>> {
        Ok(None)
    }

    fn linearize<'py>(
        &'static self,
        body: &Object<'py>,
        inputs: &[Object<'py>],
        active: &[bool],
        collect: bool,
    ) -> Answer<(Vec<Object<'py>>, Run)>;

    fn version<'py>(&self, _array: &Object<'py>) -> Answer<Object<'py>> {
        Ok(None)
    }

    fn views_retained(&self, _output: &Object<'_>) -> Answer<bool> {
        Ok(None)
    }
}

/// A run that serves plain VJPs, and becomes the adapter's `Linearization` for all else.
pub trait QuickRun: Send + Sync {
    fn differentiable(&self) -> Mask;

    fn shares_outputs(&self) -> bool;

    fn selective(&self) -> bool;

    /// `full` gives the adapter's `Linearization`, which then serves all later passes.
    fn vjp<'py>(
        &self,
        py: Python<'py>,
        cotangents: &Derivatives<'py>,
        wrt: &[bool],
        full: &dyn Fn() -> PyResult<Object<'py>>,
    ) -> Answer<Derivatives<'py>>;

    fn expect_last_vjp(&self) {}

    fn to_full<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>>;

    fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError>;
}

/// What the `_shortcut` method of an adapter's part returns. Like the adapter, it is never freed.
#[pyclass(module = "crossgrad._core", frozen)]
pub struct Shortcut(pub Part);

#[derive(Clone, Copy)]
pub enum Part {
    Arrays(&'static dyn QuickArrays),
    Source(&'static dyn QuickSource),
    Target(&'static dyn QuickTarget),
}

/// A part's shortcut. It is asked for on first use, since its probes may start a device.
#[derive(Default)]
pub struct Lazy(OnceLock<Option<Part>>);

impl Lazy {
    #[inline]
    pub fn of(&self, part: &Object<'_>) -> Answer<Part> {
        match self.0.get() {
            _ if !IS_ON.load(Relaxed) => Ok(None),
            Some(found) => Ok(*found),
            None => self.ask(part),
        }
    }

    #[cold]
    fn ask(&self, part: &Object<'_>) -> Answer<Part> {
        let answer = part.getattr_opt("_shortcut")?.map(|ask| ask.call0()).transpose()?;
        let found = match answer.and_then(present) {
            Some(shortcut) => Some(shortcut.cast::<Shortcut>()?.get().0),
            None => None,
        };
        Ok(*self.0.get_or_init(|| found))
    }
}
