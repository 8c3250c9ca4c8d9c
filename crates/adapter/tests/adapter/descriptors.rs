//! Fuzzes the checks on foreign DLPack descriptors, and counts the producer's deletions.

use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use crossgrad_adapter::dlpack::{adopt_legacy, adopt_versioned, lend};
use crossgrad_adapter::{Dtype, Error, Result, Spec, Tensor};
use dlpack_rs::ffi::{
    DLDataType, DLDevice, DLManagedTensor, DLManagedTensorVersioned, DLPackVersion, DLTensor,
};

use crate::memory::{contents, strided};
use crate::random::Random;

const CPU: u32 = 1;
const CUDA: u32 = 2;

/// What a producer claims. Nothing is read through `data`, so it may be any address.
#[derive(Debug, Clone)]
struct Claim {
    /// `None` for a legacy tensor.
    major: Option<u32>,
    flags: u64,
    data: usize,
    offset: u64,
    device: (u32, i32),
    dtype: (u8, u8, u16),
    rank: i32,
    shape: Option<Vec<i64>>,
    strides: Option<Vec<i64>>,
}

#[repr(C)]
struct Produced<M> {
    managed: M,
    _arrays: Claim,
    deletions: Arc<AtomicUsize>,
}

unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: `produce` leaked this box, whose first field `managed` points to.
    let produced = unsafe { Box::from_raw(managed.cast::<Produced<M>>()) };
    produced.deletions.fetch_add(1, SeqCst);
}

fn produce<M>(managed: M, claim: Claim, deletions: &Arc<AtomicUsize>) -> NonNull<M> {
    let produced = Produced { managed, _arrays: claim, deletions: Arc::clone(deletions) };
    NonNull::from(Box::leak(Box::new(produced))).cast()
}

fn extreme(random: &mut Random) -> i64 {
    let power = 1i64 << random.below(63);
    random.pick(&[0, -1, i64::MIN, i64::MAX, power, power - 1, -power])
}

impl Claim {
    fn sound(random: &mut Random) -> Self {
        let rank = random.below(5);
        let dtype = random.pick(Dtype::ALL).to_dlpack();
        Self {
            major: random.pick(&[None, Some(1)]),
            flags: random.word(),
            data: 1 << 40,
            offset: random.below(100) as u64,
            device: random.pick(&[(CPU, 0), (CPU, 1), (CUDA, 0), (3, 0), (13, 2)]),
            dtype: (dtype.code, dtype.bits, 1),
            rank: rank as i32,
            shape: Some((0..rank).map(|_| random.below(5) as i64).collect()),
            strides: random
                .one_in(2)
                .then(|| (0..rank).map(|_| random.below(99) as i64 - 49).collect()),
        }
    }

    fn mutate(&mut self, random: &mut Random) {
        let value = extreme(random);
        match random.below(14) {
            0 => self.major = Some(random.pick(&[0, 2, u32::MAX])),
            1 => self.data = value as usize,
            2 => self.offset = value as u64,
            3 => self.device = (random.below(20) as u32, value as i32),
            4 => {
                self.dtype =
                    (random.below(20) as u8, random.pick(&[0, 1, 4, 8, 24, 32, 128, 255]), 1)
            }
            5 => self.dtype.2 = random.pick(&[0, 2, u16::MAX]),
            6 => self.rank = random.pick(&[-1, 65, i32::MIN, i32::MAX]),
            7 => self.shape = None,
            other => {
                let dims = if other % 2 == 0 { &mut self.shape } else { &mut self.strides };
                if let Some(dims) = dims.as_mut().filter(|dims| !dims.is_empty()) {
                    let axis = random.below(dims.len());
                    dims[axis] = value;
                }
            }
        }
    }

    fn dl_dtype(&self) -> DLDataType {
        let (code, bits, lanes) = self.dtype;
        DLDataType { code, bits, lanes }
    }

