"""A `torch.nn.Module` in functional form."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from ...._core import Spec
from ...._keras import is_layer
from ...._protocol import Array, Weights
from ...._protocol.models import Entry
from ...._runtime import footprint
from ...._runtime.forms import Composite, has_parameter
from ...._runtime.members import follow
from .. import private
from ..source import transforms
from .replica import Substitution

# The GPU's kernel for many copies lacks some of the other types.
_COPIED_TOGETHER = (torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64)


class TorchForm(Composite):
    part_types = (torch.nn.Module,)

    def __init__(self, module: Any) -> None:
        self.module, self.name, self.training = module, type(module).__name__, module.training
        self.roles = {
            name: "trained" if weight.requires_grad else "frozen"
            for name, weight in module.named_parameters()
        }
        for name, _ in module.named_buffers():
            self.roles[name] = "state"
        for name, weight in self.read().items():
            if torch.nn.parameter.is_lazy(weight):
                raise ValueError(
                    f'{self.name}: "{name}" has no shape yet. Call the model once before '
                    "wrap_module."
                )
        for name, part in module.named_modules():
            if is_layer(part):
                raise TypeError(
                    f'{self.name}: "{name}" is a Keras layer, which would compute with its '
                    "original weights. Make the whole model a keras.Model."
                )
        self.dtypes = {name: buffer.dtype for name, buffer in module.named_buffers()}
        self.checked: set[Hashable] = set()
        self.takes_training = has_parameter(module.forward, "training")
        self.substitution = Substitution(module, self.read())

    def read(self) -> Weights:
        found = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
        return {name: found[name] for name in self.roles}

    def _share_frozen(self) -> None:
        self.roles = {name: role for name, role in self.roles.items() if role != "frozen"}
        self.substitution = Substitution(self.module, self.read())

    def stand_in(self, name: str, spec: Spec, device: int | None) -> Array | None:
        weight = self.substitution.own(name).detach()
        if weight.shape != spec.shape or weight.is_meta:
            return None
        return weight.to("cpu" if device is None else f"cuda:{device}", getattr(torch, spec.dtype))

    def mode(self, training: bool | None) -> Hashable:
        return training, self.substitution.flags(training)

    def enter(
        self, entry: Entry, weights: Weights, mode: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, Weights]:
        training, flags = mode
        takes_training = self.takes_training
        if entry.path:
            found = follow(self.module, entry.path)
            takes_training = has_parameter(getattr(found, "forward", found), "training")
        if takes_training and training is not None:
            kwargs = {**kwargs, "training": training}
        # Modules write to their buffers, and BatchNorm's kernel does so without saying.
        buffers = _writable(weights, self.dtypes)
        # An RNN, which runs in place, repacks its weights on a GPU without changing them.
        watched = () if self.substitution.in_place else weights.keys() - buffers.keys()
        versions = {n: weights[n]._version for n in watched if not weights[n].is_inference()}
        # A layer that initialises itself from its first batch writes through `.data`, uncounted.
        is_new = (mode, entry) not in self.checked and not _is_capturing(weights)
        sums = {n: _checksum(weights[n]) for n in weights.keys() - buffers.keys() if is_new}

        def check() -> None:
            written = [name for name, seen in versions.items() if weights[name]._version != seen]
            for name in written + [n for n, seen in sums.items() if _checksum(weights[n]) != seen]:
                raise ValueError(
                    f'{self.name}: the call wrote to the parameter "{name}", and that would be '
                    "lost. Keep what a call changes in a buffer, change the parameter between "
                    "steps, or call the model once before wrap_module if it initialises itself."
                )

        flags = self.substitution.as_switched(flags, training)
        out, buffers = self.substitution.call(
            entry.path, weights | buffers, flags, args, kwargs, check, is_new
        )
        if is_new and not footprint.is_taking_notes():
            self.checked.add((mode, entry))
        return out, {name: buffer.detach() for name, buffer in buffers.items()}

    def _draw_seed(self) -> int:
        return int(torch.randint(1 << 31, (), device="cpu"))

    def write_back(self, weights: Weights) -> object:
        with self.substitution.lock, torch.no_grad():
            for name, own in self.read().items():
                own.copy_(weights[name])
            self.substitution.notes.write_back()
        return self.module


def _is_capturing(weights: Weights) -> bool:
    return any(w.is_cuda for w in weights.values()) and torch.cuda.is_current_stream_capturing()


def _checksum(weight: Array) -> int | None:
    """Unlike a copy, this needs no memory."""
    values = torch.func.debug_unwrap(weight).detach()
    if type(values) is not torch.Tensor or values.layout is not torch.strided:
        return None
    octets = values.resolve_conj().reshape(-1).contiguous()[:, None].view(torch.uint8).reshape(-1)
    words = octets.view(torch.int32) if values.element_size() >= 4 else octets
    return int(words.sum(dtype=torch.int32))


def _writable(weights: Weights, dtypes: dict[str, Any]) -> Weights:
    """Copies of the buffers. An integer that the source has narrowed has its own type again."""
    is_transformed = transforms.are_active(weights.values()) or transforms.may_have_tangents()
    together = private.copy_each is not None and not is_transformed
    copies: Weights = {}
    groups: dict[Hashable, list[str]] = {}
    for name, own in dtypes.items():
        buffer = weights[name]
        dtype = buffer.dtype if buffer.is_floating_point() else own
        if together and buffer.dtype in _COPIED_TOGETHER and not buffer.requires_grad:
            copies[name] = torch.empty_like(buffer, dtype=dtype)
            groups.setdefault((buffer.dtype, dtype, buffer.get_device()), []).append(name)
        else:
            copies[name] = buffer.detach().to(dtype, copy=True)
    # A kernel for each would keep the GPU waiting for the model's first one.
    for names in groups.values():
        private.copy_each([copies[name] for name in names], [weights[name] for name in names])
    return copies
