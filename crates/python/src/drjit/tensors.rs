//! Works on Dr.Jit's tensors through its C++ API, which spares several Python calls each time.

use crossgrad_adapter::drjit::{EVALUATED, Library, Pins, Reference, Variable};
use crossgrad_adapter::{Dims, Dtype, Spec};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::array::buffer::Buffer;
use crate::array::spec::dtype_of;
use crate::py::invoke::{Invoke, items};
use crate::py::objects::{Object, type_name};

/// One of Dr.Jit's types of differentiable float tensors, which have no subclasses.
struct TensorType {
    class: Py<PyAny>,
    dtype: Dtype,
    on_gpu: bool,
}

#[pyclass(module = "crossgrad._core", frozen)]
pub struct DrJit {
    pub library: &'static Library,
    /// Dr.Jit's own functions that read a tensor's variable, and make a tensor around another.
    collect_indices: Py<PyAny>,
    update_indices: Py<PyAny>,
    kinds: Vec<TensorType>,
    evaluate: Py<PyAny>,
    wait: Py<PyAny>,
    /// The JIT flags under which Dr.Jit records code to run later.
    deferring: u32,
    pub pins: Pins,
}

impl DrJit {
    pub fn connect(
        drjit: &Object<'_>,
        find: &Object<'_>,
        (collect_indices, update_indices): (Py<PyAny>, Py<PyAny>),
        kinds: Vec<(Py<PyAny>, Object<'_>, bool)>,
        deferring: u32,
    ) -> PyResult<Option<Self>> {
        let evaluated = drjit.getattr("VarState")?.getattr("Evaluated")?.getattr("value")?;
        // SAFETY: this is private, and the adapter looks in the libraries of the loaded Dr.Jit.
        let library = unsafe { Library::load(|symbol| find.call1((symbol,)).ok()?.extract().ok()) };
        let (Some(library), true) = (library, evaluated.eq(EVALUATED)?) else {
            return Ok(None);
        };
        let kind =
            |(class, dtype, on_gpu)| Ok(TensorType { class, dtype: dtype_of(&dtype)?, on_gpu });
        Ok(Some(Self {
            library: Box::leak(Box::new(library)),
            collect_indices,
            update_indices,
            kinds: kinds.into_iter().map(kind).collect::<PyResult<_>>()?,
            evaluate: drjit.getattr("eval")?.unbind(),
            wait: drjit.getattr("sync_thread")?.unbind(),
            deferring,
            pins: Pins::default(),
        }))
    }

    pub fn export(&self, array: &Object<'_>) -> PyResult<Option<Buffer>> {
        let py = array.py();
        let Some(kind) = self.kind(array).filter(|_| self.library.flags() & self.deferring == 0)
        else {
            return Ok(None);
        };
        let extents = items(&array.getattr(intern!(py, "shape"))?)?;
        let shape = extents.iter().map(|extent| extent.extract()).collect::<PyResult<Dims>>()?;
        let mut variable = self.variable(array)?;
        if variable.as_ref().is_some_and(|variable| !variable.is_evaluated()) {
            self.evaluate.bind(py).invoke((array,))?;
            variable = self.variable(array)?;
        }
        let (Some(variable), Ok(spec)) = (variable, Spec::new(&shape, kind.dtype)) else {
            return Ok(None);
        };
        // SAFETY: the kind gives the dtype and the backend.
        let Some(tensor) = (unsafe { variable.memory(spec, kind.on_gpu) }) else {
            return Ok(None);
        };
        if !kind.on_gpu {
            self.wait.call0(py)?;
        }
        Ok(Some(Buffer::of(tensor)))
    }

    pub fn seed(&self, tensor: &Object<'_>, seed: &Object<'_>) -> PyResult<()> {
        if tensor.get_type_ptr() == seed.get_type_ptr()
            && let (Some(variable), Some(seed)) = (self.variable(tensor)?, self.variable(seed)?)
            && variable.set_derivative(seed)
        {
            return Ok(());
        }
        let (found, expected) = (type_name(seed), type_name(tensor));
        Err(PyValueError::new_err(format!(
            "crossgrad: a derivative ({found}) differs in type or size from its primal ({expected})."
        )))
    }

    fn kind(&self, array: &Object<'_>) -> Option<&TensorType> {
        self.kinds.iter().find(|kind| kind.class.as_ptr() == array.get_type_ptr().cast())
    }

    /// The variable of a JIT tensor, or `None` if it is empty. Python code could rebind the tensor,
    /// so none may run while the result is in use.
    pub fn variable<'a>(&self, tensor: &'a Object<'_>) -> PyResult<Option<Variable<'a>>> {
        let indices = self.collect_indices.bind(tensor.py()).invoke((tensor,))?;
        let index = indices.cast_exact::<PyList>()?.iter().next().map_or(Ok(0), |x| x.extract())?;
        // SAFETY: the tensor holds its variable.
        Ok(unsafe { self.library.variable(index) })
    }

    /// A tensor of the same type and shape around `variable`, which has its dtype and size.
    pub fn like<'py>(&self, tensor: &Object<'py>, variable: Reference) -> PyResult<Object<'py>> {
        self.update_indices.bind(tensor.py()).invoke((tensor, (variable.index(),)))
    }

    pub fn for_each(&self, tensors: &Object<'_>, action: impl Fn(Variable<'_>)) -> PyResult<()> {
        items(tensors)?.iter().try_for_each(|tensor| {
            self.variable(tensor)?.into_iter().for_each(&action);
            Ok(())
        })
    }
}
