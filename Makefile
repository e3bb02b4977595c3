PYTHON ?= python3
BIN := .venv/bin
# The version that the project is developed on. The package itself takes a range.
TORCH ?= torch==2.13.0
# The newest XGBoost and scikit-learn need at least this Python.
NEWEST_PYTHON ?= python3.12
# Current torch needs CUDA 13. For 12, install a torch built for it in .venv-gpu first.
CUDA ?= cuda13
# As in pyproject.toml: macOS has no xgboost-cpu.
XGBOOST := $(if $(filter Darwin,$(shell uname)),xgboost,xgboost-cpu)
# The arrays of tests and examples are too small to gain from threads.
SERIAL := OMP_NUM_THREADS=1
# PYTEST_FLAGS=--cov adds coverage.
PYTEST := $(SERIAL) $(BIN)/pytest --numprocesses=2 --dist=loadfile $(PYTEST_FLAGS)

.PHONY: demo test lint docs picture test-oldest test-newest gpu

demo: .venv/demo.stamp
	$(BIN)/python examples/quickstart.py

test: .venv/dev.stamp
	$(MAKE) --jobs=2 lint docs
	$(PYTEST)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# From scratch, for the gallery would skip an example whose own source is unchanged.
docs: .venv/dev.stamp
	rm -rf build/html docs/auto_examples docs/generated
	$(SERIAL) $(BIN)/sphinx-build --quiet --fail-on-warning docs build/html

picture: docs
	cp docs/auto_examples/images/sphx_glr_plot_what_it_buys_001.png docs/what-it-buys.png

# scikit-learn, with the other libraries of its time. Its checks give pytest a generator,
# which warns, and so does that LightGBM whenever it predicts on an array.
test-oldest: .venv/dev.stamp
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv/oldest \
		scikit-learn==1.6.0 scipy==1.14.1 numpy==2.1.3 \
		lightgbm==4.6.0 $(XGBOOST)==2.1.4 catboost==1.2.8
	PYTHONPATH=$(CURDIR)/.venv/oldest $(PYTEST) -W "ignore:Passing a non-Collection iterable" \
		-W "ignore:X does not have valid feature names, but LGBM" \
		-W "ignore:X does not have valid feature names, but Capped"

# Without torch, so conftest.py leaves out the files that need it.
test-newest:
	$(NEWEST_PYTHON) -m venv .venv-newest
	.venv-newest/bin/python -m pip install --quiet --upgrade --upgrade-strategy eager \
		--editable ".[test]"
	$(subst $(BIN),.venv-newest/bin,$(PYTEST))

# In an environment of its own, since the torch of .venv may be a CPU build.
gpu:
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/python -m pip install --quiet --editable ".[dev,$(CUDA)]"
	.venv-gpu/bin/pytest -m gpu
	.venv-gpu/bin/python -m benchmarks.llboost.scale --device cuda --quick
	.venv-gpu/bin/python -m benchmarks.llboost.scale_labels --device cuda --sizes medium imagenet

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[torch]" $(TORCH) lightgbm pandas
	touch $@

.venv/dev.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]" $(TORCH)
	touch $@
