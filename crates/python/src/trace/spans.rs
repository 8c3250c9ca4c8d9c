//! What the runtime reports: its passes, crossings and look-ups.

use pyo3::prelude::*;
use tracing::span::EnteredSpan;

use crate::trace::{logging, subscriber};

/// One pass of a function, for as long as it lives. It begins and ends with no lock held.
pub struct Span(Option<EnteredSpan>);

pub fn span(
    py: Python<'_>,
    function: &str,
    source: &str,
    target: &str,
    pass: &'static str,
) -> Span {
    routed_span(py, [function, source, target], pass, None)
}

/// A pass of a wrapped function, with its route and the reason for that.
pub fn routed_span(
    py: Python<'_>,
    [function, source, target]: [&str; 3],
    pass: &'static str,
    route: Option<(&str, Option<&str>)>,
) -> Span {
    logging::poll(py);
    let (route, why) = route.unzip();
    let span = tracing::debug_span!(target: "crossgrad", "pass", function, source, target, pass, route, why = why.flatten());
    Span((!span.is_disabled()).then(|| span.entered()))
}

impl Drop for Span {
    fn drop(&mut self) {
        if self.0.take().map(EnteredSpan::exit).is_some() && subscriber::is_outermost() {
            Python::attach(logging::flush);
        }
    }
}

/// Whether a compiled derivative found the residuals of its call.
pub fn report_lookup(function: &str, source: &str, target: &str, hit: bool) {
    tracing::debug!(target: "crossgrad", function, source, target, pass = "lookup", hit, "residuals");
}
