"""A fitted default ensemble is plain state, and predicts in blocks without torch."""

import io
import os
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
import skops.io
import torch
from nets import VALUES, X
from numpy.testing import assert_allclose, assert_array_equal

from skboost import StarEnsembleClassifier, StarEnsembleRegressor

_rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "size": np.where(_rng.random(600) < 0.1, np.nan, _rng.normal(size=600)),
        "shop": [f"shop {n}" for n in _rng.integers(0, 150, 600)],
    }
)
PRICE = TABLE["size"].fillna(0) ** 2 + TABLE["shop"].str.len()
BRIEF = {"n_members": 2, "epochs_per_member": 1, "star_epochs": 1, "random_state": 0}
WITHOUT_TORCH = """
import pickle, sys
class Absent:
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in {"torch", "skorch"}:
            raise ModuleNotFoundError(name)
sys.meta_path = [Absent(), *sys.meta_path]
regressor, classifier, X = pickle.load(sys.stdin.buffer)
outputs = regressor.predict_interval(X), classifier.predict_proba(X)
pickle.dump(outputs, sys.stdout.buffer)
"""


@pytest.fixture(scope="module")
def models():
    # Uniform weights keep every member in use.
    settings = BRIEF | {"cv": 2, "weights": "uniform"}
    return (
        StarEnsembleRegressor(**settings).fit(TABLE, PRICE),
        StarEnsembleClassifier(**settings).fit(TABLE, PRICE > 8),
    )


def outputs(models, rows=TABLE):
    return [models[0].predict_interval(rows), models[1].predict_proba(rows)]


def test_a_pickle_predicts_where_torch_is_absent(models):
    command = [sys.executable, "-c", WITHOUT_TORCH]
    answer = subprocess.check_output(command, input=pickle.dumps((*models, TABLE)))
    assert_array_equal(pickle.loads(answer), outputs(models))


def test_a_pickle_predicts_under_another_version_of_scikit_learn(models):
    # `make test-oldest` puts an old version on PYTHONPATH. The child goes without.
    settings = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}

    def run(code, given=None):
        command = [sys.executable, "-W", "error::UserWarning", "-c", code]
        return subprocess.check_output(command, input=given, env=settings)

    theirs = run(
        "from importlib.metadata import version; print(version('scikit-learn'))"
    )
    if theirs.decode().strip() == sklearn.__version__:
        pytest.skip("It needs two versions, as `make test-oldest` has.")
    answer = run(WITHOUT_TORCH, pickle.dumps((*models, TABLE)))
    assert_allclose(pickle.loads(answer), outputs(models), rtol=1e-10)


def test_a_pickle_names_no_class_of_scikit_learn(models):
    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            packages.add(module.partition(".")[0])
            return super().find_class(module, name)

    packages, fresh = set(), pickle.loads(pickle.dumps(models))
    before, expected = pickle.dumps(fresh), outputs(fresh)
    assert len(pickle.dumps(fresh)) == len(before)  # predicting adds nothing
    assert_array_equal(outputs(Recorder(io.BytesIO(before)).load()), expected)
    assert packages == {"numpy", "skboost"}


def test_single_rows_in_threads_get_what_the_whole_table_does(models):
    fresh = pickle.loads(pickle.dumps(models))
    with ThreadPoolExecutor(4) as pool:
        each = [*pool.map(lambda row: outputs(fresh, TABLE[row : row + 1]), range(40))]
    assert_allclose(np.concatenate(each, axis=1), outputs(models, TABLE[:40]))


def test_skops_stores_it(models):
    expected, stored = outputs(models), skops.io.dumps(models)
    types = skops.io.get_untrusted_types(data=stored)
    assert not any("torch" in name or "sklearn" in name for name in types)
    assert_array_equal(outputs(skops.io.loads(stored, trusted=types)), expected)


def test_numpy_and_the_torch_module_agree(models):
    for model in models:
        net, coding = model.estimators_[-1], model.estimators_[-1].coding
        features = coding.net_inputs(coding.numbers(TABLE.to_numpy()))
        output = net.module(torch.tensor(features).float()).detach().numpy()
        assert_allclose(coding.scaling.undo(output), net.outputs(TABLE), atol=1e-5)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_blocks_change_nothing(models, monkeypatch):
    expected = outputs(models), models[0].predict(TABLE, return_std=True)
    monkeypatch.setattr("skboost._star.members.BLOCK_CELLS", 70_000)
    assert 200 < models[0].estimators_[0].coding.block_size < 300
    for rows in (
        TABLE.set_axis(np.arange(600)[::-1] / 2),
        pl.DataFrame(TABLE.to_dict("list")),
        TABLE.to_numpy(),
        TABLE.to_numpy().tolist(),
    ):
        assert_allclose(outputs(models, rows), expected[0])
    assert_allclose(models[0].predict(TABLE, return_std=True), expected[1])


def test_memory_does_not_grow_with_the_rows(monkeypatch):
    monkeypatch.setattr("skboost._star.members.BLOCK_CELLS", 2**18)
    model = StarEnsembleRegressor(cv=2, **BRIEF).fit(X, VALUES)
    rows = _rng.normal(size=(20_000, 4))
    tracemalloc.start()
    model.predict(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6  # their features alone would take 11 MB
