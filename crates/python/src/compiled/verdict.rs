//! Fails a program on all of its devices at once. One that failed alone would leave the others
//! waiting in their next collective, until XLA ends the process.

use std::sync::Mutex;

use crossgrad_adapter::xla::Frame;
use crossgrad_adapter::{host, lock, transfer};

/// The site whose first operand is the sum of all devices' statuses.
pub const VERDICT: i64 = -4;

/// The latest failures that were put off, each with its run.
static FAILURES: Mutex<Vec<(i64, String)>> = Mutex::new(Vec::new());
const MOST_FAILURES: usize = 64;

/// Runs `execute` on all but the frame's last result, which is 1 if that failed.
pub fn report(
    frame: &Frame,
    execute: impl FnOnce(&Frame) -> Result<(), String>,
) -> Result<(), String> {
    let (status, results) = frame.results.split_last().ok_or("crossgrad: there is no status")?;
    let own = Frame { arguments: frame.arguments.clone(), results: results.to_vec(), ..*frame };
    let failure = execute(&own).err();
    let word = u32::from(failure.is_some());
    if let Some(message) = failure {
        let mut failures = lock(&FAILURES);
        if failures.len() == MOST_FAILURES {
            failures.remove(0);
        }
        failures.push((frame.run, message));
    }
    // SAFETY: it is a result of the executing frame.
    unsafe { frame.write_words(&[word], status) }.map_err(|error| error.to_string())
}

pub fn pass(frame: &Frame) -> Result<(), String> {
    let sum = frame.arguments.first().ok_or("crossgrad: there is no status")?;
    let sum = transfer::on_host(sum, frame.stream).map_err(|error| error.to_string())?;
    let mut has_failed = false;
    host::for_each_element(&sum, |bytes| has_failed = bytes.iter().any(|&byte| byte != 0));
    if !has_failed {
        return Ok(());
    }
    let own = lock(&FAILURES).iter().rfind(|(run, _)| *run == frame.run).cloned();
    Err(own.map_or("crossgrad: a wrapped call has failed in another process.".into(), |own| own.1))
}
