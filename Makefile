PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet -c constraints.txt -e

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/offline-prompts demo

test: .venv/installed-for-tests
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt | .venv
	$(INSTALL) .
	touch $@

.venv/installed-for-tests: pyproject.toml constraints.txt | .venv
	$(INSTALL) ".[test]"
	touch $@ .venv/installed

.venv:
	$(PYTHON) -m venv .venv
