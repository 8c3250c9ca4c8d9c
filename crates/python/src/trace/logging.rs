//! Listens while the logger "crossgrad" takes debug messages, and logs once a pass has ended.

use std::cell::Cell;
use std::sync::Mutex;

use crossgrad_adapter::lock;
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use crate::py::objects::{Object, helper};
use crate::trace::listeners::Listener;
use crate::trace::record::to_dict;

const NOT_SET: i32 = 0;
const DEBUG: i32 = 10;

static LISTENER: Mutex<Option<Listener>> = Mutex::new(None);

/// The logger, once the program itself has imported `logging`.
fn logger(py: Python<'_>) -> PyResult<Option<&Object<'_>>> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    static LOGGER: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if LOGGER.get(py).is_none()
        && let Some(logging) =
            MODULES.import(py, "sys", "modules")?.get_item(intern!(py, "logging"))?
        && let Some(get_logger) = logging.getattr_opt("getLogger")?
    {
        let _ = LOGGER.set(py, get_logger.call1(("crossgrad",))?.unbind());
    }
    Ok(LOGGER.get(py).map(|logger| logger.bind(py)))
}

/// Reads attributes where `isEnabledFor` would run Python code, in which Ctrl-C could be lost.
fn is_wanted(py: Python<'_>) -> PyResult<bool> {
    let Some(mut logger) = logger(py)?.cloned() else {
        return Ok(false);
    };
    while !logger.is_none() {
        match logger.getattr(intern!(py, "level"))?.extract()? {
            NOT_SET => logger = logger.getattr(intern!(py, "parent"))?,
            level => return Ok(level <= DEBUG),
        }
    }
    Ok(true)
}

pub fn poll(py: Python<'_>) {
    let wanted = is_wanted(py).unwrap_or_else(|error| {
        report(py, error);
        false
    });
    let mut listener = lock(&LISTENER);
    if wanted != listener.is_some() {
        *listener = wanted.then(Listener::start);
    }
}

pub fn flush(py: Python<'_>) {
    thread_local! {
        static IS_FLUSHING: Cell<bool> = const { Cell::new(false) };
    }
    // A handler may itself call crossgrad.
    if IS_FLUSHING.replace(true) {
        return;
    }
    let take = |listener: &Listener| std::mem::take(&mut listener.inbox().records);
    let records = lock(&LISTENER).as_ref().map(take).unwrap_or_default();
    let logged = records.iter().try_for_each(|record| {
        helper!(py, "_trace", "log")?.call1((logger(py)?, to_dict(py, record)?)).map(drop)
    });
    IS_FLUSHING.set(false);
    logged.unwrap_or_else(|error| report(py, error));
}

/// Logging must not fail the call that it describes.
fn report(py: Python<'_>, error: PyErr) {
    if error.is_instance_of::<PyKeyboardInterrupt>(py) {
        // SAFETY: this only sets the flag that SIGINT sets, and may be called at any time.
        unsafe { pyo3::ffi::PyErr_SetInterrupt() }
    } else {
        error.write_unraisable(py, None);
    }
}
