//! The release queue. Its waker is set once for a process, so this test has one of its own.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use crossgrad_adapter::dlpack::{adopt_legacy, lend, lent};
use crossgrad_adapter::{Dtype, Spec, host, release};

static WAKES: AtomicUsize = AtomicUsize::new(0);

#[test]
fn a_producers_deleter_runs_in_a_drain_and_never_in_the_consumers() {
    release::set_waker(|| _ = WAKES.fetch_add(1, SeqCst));
    let owner = Arc::new(());
    // SAFETY: `lend` returns a live managed tensor that the caller owns.
    let borrow = |tensor| unsafe { adopt_legacy(lend(tensor)) }.unwrap();
    let consumers = [(); 4].map(|()| {
        let tensor = host::filled(&Spec::new(&[3], Dtype::F32).unwrap(), |_| ()).unwrap();
        // The outer loan's release queues the inner one's.
        borrow(borrow(tensor.guarded_by(Arc::clone(&owner))))
    });
    assert_eq!(lent(), 8);

    for thread in consumers.map(|tensor| std::thread::spawn(|| drop(tensor))) {
        thread.join().unwrap();
    }
    assert_eq!((lent(), Arc::strong_count(&owner), WAKES.load(SeqCst)), (4, 5, 1));
    release::drain();
    assert_eq!((lent(), Arc::strong_count(&owner)), (0, 1));
}
