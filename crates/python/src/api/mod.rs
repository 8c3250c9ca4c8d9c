//! What Python sees: every `#[pymethods]` block and `#[pyfunction]`. Each only forwards.

mod body;
mod buffer;
mod drjit;
mod engine;
mod framework;
mod function;
mod node;
mod op;
mod process;
mod quick;
mod recipe;
mod replay;
mod site;
mod snapshot;
mod spec;
mod trace;
mod tree;

#[pyo3::pymodule(gil_used = true)]
mod _core {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{
        buffer::retyped,
        framework::{
            describe, forget_types, framework_of, py_convert, read_bytes, same_values, write_bytes,
        },
        function::Bindable,
        process::{set_cuda_ordering, set_key_finder, set_residual_budget, shut_down, stats},
        quick::{py_shortcut, set_shortcuts},
        recipe::PyRecipe,
        site::{register_xla_handler, xla_handler},
    };
    #[pymodule_export]
    use crate::{
        array::buffer::Buffer,
        array::spec::{PyProfile, PySpec},
        call::{
            body::Body,
            capture::{Capture, PyArena},
            function::Function,
            node::Node,
        },
        compiled::site::Site,
        drjit::tensors::DrJit,
        engine::graph::{Graph, Tracked},
        framework::{handle::Framework, shortcut::Shortcut},
        op::{operation::Op, samples::Samples},
        quick::{drjit::source::DrJitCall, torch::source::TorchCall},
        reach::snapshot::Snapshot,
        trace::listeners::Listener,
        tree::structure::Tree,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crossgrad_adapter::release::set_waker(crate::py::releaser::wake);
        super::process::watch_forks(module)?;
        crate::py::gpu::install();
        crate::trace::subscriber::install();
        crate::engine::graph::install(module.py());
        crate::compiled::handler::install();
        module.add("KEY", PySpec(crate::op::keys::key_spec()))?;
        module.add("RELAY", crate::compiled::handler::RELAY)?;
        module.add("VERDICT", crate::compiled::verdict::VERDICT)?;
        module.add("NEW_RUN", crate::compiled::handler::NEW_RUN)?;
        module.add("STREAM_QUERY", crate::compiled::handler::STREAM_QUERY)?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
