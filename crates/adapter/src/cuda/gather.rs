//! Launches the one kernel of the runtime, which makes strided memory dense and narrows integers.

use std::ffi::c_void;
use std::sync::Mutex;

use cudarc::driver::{result, sys};
use smallvec::SmallVec;

use super::Stream;
use super::driver::within;
use super::process::blocking;
use crate::{Dtype, MAX_RANK, Result, Tensor, lock};

const PTX: &str = concat!(include_str!("gather.ptx"), "\0");
const NARROW_SIGNED: u32 = 32;
const NARROW_UNSIGNED: u32 = 33;
const WIDEST_UNIT: i64 = 16;
const THREADS: usize = 256;
const MAX_BLOCKS: usize = 1 << 16;

static KERNELS: Mutex<Vec<(i32, usize)>> = Mutex::new(Vec::new());

fn kernel(device: i32) -> Result<sys::CUfunction> {
    let kernels = || lock(&KERNELS);
    if let Some(&(_, kernel)) = kernels().iter().find(|(owner, _)| *owner == device) {
        return Ok(kernel as sys::CUfunction);
    }
    let load = || {
        // SAFETY: the text ends in a zero byte, and the module is never unloaded.
        within(device, || unsafe {
            let module = result::module::load_data(PTX.as_ptr().cast())?;
            Ok(result::module::get_function(module, c"crossgrad_gather".into())? as usize)
        })
    };
    let kernel = blocking(load)?;
    kernels().push((device, kernel));
    Ok(kernel as sys::CUfunction)
}

/// A tensor's bytes in row-major order, as aligned units along the fewest axes.
#[derive(Debug)]
struct Walk {
    unit: i64,
    /// Extents and strides in bytes, innermost first. Never empty.
    axes: SmallVec<[[i64; 2]; 4]>,
}

impl Walk {
    /// The units are as wide as `limit`, a power of two, and the tensor's alignment allow.
    fn of(tensor: &Tensor, limit: i64) -> Self {
        let mut axes = SmallVec::<[[i64; 2]; 4]>::new();
        let mut inner = [tensor.dtype().size() as i64, 1];
        for (&extent, &stride) in tensor.shape().iter().zip(tensor.strides()).rev() {
            if inner[0].checked_mul(inner[1]) == Some(stride) || extent == 1 {
                inner[0] *= extent;
            } else {
                axes.push(std::mem::replace(&mut inner, [extent, stride]));
            }
        }
        axes.push(inner);
        let run = axes[0][0];
        let offsets = axes[1..].iter().map(|&[_, stride]| stride);
        let bits = offsets.fold(limit | run | tensor.address() as i64, |a, b| a | b);
        let unit = 1 << bits.trailing_zeros();
        axes[0] = [run / unit, unit];
        if axes.len() > 1 && run == unit {
            axes.remove(0);
        }
        Self { unit, axes }
    }
}

/// Whether [`gather`] can narrow `from` where it lies.
pub fn can_narrow(from: &Tensor) -> bool {
    Walk::of(from, 8).unit == 8
}

