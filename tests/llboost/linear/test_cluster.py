"""Both halves on a real Dask cluster on loopback, which loses workers as they work."""

import os
import tracemalloc
from functools import partial
from itertools import chain

import dask.array as da
import joblib
import numpy as np
import pytest
import sklearn
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal
from packaging.version import Version
from problems import drifted_classes, peak_of
from sklearn.model_selection import GridSearchCV, KFold

from skboost import (
    FeatureSubspace,
    LLBoostClassifier,
    LLBoostRegressor,
    StarEnsembleRegressor,
    make_head,
)
from skboost.datasets import make_gaussian_regression

DATA = make_gaussian_regression(n_train=30, n_features=60, random_state=0)


@pytest.fixture
def client():
    """A fresh one for each test, for a lost worker does not always come back."""
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


class Crash:
    """Ends the worker that makes the third call, without a goodbye."""

    def __init__(self, folder):
        self.folder, self.home = folder, os.getpid()

    def __call__(self):
        if os.getpid() == self.home:
            return
        for turn in range(3):
            try:
                (self.folder / str(turn)).touch(exist_ok=False)
            except FileExistsError:
                continue
            if turn == 2:
                os._exit(1)
            return

    @property
    def happened(self):
        return (self.folder / "2").exists()


def pass_rows(crash, rows):
    crash()
    return rows


def score(crash, model, X, y):
    crash()
    return model.score(X, y)


@pytest.mark.usefixtures("client")
def test_an_array_is_reduced_on_the_workers(tmp_path):
    crash = Crash(tmp_path)
    X = da.random.default_rng(0).normal(1, 1, size=(200_000, 30), chunks=(10_000, 20))
    fragile = X.map_blocks(partial(pass_rows, crash), meta=np.empty((0, 0)))
    FeatureSubspace.from_array(X[:10])  # so that no import is traced

    tracemalloc.start()
    subspace = FeatureSubspace.from_array(fragile)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert crash.happened
    assert peak < X.nbytes / 5
    assert subspace.n_samples == 200_000
    assert_allclose(subspace.spectrum(), np.linalg.svd(X.compute(), compute_uv=False))


def test_chunks_may_be_empty_or_of_unknown_length():
    X = da.from_array(DATA.X_test, chunks=(100, -1))
    keep = da.from_array(np.arange(1000) % 400 < 150, chunks=100)
    expected = FeatureSubspace.from_array(DATA.X_test[keep.compute()])
    assert_allclose(FeatureSubspace.from_array(X[keep]).spectrum(), expected.spectrum())
    with pytest.raises(ValueError, match="no rows"):
        FeatureSubspace.from_array(X[keep & ~keep])
    with pytest.raises(ValueError, match="2 dimensions"):
        FeatureSubspace.from_array(X[0])


def test_a_bad_chunk_is_named():
    X = DATA.X_test.copy()
    X[305, 0] = np.nan
    with pytest.raises(ValueError, match=r"Chunk 3 of X contains NaN.* row 5"):
        FeatureSubspace.from_array(da.from_array(X, chunks=(100, -1)))


@pytest.mark.parametrize("fragile", [False, True])
def test_a_grid_search_gives_the_serial_result(fragile, client, tmp_path):
    if fragile and Version(sklearn.__version__) >= Version("1.10"):
        pytest.skip("The search has a Bunch of its own, which only one worker gets.")
    crash, X, y = Crash(tmp_path), DATA.X_test, DATA.y_test
    protect = FeatureSubspace.from_array(DATA.X_train)
    folds = list(KFold(3).split(X))
    search = GridSearchCV(
        LLBoostRegressor(make_head(np.zeros(60)), protect=protect),
        {"gamma": [0.1, 0.3, 1.0], "rank": [None, 10]},
        scoring=partial(score, crash) if fragile else None,
        cv=folds,
    )
    expected = search.fit(X, y).cv_results_["mean_test_score"]

    # What docs/scale.md prescribes, so that a lost worker takes no array with it.
    client.amm.stop()
    everywhere = [X, y, *chain(*folds)] if fragile else None
    with joblib.parallel_config("dask", scatter=everywhere):
        search.set_params(n_jobs=-1).fit(X, y)

    assert crash.happened == fragile
    assert_allclose(search.cv_results_["mean_test_score"], expected)


@pytest.mark.usefixtures("client")
def test_independent_members_outlive_a_worker(tmp_path):
    # Imported here, so that the workers need not load torch for the other tests.
    import skorch
    import torch

    class Fragile(torch.nn.Linear):
        def __init__(self):
            crash()
            super().__init__(60, 1)

    crash = Crash(tmp_path)
    star = StarEnsembleRegressor(
        skorch.NeuralNetRegressor(Fragile, max_epochs=2, train_split=None, verbose=0),
        n_members=5,
        members="independent",
        random_state=0,
    )
    expected = star.fit(DATA.X_val, DATA.y_val).predict(DATA.X_test)
    with joblib.parallel_config("dask"):
        star.set_params(n_jobs=-1).fit(DATA.X_val, DATA.y_val)
    assert crash.happened
    assert_array_equal(star.predict(DATA.X_test), expected)


@pytest.mark.usefixtures("client")
def test_labels_are_kept_by_passes_on_the_workers(tmp_path):
    head, old, new, test = drifted_classes(5, 4000)
    LLBoostClassifier(head, protect=da.from_array(old)).fit(*new)  # imports
    noise = da.random.default_rng(0).normal(size=(600_000, 20), chunks=(40_000, 20))
    # Rows of one class, of which a few lie near its border.
    rows = noise * np.repeat([0.4, 0.02], 10) + head.estimator.coef_[0]
    crash = Crash(tmp_path)
    fragile = rows.map_blocks(partial(pass_rows, crash), meta=np.empty((0, 0)))
    model = LLBoostClassifier(head, protect=fragile)

    assert peak_of(model.fit, *new) < rows.nbytes / 5

    assert crash.happened
    assert model.score(*test) > head.score(*test)
    assert_array_equal(model.predict(rows := rows.compute()), head.predict(rows))
