//! What the planner shares, copies and refuses.

use std::sync::Arc;

use crossgrad_adapter::CopyReason::{self, *};
use crossgrad_adapter::Device::{Cuda, Host};
use crossgrad_adapter::{
    CopyPolicy, Dtype, Error, Layout, Plan, Profile, Request, Spec, Tensor, plan, transfer,
};

use crate::random::Random;

const ALIGNED: usize = 4096;
const RECEIVERS: [&str; 6] = ["torch", "jax", "tf", "drjit", "numpy", "cupy"];

#[derive(Debug, Clone, Copy)]
struct View {
    dtype: Dtype,
    shape: [i64; 2],
    strides: Option<[i64; 2]>,
    address: usize,
    device: crossgrad_adapter::Device,
    read_only: bool,
}

const PLAIN: View = View {
    dtype: Dtype::F32,
    shape: [2, 3],
    strides: None,
    address: ALIGNED,
    device: Host,
    read_only: false,
};

impl View {
    fn tensor(self) -> Tensor {
        let spec = Spec::new(&self.shape, self.dtype).unwrap();
        let strides = self.strides.as_ref().map(|strides| &strides[..]);
        let layout = Layout::new(spec, strides, self.address, self.device).unwrap();
        // SAFETY: planning reads no memory.
        unsafe { Tensor::new(layout, self.read_only, Arc::new(())) }
    }
}

fn request<'a>(receiver: &'a Profile, receiver_name: &'a str) -> Request<'a> {
    Request {
        receiver,
        receiver_name,
        policy: CopyPolicy::WhereNeeded,
        disabled_64_bit: None,
        device: None,
        hazard: None,
    }
}

/// The receivers that get a copy for `expected`.
fn copying(view: View, expected: CopyReason) -> Vec<&'static str> {
    let copies = |name: &&str| {
        let planned = plan(&view.tensor(), &request(&Profile::builtin(name).unwrap(), name));
        matches!(planned.unwrap(), Plan::Copy { reason, .. } if reason == expected)
    };
    RECEIVERS.into_iter().filter(copies).collect()
}

#[test]
fn each_framework_gets_a_copy_of_what_it_cannot_take() {
    let strided = |strides| View { strides: Some(strides), ..PLAIN };
    let placed = |address, device| View { address, device, ..PLAIN };
    assert_eq!(copying(PLAIN, Device), ["cupy"]);
    assert_eq!(copying(placed(ALIGNED, Cuda(1)), Device), ["numpy"]);
    assert_eq!(copying(strided([4, 8]), Layout), ["jax", "tf", "drjit"]);
    assert_eq!(copying(strided([0, 4]), Layout), ["jax", "tf", "drjit"]);
    assert_eq!(copying(strided([12, -4]), Layout), RECEIVERS[..4]);
    assert_eq!(copying(strided([15, 5]), Layout), RECEIVERS[..5]);
    assert_eq!(copying(placed(ALIGNED + 16, Host), Alignment), ["jax", "tf"]);
    assert_eq!(copying(placed(ALIGNED + 16, Cuda(0)), Alignment), [""; 0]);
    assert_eq!(copying(placed(ALIGNED + 1, Host), Alignment), RECEIVERS[..5]);
    assert_eq!(copying(View { read_only: true, ..PLAIN }, ReadOnly), ["torch"]);
    assert_eq!(copying(View { shape: [3, 0], address: 0, ..PLAIN }, Empty), RECEIVERS);
    assert_eq!(copying(View { shape: [1, 3], ..strided([-7, 4]) }, Layout), [""; 0]);
}

#[test]
fn drjit_shares_only_what_it_stays_inside() {
    let mask = |length, device| View { dtype: Dtype::Bool, shape: [1, length], device, ..PLAIN };
    let pads = |view| copying(view, Padding) == ["drjit"];
    for (length, on_host, on_gpu) in [
        (1, true, true),
        (4, false, false),
        (12, false, true),
        (4096, false, false),
        (4100, false, true),
        (6144, false, false),
    ] {
        assert_eq!((pads(mask(length, Host)), pads(mask(length, Cuda(0)))), (on_host, on_gpu));
    }
    // Its last vector would reach into the next page.
    assert!(pads(View { address: 2 * ALIGNED - 24, ..PLAIN }));
    assert!(!pads(View { address: 2 * ALIGNED - 64, ..PLAIN }));
    let off_packet = View { address: ALIGNED + 4, device: Cuda(0), ..PLAIN };
    assert_eq!(copying(off_packet, Alignment), ["jax", "tf", "drjit"]);
    assert_eq!(copying(View { device: Host, ..off_packet }, Alignment), ["jax", "tf"]);
}

