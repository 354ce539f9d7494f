PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
# Each core has a test process, so BLAS's own threads would only spin.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal
BENCHMARK_PEERS ?= build/peers
PLATFORMS ?= build/platforms

.PHONY: demo check test test-platforms lint benchmark peers

demo: .venv/library
	$(BIN)/python examples/demo.py

check: lint
	$(PYTEST) @tests/quick.txt

test: lint
	$(PYTEST)

test-platforms: .venv/development
	tests/platforms/install.sh $(PLATFORMS) $(BIN)/python
	$(BIN)/python -m tests.platforms $(PLATFORMS) $(if $(SHORT),--short) $(MACHINES)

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
	micromamba create --quiet --yes --prefix $(abspath $(BENCHMARK_PEERS))/llama -c conda-forge 'llama.cpp=9222=cpu*'

.venv/library: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/development: .venv/library requirements-dev.txt
	$(INSTALL) --requirement requirements-dev.txt
	touch $@
