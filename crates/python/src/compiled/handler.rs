//! Runs a site on XLA's own buffers, for the FFI handler.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use crossgrad_adapter::cuda::Owner;
use crossgrad_adapter::xla::Frame;
use crossgrad_adapter::{CopyReason, Device, Error, Tensor, transfer, xla};
use pyo3::prelude::*;

use crate::array::narrowing::check_fit;
use crate::array::outbound::{Outbound, join_since, report_crossing};
use crate::compiled::derivatives::Saved;
use crate::compiled::launches::Launch;
use crate::compiled::site::Site;
use crate::compiled::verdict;
use crate::compiled::verdict::VERDICT;
use crate::framework::streams::Reader;
use crate::op::keys::{Words, read_key};
use crate::op::residuals::IN_FLIGHT;
use crate::py::errors::{expect_count, raise};
use crate::py::gate;
use crate::py::objects::{helper, with};

pub fn install() {
    xla::set_runner(run);
}

/// The site whose one result is the handle of the stream that runs it, as two words.
pub const STREAM_QUERY: i64 = -1;

/// The site that a program passes once in each run, if its runtime gives all runs the id 0.
pub const NEW_RUN: i64 = -2;
static COUNTED_RUN: AtomicI64 = AtomicI64::new(-1);

/// The site that does nothing. A program turns a token into data by it, or data into a token.
pub const RELAY: i64 = -3;

fn words_of(handle: u64) -> [u32; 2] {
    [handle as u32, (handle >> 32) as u32]
}

fn run(frame: &Frame) -> Result<(), String> {
    if let (STREAM_QUERY, Some(stream), [buffer]) = (frame.site, frame.stream, &frame.results[..]) {
        // SAFETY: it is the result of the executing frame.
        let written = unsafe { frame.write_words(&words_of(stream.raw as u64), buffer) };
        return written.map_err(|error| format!("crossgrad: a stream's handle {error}"));
    }
    if frame.site == NEW_RUN {
        COUNTED_RUN.fetch_sub(1, Relaxed);
        return Ok(());
    }
    if frame.site == RELAY {
        return Ok(());
    }
    if frame.site == VERDICT {
        return verdict::pass(frame);
    }
    let permit = gate::enter().ok_or("crossgrad: the interpreter is exiting")?;
    // TF gives its runs no id, and may track further inputs later.
    if frame.run != 0 && Launch::serve(frame)? {
        return Ok(());
    }
    permit.attach(|py| {
        IN_FLIGHT.fetch_add(1, Relaxed);
        let outcome = Site::find(py, frame.site).map_err(|e| describe(py, e)).and_then(|site| {
            let execute =
                |frame: &Frame| execute(py, site.get(), frame).map_err(|e| describe(py, e));
            if site.get().reports { verdict::report(frame, execute) } else { execute(frame) }
        });
        IN_FLIGHT.fetch_sub(1, Relaxed);
        gate::drain(py);
        outcome
    })
}

fn describe(py: Python<'_>, error: PyErr) -> String {
    // Before Python 3.12, only `into_value` attaches the traceback.
    let text = helper!(py, "_runtime.errors", "leave_handler")
        .and_then(|describe| describe.call1((error.clone_ref(py).into_value(py),))?.extract());
    text.unwrap_or_else(|_| error.to_string())
}

fn execute(py: Python<'_>, site: &Site, frame: &Frame) -> PyResult<()> {
    let _restore = site.subnormals.apply();
    match site.call().source.get().source.callback(py)? {
        Some(scope) => with(&scope, || execute_site(py, site, frame)),
        None => execute_site(py, site, frame),
    }
}

