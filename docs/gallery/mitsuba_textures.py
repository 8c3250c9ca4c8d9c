"""Trains a torch network to paint a wall in four styles, from a Mitsuba render of each.

Mitsuba needs a recent LLVM: name its library in DRJIT_LIBLLVM_PATH.
"""

import pathlib

import matplotlib.pyplot as plt
import mitsuba as mi
import torch
from tqdm import trange

import crossgrad as cg

mi.set_variant("llvm_ad_rgb")

TEXELS, PIXELS, WALL = 32, 64, "back.bsdf.reflectance.data"
Y, X = torch.meshgrid([torch.linspace(-1, 1, TEXELS)] * 2, indexing="ij")
PHASES = torch.stack([7 * X.hypot(Y), 6 * X, 4 * (X + Y), 9 * X * Y])
STYLES = 0.5 + 0.4 * torch.cos(PHASES[..., None] + torch.tensor([0.0, 2.0, 4.0]))

room = mi.cornell_box()
del room["small-box"], room["large-box"]
room["sensor"]["film"].update(width=PIXELS, height=PIXELS)
room["integrator"] = {"type": "prb", "max_depth": 3, "hide_emitters": True}
bitmap = {"type": "bitmap", "data": mi.TensorXf(STYLES[0].numpy()), "raw": True}
room["back"]["bsdf"] = {"type": "diffuse", "reflectance": bitmap}
scene = mi.load_dict(room)
params = mi.traverse(scene)


@torch.vmap
@cg.wrap(source="torch", target="drjit")
def render(texture, *, seed, spp=8):
    params[WALL] = texture
    params.update()
    return mi.render(scene, params, spp=spp, seed=seed)


class Painter(torch.nn.Module):
    """Gives the texture of each style, from Fourier features of a texel's place."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.features = torch.sin(torch.stack([X, Y], -1) @ (4 * torch.randn(2, 64)) + 1)
        self.hidden, self.out = torch.nn.Linear(64, 64), torch.nn.Linear(64, 3 * len(STYLES))

    def forward(self):
        colours = self.out(self.hidden(self.features).tanh()).sigmoid()
        return torch.stack(colours.split(3, -1))


def loss_of(painter, goals, seed):
    return (render(painter(), seed=seed) - goals).square().mean()


def main(steps=60, folder=pathlib.Path("build/gallery")):
    painter, goals, errors = Painter(), render(STYLES, seed=steps, spp=128), []
    optimizer = torch.optim.Adam(painter.parameters(), 0.01)
    for step in trange(steps, desc="torch → Mitsuba"):
        errors.append((painter() - STYLES).abs().mean().item())
        optimizer.zero_grad()
        loss_of(painter, goals, step).backward()
        optimizer.step()

    learned = render(painter().detach(), seed=steps, spp=128)
    sheet = torch.cat([torch.cat(list(images), 1) for images in (goals, learned)])
    figure, (left, right) = plt.subplots(
        1, 2, figsize=(8, 2.6), width_ratios=[3, 2], layout="constrained"
    )
    left.imshow((2 * sheet).clip(0, 1) ** (1 / 2.2), interpolation="nearest")
    left.set(title="The goals, above the learned textures' renders", xticks=[], yticks=[])
    right.plot(errors)
    right.set(xlabel="step", ylabel="mean error of a texel")
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / "mitsuba_textures.png", dpi=90)
    return errors


if __name__ == "__main__":
    main()
