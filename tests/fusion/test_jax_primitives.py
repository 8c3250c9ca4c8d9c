"""A seeded part of the samples of JAX's primitives. `make test-operators` runs them all."""

import random

from support import run_function

COUNT = 8


def count_fused():
    # Importing the samples changes JAX's global settings.
    from primitive_samples import GROUPS, sweep

    choices = random.Random(0)
    counts, _ = sweep(
        choices.choice(GROUPS[name]) for name in choices.sample(sorted(GROUPS), COUNT)
    )
    assert not counts["wrong"], counts
    print(counts["fused"])


def test_most_fuse_and_none_is_wrong():
    assert int(run_function(count_fused, timeout=280).split()[-1]) >= COUNT * 2 // 3
