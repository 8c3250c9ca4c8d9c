//! What each framework can take without a copy.

use crate::Dtype::{self, *};
use crate::Padding;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Layouts {
    /// Row-major with no gaps.
    Dense,
    /// Any strides that are not negative.
    Forward,
    Any,
}

/// How a framework's GPU work is ordered against another's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Ordering {
    /// It works on a stream that it names, and the runtime joins streams with events.
    Stream,
    /// The same, but the stream is hidden from its users and never changes. Its export must be
    /// told of that stream, or else it waits on the host.
    Own,
    /// Its streams are private, so only a wait for the whole device is safe.
    Private,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Profile {
    /// One bit for each.
    pub dtypes: u64,
    pub layouts: Layouts,
    /// Of host addresses, in bytes. Elements are always aligned to their own size as well.
    pub alignment: usize,
    /// Whether its GPU kernels use the device's widest loads, whatever an array's address.
    pub loads_packets: bool,
    pub padding: Padding,
    /// Whether user code can write to an array in place.
    pub mutable: bool,
    /// Whether it honours DLPack's read-only flag.
    pub read_only_views: bool,
    /// Whether scalars come from a cache of constants, which a write would poison.
    pub caches_scalars: bool,
    /// Whether its own functions take NumPy arrays in place of its arrays.
    pub takes_numpy: bool,
    pub host: bool,
    /// Whether its kernels expect int32 data on the host, even beside data on a GPU.
    pub keeps_int32_on_host: bool,
    /// `None` if it has no GPU arrays.
    pub cuda: Option<Ordering>,
}

const STANDARD: &[Dtype] = &[Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64, C64, C128];
const TORCH_EXTRA: &[Dtype] = &[Bf16, F8E4m3fn, F8E4m3fnuz, F8E5m2, F8E5m2fnuz, F8E8m0fnu];
const TF_EXTRA: &[Dtype] = &[Bf16, F8E4m3fn, F8E5m2];
const DRJIT: &[Dtype] = &[Bool, I8, U8, I32, U32, I64, U64, F16, F32, F64];

impl Profile {
    /// A host-only framework with mutable, dense arrays.
    pub fn new(dtypes: &[Dtype]) -> Self {
        Self {
            dtypes: dtypes.iter().fold(0, |set, &dtype| set | 1 << dtype as u8),
            layouts: Layouts::Dense,
            alignment: 1,
            loads_packets: false,
            padding: Padding::None,
            mutable: true,
            read_only_views: false,
            caches_scalars: false,
            takes_numpy: false,
            host: true,
            keeps_int32_on_host: false,
            cuda: None,
        }
    }

    pub fn builtin(name: &str) -> Option<Self> {
        Some(match name {
            "torch" => Self {
                layouts: Layouts::Forward,
                cuda: Some(Ordering::Stream),
                ..Self::new(&[STANDARD, TORCH_EXTRA].concat())
            },
            "jax" => Self {
                alignment: 64,
                mutable: false,
                takes_numpy: true,
                cuda: Some(Ordering::Own),
                ..Self::new(Dtype::ALL)
            },
            // TF imports a misaligned pointer, then aborts the process in the next kernel.
            "tf" => Self {
                alignment: 64,
                mutable: false,
                caches_scalars: true,
                keeps_int32_on_host: true,
                takes_numpy: true,
                cuda: Some(Ordering::Private),
                ..Self::new(&[STANDARD, TF_EXTRA].concat())
            },
            // Dr.Jit copies on write while the adapter holds a second reference. Only on the host
            // does it look at an address before it loads packets.
            "drjit" => Self {
                loads_packets: true,
                padding: Padding::Vectors,
                mutable: false,
                cuda: Some(Ordering::Stream),
                ..Self::new(DRJIT)
            },
            "numpy" => {
                Self { layouts: Layouts::Any, read_only_views: true, ..Self::new(Dtype::ALL) }
            }
            "cupy" => Self {
                layouts: Layouts::Forward,
                host: false,
                cuda: Some(Ordering::Stream),
                ..Self::new(&[STANDARD, &[Bf16]].concat())
            },
            _ => return None,
        })
    }

    pub fn has(&self, dtype: Dtype) -> bool {
        self.dtypes & 1 << dtype as u8 != 0
    }
}
