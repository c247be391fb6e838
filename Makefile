# Needs only Python 3.11 or later. Choose another with: make test PYTHON=python3.13 VENV=.venv-3.13
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python

.PHONY: demo test check check-install docs bench

demo: $(VENV)/demo.installed
	$(BIN)/python examples/digits.py --dir runs/demo
	$(BIN)/jaxlog plot runs/demo -o runs/demo/curves.png

test: $(VENV)/test.installed
	$(BIN)/pytest -q -n auto --maxprocesses 8 $(PYTEST_ARGS)

check: $(VENV)/check.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict --quiet

check-install: | $(BIN)/uv
	bash .ci/check-install $(BIN)/uv

docs: $(VENV)/check.installed
	$(BIN)/mkdocs serve

bench: $(VENV)/test.installed
	$(BIN)/python -m benchmarks.logging_cost $(BENCH_ARGS)

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/demo.installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable . --group demo
	touch $@

$(VENV)/%.installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable ".[all]" --group $*
	touch $@
