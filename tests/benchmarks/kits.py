"""Each framework's arrays and steps, written as its users would. None of this uses crossgrad."""

import functools
import importlib
import itertools

import numpy as np

from harness import Step

NAMES = ("torch", "jax", "tf", "drjit")
PAIRS = list(itertools.permutations(NAMES, 2))


def devices(*names):
    """TensorFlow is measured on the CPU alone."""
    return ("cpu",) if any(name.startswith("tf") for name in names) else ("cpu", "cuda")


class Kit:
    """A step's function takes arrays and returns one. Steps give it, then its derivatives."""

    def body(self, fn):
        """`fn` as it is handed to a bridge."""
        return fn

    def step(self, run):
        return Step(run, self.wait, lambda results: [self.numpy(result) for result in results])

    def plain_step(self, fn, inputs):
        arrays = [self.array(values) for values in inputs]
        return self.step(lambda: [fn(*arrays)])

    def own_step(self, fn, inputs, cotangent):
        """The framework's usual reverse step, with no bridge."""
        return self.reverse_step(fn, inputs, cotangent)

    def reverse_step(self, fn, inputs, cotangent):
        arrays, seed = [self.array(values) for values in inputs], self.array(cotangent)
        return self.step(self.reverse(fn, arrays, seed))

    def forward_step(self, fn, values, tangent):
        return self.step(self.forward(fn, self.array(values), self.array(tangent)))


class Torch(Kit):
    name = "torch"

    def __init__(self, device):
        self.device = device
        self.torch = self.math = importlib.import_module("torch")
        if device == "cuda":
            self.torch.set_float32_matmul_precision("high")

    def array(self, values):
        return self.torch.tensor(values, device=self.device)

    def numpy(self, array):
        return array.numpy(force=True).copy()

    def wait(self, arrays):
        if self.device == "cuda":
            self.torch.cuda.synchronize()

    def reverse(self, fn, arrays, seed):
        arrays, grad = [array.requires_grad_() for array in arrays], self.torch.autograd.grad

        def run():
            out = fn(*arrays)
            return [out, *grad(out, arrays, seed)]

        return run

    def forward(self, fn, x, tangent):
        ad = self.torch.autograd.forward_ad

        def run():
            with ad.dual_level():
                return ad.unpack_dual(fn(ad.make_dual(x, tangent)))

        return run

    def empty_function(self):
        class Empty(self.torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.detach())
            backward = staticmethod(lambda ctx, cotangent: cotangent)

        return Empty.apply


class TorchCompiled(Torch):
    def reverse(self, fn, arrays, seed):
        self.torch.compiler.reset()
        compiled = self.torch.compile(lambda *arrays: fn(*arrays), fullgraph=True)
        return super().reverse(compiled, arrays, seed)


class Jax(Kit):
    name = "jax"

    def __init__(self, device):
        self.jax = importlib.import_module("jax")
        self.math = self.jax.numpy
        if (self.jax.default_backend() == "cpu") != (device == "cpu"):
            raise RuntimeError(f"JAX's default device is not {device}")

    def body(self, fn):
        return self.jax.jit(fn)

    def array(self, values):
        # A computed array has JAX's own alignment, where an imported one has NumPy's.
        return self.math.array(values) * 1

    def numpy(self, array):
        return np.array(array)

    def wait(self, arrays):
        for array in arrays:
            array.block_until_ready()

    def own_step(self, fn, inputs, cotangent):
        return kit("jax.jit", self.jax.default_backend()).reverse_step(fn, inputs, cotangent)

    def both_passes(self, fn):
        def run(arrays, seed):
            out, pullback = self.jax.vjp(fn, *arrays)
            return [out, *pullback(seed)]

        return run

    def reverse(self, fn, arrays, seed):
        return functools.partial(self.both_passes(fn), arrays, seed)

    def forward(self, fn, x, tangent):
        return lambda: self.jax.jvp(fn, (x,), (tangent,))

    def empty_function(self):
        empty = self.jax.custom_vjp(lambda x: x)
        empty.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))
        return empty


class JaxCompiled(Jax):
    def both_passes(self, fn):
        return self.jax.jit(super().both_passes(fn))


class TensorFlow(Kit):
    name = "tf"

    def __init__(self, device):
        self.tf = self.math = importlib.import_module("tensorflow")

    def array(self, values):
        return self.tf.constant(values) * 1

    def numpy(self, array):
        return np.array(array)

    def wait(self, arrays):
        """Eager TensorFlow has finished on the CPU when it returns."""

    def both_passes(self, fn):
        def run(arrays, seed):
            with self.tf.GradientTape() as tape:
                tape.watch(arrays)
                out = fn(*arrays)
            return [out, *tape.gradient(out, arrays, seed)]

        return run

    def reverse(self, fn, arrays, seed):
        return functools.partial(self.both_passes(fn), arrays, seed)

    def forward(self, fn, x, tangent):
        def run():
            with self.tf.autodiff.ForwardAccumulator(x, tangent) as accumulator:
                out = fn(x)
            return [out, accumulator.jvp(out)]

        return run

    def empty_function(self):
        return self.tf.custom_gradient(lambda x: (x, lambda cotangent: cotangent))


class TensorFlowGraph(TensorFlow):
    xla = False

    def both_passes(self, fn):
        return self.tf.function(super().both_passes(fn), autograph=False, jit_compile=self.xla)


class TensorFlowXla(TensorFlowGraph):
    xla = True


class DrJit(Kit):
    name = "drjit"

    def __init__(self, device):
        self.dr = self.math = importlib.import_module("drjit")
        backend = "llvm" if device == "cpu" else "cuda"
        self.tensor = importlib.import_module(f"drjit.{backend}.ad").TensorXf
        self.synchronize = self.dr.sync_thread
        if device == "cuda":
            # A result may still be queued on the target's stream, which Dr.Jit does not wait for.
            self.synchronize = importlib.import_module("torch").cuda.synchronize

    def array(self, values):
        # A computed array has Dr.Jit's own alignment, where an imported one has NumPy's.
        array = self.tensor(values) * self.dr.opaque(self.dr.array_t(self.tensor), 1)
        self.wait([array])
        return array

    def numpy(self, array):
        return np.array(array.numpy())

    def wait(self, arrays):
        self.dr.eval(arrays)
        self.synchronize()

    def reverse(self, fn, arrays, seed):
        dr = self.dr

        def run():
            leaves = [self.tensor(array) for array in arrays]
            dr.enable_grad(leaves)
            out = fn(*leaves)
            dr.set_grad(out, seed)
            return [out, *dr.backward_to(leaves)]

        return run

    def forward(self, fn, x, tangent):
        dr = self.dr

        def run():
            leaf = self.tensor(x)
            dr.enable_grad(leaf)
            dr.set_grad(leaf, tangent)
            out = fn(leaf)
            return [out, dr.forward_to(out)]

        return run

    def empty_function(self):
        class Empty(self.dr.CustomOp):
            def eval(self, x):
                return x

            def backward(self):
                self.set_grad_in("x", self.grad_out())

        return functools.partial(self.dr.custom, Empty)


KITS = {
    "torch": Torch,
    "torch.compile": TorchCompiled,
    "jax": Jax,
    "jax.jit": JaxCompiled,
    "tf": TensorFlow,
    "tf.function": TensorFlowGraph,
    "tf.xla": TensorFlowXla,
    "drjit": DrJit,
}


@functools.cache
def kit(name, device):
    return KITS[name](device)
