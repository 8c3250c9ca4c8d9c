//! A derivative of a replayed run: the same derivative of the captured one, as a graph of its own.

use std::sync::Arc;

use crossgrad_adapter::cuda::replay::Lanes;
use crossgrad_adapter::{Error, cuda, lock};
use crossgrad_tape::spread;
use pyo3::prelude::*;

use crate::array::outbound::{Outbound, join};
use crate::call::capture::{Draft, Kind, Replayed, Results, stream_of};
use crate::call::node::Node;
use crate::framework::streams::Reader;
use crate::py::errors::raise;
use crate::py::invoke::ask;
use crate::py::objects::with;

/// `derive` takes this derivative of the node that it is given, by callback.
pub fn derive(
    py: Python<'_>,
    node: &Node,
    Replayed { capture, run, stamp }: &Replayed,
    kind: Kind,
    seeds: Results,
    derive: impl Fn(&Bound<'_, Node>, Results, Reader<'_>) -> PyResult<Results>,
) -> PyResult<Results> {
    let (call, capture) = (node.call(), capture.get());
    let (recording, arena) = (capture.recording.bind(py), &capture.replay.arena);
    let label = || format!("{}: a derivative", call.name());
    let fault = |error| raise(&error, &label);
    stamp.iter().try_for_each(|stamp| ask!(recording, refuse_edits(stamp)).map(drop))?;
    let given: Vec<_> = seeds.iter().flatten().collect();
    let stream = stream_of(&given, arena.stream.device, &label)?;
    if cuda::is_capturing(stream) {
        return Err(fault(Error::Capture("would have to launch the graphs of an earlier call")));
    }
    let lanes = capture.lanes(py, call.framework(), stream)?;
    let (captured, expected) = match capture.derivative(&kind) {
        Some(known) => (known, None),
        None => {
            let _span = call.tracing_span(py);
            let template = capture.template.as_ref().expect("a run has a node if its capture has");
            let template = template.bind(py).cast::<Node>()?;
            let seeded: Vec<_> = seeds.iter().map(Option::is_some).collect();
            let reader = Reader::Stream(Some(arena.stream));
            let block =
                |seeds: Vec<Outbound>| Ok((derive(template, spread(seeds, &seeded), reader)?, ()));
            // Its trial reads this run's residuals, through the captured run's arrays.
            let drafted = with(&ask!(recording, turn())?, || {
                let mut visit =
                    capture.visit(py, Lanes { stream: arena.stream, ..lanes }, &label)?;
                join(Some(stream), Some(arena.stream), &label)?;
                visit.resume(run).map_err(fault)?;
                Draft::of(recording, arena, &given, &label, block)
            });
            join(Some(arena.stream), Some(stream), &label)?;
            let (captured, expected) = drafted?.0.add_to(&capture.replay, recording)?;
            (Arc::new(captured), Some(expected))
        }
    };
    let mut visit = capture.visit(py, lanes, &label)?;
    visit.resume(run).map_err(fault)?;
    let results = captured.run(py, &visit, stream, &given, &label)?;
    drop(visit);
    if let Some(expected) = expected {
        capture.check(py, &results, expected, &label)?;
        lock(&capture.derivatives).push((kind, captured));
        ask!(recording, make_room())?;
    }
    Ok(results)
}
