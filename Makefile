PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo check test lint install

demo: install
	$(BIN)/fermsense demo

check: lint
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow"

test: install
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
