"""One small driver per framework, so that a test is written once. None of them uses crossgrad."""

import functools
import importlib
import sys

import numpy as np

from . import dlpack

INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
STANDARD = ("bool", *INTEGERS, "float16", "float32", "float64", "complex64", "complex128")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")


def numpy_dtype(name):
    if name in STANDARD:
        return np.dtype(name)
    return np.dtype(getattr(importlib.import_module("ml_dtypes"), name))


def as_list(value):
    return list(value) if isinstance(value, list | tuple) else [value]


def shaped_like(template, values):
    return tuple(values) if isinstance(template, list | tuple) else values[0]


class Driver:
    """Arrays, a few operations, and derivatives by the framework's own means.

    The functions given to `vjp` and `jvp` take arrays, and return an array or a tuple of arrays.
    """

    name: str
    module_name: str
    array_type: str
    dtypes = (*STANDARD, "bfloat16", *FLOAT8)

    def __init__(self, device):
        self.device = device

    def __repr__(self):
        return self.name

    @functools.cached_property
    def module(self):
        return importlib.import_module(self.module_name)

    @property
    def math(self):
        """The namespace with `sin` and the like."""
        return self.module

    def owns(self, value):
        imported = self.module_name in sys.modules
        return imported and isinstance(value, getattr(self.module, self.array_type))

    def array(self, values, dtype=None):
        """A new array, 64-byte aligned. Python numbers become float32 unless `dtype` is given."""
        if dtype is None and not isinstance(values, np.ndarray | np.generic):
            dtype = "float32"
        values = np.asarray(values)
        return self._load(dlpack.aligned(values.astype(numpy_dtype(dtype)) if dtype else values))

    def _load(self, values):
        raise NotImplementedError

    def numpy(self, array):
        """A copy on the host."""
        assert self.owns(array), f"{type(array)} is not an array of {self}"
        return np.array(self._host(array))

    def _host(self, array):
        return array

    def pointer(self, array):
        return dlpack.address(array.__dlpack__())

    def sin(self, x):
        return self.math.sin(x)

    def cos(self, x):
        return self.math.cos(x)

    def exp(self, x):
        return self.math.exp(x)

    def where(self, mask, x, y):
        return self.math.where(mask, x, y)

    def reshape(self, x, shape):
        return self.math.reshape(x, shape)

    def sum(self, x, axis=None):
        return self.math.sum(x, axis)

    def matvec(self, matrix, x):
        return self.sum(matrix * self.reshape(x, (1, x.shape[0])), 1)

    def take(self, x, indices):
        return x[indices]

    def cast(self, x, dtype):
        return x.astype(numpy_dtype(dtype))

    def stop_gradient(self, x):
        return x

    def compile(self, fn):
        return fn

    def call(self, fn, *arrays):
        return fn(*arrays)

    def vjp(self, fn, *primals):
        """The result, and a function from its cotangent to a tuple of gradients, for many uses."""
        raise NotImplementedError

    def jvp(self, fn, primals, tangents):
        """The result and its tangent."""
        raise NotImplementedError

    def grad(self, fn, x):
        """The gradient of the sum of `fn(x)`."""
        out, pullback = self.vjp(fn, x)
        return pullback(self.array(np.ones_like(self.numpy(out))))[0]

    def derivative(self, mode, fn, *primals):
        """The result and its "reverse" or "forward" derivative along `seeds`."""
        if mode == "forward":
            return self.jvp(fn, primals, self.seeds(primals))
        out, pullback = self.vjp(fn, *primals)
        return out, pullback(self.seeds(out))

    def seeds(self, like):
        """Fixed cotangents or tangents for an array or a tuple of them. Their entries differ."""
        seeds = []
        for position, array in enumerate(as_list(like)):
            host = self.numpy(array)
            index = np.arange(host.size).reshape(host.shape)
            values = (1 + position + index / 4) * (-1) ** index
            if host.dtype.kind == "c":
                values = values + 1j * (0.5 - index)
            seeds.append(self.array(np.asarray(values).astype(host.dtype)))
        return shaped_like(like, seeds)


