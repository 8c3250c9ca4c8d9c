//! Works on Dr.Jit's tensors through its C++ API, which spares several Python calls each time.

mod offset;

use crossgrad_adapter::cuda::Moment;
use crossgrad_adapter::drjit::{EVALUATED, Library, Pins, Reference, Variable};
use crossgrad_adapter::{Dims, Dtype, Spec};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;

use self::offset::IndexOffset;
use crate::buffer::Buffer;
use crate::invoke::{Invoke, items};
use crate::spec::dtype_of;
use crate::support::{Object, type_name};

/// One of Dr.Jit's types of differentiable float tensors, which have no subclasses.
struct TensorType {
    class: Py<PyAny>,
    dtype: Dtype,
    on_gpu: bool,
}

#[pyclass(module = "crossgrad._core", frozen)]
pub struct DrJit {
    library: &'static Library,
    offset: IndexOffset,
    kinds: Vec<TensorType>,
    evaluate: Py<PyAny>,
    wait: Py<PyAny>,
    /// The JIT flags under which Dr.Jit records code to run later.
    deferring: u32,
    pins: Pins,
}

/// A tensor's index, as Dr.Jit's Python API gives it.
fn public_index(tensor: &Object<'_>) -> PyResult<u64> {
    let flat = tensor.getattr("array")?;
    Ok(flat.getattr("index_ad")?.extract::<u64>()? << 32
        | flat.getattr("index")?.extract::<u64>()?)
}

impl DrJit {
    fn kind(&self, array: &Object<'_>) -> Option<&TensorType> {
        self.kinds.iter().find(|kind| kind.class.as_ptr() == array.get_type_ptr().cast())
    }

    /// The variable of any JIT tensor, or `None` if it is empty. Python code could rebind the
    /// tensor, so none may run while the result is in use.
    fn variable<'a>(&self, tensor: &'a Object<'_>) -> PyResult<Option<Variable<'a>>> {
        // SAFETY: the index is asked only of a known kind, and the tensor holds its variable.
        unsafe {
            let index = match self.kind(tensor).and_then(|_| self.offset.index_of(tensor)) {
                Some(index) => index,
                None => public_index(tensor)?,
            };
            Ok(self.library.variable(index))
        }
    }

    /// A tensor of the same kind and shape around `variable`, which has its dtype and size.
    fn like<'py>(&self, tensor: &Object<'py>, variable: Reference) -> PyResult<Object<'py>> {
        let refusal = || PyTypeError::new_err(format!("{} has no derivative.", type_name(tensor)));
        let copy =
            self.kind(tensor).ok_or_else(refusal)?.class.bind(tensor.py()).invoke((tensor,))?;
        // SAFETY: the copy is of a known kind, and ours alone. It trades one reference for another.
        unsafe {
            drop(self.library.adopt(self.offset.replace_index(&copy, variable.into_index())));
        }
        Ok(copy)
    }

    fn for_each(&self, tensors: &Object<'_>, action: impl Fn(Variable<'_>)) -> PyResult<()> {
        items(tensors)?.iter().try_for_each(|tensor| {
            self.variable(tensor)?.into_iter().for_each(&action);
            Ok(())
        })
    }
}

#[pymethods]
impl DrJit {
    #[staticmethod]
    fn connect(
        drjit: &Object<'_>,
        find: &Object<'_>,
        sample: &Object<'_>,
        kinds: Vec<(Py<PyAny>, Object<'_>, bool)>,
        deferring: u32,
    ) -> PyResult<Option<Self>> {
        let evaluated = drjit.getattr("VarState")?.getattr("Evaluated")?.getattr("value")?;
        // SAFETY: this is private, and the adapter looks in the libraries of the loaded Dr.Jit.
        let library = unsafe { Library::load(|symbol| find.call1((symbol,)).ok()?.extract().ok()) };
        let offset = IndexOffset::of(sample, public_index(sample)?)?;
        let (Some(library), Some(offset), true) = (library, offset, evaluated.eq(EVALUATED)?)
        else {
            return Ok(None);
        };
        let kind =
            |(class, dtype, on_gpu)| Ok(TensorType { class, dtype: dtype_of(&dtype)?, on_gpu });
        Ok(Some(Self {
            library: Box::leak(Box::new(library)),
            offset,
            kinds: kinds.into_iter().map(kind).collect::<PyResult<_>>()?,
            evaluate: drjit.getattr("eval")?.unbind(),
            wait: drjit.getattr("sync_thread")?.unbind(),
            deferring,
            pins: Pins::default(),
        }))
    }

    fn flags(&self) -> u32 {
        self.library.flags()
    }

    fn export(&self, array: &Object<'_>) -> PyResult<Option<Buffer>> {
        let py = array.py();
        let Some(kind) = self.kind(array).filter(|_| self.flags() & self.deferring == 0) else {
            return Ok(None);
        };
        if self.variable(array)?.is_some_and(|variable| !variable.is_evaluated()) {
            self.evaluate.bind(py).invoke((array,))?;
        }
        let extents = items(&array.getattr(intern!(py, "shape"))?)?;
        let shape = extents.iter().map(|extent| extent.extract()).collect::<PyResult<Dims>>()?;
        let (Some(variable), Ok(spec)) = (self.variable(array)?, Spec::new(&shape, kind.dtype))
        else {
            return Ok(None);
        };
        // SAFETY: the kind gives the dtype and the backend.
        let Some(tensor) = (unsafe { variable.memory(spec, kind.on_gpu) }) else {
            return Ok(None);
        };
        if !kind.on_gpu {
            self.wait.call0(py)?;
        }
        Ok(Some(Buffer { tensor, reader: None, since: Moment::UNKNOWN }))
    }

    fn pin<'py>(&self, tensor: Object<'py>) -> PyResult<Object<'py>> {
        self.variable(&tensor)?.into_iter().for_each(|variable| self.pins.pin(variable));
        Ok(tensor)
    }

    fn tidy(&self) {
        self.pins.tidy();
    }

    fn sweep(&self) {
        self.pins.sweep();
    }

    fn unpin_all(&self) {
        self.pins.clear();
    }

    fn branch<'py>(&self, tensor: &Object<'py>) -> PyResult<Object<'py>> {
        match self.variable(tensor)? {
            Some(variable) => self.like(tensor, variable.branch()),
            None => Ok(tensor.clone()),
        }
    }

    fn derivative<'py>(&self, tensor: &Object<'py>) -> PyResult<Option<Object<'py>>> {
        let derivative = self.variable(tensor)?.and_then(Variable::derivative);
        derivative.map(|derivative| self.like(tensor, derivative)).transpose()
    }

    fn seed(&self, tensor: &Object<'_>, seed: &Object<'_>) -> PyResult<()> {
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

    fn clear(&self, tensors: &Object<'_>) -> PyResult<()> {
        self.for_each(tensors, |variable| variable.clear_derivative())
    }

    fn enqueue(&self, tensors: &Object<'_>, upstream: bool) -> PyResult<()> {
        self.for_each(tensors, |variable| variable.enqueue(upstream))
    }
}
