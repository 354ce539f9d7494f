PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile

.PHONY: demo test lint benchmark

demo: .venv/library
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal -q

lint: .venv/development
	$(BIN)/python -m codegen --check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/mypy

benchmark: .venv/development
	$(BIN)/python -m benchmarks

.venv/library: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/development: .venv/library requirements-dev.txt
	$(INSTALL) --requirement requirements-dev.txt
	touch $@
