//! Learns whether integers narrowed on the GPU kept their values, without waiting for the GPU.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};

use cudarc::driver::sys;

use super::driver::within;
use super::lifetime::{POLL, close, drop_after, sweep};
use super::process::blocking;
use super::{Stream, wait_for_stream};
use crate::{Result, lock, release};

const WORDS_PER_PAGE: usize = 1024;

/// Words of pinned host memory, which every device can write at the same address.
static SPARE: Mutex<Vec<&'static AtomicU32>> = Mutex::new(Vec::new());
static IN_USE: AtomicUsize = AtomicUsize::new(0);
static REPORTER: OnceLock<fn(Option<&str>)> = OnceLock::new();

/// Sets the function that is told of a late overflow, with its [`Check`]'s description. It runs
/// where released tensors are dropped.
pub fn set_overflow_reporter(report: fn(Option<&str>)) {
    REPORTER.get_or_init(|| report);
}

/// Reports late overflows, and then stops using the driver. Must run at a safe point.
pub fn shut_down() {
    while IN_USE.load(SeqCst) > 0 && sweep() > 0 {
        release::drain();
        let _ = blocking(|| {
            std::thread::sleep(POLL);
            Ok(())
        });
    }
    release::drain();
    close();
}

#[derive(Debug)]
pub(super) struct Flag {
    word: &'static AtomicU32,
    description: OnceLock<String>,
}

impl Flag {
    pub fn new(device: i32) -> Result<Self> {
        let spare = || lock(&SPARE);
        loop {
            if let Some(word) = spare().pop() {
                IN_USE.fetch_add(1, SeqCst);
                let description = OnceLock::new();
                return Ok(Self { word, description });
            }
            let page = blocking(|| within(device, pinned_page))?;
            spare().extend(page);
        }
    }

    pub fn address(&self) -> usize {
        self.word.as_ptr() as usize
    }

    /// Whether the kernel, which must have ended, raised the flag. Lowers it.
    pub fn take(&self) -> bool {
        self.word.swap(0, SeqCst) != 0
    }

    /// Reports a raised flag once the work now queued on `stream` is done.
    pub fn check_after(self, stream: Stream) -> Result<Check> {
        let flag = Arc::new(self);
        drop_after(Arc::clone(&flag), stream)?;
        Ok(Check(flag, stream))
    }
}

impl Drop for Flag {
    fn drop(&mut self) {
        let raised = self.take();
        let mut spare = lock(&SPARE);
        spare.push(self.word);
        drop(spare);
        IN_USE.fetch_sub(1, SeqCst);
        if raised && let Some(report) = REPORTER.get() {
            report(self.description.get().map(String::as_str));
        }
    }
}

fn pinned_page() -> Result<&'static [AtomicU32]> {
    let mut page = null_mut();
    let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
    // SAFETY: the page is zeroed before it is read as words, and is never freed.
    unsafe {
        sys::cuMemHostAlloc(&mut page, WORDS_PER_PAGE * size_of::<u32>(), flags).result()?;
        page.cast::<u32>().write_bytes(0, WORDS_PER_PAGE);
        Ok(std::slice::from_raw_parts(page.cast(), WORDS_PER_PAGE))
    }
}

/// A narrowing that the GPU has not reached yet. An overflow goes to the reporter.
#[derive(Debug, Clone)]
pub struct Check(Arc<Flag>, Stream);

impl Check {
    /// Waits for the answer instead. Returns whether a value overflowed.
    pub fn wait(self) -> Result<bool> {
        wait_for_stream(self.1)?;
        Ok(self.0.take())
    }

    /// Sets what the reporter is told.
    pub fn describe(&self, description: String) {
        self.0.description.get_or_init(|| description);
    }
}

impl PartialEq for Check {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Check {}
