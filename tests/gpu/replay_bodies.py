"""One body for each framework that can be replayed: `tanh(x @ w) * scale + x`."""

import cupy
import torch

import crossgrad as cg


def in_torch(x, w, scale=0.5):
    return torch.tanh(x @ w) * scale + x


def in_cupy(x, w, scale=0.5):
    # CuPy calls cuBLAS in no capture.
    return cupy.tanh((x[:, :, None] * w).sum(1)) * scale + x


def cupy_rule(args, out, seed):
    x, w, scale = args
    inner = seed * scale * (1 - ((out - x) / scale) ** 2)
    return (inner[:, None] * w).sum(2) + seed, (x[:, :, None] * inner[:, None]).sum(0), None


def in_warp(x, w, scale=0.5):
    import warp as wp
    from warp_kernels import product, squash

    inner, out = wp.zeros_like(x), wp.empty_like(x)
    wp.launch(product, (*x.shape, w.shape[0]), [x, w], [inner])
    wp.launch(squash, x.shape, [x, inner, scale], [out])
    return out


BODIES = {"torch": in_torch, "cupy": in_cupy, "warp": in_warp}


def wrapped(source, target, route="replay"):
    rules = {"vjp": cupy_rule} if target == "cupy" else {}
    return cg.wrap(str(source), target, route=route, **rules)(BODIES[target])
