//! Runs a replayed site without the GIL, once a run with it has captured the site's graph.
//!
//! Whatever is out of the ordinary here is left to that slower run.

use std::sync::{Arc, Mutex, Weak};

use crossgrad_adapter::cuda::Stream;
use crossgrad_adapter::cuda::replay::{Lanes, Pass, Replay, Visit};
use crossgrad_adapter::transfer::Fit;
use crossgrad_adapter::xla::Frame;
use crossgrad_adapter::{Error, Result, lock, transfer};
use pyo3::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::call::capture::{Capture, Captured};
use crate::op::keys::{NO_KEY, read_key};
use crate::op::ledger::Ledger;
use crate::op::residuals::Kept;
use crate::trace::listeners::is_heard;

static LAUNCHES: Mutex<FxHashMap<i64, Arc<Launch>>> =
    Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

pub enum Role {
    Call { keyed: bool, keeps: bool },
    Derivative { is_followed: bool, may_be_last: bool },
}

pub struct Launch {
    /// Weak, so that a program does not keep graphs that are over their budget.
    replay: Weak<Replay>,
    pass: Weak<Pass>,
    capture: Arc<Py<PyAny>>,
    ledger: Arc<Ledger>,
    home: Option<Stream>,
    role: Role,
    /// For each result, what is said if it loses bits.
    overflows: Vec<String>,
}

impl Launch {
    pub fn offer(
        site: i64,
        (capture, captured): (&Capture, &Captured),
        ledger: &Arc<Ledger>,
        home: Option<Stream>,
        role: Role,
        overflows: Vec<String>,
    ) {
        let launch = capture.name.get().filter(|_| captured.launcher.is_none()).map(|name| Self {
            replay: Arc::downgrade(&capture.replay),
            pass: Arc::downgrade(&captured.pass),
            capture: Arc::clone(name),
            ledger: Arc::clone(ledger),
            home,
            role,
            overflows,
        });
        let replaced = launch.and_then(|launch| lock(&LAUNCHES).insert(site, Arc::new(launch)));
        drop(replaced);
    }

    pub fn withdraw(site: i64) {
        let launch = lock(&LAUNCHES).remove(&site);
        drop(launch);
    }

    /// Whether the frame has been served.
    pub fn serve(frame: &Frame) -> std::result::Result<bool, String> {
        let Some(stream) = frame.stream.filter(|_| !is_heard()) else { return Ok(false) };
        let Some(launch) = lock(&LAUNCHES).get(&frame.site).cloned() else { return Ok(false) };
        let (Some(replay), Some(pass)) = (launch.replay.upgrade(), launch.pass.upgrade()) else {
            return Ok(false);
        };
        if replay.arena.stream.device != stream.device {
            return Ok(false);
        }
        let lanes = Lanes { stream, home: launch.home };
        let served = match launch.role {
            Role::Call { keyed, keeps } => {
                launch.call(frame, &replay, &pass, lanes, [keyed, keeps])
            }
            Role::Derivative { is_followed, may_be_last } => {
                launch.derive(frame, &replay, &pass, lanes, [is_followed, may_be_last])
            }
        };
        served.map_err(|error| format!("crossgrad: an array of a replayed call {error}."))
    }

    fn call(
        &self,
        frame: &Frame,
        replay: &Arc<Replay>,
        pass: &Pass,
        lanes: Lanes,
        [keyed, keeps]: [bool; 2],
    ) -> Result<bool> {
        // Earlier runs go first, or their residuals would be set aside for nothing.
        if keeps && self.ledger.make_room(Some(frame.run)) {
            return Ok(false);
        }
        let mut visit = replay.visit(lock(&replay.turn), lanes)?;
        let run = visit.begin_run()?;
        visit.fill(pass, &frame.arguments)?;
        self.finish(frame, &visit, pass)?;
        drop(visit);
        if let Some(buffer) = frame.results.last().filter(|_| keyed) {
            let kept = Kept::Replayed(run, Arc::clone(&self.capture));
            let key = if keeps { self.ledger.keep(kept, replay.residual_bytes()) } else { NO_KEY };
            // SAFETY: it is a result of the executing frame.
            unsafe { frame.write_words(&key, buffer) }?;
            self.ledger.note_written(frame.run, buffer.address(), key);
        }
        Ok(true)
    }

    fn derive(
        &self,
        frame: &Frame,
        replay: &Arc<Replay>,
        pass: &Pass,
        lanes: Lanes,
        [is_followed, may_be_last]: [bool; 2],
    ) -> Result<bool> {
        let buffer = &frame.arguments[0];
        let key = match self.ledger.written_at(frame.run, buffer.address()) {
            Some(key) => key,
            None => read_key(&transfer::on_host(buffer, frame.stream)?).unwrap_or(NO_KEY),
        };
        let run = (key != NO_KEY).then(|| self.ledger.fetch_run(key, is_followed)).flatten();
        let Some(run) = run.filter(|run| Arc::ptr_eq(&run.replay, replay)) else {
            return Ok(false);
        };
        if may_be_last && !self.ledger.has_other_derivatives() {
            self.ledger.remove(key);
        }
        let mut visit = replay.visit(lock(&replay.turn), lanes)?;
        visit.resume(&run)?;
        visit.fill(pass, &frame.arguments[frame.arguments.len() - pass.inputs.len()..])?;
        self.finish(frame, &visit, pass).map(|()| true)
    }

    /// The slower run has held the graph's outputs to these very buffers.
    fn finish(&self, frame: &Frame, visit: &Visit<'_>, pass: &Pass) -> Result<()> {
        visit.launch(pass)?;
        for ((output, buffer), text) in pass.outputs.iter().zip(&frame.results).zip(&self.overflows)
        {
            // SAFETY: the buffer is ours alone until the frame's stream moves on.
            match unsafe { transfer::copy_into(output, buffer, frame.stream) }? {
                Fit::Exact => {}
                Fit::Pending(check) => check.describe(text.clone()),
                Fit::Overflowed => return Err(Error::Cuda(text.clone())),
            }
        }
        Ok(())
    }
}
