//! Hands the target XLA's own buffers, which XLA reuses once the call returns.
//!
//! A site's first run gets copies, and shows whether sharing is safe:
//! - the body must not keep its arguments;
//! - if the run is recorded, its residuals refer to them. They are operands of the derivative too,
//!   so XLA keeps their values until then, and they must still be at the same addresses.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crossgrad_adapter::{cuda, lock};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::compiled::site::Site;
use crate::framework::loan::{Loan, Receipt};
use crate::py::gate;

/// In milliseconds, before each further look at an argument that seems to be kept.
const PAUSES: [u64; 3] = [0, 20, 300];

impl Site {
    /// Makes room for a run's residuals, and runs `block` with the loan that its memory needs.
    pub fn begin<T>(
        &self,
        py: Python<'_>,
        run: Option<i64>,
        block: impl FnOnce(Loan<'_>) -> PyResult<T>,
    ) -> PyResult<T> {
        let ledger = &self.op().ledger;
        let keeps = self.keyed && lock(&self.recipe).active.contains(&true);
        if keeps {
            ledger.begin(py, run)?;
        }
        let may_share = !keeps || ledger.lesson.inputs_stay_put();
        match run {
            Some(run) => self.lend(py, run, may_share, block),
            None => block(None),
        }
    }

    /// Runs `block` with a loan that is shared if `may_share`, and if earlier ones were returned.
    fn lend<T>(
        &self,
        py: Python<'_>,
        run: i64,
        may_share: bool,
        block: impl FnOnce(Loan<'_>) -> PyResult<T>,
    ) -> PyResult<T> {
        let call = self.call();
        // A target with immutable arrays works lazily or on other threads, and lets go late.
        if !call.framework().profile.mutable || self.lesson().keeps_arguments == Some(true) {
            return block(Some(&Receipt::new(true, run)));
        }
        let earlier = lock(&self.unsettled).take();
        if let Some(earlier) = earlier {
            self.settle(py, earlier)?;
        }
        let shared = may_share && self.lesson().keeps_arguments == Some(false);
        let receipt = Receipt::new(!shared, run);
        let outcome = block(Some(&receipt))?;
        self.settle(py, receipt)?;
        Ok(outcome)
    }

    fn settle(&self, py: Python<'_>, receipt: Arc<Receipt>) -> PyResult<()> {
        if Arc::strong_count(&receipt) > 1 {
            *lock(&self.unsettled) = Some(receipt);
            return Ok(());
        }
        let is_kept = || {
            gate::drain(py);
            if Arc::strong_count(&receipt.users) > 1 {
                // A nested call's hold on an argument only waits for GPU work that is ordered.
                cuda::hand_back();
                gate::drain(py);
            }
            Arc::strong_count(&receipt.users) > 1
        };
        let kept = is_kept();
        let mut dangles = kept && !receipt.copied;
        // Another thread may be halfway through releasing it, or through a collection.
        for pause in PAUSES.map(Duration::from_millis) {
            if dangles {
                py.detach(|| thread::sleep(pause));
                py.import("gc")?.call_method0("collect")?;
                dangles = is_kept();
            }
        }
        *lock(&self.lesson).keeps_arguments.get_or_insert(false) |= kept;
        if dangles {
            return Err(PyRuntimeError::new_err(format!(
                "{}: the body kept an argument, which earlier calls did not do, and compiled code \
                 reuses that memory. Do not read what it kept; pass copy=True to wrap.",
                self.call().name()
            )));
        }
        Ok(())
    }
}
