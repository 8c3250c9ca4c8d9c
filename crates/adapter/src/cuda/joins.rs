//! Makes one stream wait for another.

use std::sync::atomic::Ordering::Relaxed;

use super::process::{COUNTERS, is_ordering};
use super::stream::Stream;
use super::timeline::Moment;
use super::{driver, lifetime};
use crate::Result;

pub fn now() -> Moment {
    match driver::in_use() {
        true => lifetime::timeline().now(),
        false => Moment(0),
    }
}

/// Makes later work on `consumer` wait for the work now queued on `producer`.
pub fn order(producer: Stream, consumer: Stream) -> Result<()> {
    order_since(producer, consumer, Moment::UNKNOWN).map(|_| ())
}

/// Like [`order`], for the work that was queued at `since`, which an earlier join may cover.
/// Returns a moment at which `consumer` was behind that work.
pub fn order_since(producer: Stream, consumer: Stream, since: Moment) -> Result<Moment> {
    if producer == consumer || !is_ordering() {
        return Ok(since);
    }
    lifetime::timeline().order(producer, consumer, since)
}

/// Totals of stream joins, of host waits for others' work and of copies between devices; and the
/// bytes of device memory now allocated.
pub fn counters() -> [(&'static str, usize); 4] {
    [
        ("joins", now().0),
        ("waits", COUNTERS.waits.load(Relaxed)),
        ("transfers", COUNTERS.transfers.load(Relaxed)),
        ("allocated", COUNTERS.allocated.load(Relaxed)),
    ]
}
