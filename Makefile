PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test lint

run: $(VENV)/.ready-to-run
	$(BIN)/ulpscope app $(ARGS)

test: $(VENV)/.ready-to-test
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/.ready-to-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("ulpscope needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.ready-to-run: pyproject.toml requirements.txt | $(BIN)/pip
	$(BIN)/pip install -r requirements.txt
	touch $@

$(VENV)/.ready-to-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ $(VENV)/.ready-to-run
