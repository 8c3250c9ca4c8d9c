//! The memory of a value on the tape, and the framework in which it returns.

use crossgrad_adapter::{CopyReason, Device};
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyType};

use crate::array::outbound::Outbound;
use crate::engine::numbers;
use crate::framework::crossing::Delivery;
use crate::framework::handle::Framework;
use crate::py::errors::Label;
use crate::py::objects::Object;

pub struct Value {
    pub data: Outbound,
    /// The framework that made it. `None` for a Python float.
    pub maker: Option<Py<Framework>>,
    /// The framework of the first tracked array that it derives from, unless that lacks its dtype.
    pub caller: Option<Py<Framework>>,
    /// Where it belongs, which for a framework with no GPU arrays may not be where it is.
    pub home: Device,
    /// A Python float, or a scalar made of such alone. It takes the precision of what it meets.
    pub is_weak: bool,
    /// The caller's array, if that can be edited in place and counts its edits.
    pub versioned: Option<Py<PyAny>>,
    /// The type of the caller's array.
    pub class: Option<Py<PyType>>,
}

impl Value {
    pub fn new(data: Outbound, maker: Option<Py<Framework>>) -> Self {
        Self {
            home: data.tensor.device(),
            data,
            maker,
            caller: None,
            is_weak: false,
            versioned: None,
            class: None,
        }
    }

    pub fn clone_ref(&self, py: Python<'_>) -> Self {
        Self {
            data: self.data.clone(),
            maker: self.maker.as_ref().map(|maker| maker.clone_ref(py)),
            caller: self.caller.as_ref().map(|caller| caller.clone_ref(py)),
            versioned: self.versioned.as_ref().map(|array| array.clone_ref(py)),
            class: self.class.as_ref().map(|class| class.clone_ref(py)),
            ..*self
        }
    }

    /// The framework in which it and its derivatives return.
    pub fn owner(&self) -> Option<&Framework> {
        self.caller.as_ref().or(self.maker.as_ref()).map(Py::get)
    }

    /// An ordinary array. Derivatives may read the memory later, so a mutable one is a copy.
    pub fn reveal<'py>(&self, py: Python<'py>, label: Label<'_>) -> PyResult<Object<'py>> {
        let Some(owner) = self.owner() else {
            return Ok(PyFloat::new(py, numbers::read(py, &self.data, label)?[0]).into_any());
        };
        let hazard = owner.profile.mutable.then_some(CopyReason::Editable);
        let delivery = Delivery::to(owner).on(Some(self.home)).despite(hazard);
        self.as_given(self.data.clone().deliver(py, delivery, label)?)
    }

    /// An imported array as the kind of array that the caller gave.
    pub fn as_given<'py>(&self, array: Object<'py>) -> PyResult<Object<'py>> {
        match (self.owner(), &self.class) {
            (Some(owner), Some(class)) if !array.get_type().is(class) => {
                owner.arrays.as_type(array, class)
            }
            _ => Ok(array),
        }
    }
}

/// Guards derivatives against later edits of the caller's array: by returning the array, for its
/// version to be checked, or else by a copy.
pub fn secure(
    array: &Object<'_>,
    owner: &Framework,
    data: Outbound,
    label: Label<'_>,
) -> PyResult<(Outbound, Option<Py<PyAny>>)> {
    if !owner.profile.mutable {
        Ok((data, None))
    } else if owner.target.version(array)?.is_none() {
        Ok((data.secured(array.py(), owner, label)?, None))
    } else {
        Ok((data, Some(array.clone().unbind())))
    }
}
