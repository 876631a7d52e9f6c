PYTHON ?= python3
BIN := .venv/bin
# The release of PyTorch that the tests were last run with. `make TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0

.PHONY: install demo test lint

install: .venv/installed

.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python trainers/vmrnet.py

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
