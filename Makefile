PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt

.PHONY: serve test test-ray test-rest lint install

# Settings go in ARGS: make serve ARGS="model=EleutherAI/pythia-160m port=8080"
serve: install
	$(BIN)/serve run serve_app:app $(ARGS)

# Tests of Ray mostly wait for processes, so the others run beside them. ARGS go to one pytest.
test: .venv/dev-installed
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(MAKE) --jobs 2 --keep-going --output-sync --no-print-directory test-ray test-rest
endif

test-ray: .venv/dev-installed
	$(BIN)/pytest -m ray

# As nice as Ray's workers, which would otherwise be starved.
test-rest: .venv/dev-installed
	OMP_NUM_THREADS=1 nice -n 15 $(BIN)/pytest -m 'not ray' -p no:cacheprovider

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

.venv/dev-installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/installed