    /// The addresses that a sound claim covers, worked out in numbers that cannot overflow.
    fn span(&self) -> Option<(i128, i128)> {
        let size = Dtype::ALL
            .iter()
            .map(|dtype| dtype.to_dlpack())
            .find(|known| (known.code, known.bits, 1) == self.dtype)?
            .bits as i128
            / 8;
        let placed = matches!(self.device, (CPU | 3, _) | (CUDA | 13, 0..));
        let shape = self.shape.as_deref().or((self.rank == 0).then_some(&[]))?;
        let fits = |bytes: i128| i64::try_from(bytes).is_ok().then_some(bytes);
        let grow = |bytes: i128, &extent: &i64| {
            fits(bytes * i128::from(extent.max(1))).filter(|_| extent >= 0)
        };
        let bytes = shape.iter().try_fold(size, grow)?;
        let start = if self.data == 0 { 0 } else { self.data as i128 + i128::from(self.offset) };
        let is_known = matches!(self.major, None | Some(1)) && (0..=64).contains(&self.rank);
        if !placed || !is_known || start > i128::from(u64::MAX) {
            return None;
        }
        if shape.contains(&0) {
            return Some((start, start));
        }
        let (mut low, mut high) =
            (start, start + if self.strides.is_some() { size } else { bytes });
        for (&extent, &stride) in shape.iter().zip(self.strides.iter().flatten()) {
            let reach = (i128::from(stride) * size).checked_mul(i128::from(extent - 1))?;
            (low, high) = (low + fits(reach)?.min(0), high + reach.max(0));
        }
        Some((fits(low).filter(|&low| low > 0)?, fits(high)?))
    }

    fn adopt(mut self, deletions: &Arc<AtomicUsize>) -> Result<Tensor> {
        let dl_tensor = DLTensor {
            data: self.data as *mut _,
            device: DLDevice { device_type: self.device.0, device_id: self.device.1 },
            ndim: self.rank,
            dtype: self.dl_dtype(),
            shape: self.shape.as_mut().map_or(null_mut(), Vec::as_mut_ptr),
            strides: self.strides.as_mut().map_or(null_mut(), Vec::as_mut_ptr),
            byte_offset: self.offset,
        };
        let manager_ctx = null_mut();
        let Some(major) = self.major else {
            let managed = DLManagedTensor { dl_tensor, manager_ctx, deleter: Some(delete) };
            // SAFETY: the descriptor is live and ours, and nothing reads its data.
            return unsafe { adopt_legacy(produce(managed, self, deletions)) };
        };
        let managed = DLManagedTensorVersioned {
            version: DLPackVersion { major, minor: 99 },
            manager_ctx,
            deleter: Some(delete),
            flags: self.flags,
            dl_tensor,
        };
        // SAFETY: as above.
        unsafe { adopt_versioned(produce(managed, self, deletions)) }
    }
}

#[test]
fn exactly_the_sound_descriptors_pass_and_each_is_deleted_once() {
    let mut passed = 0;
    for seed in 0..30_000 {
        let random = &mut Random::new(seed);
        let mut claim = Claim::sound(random);
        (0..random.below(4)).for_each(|_| claim.mutate(random));
        let deletions = Arc::default();
        match (claim.clone().adopt(&deletions), claim.span()) {
            (Ok(tensor), Some(span)) => {
                assert_eq!(
                    (tensor.span().start as i128, tensor.span().end as i128),
                    span,
                    "{claim:?}"
                );
                assert_eq!(tensor.is_read_only(), claim.major.is_some() && claim.flags & 1 == 1);
                let twin = tensor.clone();
                drop(tensor);
                assert_eq!(deletions.load(SeqCst), 0);
                drop(twin);
                passed += 1;
            }
            (Err(Error::Descriptor(_) | Error::UnknownDtype(_)), None) => {}
            (outcome, span) => panic!("seed {seed}: {claim:?} gave {outcome:?}, not {span:?}"),
        }
        assert_eq!(deletions.load(SeqCst), 1, "seed {seed}");
    }
    assert!((10_000..20_000).contains(&passed), "{passed} passed");
}

#[test]
fn a_loan_describes_the_same_memory_and_ends_once_on_any_thread() {
    for seed in 0..200 {
        let random = &mut Random::new(seed);
        let dtype = random.pick(Dtype::ALL);
        let shape: Vec<_> = (0..random.below(7)).map(|_| 1 + random.below(2) as i64).collect();
        let strides: Vec<_> =
            shape.iter().map(|_| (random.below(9) as i64 - 4) * dtype.size() as i64).collect();
        let (view, expected) = strided(Spec::new(&shape, dtype).unwrap(), &strides, random);
        let owner = Arc::new(());
        let lent = view.guarded_by(Arc::clone(&owner));
        // SAFETY: `lend` returns a live managed tensor that the caller owns.
        let borrowed = unsafe {
            match random.one_in(2) {
                true => adopt_legacy(lend(lent)),
                false => adopt_versioned(lend(lent)),
            }
        }
        .unwrap();
        assert!(borrowed.is_same_view(&view));
        drop(view);
        assert_eq!((contents(&borrowed), Arc::strong_count(&owner)), (expected, 2));
        std::thread::spawn(|| drop(borrowed)).join().unwrap();
        assert_eq!(Arc::strong_count(&owner), 1);
    }
}
