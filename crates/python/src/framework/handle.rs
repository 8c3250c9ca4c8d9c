//! The runtime's handle on an adapter.

use std::sync::Mutex;

use crossgrad_adapter::cuda::Stream;
use crossgrad_adapter::{CopyPolicy, Dtype, Profile, Request, lock};
use pyo3::prelude::*;

use crate::framework::arrays::Arrays;
use crate::framework::source::Source;
use crate::framework::target::Target;
use crate::py::objects::Object;

#[pyclass(module = "crossgrad._core", frozen)]
pub struct Framework {
    #[pyo3(get)]
    pub adapter: Py<PyAny>,
    pub name: String,
    pub profile: Profile,
    pub arrays: Arrays,
    pub target: Target,
    pub source: Source,
    pub streams: FixedStreams,
}

impl Framework {
    pub fn new(adapter: &Object<'_>) -> PyResult<Self> {
        let (arrays, profile) = Arrays::new(&adapter.getattr("arrays")?)?;
        Ok(Self {
            adapter: adapter.clone().unbind(),
            name: adapter.getattr("name")?.extract()?,
            profile,
            arrays,
            target: Target::new(&adapter.getattr("target")?)?,
            source: Source::new(&adapter.getattr("source")?)?,
            streams: FixedStreams::default(),
        })
    }

    pub fn is(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }

    pub fn is_numpy(&self) -> bool {
        self.name == "numpy"
    }

    /// The setting that keeps `dtype` out of this framework, if one does.
    pub fn setting_against(&self, py: Python<'_>, dtype: Dtype) -> PyResult<Option<String>> {
        if !dtype.is_64_bit() {
            return Ok(None);
        }
        self.arrays.disabled_64_bit(py)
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

/// The streams of a framework that has one for each device, once they are known.
#[derive(Default)]
pub struct FixedStreams(Mutex<Vec<Stream>>);

impl FixedStreams {
    pub fn get(&self, device: i32) -> Option<Stream> {
        lock(&self.0).iter().copied().find(|s| s.device == device)
    }

    pub fn note(&self, stream: Stream) {
        if self.get(stream.device).is_none() {
            lock(&self.0).push(stream);
        }
    }
}
