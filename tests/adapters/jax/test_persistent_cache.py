"""JAX's persistent cache finds a program with wrapped calls again, and calls this process's."""

from support import run_script

SCRIPT = """
    import sys, jax, numpy as np, crossgrad as cg

    def scaling(factor):
        rule = lambda args, out, seed: (factor * seed,)
        return cg.wrap("jax", "numpy", vjp=rule)(lambda x: factor * x)

    # The two functions have the same name and shapes.
    factors = float(sys.argv[1]), 3.0
    steps = [jax.jit(jax.value_and_grad(scaling(factor))) for factor in factors]
    for factor, step in [*zip(factors, steps)] * 2:
        assert step(np.float32(2)) == (2 * factor, factor)
"""


def test_a_second_process_adds_no_entry(tmp_path):
    env = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    run_script(SCRIPT, 5, env=env)
    entries = sorted(tmp_path.iterdir())
    run_script(SCRIPT, 7, env=env)
    assert sorted(tmp_path.iterdir()) == entries
