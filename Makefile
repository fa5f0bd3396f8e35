PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --prefer-binary --constraint constraints.txt
OLDEST_TRITON := 3.6.0

.PHONY: serve check quick-core quick-rest test test-ray test-rest test-gpu lint gpu-check install

# Settings go in ARGS: make serve ARGS="model=EleutherAI/pythia-160m port=8080"
serve: install
	$(BIN)/serve run serve_app:app $(ARGS)

# The quick tests, in two halves for two cores.
QUICK := OMP_NUM_THREADS=1 $(BIN)/pytest -q -m 'not ray and not gpu and not slow' -p no:cacheprovider
CORE := tests/engine tests/model tests/checkpoints

check: .venv/dev-installed
	$(MAKE) --jobs 2 --keep-going --output-sync --no-print-directory quick-core quick-rest lint

quick-core: .venv/dev-installed
	$(QUICK) $(CORE)

quick-rest: .venv/dev-installed
	$(QUICK) $(addprefix --ignore=,$(CORE))

# Tests of Ray mostly wait for processes, so the others run beside them. ARGS go to one pytest.
test: .venv/dev-installed
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(MAKE) --jobs 2 --keep-going --output-sync --no-print-directory test-ray test-rest test-gpu
endif

test-ray: .venv/dev-installed
	$(BIN)/pytest -m ray

test-rest: .venv/dev-installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -m 'not ray and not gpu' -p no:cacheprovider

# The simulated card changes torch for its whole process, so these tests have one of their own.
test-gpu: .venv/dev-installed
	OMP_NUM_THREADS=1 $(BIN)/coverage run -m pytest --simulated-card -m gpu --timeout 1800 \
		-p no:cacheprovider tests/model/gpu tests/model/parallel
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
.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
ifdef TORCH_INDEX
	$(INSTALL) --index-url $(TORCH_INDEX) torch
endif
	$(INSTALL) --editable .
	touch $@

.venv/dev-installed: .venv/installed
	$(INSTALL) --editable '.[dev]'
ifeq ($(shell uname),Linux)
	$(BIN)/pip install --upgrade --no-deps --target .venv/oldest-triton triton==$(OLDEST_TRITON)
endif
	touch $@
