PYTHON ?= python3
BIN := .venv/bin
# The version that the project is developed on. The package itself takes a range.
TORCH ?= torch==2.13.0

.PHONY: demo test

demo: .venv/demo.stamp
	$(BIN)/python examples/quickstart.py

# The tests' arrays are too small to gain from threads. PYTEST_FLAGS=--cov adds coverage.
test: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_FLAGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[torch]" $(TORCH)
	touch $@

.venv/dev.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]" $(TORCH)
	touch $@
