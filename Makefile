# Each target sets up what it needs, in $(VENV). Python 3.11 or later and make are enough, but for test-servers
# and the wheel.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Tests start the command hundreds of times, and without bytecode each start compiles it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test test-slow lint test-servers wheel check-wheel

help:  ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-14s%s\n", $$1, $$2 }' Makefile

demo: $(VENV)/.installed  ## Compile a trace, replay it on two simulated servers, and diff
	$(BIN)/replay demo

# Side by side, then alone those that judge by the clock. Only those are rerun if they fail: once, and named as RERUN.
define pytest
	$(BIN)/python -m pytest -m '$(1) and not timed and not servers' -n auto --dist worksteal
	$(BIN)/python -m pytest -m '$(1) and timed and not servers' -raR -p no:xdist
endef

test: $(VENV)/.installed-dev  ## Run the quick tests
	$(call pytest,not slow)

test-slow: $(VENV)/.installed-dev  ## Run the other tests that need no real server
	$(call pytest,slow)

lint: $(VENV)/.installed-dev  ## Check style, types, which folder imports which, and the manual's site
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict

test-servers: $(VENV)/.installed-dev  ## Fetch vLLM, SGLang, Dynamo, llama.cpp and Ollama (needs micromamba), and test on them
	$(BIN)/python tools/servers/fetch.py
	$(BIN)/python tools/servers/with_servers.py $(BIN)/python -m pytest -m servers tests/servers -raR -p no:xdist

wheel: | $(BIN)/pip  ## Build a faster wheel into dist/, with the send loop compiled (needs a C compiler)
	$(BIN)/pip install --quiet build
	rm -f dist/tracereplay-*
	HATCH_BUILD_HOOKS_ENABLE=1 $(BIN)/python -m build

check-wheel: $(VENV)/.installed-dev wheel  ## Use that wheel outside the checkout, and run the tests of a run on it
	bash tools/check_wheel.sh $(abspath $(BIN))/python

# An environment that another tool made may lack pip; it is kept.
$(BIN)/pip:
	if [ -x $(BIN)/python ]; then $(BIN)/python -m ensurepip --default-pip; else $(PYTHON) -m venv $(VENV); fi

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@ $(VENV)/.installed