class Torch(Driver):
    name = module_name = "torch"
    array_type = "Tensor"

    def _load(self, values):
        torch = self.module
        if values.dtype.name in STANDARD:
            return torch.from_numpy(values).to(self.device, copy=True)
        bits = torch.from_numpy(values.view(f"i{values.itemsize}"))
        return bits.to(self.device, copy=True).view(getattr(torch, values.dtype.name))

    def _host(self, array):
        dtype = str(array.dtype).removeprefix("torch.")
        if dtype in STANDARD:
            return array.numpy(force=True)
        return array.float().numpy(force=True).astype(numpy_dtype(dtype))

    def pointer(self, array):
        return array.data_ptr()

    def cast(self, x, dtype):
        return x.to(getattr(self.module, dtype))

    def stop_gradient(self, x):
        return x.detach()

    def compile(self, fn, backend="aot_eager", **options):
        return self.module.compile(fn, fullgraph=True, backend=backend, **options)

    def vjp(self, fn, *primals):
        leaves = [primal.detach().requires_grad_() for primal in primals]
        with self.module.enable_grad():
            out = fn(*leaves)

        def pullback(cotangent):
            pairs = zip(as_list(out), as_list(cotangent), strict=True)
            outs, seeds = zip(*[pair for pair in pairs if pair[0].requires_grad], strict=True)
            return self.module.autograd.grad(
                outs, leaves, seeds, retain_graph=True, materialize_grads=True
            )

        return out, pullback

    def jvp(self, fn, primals, tangents):
        ad = self.module.autograd.forward_ad
        with ad.dual_level():
            out = fn(*map(ad.make_dual, primals, tangents))
            duals = [ad.unpack_dual(part) for part in as_list(out)]
        slopes = [self.module.zeros_like(p) if t is None else t for p, t in duals]
        return shaped_like(out, [dual.primal for dual in duals]), shaped_like(out, slopes)


class Jax(Driver):
    name = module_name = "jax"
    array_type = "Array"

    @property
    def math(self):
        return self.module.numpy

    def _load(self, values):
        jax = self.module
        # Arrays stay uncommitted where they can, as a user's do.
        is_default = (jax.default_backend() == "cpu") == (self.device == "cpu")
        return self.math.array(values, device=None if is_default else jax.devices(self.device)[0])

    def pointer(self, array):
        return array.unsafe_buffer_pointer()

    def stop_gradient(self, x):
        return self.module.lax.stop_gradient(x)

    def compile(self, fn, **options):
        return self.module.jit(fn, **options)

    def vjp(self, fn, *primals):
        return self.module.vjp(fn, *primals)

    def jvp(self, fn, primals, tangents):
        return self.module.jvp(fn, tuple(primals), tuple(tangents))


class TensorFlow(Driver):
    name, module_name = "tf", "tensorflow"
    array_type = "Tensor"

    def _load(self, values):
        return self.module.constant(values)

    def _host(self, array):
        return array.numpy()

    def pointer(self, array):
        return dlpack.address(self.module.experimental.dlpack.to_dlpack(array))

    def sum(self, x, axis=None):
        return self.module.reduce_sum(x, axis)

    def take(self, x, indices):
        return self.module.gather(x, indices)

    def cast(self, x, dtype):
        return self.module.cast(x, dtype)

    def stop_gradient(self, x):
        return self.module.stop_gradient(x)

    def compile(self, fn, **options):
        return self.module.function(fn, autograph=False, **options)

    def vjp(self, fn, *primals):
        tf = self.module
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(primals)
            out = fn(*primals)

        def pullback(cotangent):
            found = tape.gradient(as_list(out), primals, as_list(cotangent), "zero")
            return tuple(map(tf.convert_to_tensor, found))

        return out, pullback

    def jvp(self, fn, primals, tangents):
        with self.module.autodiff.ForwardAccumulator(list(primals), list(tangents)) as accumulator:
            out = fn(*primals)
        return out, accumulator.jvp(out, "zero")


class DrJit(Driver):
    name = module_name = "drjit"
    array_type = "ArrayBase"
    TENSORS = {  # noqa: RUF012
        "bool": "TensorXb",
        "int8": "TensorXi8",
        "uint8": "TensorXu8",
        "int32": "TensorXi",
        "uint32": "TensorXu",
        "int64": "TensorXi64",
        "uint64": "TensorXu64",
        "float16": "TensorXf16",
        "float32": "TensorXf",
        "float64": "TensorXf64",
    }
    dtypes = tuple(TENSORS)

    @functools.cached_property
    def types(self):
        """The module with `Float`, `Array3f`, `TensorXf` and the rest, for this device."""
        return importlib.import_module(f"drjit.{'llvm' if self.device == 'cpu' else 'cuda'}.ad")

    def _load(self, values):
        tensor = getattr(self.types, self.TENSORS[values.dtype.name])
        flat = self.module.array_t(tensor)
        return tensor(flat(values.ravel()) if values.size else flat(), values.shape)

    def _host(self, array):
        return array.numpy()

    def pointer(self, array):
        self.module.eval(array)
        return dlpack.address(array.__dlpack__())

    def where(self, mask, x, y):
        return self.module.select(mask, x, y)

    def reshape(self, x, shape):
        return type(x)(x.array, shape)

    def take(self, x, indices):
        found = self.module.gather(type(x.array), x.array, self.types.UInt32(indices.array))
        return type(x)(found, indices.shape)

    def cast(self, x, dtype):
        return getattr(self.types, self.TENSORS[dtype])(x)

    def stop_gradient(self, x):
        return self.module.detach(x)

    def _tracked(self, primals):
        leaves = [type(primal)(self.module.detach(primal)) for primal in primals]
        self.module.enable_grad(leaves)
        return leaves

    def vjp(self, fn, *primals):
        dr = self.module
        leaves = self._tracked(primals)
        out = fn(*leaves)

        def pullback(cotangent):
            for part, seed in zip(as_list(out), as_list(cotangent), strict=True):
                dr.accum_grad(part, seed)
            dr.enqueue(dr.ADMode.Backward, out)
            dr.traverse(dr.ADMode.Backward, dr.ADFlag.ClearVertices)
            found = tuple(dr.grad(leaf) for leaf in leaves)
            dr.clear_grad(leaves)
            return found

        return out, pullback

    def jvp(self, fn, primals, tangents):
        dr = self.module
        leaves = self._tracked(primals)
        out = fn(*leaves)
        for leaf, tangent in zip(leaves, tangents, strict=True):
            dr.set_grad(leaf, tangent)
        dr.enqueue(dr.ADMode.Forward, leaves)
        dr.traverse(dr.ADMode.Forward, dr.ADFlag.ClearEdges)
        return out, dr.grad(out)