/// Copies `from` to the dense `to`. With `flag`, it narrows, and sets that word on overflow.
///
/// # Safety
/// As for [`crate::transfer::copy_into`]. `flag` must stay valid until the kernel has run.
pub unsafe fn gather(
    from: &Tensor,
    to: &Tensor,
    flag: Option<usize>,
    stream: Stream,
) -> Result<()> {
    let limit = match flag {
        Some(_) => 8,
        None => 1 << (WIDEST_UNIT | to.address() as i64).trailing_zeros(),
    };
    let walk = Walk::of(from, limit);
    assert!(flag.is_none() || walk.unit == 8);
    let mut mode = match (flag, from.dtype()) {
        (None, _) => walk.unit as u32,
        (Some(_), Dtype::I64) => NARROW_SIGNED,
        (Some(_), _) => NARROW_UNSIGNED,
    };
    // Every axis but the first has an extent above one, so a size that fits has at most 64.
    let mut axes = [[0; 2]; MAX_RANK];
    axes[..walk.axes.len()].copy_from_slice(&walk.axes);
    let mut rank = walk.axes.len() as u32;
    let mut count = from.spec().nbytes() / walk.unit as usize;
    let (mut source, mut target, mut flag) = (from.address(), to.address(), flag.unwrap_or(0));
    let blocks = count.div_ceil(THREADS).min(MAX_BLOCKS) as u32;
    let mut parameters: [*mut c_void; 7] = [
        (&raw mut source).cast(),
        (&raw mut target).cast(),
        (&raw mut count).cast(),
        (&raw mut flag).cast(),
        (&raw mut mode).cast(),
        (&raw mut rank).cast(),
        (&raw mut axes).cast(),
    ];
    let kernel = kernel(stream.device)?;
    let (grid, block) = ((blocks, 1, 1), (THREADS as u32, 1, 1));
    // SAFETY: the parameters match the kernel's, and the walk stays inside `from`.
    within(stream.device, || unsafe {
        let launched =
            result::launch_kernel(kernel, grid, block, 0, stream.handle(), &mut parameters);
        Ok(launched?)
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::{Device, Layout, Spec, host};

    fn view(memory: &[u8], start: usize, dtype: Dtype, shape: &[i64], strides: &[i64]) -> Tensor {
        let (spec, address) = (Spec::new(shape, dtype).unwrap(), &raw const memory[start]);
        let layout = Layout::new(spec, Some(strides), address as usize, Device::Host).unwrap();
        // SAFETY: the tests keep their views inside `memory`, which outlives them.
        unsafe { Tensor::new(layout, true, Arc::new(())) }
    }

    /// The offset that the kernel computes for each unit.
    fn offsets(walk: &Walk, count: i64) -> impl Iterator<Item = i64> {
        (0..count).map(|mut rest| {
            let ([_, outermost], inner) = walk.axes.split_last().unwrap();
            let mut offset = 0;
            for [extent, stride] in inner {
                offset += rest % extent * stride;
                rest /= extent;
            }
            offset + rest * outermost
        })
    }

    #[test]
    fn a_walk_reads_what_a_host_copy_reads() {
        let memory: Vec<u8> = (0..1u32 << 14).map(|i| (i * 7 + i / 251) as u8).collect();
        let mut state = 1u64;
        let mut draw = |below: i64| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
            (state >> 33) as i64 % below
        };
        for _ in 0..5000 {
            let dtype = [Dtype::U8, Dtype::F16, Dtype::F32, Dtype::C128][draw(4) as usize];
            let shape: Vec<i64> = (0..draw(4)).map(|_| 1 + draw(4)).collect();
            let grain = [1, dtype.size() as i64][draw(4).min(1) as usize];
            let mut strides = Spec::new(&shape, dtype).unwrap().dense_strides();
            for stride in &mut strides {
                *stride = [*stride, (draw(17) - 8) * grain][draw(2) as usize];
            }
            let start = 8192 + draw(8) * grain;
            let tensor = view(&memory, start as usize, dtype, &shape, &strides);
            let mut expected = Vec::new();
            host::for_each_element(&tensor, |bytes| expected.extend_from_slice(bytes));
            let walk = Walk::of(&tensor, WIDEST_UNIT);
            let mut found = Vec::<u8>::new();
            for offset in offsets(&walk, expected.len() as i64 / walk.unit) {
                assert_eq!((tensor.address() as i64 + offset) % walk.unit, 0);
                found.extend(&memory[(start + offset) as usize..][..walk.unit as usize]);
            }
            assert_eq!(found, expected, "{tensor:?} as {walk:?}");
        }
    }

    #[test]
    fn whole_rows_move_in_wide_units() {
        let memory = vec![0; 4096];
        let start = memory.as_ptr().align_offset(16);
        let rows = view(&memory, start, Dtype::F32, &[3, 2, 8], &[128, 32, 4]);
        let walk = Walk::of(&rows, WIDEST_UNIT);
        assert_eq!(walk.unit, 16);
        assert_eq!(walk.axes[..], [[4, 16], [3, 128]]);
    }
}
