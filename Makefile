PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --prefer-binary --constraint constraints.txt $(PIP_FLAGS)
OLDEST_TRITON := 3.6.0

.PHONY: serve check quick-core quick-rest lint gpu-check install
.PHONY: test test-ray test-rest test-gpu test-compilation test-model

# Settings go in ARGS: make serve ARGS="model=EleutherAI/pythia-160m port=8080"
serve: install
	$(BIN)/serve run serve_app:app $(ARGS)

# The tests start hundreds of processes, which should not each compile the same modules.
unexport PYTHONDONTWRITEBYTECODE
IN_PARALLEL := --keep-going --output-sync --no-print-directory --jobs
ONE_THREAD := OMP_NUM_THREADS=1

# The quick tests, in two halves for two cores, with the lint beside them.
QUICK := $(ONE_THREAD) $(BIN)/pytest -q -m 'not ray and not gpu and not slow' -p no:cacheprovider
CORE := tests/engine tests/model tests/checkpoints

check: .venv/dev-installed
	$(MAKE) $(IN_PARALLEL) 3 quick-core quick-rest lint

quick-core: .venv/dev-installed
	$(QUICK) $(CORE)

quick-rest: .venv/dev-installed
	$(QUICK) $(addprefix --ignore=,$(CORE))

# Three jobs keep two cores busy, since Ray's tests often wait. The first two jobs talk to servers,
# with timeouts. The others only compute, so they run at a lower priority, the longest first.
# With ARGS, one pytest runs: make test ARGS=tests/engine
test: .venv/dev-installed
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(MAKE) $(IN_PARALLEL) 3 test-ray test-rest test-model test-gpu test-compilation
endif

REPORT := --durations 15 -p no:cacheprovider
PLAIN := $(BIN)/pytest $(REPORT) -m 'not ray and not gpu'
YIELDING := $(ONE_THREAD) nice -n 4
COMPILATION := tests/model/gpu/test_compilation.py

test-ray: .venv/dev-installed
	$(ONE_THREAD) $(BIN)/pytest $(REPORT) -m ray

test-rest: .venv/dev-installed
	$(ONE_THREAD) $(PLAIN) --ignore=tests/model

test-model: .venv/dev-installed
	$(YIELDING) $(PLAIN) --timeout 1800 --ignore=$(COMPILATION) tests/model

test-compilation: .venv/dev-installed
	$(YIELDING) $(PLAIN) $(COMPILATION)

# The simulated GPU patches torch for its whole process, so these tests need their own.
test-gpu: .venv/dev-installed
	$(YIELDING) $(BIN)/coverage run -m pytest $(REPORT) --simulated-card -m gpu --timeout 1800 \
		tests/model/gpu tests/model/parallel
	$(BIN)/coverage report

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs nothing, so that it runs on a host with no network.
gpu-check:
	$(if $(wildcard $(BIN)/pytest),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

install: .venv/installed

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# TORCH_INDEX is where PyTorch publishes another build: see docs/guides/install.md.
.venv/installed .venv/dev-installed: pyproject.toml constraints.txt | $(BIN)/pip
ifdef TORCH_INDEX
	$(INSTALL) --index-url $(TORCH_INDEX) torch
endif
	$(INSTALL) --editable '.$(EXTRAS)'
	touch .venv/installed $@

.venv/dev-installed: EXTRAS := [dev]
ifeq ($(shell uname),Linux)
.venv/dev-installed: | .venv/oldest-triton/triton-$(OLDEST_TRITON).dist-info
endif

.venv/oldest-triton/triton-%.dist-info: | $(BIN)/pip
	$(BIN)/pip install --upgrade --no-deps --no-compile --target $(@D) triton==$*
