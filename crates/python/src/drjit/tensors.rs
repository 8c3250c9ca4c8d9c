//! Works on Dr.Jit's tensors through its C++ API, which spares several Python calls each time.

use crossgrad_adapter::drjit::{BACKENDS, EVALUATED, Library, Pins, Reference, Variable};
use crossgrad_adapter::{Dims, Dtype, Spec, Tensor};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple, PyType};

use crate::array::spec::dtype_of;
use crate::py::invoke::{Invoke, items};
use crate::py::objects::{Object, type_name};

/// One of Dr.Jit's types of differentiable float tensors, which have no subclasses.
pub struct TensorType {
    pub class: Py<PyAny>,
    /// The type of its flat array.
    pub flat: Py<PyAny>,
    dtype: Dtype,
    /// Its `VarType`.
    code: u32,
    pub on_gpu: bool,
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
        let mut are_values_known = evaluated.eq(EVALUATED)?;
        for (name, value) in BACKENDS {
            are_values_known &=
                drjit.getattr("JitBackend")?.getattr(name)?.getattr("value")?.eq(value)?;
        }
        let (Some(library), true) = (library, are_values_known) else {
            return Ok(None);
        };
        let kind = |(class, dtype, on_gpu): (Py<PyAny>, _, _)| {
            let flat = drjit.call_method1("array_t", (&class,))?.unbind();
            let code = drjit.call_method1("type_v", (&class,))?.getattr("value")?.extract()?;
            Ok(TensorType { class, flat, dtype: dtype_of(&dtype)?, code, on_gpu })
        };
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

    pub fn is_deferring(&self) -> bool {
        self.library.flags() & self.deferring != 0
    }

    pub fn export(&self, array: &Object<'_>) -> PyResult<Option<Tensor>> {
        let py = array.py();
        let Some(kind) = self.kind(array).filter(|_| !self.is_deferring()) else {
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
        Ok(Some(tensor))
    }

    /// A pinned tensor over host memory. Dr.Jit's own import would free it on another thread.
    pub fn load<'py>(&self, py: Python<'py>, memory: &Tensor) -> PyResult<Option<Object<'py>>> {
        let kind = self.kinds.iter().find(|kind| !kind.on_gpu && kind.dtype == memory.dtype());
        let Some(kind) = kind.filter(|_| !self.is_deferring()) else { return Ok(None) };
        // SAFETY: the kind is one of the LLVM backend, which has started, and has this dtype.
        let Some(mapped) = (unsafe { self.pins.map(self.library, memory, kind.code) }) else {
            return Ok(None);
        };
        self.tensor(kind, &mapped, PyTuple::new(py, memory.shape())?.as_any()).map(Some)
    }

    pub fn seed(&self, tensor: &Object<'_>, seed: &Object<'_>) -> PyResult<()> {
        self.seed_variable(&tensor.get_type(), self.variable(tensor)?, seed)
    }

    /// Sets the derivative of `variable`, which is that of a tensor of type `class`.
    pub fn seed_variable(
        &self,
        class: &Object<'_>,
        variable: Option<Variable<'_>>,
        seed: &Object<'_>,
    ) -> PyResult<()> {
        if class.as_ptr() == seed.get_type_ptr().cast()
            && let (Some(variable), Some(seed)) = (variable, self.variable(seed)?)
            && variable.set_derivative(seed)
        {
            return Ok(());
        }
        let (found, expected) = (type_name(seed), class.cast::<PyType>()?.fully_qualified_name()?);
        Err(PyValueError::new_err(format!(
            "crossgrad: a derivative ({found}) differs in type or size from its primal ({expected})."
        )))
    }

    pub fn kind(&self, array: &Object<'_>) -> Option<&TensorType> {
        self.kinds.iter().find(|kind| kind.class.as_ptr() == array.get_type_ptr().cast())
    }

    /// The type and the variable of a tensor whose derivatives are tracked.
    pub fn tracked(&self, tensor: &Object<'_>) -> PyResult<Option<(&TensorType, Reference)>> {
        let Some(kind) = self.kind(tensor) else { return Ok(None) };
        Ok(self.variable(tensor)?.filter(|x| x.is_tracked()).map(|x| (kind, x.retained())))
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
    pub fn like<'py>(&self, tensor: &Object<'py>, variable: &Reference) -> PyResult<Object<'py>> {
        self.update_indices.bind(tensor.py()).invoke((tensor, (variable.index(),)))
    }

    /// A tensor around `variable`, which has the dtype and the backend of `kind`.
    pub fn tensor<'py>(
        &self,
        kind: &TensorType,
        variable: &Reference,
        shape: &Object<'py>,
    ) -> PyResult<Object<'py>> {
        let flat = self.like(&kind.flat.bind(shape.py()).invoke(())?, variable)?;
        kind.class.bind(shape.py()).invoke((flat, shape))
    }

    pub fn for_each(&self, tensors: &Object<'_>, action: impl Fn(Variable<'_>)) -> PyResult<()> {
        items(tensors)?.iter().try_for_each(|tensor| {
            self.variable(tensor)?.into_iter().for_each(&action);
            Ok(())
        })
    }
}
