PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST_VENV ?= build/lowest

# Each worker needs about 2 GB. A file's tests stay in one worker, and so share their fixtures.
PARALLEL := --numprocesses=auto --maxprocesses=4 --dist=loadfile
# test-quick leaves out the app, the emulated operations, the floors of training runs, and the files
# that start another Python or load Transformers.
SLOW = $(addprefix tests/,browser charts invariance load ops scenarios service ui) \
	tests/analysis/noise/test_training.py \
	$(shell grep -rl --include='test_*.py' -e 'import subprocess' -e '"transformers"' tests)

.PHONY: run test test-quick test-lowest lint

run: $(VENV)/.ready-to-run
	$(BIN)/ulpscope app $(ARGS)

test: $(VENV)/.ready-to-test
	$(BIN)/pytest $(PARALLEL) $(ARGS)

test-quick: $(VENV)/.ready-to-test
	$(BIN)/pytest $(PARALLEL) $(addprefix --ignore=,$(SLOW)) $(ARGS)

# Each "name>=version" in pyproject.toml becomes a pin, so pip also refuses bounds that conflict.
# UNPINNED=torch leaves that package at whatever version is installed.
test-lowest:
	$(MAKE) VENV=$(LOWEST_VENV) $(LOWEST_VENV)/bin/pip
	grep -oE '[a-z0-9_-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/; /^$(UNPINNED)==/d' > $(LOWEST_VENV)/pins.txt
	$(LOWEST_VENV)/bin/pip install --constraint $(LOWEST_VENV)/pins.txt -e '.[dev]'
	$(LOWEST_VENV)/bin/pytest $(PARALLEL) $(ARGS)

lint: $(VENV)/.ready-to-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/python tools/count_lines.py

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("ulpscope needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.ready-to-run: pyproject.toml requirements.txt | $(BIN)/pip
	$(BIN)/pip install -r requirements.txt
	touch $@

$(VENV)/.ready-to-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ $(VENV)/.ready-to-run
