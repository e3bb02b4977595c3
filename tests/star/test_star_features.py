"""The default net's features: outliers, and the target encoding of many levels."""

import numpy as np
import pandas as pd
import pytest
from nets import brief
from numpy.testing import assert_allclose, assert_array_equal

from skboost import StarEnsembleClassifier, StarEnsembleRegressor
from skboost._star.features import TargetEncoding
from skboost._star.folds import MergedRows


@pytest.mark.parametrize("outlier", [9999, -1e300])
def test_one_outlier_leaves_its_column_usable(outlier):
    rng = np.random.default_rng(0)
    rows = np.c_[rng.normal(0, 1e-3, 600), rng.random(600) < 0.05]
    y = rows @ [1e3, 5]
    rows[0, 0] = rows[1, 1] = outlier
    assert brief(cv=None).fit(rows[:300], y[:300]).score(rows[300:], y[300:]) > 0.9


@pytest.mark.parametrize("kind", [StarEnsembleRegressor, StarEnsembleClassifier])
def test_nets_and_trees_learn_many_levels_and_no_fold_sees_its_own(kind):
    rng = np.random.default_rng(0)
    code = rng.integers(0, 300, 4000)
    table = pd.DataFrame({"shop": pd.Categorical(code), "other": rng.random(4000)})
    y = rng.integers(0, 3, 300)[code]
    model = brief(kind, epochs_per_member=2).fit(table[:3000], y[:3000])
    for member in model.estimators_:
        assert member.score(table[3000:], y[3000:]) > 0.85
    model.set_params(epochs_per_member=1).fit(table[:900], rng.permutation(y[:900]))
    assert model.oof_score_ < (0.03 if kind is StarEnsembleRegressor else 0.4)


def test_many_levels_as_the_only_column():
    code = np.arange(3000) % 300
    rng = np.random.default_rng(0)
    y = rng.normal(size=300)[code] + rng.normal(0, 0.1, 3000)
    rows = np.char.add("shop ", code.astype(str))[:, None]
    assert brief(cv=None).fit(rows, y).score(rows, y) > 0.9


@pytest.mark.parametrize("grouped", [False, True])
def test_a_level_mean_leaves_out_the_row_its_group_and_the_held_out(grouped):
    rng = np.random.default_rng(0)
    code, rows = np.arange(400) % 20, np.arange(400)
    y = rng.normal(size=20)[code] + rng.normal(0, 0.01, 400)
    sample = MergedRows(
        np.c_[code, rows] * 1.0,
        y[:, None],
        np.array([rows < 300]) * 1.0,
        rows,
        code if grouped else None,
    )
    means, encoded = TargetEncoding.fit(sample, np.array([0]))
    expected = pd.Series(y[:300]).groupby(code[:300]).mean() - y[:300].mean()
    assert_allclose(means.apply(sample.X[:20])[:, 0], expected / y.std(), atol=5e-3)
    assert_array_equal(means.apply(np.array([[-1], [20], [np.nan]])), 0)
    applied = means.apply(sample.X)[:300]
    assert_allclose(encoded[:300], 0 if grouped else applied, atol=0.02)
    assert (encoded[:300] != applied).all()
