#!/bin/sh
# Runs the GPU tests, and the conformance suite on the GPU, against the installed crossgrad.
# Arguments go to pytest. Each worker takes about 2 GB of the GPU.
set -eu
cd "$(dirname "$0")/../.."
export CROSSGRAD_TEST_DEVICE=cuda
exec "${PYTHON:-python3}" -m pytest tests/gpu tests/conformance tests/fusion \
    --ignore-glob '*_tf*' --ignore tests/fusion/test_fused_saved_models.py \
    tests/adapters/drjit/test_drjit_as_source.py::test_results_keep_the_backend_of_the_arguments \
    --ignore tests/conformance/test_support_page.py --numprocesses 4 --dist worksteal "$@"
