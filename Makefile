PYTHON ?= python3
BIN := .venv/bin
INSTALL := pip install --quiet -c constraints.txt

.PHONY: demo test test-lowest lint

demo: .venv/installed
	$(BIN)/offline-prompts demo

test: .venv/installed-for-tests
	$(BIN)/pytest -n 2 --dist worksteal

# A quick subset that reaches every dependency, each at its lower bound.
LOWEST_TESTS := tables files server movielens logs formats envs saving encoders interfaces product remote_llm llm bench
test-lowest: .venv-lowest/installed
	.venv-lowest/bin/pytest -n 2 --dist worksteal -m "not slow" $(LOWEST_TESTS:%=tests/test_%.py)

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt | .venv
	$(BIN)/$(INSTALL) -e .
	touch $@

.venv/installed-for-tests: pyproject.toml constraints.txt | .venv
	$(BIN)/$(INSTALL) -e ".[test]"
	touch $@ .venv/installed

.venv-lowest/installed: pyproject.toml constraints.txt .ci/lowest.py | .venv-lowest
	$(PYTHON) .ci/lowest.py > .venv-lowest/bounds.txt
	.venv-lowest/bin/$(INSTALL) -c .venv-lowest/bounds.txt -e ".[serve,vw,mabwiser,coba]" hypothesis pytest-xdist
	touch $@

.venv .venv-lowest:
	$(PYTHON) -m venv $@