class Warp(Driver):
    """It has no operations: they would be kernels."""

    name = module_name = "warp"
    array_type = "array"
    dtypes = ("bool", *INTEGERS, "float16", "float32", "float64")

    def _load(self, values):
        dtype = self.module.dtype_from_numpy(values.dtype)
        return self.module.array(values, dtype=dtype, device=self.device)

    def _host(self, array):
        return array.numpy()

    def vjp(self, fn, *primals):
        wp = self.module
        leaves = [wp.clone(primal, requires_grad=True) for primal in primals]
        with wp.Tape() as tape:
            out = fn(*leaves)

        def pullback(cotangent):
            pairs = zip(as_list(out), as_list(cotangent), strict=True)
            tape.backward(grads={part: seed for part, seed in pairs if part.requires_grad})
            found = tuple(wp.clone(leaf.grad) for leaf in leaves)
            tape.zero()
            return found

        return out, pullback


class NumPy(Driver):
    name = module_name = "numpy"

    def owns(self, value):
        return isinstance(value, np.ndarray | np.generic)

    def _load(self, values):
        return values

    def pointer(self, array):
        return array.ctypes.data


class Autograd(NumPy):
    name = module_name = "autograd"
    dtypes = STANDARD

    @functools.cached_property
    def math(self):
        return importlib.import_module("autograd.numpy")

    def vjp(self, fn, *primals):
        pullback, out = self.module.make_vjp(self._packed(fn))(primals)
        return out, lambda seed: tuple(map(pullback(seed).__getitem__, range(len(primals))))

    def jvp(self, fn, primals, tangents):
        return self.module.make_jvp(self._packed(fn))(tuple(primals))(tuple(tangents))

    def _packed(self, fn):
        """autograd differentiates one argument and one result, which may be containers."""

        def packed(primals):
            out = fn(*primals)
            return self.module.tuple(out) if isinstance(out, list | tuple) else out

        return packed


class PyTensor(NumPy):
    """A derivative at NumPy's arrays builds its graph and runs it. One at variables nests."""

    name = module_name = "pytensor"
    dtypes = STANDARD

    @functools.cached_property
    def math(self):
        return importlib.import_module("pytensor.tensor")

    def cos(self, x):
        return np.cos(x) if self.owns(x) else self.math.cos(x)

    def _variables(self, arrays):
        return [
            self.math.tensor(dtype=x.dtype, shape=x.shape) if self.owns(x) else x for x in arrays
        ]

    def _values(self, outputs, variables, arrays):
        if not all(map(self.owns, arrays)):
            return outputs
        # The default backend would compile for seconds.
        mode = self.module.compile.Mode("py", "fast_run")
        return self.module.function(variables, outputs, mode, on_unused_input="ignore")(*arrays)

    def call(self, fn, *arrays):
        variables = self._variables(arrays)
        out = fn(*variables)
        return shaped_like(out, self._values(as_list(out), variables, arrays))

    def vjp(self, fn, *primals):
        variables = self._variables(primals)
        out = fn(*variables)

        def pullback(cotangent):
            seeds = list(map(self.math.as_tensor, as_list(cotangent)))
            found = self.module.gradient.pullback(as_list(out), variables, seeds)
            return tuple(self._values(found, variables, primals))

        return shaped_like(out, self._values(as_list(out), variables, primals)), pullback

    def jvp(self, fn, primals, tangents):
        variables = self._variables(primals)
        parts = as_list(out := fn(*variables))
        slopes = self.module.gradient.pushforward(parts, variables, list(tangents))
        found = self._values(parts + slopes, variables, primals)
        return shaped_like(out, found[: len(parts)]), shaped_like(out, found[len(parts) :])


class CuPy(Driver):
    name = module_name = "cupy"
    array_type = "ndarray"
    dtypes = (*STANDARD, "bfloat16")

    def _load(self, values):
        return self.module.asarray(values)

    def _host(self, array):
        return array.get()

    def pointer(self, array):
        return array.data.ptr
