//! One span or event, as Python gets it.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyDict;

#[derive(Clone)]
pub enum Field {
    Text(Arc<str>),
    Number(i64),
    Flag(bool),
}

pub struct Record {
    /// A span's name, or an event's message.
    pub kind: String,
    pub start: Duration,
    pub length: Duration,
    pub thread: u64,
    /// Those of the span around it, and then its own.
    pub fields: Vec<(&'static str, Field)>,
}

pub fn to_dict<'py>(py: Python<'py>, record: &Record) -> PyResult<Bound<'py, PyDict>> {
    let dict = PyDict::new(py);
    dict.set_item("kind", &record.kind)?;
    dict.set_item("start", record.start.as_secs_f64())?;
    dict.set_item("seconds", record.length.as_secs_f64())?;
    dict.set_item("thread", record.thread)?;
    for (name, field) in &record.fields {
        match field {
            Field::Text(text) => dict.set_item(name, &**text),
            Field::Number(number) => dict.set_item(name, number),
            Field::Flag(flag) => dict.set_item(name, flag),
        }?;
    }
    Ok(dict)
}