fn execute_site(py: Python<'_>, site: &Site, frame: &Frame) -> PyResult<()> {
    if let Some(stream) = frame.stream {
        // A nested call then has no need to ask for it by a program of its own.
        site.call().source.get().streams.note(stream);
    }
    let reader = Reader::Stream(frame.stream);
    let borrow = |tensors: &[Tensor]| -> Vec<_> {
        tensors
            .iter()
            .map(|tensor| Outbound::ready_on(tensor.clone(), frame.stream).owned_by(Owner::Program))
            .collect()
    };
    let run = if frame.run == 0 { COUNTED_RUN.load(Relaxed) } else { frame.run };
    let outcome = site.begin(py, Some(run), |loan| {
        if site.is_call() {
            let (ticket, inputs) = site.split_call(&frame.arguments)?;
            let ticket = ticket.first().map(|ticket| read(py, frame, ticket)).transpose()?;
            let (outcome, keys) = site.run_call(py, ticket, borrow(inputs), loan, reader)?;
            expect_count("results", frame.results.len(), outcome.outputs.len() + keys.len())?;
            let buffers = &frame.results[outcome.outputs.len()..];
            for (&key, buffer) in keys.iter().zip(buffers) {
                // SAFETY: it is a result of the executing frame.
                let written = unsafe { frame.write_words(&key, buffer) };
                written.map_err(|error| raise(&error, &|| "A key".into()))?;
            }
            if site.keyed {
                site.op().ledger.note_written(run, buffers[0].address(), keys[0]);
            }
            return write_results(py, site, frame, outcome.outputs);
        }
        let [witnesses, primals, seeds] = site.split(&frame.arguments)?;
        let saved = Saved {
            addresses: Some(primals.iter().map(Tensor::address).collect()),
            export: || Ok((borrow(witnesses), borrow(primals))),
        };
        let key = find_key(py, site, frame, run)?;
        let results = match site.run_derivative(py, key, saved, borrow(seeds), loan, reader)? {
            Some(results) => results.into_iter().map(|(result, _)| result).collect(),
            None => zeros_for(frame)?,
        };
        expect_count("results", frame.results.len(), results.len())?;
        write_results(py, site, frame, results)
    });
    // A graph's results may be what does not fit the program.
    outcome.inspect_err(|_| Launch::withdraw(site.id))
}

fn zeros_for(frame: &Frame) -> PyResult<Vec<Outbound>> {
    let zeros = |buffer: &Tensor| {
        let zeros = transfer::zeros(buffer.spec(), buffer.device(), frame.stream);
        let zeros = zeros.map_err(|error| raise(&error, &|| "A zero derivative".into()))?;
        Ok(Outbound::ready_on(zeros, frame.stream))
    };
    frame.results.iter().map(zeros).collect()
}

fn find_key(py: Python<'_>, site: &Site, frame: &Frame, run: i64) -> PyResult<Words> {
    let buffer = &frame.arguments[0];
    if buffer.device() != Device::Host
        && let Some(key) = site.op().ledger.written_at(run, buffer.address())
    {
        return Ok(key);
    }
    read(py, frame, buffer)
}

fn read(py: Python<'_>, frame: &Frame, buffer: &Tensor) -> PyResult<Words> {
    read_key(&Outbound::ready_on(buffer.clone(), frame.stream).on_host(py, &|| "A key".into())?)
}

fn write_results(
    py: Python<'_>,
    site: &Site,
    frame: &Frame,
    results: Vec<Outbound>,
) -> PyResult<()> {
    for (i, (result, buffer)) in results.into_iter().zip(&frame.results).enumerate() {
        let label = || site.result_label(py, i);
        let (tensor, ready) = (&result.tensor, result.ready);
        if tensor.shape() != buffer.shape()
            || (tensor.dtype() != buffer.dtype() && !site.narrows(tensor.dtype(), buffer.dtype()))
        {
            return Err(site.call().unexpected(&label(), tensor.spec(), buffer.spec()));
        }
        report_crossing(tensor, &site.call().source.get().name, Some(CopyReason::Borrowed), &label);
        if let Some(stream) = frame.stream {
            join_since(ready, &mut { result.since }, stream, &label)?;
        }
        let stream = frame.stream.or(ready);
        // SAFETY: the result buffer is ours alone until the handler returns, or its stream moves on.
        let fit = unsafe { transfer::copy_into(tensor, buffer, stream) };
        let dtype = tensor.dtype();
        result.copied(frame.stream);
        let lossy = || Error::Narrowing {
            dtype,
            setting: site.disabled_64_bit.clone().unwrap_or_default(),
        };
        let fit = fit.map_err(|error| raise(&error, &label))?;
        if dtype != buffer.dtype() {
            check_fit(fit, Some(&site.call().function().lessons.has_narrowed), lossy, &label)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_streams_handle_is_two_words_with_the_low_one_first() {
        assert_eq!(words_of(0x7f12_3456_789a), [0x3456_789a, 0x7f12]);
    }
}
