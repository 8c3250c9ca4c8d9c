import torch
import triton
import triton.language as tl


@triton.jit
def _power(x, factor, out, count, CUBES: tl.constexpr):  # noqa: N803
    at = tl.arange(0, 64)
    value, scale = tl.load(x + at, at < count), tl.load(factor + at, at < count)
    tl.store(out + at, value * value * scale * (1 if CUBES else 3), at < count)


def _launch(x, factor, cubes):
    out = torch.empty_like(x)
    _power[(1,)](x, factor.contiguous(), out, x.numel(), cubes)
    return out


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return _launch(x, x, True)

    @staticmethod
    def backward(ctx, seed):
        return _launch(*ctx.saved_tensors, seed, False)
