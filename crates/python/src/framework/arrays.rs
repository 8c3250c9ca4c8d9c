//! An adapter's `Arrays`.

use crossgrad_adapter::cuda::Stream;
use crossgrad_adapter::{Device, Profile};
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::array::buffer::Buffer;
use crate::array::capsule::ExchangeTable;
use crate::array::spec::{PyProfile, device_from};
use crate::framework::shortcut::{Lazy, Part, QuickArrays};
use crate::py::invoke::{Invoke, ask, items};
use crate::py::objects::{Object, helper, present};

pub struct Arrays {
    object: Py<PyAny>,
    export: Py<PyAny>,
    export_quickly: Option<Py<PyAny>>,
    stand_in: Option<Py<PyAny>>,
    load: Py<PyAny>,
    pub table: Option<ExchangeTable>,
    /// Whether it may overwrite GPU memory that it shares, though its arrays are immutable.
    pub overwrites_donated: bool,
    names_streams: bool,
    switches_streams: bool,
    shortcut: Lazy,
}

impl Arrays {
    /// The part, and its profile.
    pub fn new(object: &Object<'_>) -> PyResult<(Self, Profile)> {
        let optional = |name| PyResult::Ok(object.getattr_opt(name)?.and_then(present));
        let arrays = Self {
            object: object.clone().unbind(),
            export: object.getattr("export")?.unbind(),
            export_quickly: optional("export_quickly")?.map(Bound::unbind),
            stand_in: optional("_stand_in")?.map(Bound::unbind),
            load: object.getattr("load")?.unbind(),
            table: ExchangeTable::find(&object.getattr("exchange_table")?),
            overwrites_donated: optional("overwrites_donated")?
                .map_or(Ok(false), |x| x.is_truthy())?,
            names_streams: overrides(object, "stream")?,
            switches_streams: overrides(object, "on_stream")?,
            shortcut: Lazy::default(),
        };
        Ok((arrays, object.getattr("profile")?.cast::<PyProfile>()?.get().0.clone()))
    }

    pub fn shortcut(&self, py: Python<'_>) -> PyResult<Option<&'static dyn QuickArrays>> {
        Ok(match self.shortcut.of(self.object.bind(py))? {
            Some(Part::Arrays(quick)) => Some(quick),
            _ => None,
        })
    }

    pub fn export<'py>(&self, array: &Object<'py>, on: Option<Stream>) -> PyResult<Object<'py>> {
        self.export.bind(array.py()).invoke((array, on.map(|stream| stream.raw)))
    }

    pub fn export_quickly<'py>(&self, array: &Object<'py>) -> PyResult<Option<Object<'py>>> {
        match &self.export_quickly {
            Some(export) => export.bind(array.py()).invoke((array,)).map(present),
            None => Ok(None),
        }
    }

    /// A container of plain arrays, for an array whose dtype only its own framework has.
    pub fn stand_in<'py>(&self, array: &Object<'py>) -> PyResult<Option<Object<'py>>> {
        match &self.stand_in {
            Some(stand_in) => stand_in.bind(array.py()).invoke((array,)).map(present),
            None => Ok(None),
        }
    }

    pub fn load<'py>(&self, py: Python<'py>, buffer: Buffer) -> PyResult<Object<'py>> {
        if let Some(table) = self.table {
            return table.load(py, buffer.tensor);
        }
        if let Some(quick) = self.shortcut(py)?
            && let Some(array) = quick.load(py, &buffer)?
        {
            return Ok(array);
        }
        let stream = buffer.reader.map(|stream| stream.raw);
        self.load.bind(py).invoke((buffer, stream))
    }

    pub fn device(&self, array: &Object<'_>) -> PyResult<Device> {
        Ok(device_from(ask!(self.object.bind(array.py()), device(array))?.extract()?))
    }

    /// `None` if it knows only the legacy stream.
    pub fn stream<'py>(&self, py: Python<'py>, device: i32) -> PyResult<Option<Object<'py>>> {
        self.names_streams.then(|| ask!(self.object.bind(py), stream(device))).transpose()
    }

    /// A context manager, unless the framework works on `stream` already, or cannot.
    pub fn on_stream<'py>(
        &self,
        py: Python<'py>,
        stream: Stream,
        capturing: bool,
    ) -> PyResult<Option<Object<'py>>> {
        let switch = || ask!(self.object.bind(py), on_stream(stream.device, stream.raw, capturing));
        Ok(self.switches_streams.then(switch).transpose()?.and_then(present))
    }

    pub fn disabled_64_bit(&self, py: Python<'_>) -> PyResult<Option<String>> {
        ask!(self.object.bind(py), disabled_64_bit())?.extract()
    }

    pub fn adjoint<'py>(&self, derivative: Object<'py>) -> PyResult<Object<'py>> {
        ask!(self.object.bind(derivative.py()), adjoint(derivative))
    }

    pub fn as_type<'py>(&self, array: Object<'py>, class: &Py<PyType>) -> PyResult<Object<'py>> {
        ask!(self.object.bind(array.py()), as_type(array, class))
    }

    pub fn stack<'py>(&self, py: Python<'py>, rows: Vec<Object<'py>>) -> PyResult<Object<'py>> {
        ask!(self.object.bind(py), stack(rows))
    }

    pub fn unstack<'py>(&self, array: &Object<'py>) -> PyResult<Vec<Object<'py>>> {
        items(&ask!(self.object.bind(array.py()), unstack(array))?)
    }
}

/// Whether a part of an adapter has its own version of a method. A default is not worth a call.
pub fn overrides(part: &Object<'_>, name: &str) -> PyResult<bool> {
    helper!(part.py(), "_runtime.registry", "overrides")?.invoke((part, name))?.is_truthy()
}
