//! Takes turns at the memory of one body's graphs.
//!
//! All runs of a forward graph leave their residuals at the same addresses. They are set aside only
//! when another run needs the place while theirs is still wanted, so a plain step copies none.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};

use cudarc::driver::{result, sys};

use super::arena::Arena;
use super::driver::{self, Cuda, within};
use super::graph::Graph;
use super::lifetime::{drop_after, is_closed, read_on};
use super::memory::allocate;
use super::timeline::Driver;
use super::{Owner, Stream, order};
use crate::{Dtype, Error, Result, Spec, Tensor, lock, transfer};

static GRAPHS: AtomicUsize = AtomicUsize::new(0);
static BYTES: AtomicUsize = AtomicUsize::new(0);
static CLOCK: AtomicU64 = AtomicU64::new(0);

/// The graphs that can be launched, and the bytes that they hold.
pub fn held() -> (usize, usize) {
    (GRAPHS.load(Relaxed), BYTES.load(Relaxed))
}

/// One pass's graph, and where it reads and writes.
pub struct Pass {
    pub graph: Graph,
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
}

/// The stream of a launch, and the one on which the arrays that the body closes over are updated.
#[derive(Clone, Copy)]
pub struct Lanes {
    pub stream: Stream,
    pub home: Option<Stream>,
}

/// Who has used the memory last.
#[derive(Default)]
pub struct Turn {
    stream: Option<Stream>,
    resident: Weak<Run>,
}

pub struct Replay {
    pub arena: Arc<Arena>,
    pub turn: Mutex<Turn>,
    residuals: Vec<Range<usize>>,
    /// Follows the last turn's work.
    event: usize,
    passes: Mutex<Vec<Arc<Pass>>>,
    /// Keeps alive what else the graphs use.
    keeper: Arc<dyn Send + Sync>,
    bytes: AtomicUsize,
    last_use: AtomicU64,
}

impl Replay {
    /// `held` is what the forward pass has left in its framework's own memory.
    ///
    /// # Safety
    /// `keeper` must keep those addresses valid, and all others that the passes use.
    pub unsafe fn new(
        arena: Arc<Arena>,
        held: Vec<Range<usize>>,
        keeper: Arc<dyn Send + Sync>,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            residuals: arena.taken().into_iter().chain(held).collect(),
            event: Cuda.create_event(arena.stream.device)?,
            turn: Mutex::default(),
            passes: Mutex::default(),
            bytes: AtomicUsize::new(0),
            last_use: AtomicU64::new(CLOCK.fetch_add(1, Relaxed)),
            arena,
            keeper,
        }))
    }

    /// `foreign_bytes` is all that the framework now holds for the graphs.
    pub fn add(&self, pass: Pass, foreign_bytes: usize) -> Arc<Pass> {
        let (pass, bytes) = (Arc::new(pass), self.arena.nbytes() + foreign_bytes);
        lock(&self.passes).push(Arc::clone(&pass));
        GRAPHS.fetch_add(1, Relaxed);
        BYTES.fetch_add(bytes, Relaxed);
        BYTES.fetch_sub(self.bytes.swap(bytes, Relaxed), Relaxed);
        pass
    }

    pub fn nbytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub fn residual_bytes(&self) -> usize {
        self.residuals.iter().map(Range::len).sum()
    }

    /// Larger for a later use.
    pub fn last_use(&self) -> u64 {
        self.last_use.load(Relaxed)
    }

    /// Puts the stream behind the last turn. `turn` is this replay's own, locked.
    pub fn visit<'a>(
        self: &'a Arc<Self>,
        turn: MutexGuard<'a, Turn>,
        lanes: Lanes,
    ) -> Result<Visit<'a>> {
        if turn.stream.is_some_and(|last| last != lanes.stream) {
            Cuda.wait(lanes.stream, self.event)?;
        }
        lanes.home.map_or(Ok(()), |home| order(home, lanes.stream))?;
        self.last_use.store(CLOCK.fetch_add(1, Relaxed), Relaxed);
        Ok(Visit { replay: self, turn, lanes })
    }
}

