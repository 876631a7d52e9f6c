PYTHON ?= python3
BIN := .venv/bin
PINS := cluster/nodes/constraints.txt
# `make TORCH=torch` takes the newest PyTorch, and pins nothing else either.
PIP := $(BIN)/pip install --quiet $(if $(TORCH),,--constraint $(PINS))
IMAGE ?= crossreel

.PHONY: install demo test test-cluster test-local lint image gpu-report

install: .venv/installed

.venv/installed: pyproject.toml setup.py $(PINS)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit(sys.argv[1])' \
		"crossreel needs Python 3.11 or later. Name one: make PYTHON=python3.12"
	$(PYTHON) -m venv .venv
	$(PIP) "$(or $(TORCH),$(shell grep ^torch== $(PINS)))"
	$(PIP) --editable ".[dev]"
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

image:
	docker build --file cluster/nodes/Dockerfile --build-arg EFA=$(EFA) --tag $(IMAGE) .

# It installs nothing, so that it also runs where only PyTorch is at hand.
gpu-report:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_report $(REPORT)
