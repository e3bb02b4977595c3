"""Trees as arrays give the scores of the models that they were read from."""

import numpy as np
import pytest
from nets import VALUES, X, brief
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
)

from skboost._star.tree_arrays import TreeArrays

_rng = np.random.default_rng(0)
BINS = _rng.integers(0, [255, 255, 3, 255], (3000, 4)).astype(float)
BINS[:, :3][_rng.random((3000, 3)) < 0.1] = np.nan
BINS[2000::7, 3] = np.nan  # only in rows that no model is fitted on
SIGNAL = np.nansum(np.sin(BINS / 20), axis=1) + 3 * np.isnan(BINS[:, 0])
# Each fold reads its own columns.
READABLE = np.array([[1, 1, 1, 1], [1, 0, 1, 1], [0, 0, 1, 1]], dtype=bool)
# One row, the most and the fewest for each way to predict, and several chunks.
SIZES = 1, 24, 25, 3000


def fitted(model, fold, y):
    return model.fit(BINS[:2000, READABLE[fold]], y[:2000])


@pytest.mark.parametrize("n_leaves", [2, 5, 16, 63])
def test_regressors_of_several_outputs(n_leaves):
    settings = {"max_iter": 20, "max_leaf_nodes": n_leaves, "min_samples_leaf": 3}
    targets = SIGNAL, BINS[:, 2] == 1, 0 * SIGNAL + 7  # trees of every size
    models = [
        [fitted(HistGradientBoostingRegressor(**settings), fold, y) for y in targets]
        for fold in range(3)
    ]
    expected = [
        np.transpose([model.predict(BINS[:, columns]) for model in of_fold])
        for of_fold, columns in zip(models, READABLE, strict=True)
    ]
    arrays = TreeArrays.read(models, READABLE, 3)
    assert arrays.values.shape == (20, 9, n_leaves)
    for size in SIZES:
        scores = arrays.predict(BINS[-size:])
        assert_allclose(scores, np.array(expected)[:, -size:], atol=1e-12)


def test_folds_that_saw_three_two_and_one_of_four_classes():
    labels = np.digitize(SIGNAL, [0, 1]) + 1, 2 * (SIGNAL > 0), np.full(3000, 3)
    kinds = (
        *(HistGradientBoostingClassifier(max_iter=5) for _ in "ab"),
        DummyClassifier(),
    )
    models = [[fitted(kinds[fold], fold, labels[fold])] for fold in range(3)]
    expected = np.full((3, 3000, 4), -np.inf)
    expected[0, :, 1:] = kinds[0].decision_function(BINS)
    expected[1, :, 0] = expected[2, :, 3] = 0
    expected[1, :, 2] = kinds[1].decision_function(BINS[:, READABLE[1]])
    arrays = TreeArrays.read(models, READABLE, 4)
    without_trees = TreeArrays.read(models[2:], READABLE[2:], 4)
    for size in SIZES:
        assert_allclose(arrays.predict(BINS[-size:]), expected[:, -size:], atol=1e-12)
        assert_array_equal(without_trees.predict(BINS[-size:]), expected[2:, -size:])


def test_trees_without_a_split():
    model = brief(weights="uniform").fit(X, 0 * VALUES + 7)
    for size in 1, len(X):
        assert_allclose(model.estimators_[1].predict(X[:size]), 7)


def test_a_fit_fails_if_the_trees_are_misread(monkeypatch):
    predict = HistGradientBoostingRegressor.predict
    monkeypatch.setattr(
        HistGradientBoostingRegressor, "predict", lambda *args: 1.1 * predict(*args)
    )
    with pytest.raises(RuntimeError, match="version of scikit-learn"):
        brief().fit(X, VALUES)
