PYTHON ?= python3
BIN := .venv/bin
# The release of PyTorch that the tests were last run with. `make TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0

.PHONY: install demo test test-cluster test-local lint

install: .venv/installed

.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python trainers/vmrnet.py

# The halves mostly use one core each, so they run side by side. Idle OpenMP threads must then
# sleep, not spin.
test: install
	OMP_WAIT_POLICY=PASSIVE $(MAKE) --jobs 2 --keep-going test-cluster test-local

test-cluster: install
	$(BIN)/pytest tests/cluster

test-local: install
	$(BIN)/pytest --ignore tests/cluster

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
