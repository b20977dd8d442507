# Every target sets up what it needs: .venv holds the core, .venv-all adds torch, TensorFlow, Ray and Dask.

PYTHON ?= python3
PYTEST_FLAGS ?= -n 2
BENCH ?= benchmarks
KILLS ?= 100000

CORE := .venv/bin
ALL := .venv-all/bin
PEERS := .venv-peers
C_SOURCES := setup.py $(shell find csrc pyobjstore/include -name '*.[ch]' -o -name '*.py')

# Tests start torchrun, mpiexec and the pyobjstore command by name.
IN_CORE := PATH="$(CURDIR)/$(CORE):$$PATH"
IN_ALL := PATH="$(CURDIR)/$(ALL):$$PATH"

.PHONY: help demo test test-all test-integration test-ray lint bench bench-peers bench-pages stress sanitize model dist clean
.NOTPARALLEL:

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{ printf "make %-17s %s\n", $$1, $$2 }'

demo: .venv/built ## Share 1 GiB with workers beside pickling it, then tune a model
	$(CORE)/python examples/demo.py
	$(CORE)/python examples/tune.py

test: .venv/built ## Run the tests that need no heavy package
	$(IN_CORE) python -m pytest -m "not integration and not ray and not gpu" $(PYTEST_FLAGS)

test-all: test test-integration test-ray ## Run every test

test-integration: .venv-all/built ## Run the tests that need a heavy package
	@command -v redis-server >/dev/null || echo "redis-server is not installed, so its tests cannot run."
	$(IN_ALL) python -m pytest -m "integration and not ray and not gpu" $(PYTEST_FLAGS)

test-ray: .venv-all/built ## Run the tests that start Ray, with loopback as their only network
	$(IN_ALL) python -m tests.loopback python -m pytest -m "ray and not gpu" $(PYTEST_FLAGS) -n 0

lint: .venv/built .venv/lint-tools ## Check style, types and the direction of imports
	$(CORE)/ruff check
	$(CORE)/ruff format --check
	$(CORE)/mypy
	$(CORE)/lint-imports

bench: .venv-all/built ## Print the table of ratios (BENCH=benchmarks/test_store.py for one area)
	$(IN_ALL) python -m pytest -q $(BENCH)

bench-peers: ## Install Plasma and vineyard for `make bench` (PYTHON must be 3.11 or older)
	$(PYTHON) -m venv $(PEERS)/plasma
	$(PEERS)/plasma/bin/pip install -q pyarrow==11.0.0 'numpy<2'
	$(PYTHON) -m venv $(PEERS)/vineyard
	$(PEERS)/vineyard/bin/pip install -q vineyard 'setuptools<80'

bench-pages: .venv-all/built ## Write the last `make bench` into docs/benchmarks/ and the README's chart
	$(ALL)/python -m benchmarks.pages
	$(ALL)/python -m benchmarks.chart

stress: .venv/built ## Kill 100,000 processes at work in one store (KILLS=1000 for fewer)
	$(CORE)/python -m tests.crash.storm --kills $(KILLS)

sanitize: model ## Check the model, and run the C core under the sanitizers and the fuzzer (needs clang)
	$(MAKE) -C tests/c

model: ## Check a model of the store's protocol exhaustively (needs spin)
	$(PYTHON) -m tests.model.check

dist: .venv/packages ## Build the sdist and the abi3 wheel in dist/
	rm -rf dist
	$(CORE)/python -m build

clean: ## Remove the environments and everything built
	rm -rf .venv .venv-all $(PEERS) build dist *.egg-info
	find pyobjstore -name '*.so' -delete

.venv/packages: GROUP := test
.venv-all/packages: GROUP := test-all
.venv/packages .venv-all/packages: pyproject.toml
	@$(PYTHON) -m venv $(@D) || { echo "Python's venv module is needed (Debian: python3-venv)."; exit 1; }
	$(@D)/bin/python -m pip install -q 'pip>=25.1'
	$(@D)/bin/python -m pip install -q --group $(GROUP)
	@touch $@

.venv/built .venv-all/built: %/built: %/packages $(C_SOURCES)
	$(@D)/bin/python -m pip install -qq --editable .
	@touch $@

.venv/lint-tools: .venv/packages
	$(CORE)/python -m pip install -q --group lint
	@touch $@
