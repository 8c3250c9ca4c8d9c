"""Runs the steps from which a profile-guided build learns. `scripts/train-compiler` calls it."""

import importlib

from rows.leaves import with_leaves
from rows.steps import COMPILED
from workloads import Direction, small

NAMES = ("torch", "jax", "drjit")
STEPS = 2000


def main():
    importlib.import_module("drjit")
    pairs = [(source, target) for source in NAMES for target in NAMES if source != target]
    pairs += [pair for pair in COMPILED if pair[0] == "jax.jit" and pair[1] in NAMES]
    for pair in pairs:
        direction = Direction(*pair, small, "cpu")
        fn, work = direction.wrapped(), direction.work
        steps = {direction.reverse_step(fn).run: STEPS // (10 if pair[0] == "jax" else 1)}
        if pair[0] in NAMES:
            steps[direction.source.plain_step(fn, work.inputs).run] = STEPS // 4
            steps[direction.source.forward_step(fn, *work.inputs, work.cotangent).run] = STEPS // 20
        if pair == ("torch", "jax"):
            many = Direction(*pair, with_leaves(10), "cpu")
            steps[many.reverse_step(many.wrapped()).run] = STEPS // 10
        for run, count in steps.items():
            for _ in range(count):
                run()


if __name__ == "__main__":
    main()
