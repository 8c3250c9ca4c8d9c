"""A registered adapter can state every profile that a built-in one has."""

import pytest

import crossgrad as cg
from support.drivers import FLOAT8, STANDARD

TF = (*STANDARD, "bfloat16", *FLOAT8)
TORCH = (*TF, "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu")
ALL = (*TORCH, "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz")
DRJIT = [name for name in STANDARD if not name.endswith("int16") and "complex" not in name]
XLA = {"alignment": 64, "mutable": False, "takes_numpy": True, "cuda": True}

PROFILES = {
    "torch": cg.Profile(TORCH, layouts="forward", cuda=True),
    "jax": cg.Profile(ALL, **XLA, streams="hidden"),
    "tf": cg.Profile(TF, **XLA, streams="private", caches_scalars=True, keeps_int32_on_host=True),
    "drjit": cg.Profile(DRJIT, mutable=False, cuda=True, loads_packets=True, pads=True),
    "numpy": cg.Profile(ALL, layouts="any", read_only_views=True),
    "cupy": cg.Profile((*STANDARD, "bfloat16"), layouts="forward", cuda=True, host=False),
}


@pytest.mark.parametrize("name", PROFILES)
def test_the_public_options_give_a_built_in_profile(name):
    equal = [other for other, profile in PROFILES.items() if profile == cg.Profile.builtin(name)]
    assert equal == [name]