impl Drop for Replay {
    fn drop(&mut self) {
        let passes = std::mem::take(&mut *lock(&self.passes));
        GRAPHS.fetch_sub(passes.len(), Relaxed);
        BYTES.fetch_sub(self.nbytes(), Relaxed);
        let (stream, used) = (self.arena.stream, (passes, self.keeper.clone(), self.arena.clone()));
        if is_closed() || !driver::in_use() {
            return std::mem::forget(used);
        }
        // The last turn's stream may be gone by now, so the arena's stands in for it.
        let _ = Cuda.wait(stream, self.event);
        let _ = drop_after(used, stream);
        // SAFETY: it is destroyed once, and a wait that is queued is not affected.
        let _ = within(stream.device, || Ok(unsafe { sys::cuEventDestroy_v2(self.event as _) }));
    }
}

/// One launch of the forward graph, whose derivatives can be taken for as long as this lives.
pub struct Run {
    pub replay: Arc<Replay>,
    /// Its residuals once they have been set aside, and the stream that did that.
    aside: OnceLock<(Tensor, Stream)>,
}

/// Sole use of a replay's memory, by one stream.
pub struct Visit<'a> {
    replay: &'a Arc<Replay>,
    turn: MutexGuard<'a, Turn>,
    lanes: Lanes,
}

impl Visit<'_> {
    /// Makes room for a launch of the forward graph.
    pub fn begin_run(&mut self) -> Result<Arc<Run>> {
        self.vacate()?;
        let run = Arc::new(Run { replay: Arc::clone(self.replay), aside: OnceLock::new() });
        self.turn.resident = Arc::downgrade(&run);
        Ok(run)
    }

    /// Puts a run's residuals where its derivatives read them.
    pub fn resume(&mut self, run: &Arc<Run>) -> Result<()> {
        assert!(Arc::ptr_eq(&run.replay, self.replay));
        if self.turn.resident.as_ptr() != Arc::as_ptr(run) {
            self.vacate()?;
            let (aside, maker) = run.aside.get().expect("a run that left was set aside");
            self.move_residuals(aside, true)?;
            drop(read_on(aside, self.lanes.stream, Owner::Certain(*maker)));
            self.turn.resident = Arc::downgrade(run);
        }
        Ok(())
    }

    fn vacate(&mut self) -> Result<()> {
        if let Some(run) = self.turn.resident.upgrade().filter(|run| run.aside.get().is_none()) {
            let spec = Spec::new(&[self.replay.residual_bytes() as i64], Dtype::U8)?;
            let aside = allocate(&spec, self.lanes.stream)?;
            self.move_residuals(&aside, false)?;
            run.aside.get_or_init(|| (aside, self.lanes.stream));
        }
        self.turn.resident = Weak::new();
        Ok(())
    }

    fn move_residuals(&self, aside: &Tensor, is_return: bool) -> Result<()> {
        let (stream, mut there) = (self.lanes.stream, aside.address());
        within(stream.device, || {
            for range in &self.replay.residuals {
                let (to, from) =
                    if is_return { (range.start, there) } else { (there, range.start) };
                // SAFETY: `aside` has the bytes of all ranges, which are ours during the visit.
                unsafe {
                    result::memcpy_dtod_async(to as _, from as _, range.len(), stream.handle())
                }?;
                there += range.len();
            }
            Ok(())
        })
    }

    /// Copies a pass's inputs in. They must be ready on the stream, and outlive the copies.
    pub fn fill<'t>(&self, pass: &Pass, given: impl IntoIterator<Item = &'t Tensor>) -> Result<()> {
        let mut given = given.into_iter();
        for input in &pass.inputs {
            let fits =
                |from: &&Tensor| from.spec() == input.spec() && from.device() == input.device();
            let from = given.next().filter(fits);
            let from =
                from.ok_or_else(|| Error::Descriptor("it is not as it was captured".into()))?;
            // SAFETY: the graphs' memory is ours during the visit.
            let _exact = unsafe { transfer::copy_into(from, input, Some(self.lanes.stream)) }?;
        }
        Ok(())
    }

    /// `pass` must be one of this replay's.
    pub fn launch(&self, pass: &Pass) -> Result<()> {
        // SAFETY: the replay keeps the graph's memory, which is ours during the visit.
        unsafe { pass.graph.launch(self.lanes.stream) }
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        let Lanes { stream, home } = self.lanes;
        // After a failure here the context is lost, which the next call reports.
        let _ = Cuda.record(self.replay.event, stream);
        let _ = home.map(|home| order(stream, home));
        self.turn.stream = Some(stream);
    }
}
