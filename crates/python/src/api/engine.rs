//! `Graph` and `Tracked`.

use crossgrad_adapter::lock;
use crossgrad_tape::Mode;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit};

use crate::engine::graph::{Graph, Tracked};
use crate::engine::link::Link;
use crate::engine::sweep::Named;
use crate::framework::linearization::Derivatives;
use crate::py::objects::Object;
use crate::trace::spans::span;
use crate::tree::flatten::Take;
use crate::tree::structure::Tree;

#[pymethods]
impl Graph {
    #[new]
    fn py_new(name: String) -> Self {
        Self::new(name)
    }

    fn __enter__(&self) -> PyResult<()> {
        self.start()
    }

    #[pyo3(signature = (*_error))]
    fn __exit__(&self, _error: Vec<Object<'_>>) {
        self.stop();
    }

    #[getter(recording)]
    fn py_recording(&self) -> bool {
        self.recording()
    }

    #[pyo3(name = "tracks")]
    fn py_tracks(&self, leaf: &Object<'_>) -> bool {
        self.tracks(leaf)
    }

    #[pyo3(name = "watch")]
    fn py_watch(
        this: &Bound<'_, Self>,
        leaf: &Object<'_>,
        path: &str,
    ) -> PyResult<Option<Tracked>> {
        Self::watch(this, leaf, path)
    }

    #[pyo3(name = "sweep")]
    fn py_sweep<'py>(
        &self,
        py: Python<'py>,
        reverse: bool,
        inputs: Vec<Named<'py>>,
        outputs: Vec<Named<'py>>,
        seeds: Derivatives<'py>,
        last: bool,
    ) -> PyResult<Vec<Object<'py>>> {
        self.sweep(py, if reverse { Mode::Vjp } else { Mode::Jvp }, inputs, outputs, seeds, last)
    }

    fn flatten<'py>(
        &self,
        value: &Object<'py>,
        root: &str,
        tracked_only: bool,
    ) -> PyResult<(Tree, Vec<Object<'py>>)> {
        let take = if tracked_only { Take::Tracked } else { Take::Leaves };
        Tree::of(value, take, &self.name, root)
    }

    /// The value as an ordinary array, which may be edited freely.
    fn value<'py>(&self, tracked: &Bound<'py, Tracked>, path: &str) -> PyResult<Object<'py>> {
        let _span = span(tracked.py(), &self.name, "", "", "value");
        tracked.get().value.reveal(tracked.py(), &|| self.label(path))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        lock(&self.tape).payloads().try_for_each(|link| visit.call(link))
    }
}

#[pymethods]
impl Tracked {
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.value.data.tensor.shape())
    }

    #[getter]
    fn ndim(&self) -> usize {
        self.value.data.tensor.shape().len()
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.value.data.tensor.dtype().name()
    }

    fn __repr__(&self) -> String {
        let spec = self.value.data.tensor.spec();
        format!("<{spec} tracked by crossgrad's tape, for wrapped functions only>")
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.graph)?;
        visit.call(&self.value.class)?;
        visit.call(&self.value.versioned)
    }
}

#[pymethods]
impl Link {
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.traverse(&visit)
    }
}
