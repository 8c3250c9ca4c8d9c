//! The few functions of Dr.Jit's C++ libraries that a call needs many times.
//!
//! A C++ exception would abort the process, so each is called only where it cannot throw. All that
//! compiles, waits or traverses a graph is left to Dr.Jit's Python API.

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::Arc;

use crate::{Device, Layout, Spec, Tensor};

/// `VarState::Evaluated`
pub const EVALUATED: u32 = 4;
const LLVM: u32 = 2;
/// The names and values of `JitBackend`.
pub const BACKENDS: [(&str, u32); 2] = [("LLVM", LLVM), ("CUDA", 1)];

type Task = unsafe extern "C" fn(*mut c_void);

macro_rules! library {
    ($($name:ident = $symbol:literal ($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Library {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Library {
            /// # Safety
            /// `find` must give the address of a symbol in Dr.Jit's libraries, which stay loaded.
            pub unsafe fn load(mut find: impl FnMut(&str) -> Option<usize>) -> Option<Self> {
                Some(Self {
                    // SAFETY: a mangled name spells out the types of the arguments.
                    $($name: unsafe {
                        type Function = unsafe extern "C" fn($($argument),*) $(-> $result)?;
                        std::mem::transmute::<usize, Option<Function>>(find($symbol)?)?
                    },)*
                })
            }
        }
    };
}

library! {
    flags = "_Z9jit_flagsv"() -> u32;
    cuda_device = "_Z19jit_cuda_device_rawv"() -> c_int;
    state = "_Z13jit_var_statej"(u32) -> u32;
    size = "_Z12jit_var_sizej"(u32) -> usize;
    data = "_Z12jit_var_datajPPv"(u32, *mut *mut c_void) -> u32;
    is_zero = "_Z23jit_var_is_zero_literalj"(u32) -> c_int;
    references = "_Z11jit_var_refj"(u32) -> u32;
    retain = "_Z20jit_var_inc_ref_implj"(u32) -> u32;
    map = "_Z15jit_var_mem_map10JitBackend7VarTypePvmi"(u32, u32, *mut c_void, usize, c_int) -> u32;
    has_backend = "_Z15jit_has_backend10JitBackend"(u32) -> c_int;
    scope = "_Z9jit_scope10JitBackend"(u32) -> u32;
    new_scope = "_Z13jit_new_scope10JitBackend"(u32) -> u32;
    after_kernels = "_Z21jit_enqueue_host_func10JitBackendPFvPvES0_"(u32, Task, *mut c_void);
    is_tracked = "_Z15ad_grad_enabledm"(u64) -> c_int;
    retain_node = "_Z19ad_var_inc_ref_implm"(u64) -> u64;
    release = "_Z19ad_var_dec_ref_implm"(u64);
    copy = "_Z11ad_var_copym"(u64) -> u64;
    grad = "_Z7ad_gradmb"(u64, bool) -> u32;
    add_grad = "_Z13ad_accum_gradmj"(u64, u32);
    clear_grad = "_Z13ad_clear_gradm"(u64);
    enqueue = "_Z10ad_enqueueN5drjit6ADModeEm"(u32, u64);
}

impl Library {
    /// This thread's JIT flags.
    pub fn flags(&self) -> u32 {
        // SAFETY: it reads a thread-local word.
        unsafe { (self.flags)() }
    }

    /// This thread's scope on each backend that has started. With `fresh`, it starts new ones.
    pub fn scopes(&self, fresh: bool) -> [Option<u32>; 2] {
        let scope = if fresh { self.new_scope } else { self.scope };
        // SAFETY: both throw only without the backend.
        BACKENDS.map(|(_, each)| unsafe { ((self.has_backend)(each) != 0).then(|| scope(each)) })
    }

    /// # Safety
    /// The variable must stay alive for `'a`.
    pub unsafe fn variable<'a>(&'static self, index: u64) -> Option<Variable<'a>> {
        (index as u32 != 0).then_some(Variable { library: self, index, alive: PhantomData })
    }

    /// A variable of the LLVM backend over `memory`, if that is dense host memory that fits one.
    ///
    /// # Safety
    /// The backend must have started, `code` must be the `VarType` of the memory's dtype, and the
    /// memory must outlive the variable and the kernels that read it.
    pub(super) unsafe fn map(&'static self, memory: &Tensor, code: u32) -> Option<Reference> {
        let size = memory.spec().elements();
        let fits = memory.device() == Device::Host && (1..=u32::MAX as usize).contains(&size);
        // SAFETY: only a size past 32 bits would throw, and the new reference is ours.
        (fits && memory.is_dense()).then(|| unsafe {
            self.adopt((self.map)(LLVM, code, memory.address() as _, size, 0).into())
        })
    }

    /// Drops `payload` on any thread, once the LLVM kernels that are queued now have run.
    pub(super) fn drop_after_kernels<T: Send>(&self, payload: T) {
        unsafe extern "C" fn task<T>(payload: *mut c_void) {
            // SAFETY: this is the box from below, and Dr.Jit runs a task once.
            drop(unsafe { Box::from_raw(payload.cast::<T>()) });
        }
        // SAFETY: it throws only without the backend, which has waited for its kernels by then.
        unsafe {
            if (self.has_backend)(LLVM) != 0 {
                (self.after_kernels)(LLVM, task::<T>, Box::into_raw(Box::new(payload)).cast());
            }
        }
    }

    /// # Safety
    /// `index` must be zero, or carry a reference that is the caller's to give.
    unsafe fn adopt(&'static self, index: u64) -> Reference {
        Reference { library: self, index }
    }
}

/// A flat array that is not empty. The low half of its index names its values, and the high half
/// its node in the derivative graph.
#[derive(Clone, Copy)]
pub struct Variable<'a> {
    library: &'static Library,
    index: u64,
    alive: PhantomData<&'a ()>,
}

