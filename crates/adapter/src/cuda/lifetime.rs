//! Keeps memory and streams alive while the GPU uses them, and lets go with no help from the host.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

use smallvec::SmallVec;

use super::driver::{self, Cuda};
use super::timeline::{Timeline, Usage};
use super::{Owner, Stream, is_ordering};
use crate::{Device, Dtype, Layout, Result, Spec, Tensor, lock, release};

/// Bytes that may wait for the GPU before their owners' streams are made to wait instead.
const BUDGET: usize = 16 << 20;
pub(super) const POLL: Duration = Duration::from_millis(2);
/// Waking a thread is dear, so the sweeper outlasts the gaps of a training loop before it sleeps.
const IDLE_POLLS: usize = 100;

/// Whatever keeps a stream's handle valid.
pub type Keeper = Arc<dyn Send + Sync>;

static TIMELINE: Mutex<Timeline<Cuda, Tensor>> = Mutex::new(Timeline::new(Cuda, BUDGET));
static KEEPERS: Mutex<Vec<(Stream, Weak<dyn Send + Sync>)>> = Mutex::new(Vec::new());
static SWEEPER: OnceLock<Option<Thread>> = OnceLock::new();
static CLOSED: AtomicBool = AtomicBool::new(false);

pub(super) fn timeline() -> MutexGuard<'static, Timeline<Cuda, Tensor>> {
    lock(&TIMELINE)
}

/// Shares `object`, which keeps `stream` valid, with everything that goes on to use the stream
/// while the result lives.
pub fn keep_alive(stream: Stream, object: impl Send + Sync + 'static) -> Keeper {
    keeper_of(stream).unwrap_or_else(|| {
        let keeper: Keeper = Arc::new(object);
        let mut keepers = lock(&KEEPERS);
        keepers.retain(|(_, keeper)| keeper.strong_count() > 0);
        keepers.push((stream, Arc::downgrade(&keeper)));
        keeper
    })
}

pub(super) fn keeper_of(stream: Stream) -> Option<Keeper> {
    let keepers = lock(&KEEPERS);
    let named = keepers.iter().filter(|(kept, _)| *kept == stream);
    named.filter_map(|(_, keeper)| keeper.upgrade()).next()
}

/// Hands its tensor to the timeline on drop.
struct Reading {
    tensor: Option<Tensor>,
    usage: Usage,
}

impl Drop for Reading {
    fn drop(&mut self) {
        let Some(tensor) = self.tensor.take() else {
            return;
        };
        if CLOSED.load(Relaxed) || !driver::in_use() {
            return std::mem::forget(tensor);
        }
        let bytes = tensor.span().len();
        let mut timeline = timeline();
        let (returned, held) = (timeline.hold(tensor, bytes, self.usage), timeline.held());
        drop(timeline);
        returned.into_iter().for_each(release::enqueue);
        if held == 0 {
            return;
        }
        let spawn = || thread::Builder::new().name("crossgrad".into()).spawn(sweeper);
        // With no thread to spare, `sweep` still runs wherever it is called.
        if let Some(thread) = SWEEPER.get_or_init(|| Some(spawn().ok()?.thread().clone())) {
            thread.unpark();
        }
    }
}

/// The same memory, which outlives the work that is queued on `reader` when its last clone drops.
/// That drop calls the driver, so it must not happen in a stream's host callback.
pub fn read_on(tensor: &Tensor, reader: Stream, owner: Owner) -> Tensor {
    let usage = Usage { reader, owner };
    if usage.is_ordered() || !is_ordering() || driver::within(reader.device, || Ok(())).is_err() {
        return tensor.clone();
    }
    let streams = [reader].into_iter().chain(owner.stream());
    let keepers: SmallVec<[Keeper; 2]> = streams.filter_map(keeper_of).collect();
    let held = match keepers.is_empty() {
        true => tensor.clone(),
        false => tensor.guarded_by(keepers),
    };
    tensor.guarded_by(Reading { tensor: Some(held), usage })
}

/// Drops `value` at a safe point, once the work now queued on `stream` is done.
pub(super) fn drop_after(value: impl Send + Sync + 'static, stream: Stream) -> Result<()> {
    let nothing = Layout::new(Spec::new(&[0], Dtype::U8)?, None, 0, Device::Host)?;
    drop(Reading {
        // SAFETY: the layout describes no memory.
        tensor: Some(unsafe { Tensor::new(nothing, true, Arc::new((value, keeper_of(stream)))) }),
        usage: Usage { reader: stream, owner: Owner::Unknown },
    });
    Ok(())
}

/// The same memory, which outlives all work on its device. For readers whose streams are private.
pub fn read_anywhere(tensor: &Tensor, device: i32) -> Tensor {
    struct Waiting(i32);

    impl Drop for Waiting {
        fn drop(&mut self) {
            if !is_closed() && driver::in_use() {
                let _ = super::wait_for_device(self.0);
            }
        }
    }
    tensor.guarded_by((Waiting(device), tensor.clone()))
}

/// Queues for release all whose owner is known, and makes the owners' streams wait instead.
pub fn hand_back() {
    if driver::in_use() {
        let returned = timeline().hand_back(None);
        returned.into_iter().for_each(release::enqueue);
    }
}

/// Queues for release all that the GPU is done with. Returns how many tensors still wait.
pub fn sweep() -> usize {
    if !driver::in_use() {
        return 0;
    }
    let mut timeline = timeline();
    if CLOSED.load(Relaxed) {
        return 0;
    }
    let (finished, unparked, held) = (timeline.finished(), timeline.unparked(), timeline.held());
    drop(timeline);
    finished.into_iter().for_each(release::enqueue);
    // These take their events at the safe point, where no capture is about to begin.
    for (tensor, usage) in unparked {
        let guarded = read_on(&tensor, usage.reader, usage.owner);
        drop(tensor);
        release::enqueue(guarded);
    }
    held
}

fn sweeper() {
    while !CLOSED.load(Relaxed) {
        let mut idle = 0;
        while idle < IDLE_POLLS {
            thread::sleep(POLL);
            idle = if sweep() == 0 { idle + 1 } else { 0 };
        }
        thread::park();
    }
}

/// Stops all use of the driver that no call asked for. What is still held stays with the process.
pub(super) fn close() {
    // The lock waits out a sweep in progress.
    let _quiet = driver::in_use().then(timeline);
    CLOSED.store(true, Relaxed);
}

pub(super) fn is_closed() -> bool {
    CLOSED.load(Relaxed)
}
