//! Orders, copies and releases CUDA memory. The driver is loaded when GPU data first needs it.

mod arena;
mod copy;
mod driver;
mod gather;
mod graph;
mod joins;
mod lifetime;
mod memory;
mod overflow;
pub mod policy;
mod process;
pub mod replay;
mod stream;
mod timeline;
mod waits;

pub use self::arena::Arena;
pub use self::copy::Fit;
pub(crate) use self::copy::copy_into;
pub(crate) use self::driver::widest_load;
pub use self::driver::{current_device, device_of};
pub use self::graph::{Graph, is_capture_sound, restart_capture};
pub use self::joins::{counters, now, order, order_since};
pub use self::lifetime::{Keeper, hand_back, keep_alive, read_anywhere, read_on, sweep};
pub(crate) use self::memory::{allocate, zeros};
pub use self::memory::{total_memory, write_words};
pub use self::overflow::{Check, set_overflow_reporter, shut_down};
pub use self::policy::Owner;
pub use self::process::{is_ordering, set_blocker, set_ordering};
pub use self::stream::Stream;
pub use self::timeline::Moment;
pub use self::waits::{is_capturing, wait_for_device, wait_for_stream};

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Dtype, Error, Spec};

    #[test]
    fn default_streams_have_one_name() {
        for raw in 0..=2 {
            assert_eq!(Stream::new(3, raw), Stream::legacy(3));
        }
        assert_eq!(Stream::on(1, Some(Stream::new(0, 64))), Stream::legacy(1));
    }

    #[test]
    fn a_missing_driver_or_device_is_an_error() {
        let (absent, side) = (Stream::legacy(1 << 20), Stream::new(1 << 20, 64));
        assert!(matches!(order(absent, side), Err(Error::Cuda(_))));
        assert!(matches!(wait_for_device(1 << 20), Err(Error::Cuda(_))));
        assert!(zeros(&Spec::new(&[2], Dtype::F32).unwrap(), absent).is_err());
        assert!(device_of(&raw const absent as usize).is_err());
        assert_eq!(sweep(), 0);
    }
}
