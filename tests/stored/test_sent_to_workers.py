"""cloudpickle sends a decorated function wherever it would send a plain one."""

from support import run_script

NOTEBOOK = """
import copy, pickle, sys
import cloudpickle, jax, numpy as np, torch
import crossgrad as cg
import library

SCALE = 3.0

@cg.wrap("torch", "jax")
@jax.jit
def energy(x):
    "Its docstring."
    return SCALE * (x**2).sum()

def pull(args, out, seed):
    return (mirrored(seed),)

@cg.wrap("torch", "numpy", vjp=pull)
def mirrored(x):
    return x[::-1]

@cg.wrap("torch", "jax")
@jax.jit
def refers_to_itself(x):
    return x * len(refers_to_itself.__name__)

class Model:
    @cg.wrap("torch", "jax")
    def run(self, x):
        return SCALE * x

for function in energy, mirrored, Model.run:
    assert pickle.loads(pickle.dumps(function)) is function is copy.deepcopy(function)
    assert b"crossgrad" not in pickle.dumps(function)
assert cloudpickle.loads(cloudpickle.dumps(library.double)) is library.double

cloudpickle.register_pickle_by_value(library)
sent = cloudpickle.dumps((mirrored, refers_to_itself, Model(), library.double))
with open(sys.argv[1], "wb") as file:
    file.write(cloudpickle.dumps(lambda: energy) + sent)
"""

LIBRARY = """
import crossgrad as cg

@cg.wrap("torch", "numpy")
def double(x):
    return 2 * x
"""

WORKER = """
import pickle, sys
import torch

with open(sys.argv[1], "rb") as file:
    energy, (mirrored, refers_to_itself, model, double) = pickle.load(file)(), pickle.load(file)
x = torch.tensor([1.0, 2.0], requires_grad=True)
energy(x).backward()
assert x.grad.tolist() == [6, 12]
assert (energy.__name__, energy.__doc__) == ("energy", "Its docstring.")
x = x.detach()
found = [f(x).tolist() for f in (mirrored, refers_to_itself, model.run, double)]
assert found == [[2, 1], [16, 32], [3, 6], [2, 4]], found
"""


def test_a_worker_without_the_notebook(tmp_path):
    (tmp_path / "library.py").write_text(LIBRARY)
    run_script(NOTEBOOK, tmp_path / "sent", folder=tmp_path)
    run_script(WORKER, tmp_path / "sent")