#[test]
fn refusals_name_their_cause() {
    let (jax, drjit) = (Profile::builtin("jax").unwrap(), Profile::builtin("drjit").unwrap());
    let narrow = Request { disabled_64_bit: Some("jax_enable_x64"), ..request(&jax, "jax") };
    let planned = |dtype, request| plan(&View { dtype, ..PLAIN }.tensor(), request);
    assert_eq!(
        planned(Dtype::I64, &narrow),
        Ok(Plan::Copy { reason: Narrowed, dtype: Dtype::I32, device: Host })
    );
    assert!(planned(Dtype::F64, &narrow).unwrap_err().to_string().contains("jax_enable_x64"));
    let missing = planned(Dtype::C64, &request(&drjit, "drjit")).unwrap_err().to_string();
    assert!(missing.contains("complex64") && missing.contains("drjit"));
}

#[test]
fn a_planned_copy_can_be_shared_and_the_policy_changes_only_whether_to_copy() {
    for seed in 0..5000 {
        let random = &mut Random::new(seed);
        let name = random.pick(&RECEIVERS);
        let profile = Profile::builtin(name).unwrap();
        let view = View {
            dtype: random.pick(Dtype::ALL),
            shape: [(); 2].map(|()| random.below(6) as i64),
            strides: random.one_in(2).then(|| [(); 2].map(|()| random.pick(&[-16, 0, 3, 16, 48]))),
            address: ALIGNED + random.pick(&[0, 0, 1, 4, 16, 32]),
            device: random.pick(&[Host, Cuda(0), Cuda(1)]),
            read_only: random.one_in(4),
        };
        let plain = Request {
            disabled_64_bit: random.one_in(2).then_some("a setting"),
            ..request(&profile, name)
        };
        let asked = Request {
            device: random.pick(&[None, None, Some(Host), Some(Cuda(1))]),
            hazard: random.one_in(4).then_some(Aliased),
            ..plain
        };
        let under = |policy| plan(&view.tensor(), &Request { policy, ..asked });
        let (always, never) = (under(CopyPolicy::Always), under(CopyPolicy::Never));
        match under(CopyPolicy::WhereNeeded) {
            Ok(Plan::Share) => {
                assert!(asked.hazard.is_none() && profile.has(view.dtype), "seed {seed}");
                assert!(matches!(always, Ok(Plan::Copy { reason: Requested, .. })));
                assert_eq!(never, Ok(Plan::Share));
            }
            Ok(copy @ Plan::Copy { reason: Empty, .. }) => {
                assert_eq!((always, never), (Ok(copy), Ok(copy)))
            }
            Ok(copy @ Plan::Copy { reason, dtype, device }) => {
                assert_eq!(always, Ok(copy));
                // Where no copy is allowed, Dr.Jit's adapter keeps it from padding and from packets.
                let is_shielded = reason == Padding
                    || (reason == Alignment && profile.loads_packets && device != Host);
                let unpadded = Profile {
                    padding: crossgrad_adapter::Padding::None,
                    loads_packets: false,
                    ..profile.clone()
                };
                let bare = Request { receiver: &unpadded, policy: CopyPolicy::Never, ..asked };
                match is_shielded {
                    true => assert_eq!(never, plan(&view.tensor(), &bare), "seed {seed}"),
                    false => assert_eq!(never, Err(Error::CopyForbidden(reason)), "seed {seed}"),
                }
                let made = View { dtype, device, shape: view.shape, ..PLAIN }.tensor();
                match (plan(&made, &plain), device) {
                    // Only a real allocation is padded, and there may be no GPU to make one.
                    (Ok(Plan::Copy { reason: Padding, .. }), Cuda(_)) => {
                        assert_eq!((name, dtype), ("drjit", Dtype::Bool))
                    }
                    (planned, Cuda(_)) => assert_eq!(planned, Ok(Plan::Share), "seed {seed}"),
                    (_, Host) => {
                        let made = transfer::zeros(made.spec(), Host, None).unwrap();
                        assert_eq!(plan(&made, &plain), Ok(Plan::Share), "seed {seed}");
                    }
                }
            }
            refusal => assert_eq!((&always, &never), (&refusal, &refusal)),
        }
    }
}
