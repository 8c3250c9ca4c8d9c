# Each target does its own set-up, and needs only Rust and Python.
#   ARGS=...     goes to pytest, the benchmarks, the soak run or the demo.
#                ARGS=@tests/slices/quick.txt, for one, runs the tests that the file lists.
#   PYTHON=...   runs on an interpreter that already has crossgrad and the frameworks.

VENV := .venv
VERSIONS := 3.12 3.13 3.11
CONSTRAINTS := constraints.txt
GROUP := full
CROSSGRAD := extension
RESOLVE = --constraint $(CONSTRAINTS)

ifneq ($(origin PYTHON),command line)
PYTHON := $(VENV)/bin/python
needs = $(foreach group,$(1),$(VENV)/.installed-$(group)) $(2)
endif

BIN := $(abspath $(VENV))/bin
CARGO := PYO3_PYTHON=$(BIN)/python cargo
DEVELOP := VIRTUAL_ENV=$(abspath $(VENV)) $(BIN)/maturin develop --locked --release
# Extensions that are compiled at first use look for ninja on the path.
RUN := llvm=$$(scripts/find-llvm) && DRJIT_LIBLLVM_PATH=$$llvm PATH="$(BIN):$$PATH" $(PYTHON)
# A test that ends its worker would be run again by the next one.
PYTEST = $(RUN) -m pytest --numprocesses 2 --dist loadfile --max-worker-restart 0 --durations 15
# Tests start many processes, which import slowly unless Python caches their bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-rust test-python test-gpu test-oldest test-newest test-public \
	test-install test-operators test-valgrind test-zoo lint docs bench bench-against profile \
	soak wheel guided extension compile link install-oldest constraints versions
.NOTPARALLEL:

demo: $(call needs,demo,extension)
	$(PYTHON) docs/examples/digits.py $(ARGS)

test: test-rust test-python

test-quick: $(call needs,$(GROUP),extension)
	$(PYTEST) @tests/slices/quick.txt $(ARGS)

test-rust: | $(VENV)/pyvenv.cfg
	$(CARGO) test --locked --workspace

test-python: $(call needs,$(GROUP),$(CROSSGRAD))
	$(PYTEST) $(ARGS)

test-gpu: $(call needs,full gpu,extension)
	PYTHON=$(PYTHON) tests/gpu/run.sh $(ARGS)

OLDEST := VENV=.venv-oldest VERSIONS=3.11 CONSTRAINTS=constraints-oldest.txt GROUP=oldest

test-oldest: $(call needs,,compile)
	$(MAKE) test-python $(OLDEST) CROSSGRAD=link

install-oldest:
	$(MAKE) versions $(OLDEST)

# Only these may be pre-releases: one of NumPy's can keep a framework from importing at all.
PRERELEASED := torch jax jaxlib tensorflow keras drjit warp-lang

# Nothing is pinned, so each run resolves again, and names what it found.
test-newest: $(call needs,,compile)
	rm -f .venv-newest/.installed-*
	$(MAKE) versions test-python VENV=.venv-newest VERSIONS="3.13 3.12" CONSTRAINTS= GROUP=test \
		CROSSGRAD=link RESOLVE="--upgrade $(foreach package,$(PRERELEASED),'$(package)>=0.dev0')"

versions: $(call needs,$(GROUP))
	$(PYTHON) --version
	$(PYTHON) -m pip list 2>/dev/null | grep -E '^(torch|jax|jaxlib|tensorflow|keras|drjit|warp.lang|numpy) '

test-public: $(call needs,$(GROUP),extension)
	export CROSSGRAD_PUBLIC_ONLY=1; $(PYTEST) $(ARGS)

# Builds take longer than the limit that ends a hung test.
test-install: $(call needs,full)
	$(PYTHON) -m pytest -o faulthandler_timeout=0 tests/install $(ARGS)

test-zoo: export CROSSGRAD_TEST_ZOO = all
test-zoo: $(call needs,$(GROUP) zoo,extension)
	$(RUN) -m pytest --numprocesses 2 tests/zoo $(ARGS)

test-operators: export CROSSGRAD_TEST_OPERATORS = all
test-operators: $(call needs,libraries,extension)
	PYTHONPATH=tests $(PYTHON) tests/fusion/operator_samples.py
	PYTHONPATH=tests $(PYTHON) tests/fusion/primitive_samples.py
	$(PYTEST) tests/fusion tests/adapters/torch/test_torch_compile_edits.py \
		tests/conformance/test_edits_and_trials.py $(ARGS)
	$(PYTEST) tests/conformance -m fused
	$(MAKE) test-python $(OLDEST) GROUP=force-field CROSSGRAD=link \
		ARGS=tests/fusion/test_fused_force_field.py

test-valgrind:
	scripts/valgrind $(ARGS)

lint: $(VENV)/.installed-full extension
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest crossgrad._core
	$(BIN)/lint-imports --no-cache

docs: $(call needs,docs)
	PATH="$(BIN):$$PATH" $(PYTHON) -m mkdocs build --strict $(ARGS)

bench: $(call needs,full zoo,guided)
	$(RUN) tests/benchmarks/run.py $(ARGS)

bench-against: $(call needs,full,guided)
	$(RUN) tests/benchmarks/compare.py $(ARGS)

profile: $(call needs,full profile,extension)
	$(RUN) tests/benchmarks/sample.py $(ARGS)

soak: $(call needs,full,extension)
	$(RUN) tests/soak/run.py $(ARGS)

# A profile of small steps lets the compiler lay the runtime out for the processor's caches.
PROFILE := $(CURDIR)/build/guided.profdata
GUIDED := RUSTFLAGS="$$RUSTFLAGS -Cprofile-use=$(PROFILE)"

$(PROFILE): $(VENV)/.installed-full Cargo.lock $(shell find crates -name '*.rs')
	llvm=$$(scripts/find-llvm) && DRJIT_LIBLLVM_PATH=$$llvm scripts/train-compiler $@ $(BIN)/python

wheel: $(VENV)/.installed-build $(PROFILE)
	$(GUIDED) $(BIN)/maturin build --locked --release --interpreter $(BIN)/python --out dist
	$(BIN)/maturin sdist --out dist

# The extension as the wheel has it.
guided: $(VENV)/.installed-build $(PROFILE)
	$(GUIDED) $(DEVELOP)

extension: $(VENV)/.installed-build
	$(DEVELOP)

# Installs nothing, so it may run beside an installation.
compile: $(VENV)/.installed-build
	$(DEVELOP) --skip-install

# The extension is abi3, so another environment can import what `compile` left in python/.
link: | $(VENV)/pyvenv.cfg
	site=$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("purelib"))') && \
		echo "$(CURDIR)/python" > "$$site/crossgrad.pth"

# Keeps the current pins where it can. ARGS=--upgrade moves them.
constraints: $(VENV)/.installed-build
	$(COMPILE) --universal --group full --group gpu --group libraries --group profile \
		--group zoo --output-file constraints.txt
	$(COMPILE) --group force-field --output-file constraints-oldest.txt

COMPILE = $(BIN)/uv pip compile --quiet --system-certs --python-version 3.11 --no-annotate \
	--custom-compile-command "make constraints" $(ARGS)

$(VENV)/pyvenv.cfg:
	python=$$(scripts/find-python $(VERSIONS)) && "$$python" -m venv $(VENV)

$(VENV)/.installed-%: pyproject.toml $(CONSTRAINTS) | $(VENV)/pyvenv.cfg
	scripts/install-packages $(VENV) $* $(RESOLVE)
	touch $@
