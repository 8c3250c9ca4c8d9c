"""A seeded part of torch's operator samples. `make test-operators` runs them all."""

import random

from support import run_function

COUNT = 12


def count_fused():
    # Importing the samples changes torch's global settings.
    from operator_samples import ENTRIES, refusal_of

    names = random.Random(0).sample(sorted(ENTRIES), COUNT)
    print(sum(refusal_of(name) is None for name in names))


def test_most_fuse_and_none_is_wrong():
    assert int(run_function(count_fused, timeout=280)) >= COUNT * 2 // 3
