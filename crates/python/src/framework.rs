//! The runtime's handle on an adapter, and the cache that says which types are arrays.

use std::sync::{LazyLock, Mutex};

use crossgrad_adapter::cuda::Owner;
use crossgrad_adapter::{CopyPolicy, Device, Dtype, Profile, Request, Spec, transfer, values};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyComplex, PyFloat, PyInt, PyString, PyType};

use crate::buffer::ExchangeTable;
use crate::crossing::{Delivery, Outbound};
use crate::spec::{PyProfile, PySpec, device_from, ordinal_of};
use crate::streams::{self, FixedStreams};
use crate::support::{Object, helper, lock, present, raise};
use crate::word_map::WordMap;

#[pyclass(module = "crossgrad._core", frozen)]
pub struct Framework {
    #[pyo3(get)]
    pub adapter: Py<PyAny>,
    pub name: String,
    pub profile: Profile,
    pub arrays: Py<PyAny>,
    pub export: Py<PyAny>,
    pub shortcut: Option<Py<PyAny>>,
    pub load: Py<PyAny>,
    pub bind: Py<PyAny>,
    pub callback: Py<PyAny>,
    pub table: Option<ExchangeTable>,
    pub streams: FixedStreams,
    /// Whether it overrides `stream`, and `on_stream`. The defaults are not worth a call.
    pub names_streams: bool,
    pub switches_streams: bool,
    /// Whether it may overwrite GPU memory that it shares, though its arrays are immutable.
    pub donates: bool,
}

#[pymethods]
impl Framework {
    #[new]
    fn new(adapter: &Object<'_>) -> PyResult<Self> {
        let arrays = adapter.getattr("arrays")?;
        let overrides = |name| {
            helper!(adapter.py(), "_runtime.registry", "overrides")?.call1((&arrays, name))?.is_truthy()
        };
        Ok(Self {
            names_streams: overrides("stream")?,
            switches_streams: overrides("on_stream")?,
            donates: arrays.getattr_opt("overwrites_donated")?.map_or(Ok(false), |flag| flag.is_truthy())?,
            adapter: adapter.clone().unbind(),
            name: adapter.getattr("name")?.extract()?,
            profile: arrays.getattr("profile")?.cast::<PyProfile>()?.get().0.clone(),
            export: arrays.getattr("export")?.unbind(),
            shortcut: arrays.getattr_opt("export_quickly")?.and_then(present).map(Bound::unbind),
            callback: adapter.getattr("source")?.getattr("callback")?.unbind(),
            load: arrays.getattr("load")?.unbind(),
            bind: adapter.getattr("source")?.getattr("bind")?.unbind(),
            table: ExchangeTable::find(&arrays.getattr("exchange_table")?),
            streams: FixedStreams::default(),
            arrays: arrays.unbind(),
        })
    }

    #[getter]
    fn mutable(&self) -> bool {
        self.profile.mutable
    }

    #[pyo3(name = "zeros", signature = (spec, device=None))]
    fn py_zeros<'py>(
        &self,
        py: Python<'py>,
        spec: &PySpec,
        device: Option<i32>,
    ) -> PyResult<Object<'py>> {
        self.zeros(py, &spec.0, device_from(device))
    }

    #[pyo3(signature = (spec, device=None))]
    fn sample<'py>(
        &self,
        py: Python<'py>,
        spec: &PySpec,
        device: Option<i32>,
    ) -> PyResult<Object<'py>> {
        let label = || format!("An argument of type {}", spec.0);
        let tensor = values::sample(&spec.0).map_err(|error| raise(&error, &label))?;
        let delivery = Delivery::to(self).on(Some(device_from(device)));
        Outbound::ready_on(tensor, None).deliver(py, delivery, &label)
    }
}

impl Framework {
    pub fn is(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }

    pub fn is_numpy(&self) -> bool {
        self.name == "numpy"
    }

