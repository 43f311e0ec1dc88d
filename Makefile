PYTHON ?= python3
BIN := .venv/bin
# A plain path: the usual editable finder slows every start of Python, and misses new modules.
INSTALL := $(BIN)/python -m pip install -q --config-settings editable_mode=compat -e
PYTEST := $(BIN)/python -m pytest -q -n 4 --dist worksteal

BENCHES := hops startup scale commands daemon jobs night slurm tui sandbox merges isolation stalls endurance

.PHONY: demo bytecode test test-slow interop lint bench

demo: .venv/has-product
	$(BIN)/onlyne-swarm demo

# Otherwise each test's swarm would compile the modules that only its child processes import.
bytecode: .venv/has-tools
	$(BIN)/python -m compileall -q -l .

test: bytecode
	$(PYTEST) -m "not slow and not interop"

test-slow: bytecode
	$(PYTEST) -m "slow and not interop"

interop: bytecode
	sh fixtures/install_interop.sh
	$(PYTEST) -m interop

lint: .venv/has-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict onlyne_swarm.py swarm_*.py

bench: bytecode
	$(INSTALL) '.[bench]'
	sh fixtures/install_interop.sh
	for script in $(or $(ONLY),$(BENCHES)); do \
	  PYTHONPATH=.:tests/support:fixtures $(BIN)/python bench/$$script.py || exit; done

.venv/has-product: setup.cfg
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/has-tools: .venv/has-product
	$(INSTALL) '.[dev]'
	touch $@
