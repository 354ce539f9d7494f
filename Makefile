PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
BENCHMARK_PEERS ?= build/peers

.PHONY: demo test lint benchmark peers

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

peers: .venv/development
	$(INSTALL) --no-deps --upgrade --target $(BENCHMARK_PEERS)/python -r benchmarks/best/requirements.txt
	micromamba create --quiet --yes --prefix $(abspath $(BENCHMARK_PEERS))/onednn -c conda-forge 'onednn=3.13.4=omp*'

.venv/library: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/development: .venv/library requirements-dev.txt
	$(INSTALL) --requirement requirements-dev.txt
	touch $@