    pub fn zeros<'py>(&self, py: Python<'py>, spec: &Spec, on: Device) -> PyResult<Object<'py>> {
        let label = || format!("A zero derivative of type {spec}");
        let on = if self.profile.cuda.is_some() { on } else { Device::Host };
        let lane = ordinal_of(on).map(|device| streams::current(py, self, device));
        let lane = lane.transpose()?;
        let stream = lane.as_ref().map(|lane| lane.stream);
        let zeros = transfer::zeros(spec, on, stream).map_err(|error| raise(&error, &label))?;
        Outbound::ready_on(zeros, stream)
            .owned_by(stream.map_or(Owner::Unknown, Owner::Likely))
            .deliver(py, Delivery::to(self), &label)
    }

    /// The setting that keeps `dtype` out of this framework, if one does.
    pub fn setting_against(&self, py: Python<'_>, dtype: Dtype) -> PyResult<Option<String>> {
        if !dtype.is_64_bit() {
            return Ok(None);
        }
        self.arrays.bind(py).call_method0(intern!(py, "disabled_64_bit"))?.extract()
    }

    pub fn request<'a>(&'a self, disabled_64_bit: Option<&'a str>) -> Request<'a> {
        Request {
            receiver: &self.profile,
            receiver_name: &self.name,
            policy: CopyPolicy::WhereNeeded,
            disabled_64_bit,
            device: None,
            hazard: None,
        }
    }
}

pub enum Kind<'py> {
    /// A built-in value that is neither an array nor a container.
    Atom,
    Array(Bound<'py, Framework>),
    /// A framework's own number type, such as NumPy's `float32`.
    Number(Bound<'py, Framework>),
    Other,
}

struct Known {
    /// Keeps the type's address from being reused.
    _class: Py<PyType>,
    framework: Option<Py<Framework>>,
    is_number: bool,
}

const MAX_KNOWN_TYPES: usize = 1024;

static KNOWN: LazyLock<Mutex<WordMap<usize, Known>>> = LazyLock::new(Mutex::default);

pub fn classify<'py>(value: &Object<'py>) -> PyResult<Kind<'py>> {
    if value.is_none()
        || value.is_exact_instance_of::<PyFloat>()
        || value.is_exact_instance_of::<PyInt>()
        || value.is_exact_instance_of::<PyBool>()
        || value.is_exact_instance_of::<PyString>()
        || value.is_exact_instance_of::<PyBytes>()
        || value.is_exact_instance_of::<PyComplex>()
    {
        return Ok(Kind::Atom);
    }
    let py = value.py();
    let kind = |known: &Known| match &known.framework {
        Some(framework) if known.is_number => Kind::Number(framework.bind(py).clone()),
        Some(framework) => Kind::Array(framework.bind(py).clone()),
        None => Kind::Other,
    };
    let address = value.get_type_ptr() as usize;
    if let Some(known) = lock(&KNOWN).get(&address) {
        return Ok(kind(known));
    }
    let class = value.get_type();
    let answer = helper!(py, "_runtime.registry", "classify")?.call1((&class,))?;
    let (framework, is_number) = answer.extract()?;
    let known = Known { _class: class.unbind(), framework, is_number };
    let found = kind(&known);
    if lock(&KNOWN).len() >= MAX_KNOWN_TYPES {
        forget_types();
    }
    let replaced = lock(&KNOWN).insert(address, known);
    drop(replaced);
    Ok(found)
}

#[pyfunction]
pub fn forget_types() {
    let forgotten = std::mem::take(&mut *lock(&KNOWN));
    drop(forgotten);
}

#[pyfunction]
pub fn framework_of<'py>(value: &Object<'py>) -> PyResult<Option<Bound<'py, Framework>>> {
    Ok(match classify(value)? {
        Kind::Array(framework) | Kind::Number(framework) => Some(framework),
        Kind::Atom | Kind::Other => None,
    })
}
