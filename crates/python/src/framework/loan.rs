//! Memory that is only lent to a target, as XLA's buffers are.

use std::sync::Arc;

use crossgrad_adapter::CopyReason;
use pyo3::prelude::*;

use crate::array::outbound::Outbound;
use crate::framework::crossing::Delivery;
use crate::py::errors::Label;
use crate::py::objects::Object;

/// One run's loan. The run's node, if it has one, holds it too.
pub struct Receipt {
    pub copied: bool,
    /// The run of the program.
    pub run: i64,
    /// Has a clone for each array that the target still holds.
    pub users: Arc<()>,
}

impl Receipt {
    pub fn new(copied: bool, run: i64) -> Arc<Self> {
        let users = Arc::new(());
        Arc::new(Self { copied, run, users })
    }
}

/// `None` for memory that is owned, and lives as long as it is used.
pub type Loan<'a> = Option<&'a Arc<Receipt>>;

pub fn deliver<'py>(
    py: Python<'py>,
    data: Outbound,
    loan: Loan<'_>,
    delivery: Delivery<'_>,
    label: Label<'_>,
) -> PyResult<Object<'py>> {
    let Some(receipt) = loan else {
        return data.deliver(py, delivery, label);
    };
    let hazard = receipt.copied.then_some(CopyReason::Borrowed);
    let mut data = data.fit(py, delivery.despite(hazard), label)?;
    data.tensor = data.tensor.counted_in(&receipt.users);
    data.load(py, delivery.receiver, label)
}