impl Variable<'_> {
    fn values(self) -> u32 {
        self.index as u32
    }

    pub(super) fn size(self) -> usize {
        // SAFETY: the variable is alive.
        unsafe { (self.library.size)(self.values()) }
    }

    pub fn is_evaluated(self) -> bool {
        // SAFETY: the variable is alive.
        unsafe { (self.library.state)(self.values()) == EVALUATED }
    }

    /// Whether it is the constant zero.
    pub fn is_zero(self) -> bool {
        // SAFETY: the variable is alive.
        unsafe { (self.library.is_zero)(self.values()) != 0 }
    }

    /// Whether it has a node, and this thread has not suspended that.
    pub fn is_tracked(self) -> bool {
        // SAFETY: the variable is alive.
        self.index >> 32 != 0 && unsafe { (self.library.is_tracked)(self.index) != 0 }
    }

    /// Another reference to its values, and to its node if that is tracked.
    pub fn retained(self) -> Reference {
        // SAFETY: the variable is alive, and the result is a new reference.
        unsafe { self.library.adopt((self.library.retain_node)(self.index)) }
    }

    /// Another reference to its values, which keeps no graph alive.
    pub fn detached(self) -> Reference {
        // SAFETY: the variable is alive, and the new reference is ours.
        unsafe {
            (self.library.retain)(self.values());
            self.library.adopt(self.values().into())
        }
    }

    /// Its memory, if that is laid out as `spec`. A kernel may still be writing it.
    ///
    /// # Safety
    /// `spec` must have the variable's dtype, and `on_gpu` must tell its backend.
    pub unsafe fn memory(self, spec: Spec, on_gpu: bool) -> Option<Tensor> {
        (self.is_evaluated() && self.size() == spec.elements()).then_some(())?;
        let (library, mut address) = (self.library, null_mut());
        // SAFETY: an evaluated variable has an address, which its new reference keeps valid.
        unsafe {
            let owner = library.adopt((library.data)(self.values(), &mut address).into());
            let device = if on_gpu { Device::Cuda((library.cuda_device)()) } else { Device::Host };
            let layout = Layout::new(spec, None, address as usize, device).ok()?;
            Some(Tensor::new(layout, false, Arc::new(owner)))
        }
    }

    /// The same values, at a new node with one edge from this one.
    pub fn branch(self) -> Reference {
        // SAFETY: the variable is alive, and the result is a new reference.
        unsafe { self.library.adopt((self.library.copy)(self.index)) }
    }

    /// The derivative that its node holds, unless that is the constant zero.
    pub fn derivative(self) -> Option<Reference> {
        // SAFETY: the variable is alive, and the result is zero or a new reference.
        unsafe {
            let values = (self.library.grad)(self.index, true);
            let derivative = (values != 0).then(|| self.library.adopt(values.into()))?;
            ((self.library.is_zero)(values) == 0).then_some(derivative)
        }
    }

    pub fn clear_derivative(self) {
        // SAFETY: the variable is alive.
        unsafe { (self.library.clear_grad)(self.index) }
    }

    /// Returns whether `seed` had the size that it needs.
    pub fn set_derivative(self, seed: Variable<'_>) -> bool {
        let fits = seed.size() == self.size();
        if fits {
            self.clear_derivative();
            // SAFETY: both are alive. With equal sizes and nothing to add to, it only stores.
            unsafe { (self.library.add_grad)(self.index, seed.values()) }
        }
        fits
    }

    /// Adds the edges upstream or downstream of it to this thread's next traversal.
    pub fn enqueue(self, upstream: bool) {
        const FORWARD: u32 = 1;
        const BACKWARD: u32 = 2;
        // SAFETY: the variable is alive, and the mode is one of the two that are valid.
        unsafe { (self.library.enqueue)(if upstream { BACKWARD } else { FORWARD }, self.index) }
    }
}

/// Keeps a variable alive.
pub struct Reference {
    library: &'static Library,
    index: u64,
}

impl Reference {
    pub fn index(&self) -> u64 {
        self.index
    }

    pub fn variable(&self) -> Variable<'_> {
        Variable { library: self.library, index: self.index, alive: PhantomData }
    }

    pub(super) fn library(&self) -> &'static Library {
        self.library
    }

    pub(super) fn is_shared(&self) -> bool {
        // SAFETY: this reference keeps the variable alive.
        unsafe { (self.library.references)(self.index as u32) > 1 }
    }
}

impl Drop for Reference {
    fn drop(&mut self) {
        // SAFETY: the reference is ours, and Dr.Jit ignores a zero.
        unsafe { (self.library.release)(self.index) }
    }
}
