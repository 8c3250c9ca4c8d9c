"""Bridges that check nothing, and so bound what any bridge written on these frameworks can reach.

Each takes a body with one result, and the device. It knows only dense float32 arrays that are all
tracked, and one backward pass. It is Python, on the frameworks' private entry points.
"""


def _torch_function(forward, backward):
    import torch

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function = type("Bare", (torch.autograd.Function,), members)
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


def _drjit_function(forward, backward):
    import drjit as dr

    class Bare(dr.CustomOp):
        def eval(self, x):
            out, self.kept = forward(x)
            return out

        def backward(self):
            self.set_grad_in("x", backward(self.kept, self.grad_out()))

    return lambda x: dr.custom(Bare, x)


def _jax_passes(body):
    """Two programs. The first returns only those residuals that are not its arguments."""
    import jax

    # Without this, a hop to XLA's worker thread would cost more than all of crossgrad's checks.
    from crossgrad._adapters.jax.target.inline import inline

    found = {}

    @jax.jit
    def forward(*inputs):
        out, pullback = jax.vjp(body, *inputs)
        residuals, found["tree"] = jax.tree.flatten(pullback)
        given = set(map(id, inputs))
        made = list({id(r): r for r in residuals if id(r) not in given}.values())
        places = {id(array): n for n, array in enumerate([*inputs, *made])}
        found["places"] = [places[id(residual)] for residual in residuals]
        found["used"] = sorted({n for n in found["places"] if n < len(inputs)})
        found["kept"] = [*found["used"], *range(len(inputs), len(inputs) + len(made))]
        return inline([out, *made])

    @jax.jit
    def backward(seed, *kept):
        known = dict(zip(found["kept"], kept, strict=True))
        return inline(found["tree"].unflatten([known[n] for n in found["places"]])(seed))

    def run(inputs):
        out, *made = forward(*inputs)
        return out, [inputs[n] for n in found["used"]] + made

    return run, backward


def _jax_crossings():
    import jax
    from jaxlib import _jax

    load, device = _jax.dlpack_managed_tensor_to_buffer, jax.devices()[0]
    export = _jax.buffer_to_dlpack_managed_tensor
    if device.platform == "cpu":
        return lambda capsule: load(capsule, device, None), export

    import torch

    # JAX imports only on a stream of its own, which must wait for torch's.
    stream = device.get_stream_for_external_ready_events()
    ours, theirs = torch.cuda.current_stream(), torch.cuda.ExternalStream(stream)
    event = torch.cuda.Event()

    def load_after_torch(capsule):
        event.record(ours)
        event.wait(theirs)
        return load(capsule, device, stream)

    # torch's default stream, by DLPack's number for it.
    return load_after_torch, lambda array: export(array, 1)


def torch_to_jax(body, _):
    import torch

    (run, pull), (load, export) = _jax_passes(body), _jax_crossings()
    to_capsule, from_capsule = torch._C._to_dlpack, torch._C._from_dlpack

    def forward(ctx, *inputs):
        out, ctx.kept = run([load(to_capsule(x)) for x in inputs])
        return from_capsule(export(out))

    def backward(ctx, seed):
        return tuple([from_capsule(export(x)) for x in pull(load(to_capsule(seed)), *ctx.kept)])

    return _torch_function(forward, backward)


def drjit_to_jax(body, _):
    from drjit.llvm.ad import TensorXf

    (run, pull), (load, export) = _jax_passes(body), _jax_crossings()

    def forward(x):
        out, kept = run([load(x.__dlpack__())])
        return TensorXf(export(out)), kept

    def backward(kept, seed):
        return TensorXf(export(pull(load(seed.__dlpack__()), *kept)[0]))

    return _drjit_function(forward, backward)


def torch_to_drjit(body, device):
    import drjit as dr
    import torch

    tensor = (dr.llvm if device == "cpu" else dr.cuda).ad.TensorXf
    to_capsule, from_capsule = torch._C._to_dlpack, torch._C._from_dlpack

    def forward(ctx, x):
        ctx.x = x = tensor(to_capsule(x))
        dr.enable_grad(x)
        ctx.out = out = body(x)
        return from_capsule(out.__dlpack__())

    def backward(ctx, seed):
        dr.set_grad(ctx.out, tensor(to_capsule(seed)))
        return from_capsule(dr.backward_to(ctx.x).__dlpack__())

    return _torch_function(forward, backward)


def drjit_to_torch(body, _):
    import torch
    from drjit.llvm.ad import TensorXf

    to_capsule, from_capsule = torch._C._to_dlpack, torch._C._from_dlpack
    engine = torch.autograd.Variable._execution_engine.run_backward

    def forward(x):
        x = from_capsule(x.__dlpack__()).requires_grad_()
        out = body(x)
        return TensorXf(to_capsule(out)), (x, out)

    def backward(kept, seed):
        seeds = (from_capsule(seed.__dlpack__()),)
        (gradient,) = engine(kept[1:], seeds, False, False, kept[:1], True, False)
        return TensorXf(to_capsule(gradient))

    return _drjit_function(forward, backward)


def jit_to_torch(body, _):
    import jax
    import torch
    from jax.experimental.buffer_callback import buffer_callback

    from_capsule, kept = torch._C._from_dlpack, []
    engine = torch.autograd.Variable._execution_engine.run_backward

    def run(_, out, x):
        x = from_capsule(x.__dlpack__()).requires_grad_()
        kept[:] = x, body(x)
        from_capsule(out.__dlpack__()).copy_(kept[1].detach())

    def pull(_, out, seed, *__):
        seeds = (from_capsule(seed.__dlpack__()),)
        (gradient,) = engine((kept[1],), seeds, False, False, (kept[0],), True, False)
        from_capsule(out.__dlpack__()).copy_(gradient)

    def call(callback, *arrays):
        return buffer_callback(callback, jax.ShapeDtypeStruct(arrays[0].shape, "f"))(*arrays)

    bridge = jax.custom_vjp(lambda x: call(run, x))
    # The residuals keep the argument's memory alive, and put the passes in order.
    bridge.defvjp(
        lambda x: (out := call(run, x), (x, out)), lambda held, seed: (call(pull, seed, *held),)
    )
    return bridge


BRIDGES = {
    ("torch", "jax"): torch_to_jax,
    ("drjit", "jax"): drjit_to_jax,
    ("torch", "drjit"): torch_to_drjit,
    ("drjit", "torch"): drjit_to_torch,
    ("jax.jit", "torch"): jit_to_torch,
}
