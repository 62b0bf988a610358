# Every target installs what it needs into .venv. Flags go in ARGS: make run ARGS="--port 9000"
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint config/constraints.txt --editable

.PHONY: run demo test lint lint-js docs bench

run: $(VENV)/.installed
	$(BIN)/pleat serve $(ARGS)

demo: $(VENV)/.installed
	$(BIN)/pleat demo $(ARGS)

test: $(VENV)/.installed-test
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(VENV)/.installed-test $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python docs/generate.py --check

lint-js:
	npx --yes @biomejs/biome@2.6.12 lint --error-on-warnings proxy/dashboard/static/*.js

docs: $(VENV)/.installed
	$(BIN)/python docs/generate.py

bench: $(VENV)/.installed-test
	$(BIN)/python -m benchmarks.overhead $(ARGS)
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.large_reply
	$(BIN)/python -m benchmarks.streams
	$(BIN)/python -m benchmarks.chains
	$(BIN)/python -m benchmarks.end_users
	$(BIN)/python -m benchmarks.recall
	$(BIN)/python -m benchmarks.replay_logs

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Pleat needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml config/constraints.txt | $(BIN)/python
	$(INSTALL) .
	@touch $@

$(VENV)/.installed-%: pyproject.toml config/constraints.txt | $(BIN)/python
	$(INSTALL) '.[$*]'
	@touch $@
