"""One member is boosted trees, fitted in the same folds as the nets."""

import numpy as np
import pytest
from nets import LABELS, QUICK, VALUES, X, classifier, regressor
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge

from skboost import StarEnsembleClassifier, StarEnsembleRegressor
from skboost.plotting import StarWeightsDisplay

BRIEF = QUICK | {"epochs_per_member": 1, "star_epochs": 1}
ROWS = np.arange(len(X))
SPLIT = [(ROWS[:90], ROWS[90:])]
RIDGE = [FrozenEstimator(Ridge(alpha).fit(X, VALUES)) for alpha in (1, 9)]


def brief(**parameters):
    return StarEnsembleRegressor(**BRIEF | parameters)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (brief(cv=2, n_members=3), [0, 0, 1, 0]),
        (brief(cv=2, star_epochs=0), [0, 1]),
        (brief(cv=2, members="independent"), [0, 1, 0]),
        (brief(cv=2, trees=False), [0, 0, 0]),
        (brief(cv=2, n_members=1), [0, 0]),
        (brief(cv=2, members=RIDGE), [0, 0, 0]),
        (brief(cv=None), [0, 0, 0]),
        (brief(cv=None, trees=True), [0, 1, 0]),
        (regressor(cv=2, **BRIEF), [0, 0, 0]),
        (regressor(trees=np.True_, **BRIEF), [0, 1, 0]),
    ],
)
def test_which_member_is_trees(model, expected):
    model.fit(X, VALUES)
    assert ["Trees" in repr(member) for member in model.estimators_] == expected
    assert hasattr(model, "oof_score_") == (model.cv is not None)
    each = [member.predict(X) for member in model.estimators_]
    assert_allclose(model.weights_ @ each, model.predict(X))
    assert model.weights_.sum() == pytest.approx(1)
    for record in model.history_:
        assert not expected[record["member"]]
        assert len(record.get("weights", expected)) == len(expected)


def test_the_display_names_the_trees():
    display = StarWeightsDisplay.from_estimator(brief(cv=2).fit(X, VALUES))
    assert display.labels == ["0", "trees", "star"]


def test_trees_grow_while_they_help_and_stop_where_they_cannot():
    rows = np.random.default_rng(0).uniform(-1, 1, (1500, 3))
    steps = (rows[:, 0] > 0.2) * (rows[:, 1] > -0.3) + (rows[:, 2] // 0.2) % 2
    settings = {"epochs_per_member": 4, "cv": [(range(600), range(600, 900))]}
    both, nets, linear = (
        brief(trees=trees, **settings).fit(rows[:900], y[:900])
        for trees, y in ((True, steps), (False, steps), (True, rows.sum(axis=1)))
    )
    ours, theirs = (1 - m.score(rows[900:], steps[900:]) for m in (both, nets))
    assert ours < theirs / 3
    rounds = [len(m.estimators_[1].arrays.values) for m in (both, linear)]
    assert rounds[0] > rounds[1] == 32


def test_each_output_has_trees_in_its_own_units():
    y = np.column_stack([1e6 + 1e-3 * (X[:, 0] > 0), 1e3 * (X[:, 1] > 0)])
    trees = brief(cv=2, epochs_per_member=2).fit(X, y).estimators_[1]
    assert trees.score(X, y) > 0.9


@pytest.mark.parametrize("seen", [["a"], ["a", "c"]])
def test_a_fold_may_lack_classes_and_a_whole_column(seen):
    train = np.isin(LABELS, seen)
    rows = np.c_[X, np.where(train, np.nan, X[:, 0])]
    splits = [(ROWS[train], ROWS[~train]), (ROWS[::2], ROWS[1::2])]
    model = StarEnsembleClassifier(cv=splits, **BRIEF).fit(rows, LABELS)
    trees = model.estimators_[1]
    first = np.exp(trees.run_folds(trees.bins.apply(rows))[0])
    assert_allclose(first[:, np.isin(model.classes_, seen)].sum(axis=1), 1, atol=1e-5)
    assert np.mean(model.classes_[first.argmax(axis=1)][train] == LABELS[train]) > 0.9


def test_trees_count_the_weights_and_take_images_beside_your_own_net():
    spoilt = ROWS % 3 == 0
    model = brief(cv=SPLIT, epochs_per_member=2)
    model.fit(X.reshape(-1, 2, 2), VALUES + 10 * spoilt, np.where(spoilt, 1e-6, 1))
    assert model.estimators_[1].score(X.reshape(-1, 2, 2), VALUES) > 0.7
    own = classifier(trees=True, cv=SPLIT, **BRIEF).fit(X, LABELS)
    assert own.estimators_[1].score(X[90:], LABELS[90:]) > 0.7


def test_a_large_table_gets_fewer_epochs_and_larger_trees(monkeypatch):
    monkeypatch.setattr("skboost._star.default_training.MANY_ROWS", 10)
    rows = np.random.default_rng(0).normal(size=(1000, 1))
    model = StarEnsembleRegressor(n_members=3, cv=2, random_state=0)
    epochs, leaves = [], []
    for n_rows in (60, 1000):
        model.fit(rows[:n_rows], rows[:n_rows, 0])
        epochs.append(len(model.history_))
        leaves.append(model.estimators_[2].arrays.values.shape[2])
    assert epochs[0] > 2 * epochs[1]
    assert leaves[1] > 2 * leaves[0]
    model.set_params(cv=None, n_members=1).fit(X[:30], VALUES[:30])
    assert_array_equal([r["star"] for r in model.history_], [0] * 15 + [1] * 8)


@pytest.mark.parametrize(
    ("model", "rows", "message"),
    [
        (brief(trees="yes"), X, "trees, unless True or False"),
        (brief(trees=100), X, "trees, unless True or False"),
        (brief(trees=True, n_members=1), X, "n_members of at least 2"),
        (brief(trees=True, members=RIDGE), X, "'snapshot' or 'independent'"),
        (regressor(trees=True), {"input": X}, "not as a dict"),
    ],
)
def test_where_trees_have_no_place(model, rows, message):
    with pytest.raises(ValueError, match=message):
        model.fit(rows, VALUES)
