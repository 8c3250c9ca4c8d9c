//! Makes a daemon thread stop where it stands when the interpreter finalizes, as Python 3.14 does.
//!
//! Earlier versions end it with `pthread_exit` as it next takes the GIL. Under glibc that unwinds its
//! stack: destructors of ours and of the frameworks run without the GIL, and the first frame that
//! may not unwind aborts the process. A cleanup handler runs before any of that, and never returns.

#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub use glibc::protect_this_thread;

/// Other C libraries end a thread without unwinding it.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn protect_this_thread() {}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod glibc {
    use std::ffi::{c_int, c_void};

    /// `struct _pthread_cleanup_buffer`, which glibc fills and links into the thread's list.
    type Buffer = [usize; 4];

    unsafe extern "C" {
        fn _pthread_cleanup_push(
            buffer: *mut Buffer,
            handler: extern "C" fn(*mut c_void),
            argument: *mut c_void,
        );
        fn _pthread_cleanup_pop(buffer: *mut Buffer, execute: c_int);
    }

    /// glibc runs a handler once the unwinding has left its buffer's frame. This buffer is on the
    /// heap, which counts as left from the start.
    struct Handler(*mut Buffer);

    impl Handler {
        fn new() -> Self {
            let buffer = Box::into_raw(Box::default());
            // SAFETY: the buffer stays valid until `drop` has unlinked it.
            unsafe { _pthread_cleanup_push(buffer, freeze, std::ptr::null_mut()) };
            Self(buffer)
        }
    }

    impl Drop for Handler {
        fn drop(&mut self) {
            // SAFETY: this thread pushed the buffer and is ending, so no later handler is left.
            unsafe {
                _pthread_cleanup_pop(self.0, 0);
                drop(Box::from_raw(self.0));
            }
        }
    }

    extern "C" fn freeze(_: *mut c_void) {
        // SAFETY: this only reads a flag, which is cleared as finalization begins.
        while unsafe { pyo3::ffi::Py_IsInitialized() } == 0 {
            std::thread::sleep(std::time::Duration::MAX);
        }
    }

    pub fn protect_this_thread() {
        thread_local!(static HANDLER: Handler = Handler::new());
        // This fails only on a thread that is already ending.
        let _ = HANDLER.try_with(|_| ());
    }
}
