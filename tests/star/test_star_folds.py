"""With cv, the weights come from rows that the members have not seen."""

import numpy as np
import pandas as pd
import pytest
from nets import (
    LABELS,
    QUICK,
    VALUES,
    X,
    classification_net,
    classifier,
    mlp,
    regression_net,
    regressor,
)
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import GroupKFold, KFold, PredefinedSplit, ShuffleSplit
from skorch import callbacks
from skorch.dataset import ValidSplit

from skboost import StarEnsembleClassifier, StarEnsembleRegressor
from skboost.plotting import StarHistoryDisplay

ROWS = np.arange(len(X))
SPLIT = [(ROWS[:90], ROWS[90:])]
DEFAULT = StarEnsembleRegressor(**QUICK | {"epochs_per_member": 2})
# Held-out rows say when trees stop, but the second stage always runs.
NETS = pytest.mark.parametrize("model", [regressor(), DEFAULT], ids=["own", "default"])


def fit(model, X=X, y=VALUES, groups=None, **parameters):
    return clone(model).set_params(**parameters).fit(X, y, groups=groups)


@NETS
@pytest.mark.parametrize("members", ["snapshot", "independent", "frozen"])
def test_one_split_is_a_validation_set(model, members):
    if members == "frozen":
        members = [FrozenEstimator(Ridge(a).fit(X[:90], VALUES[:90])) for a in (1, 99)]
    model = fit(model, cv=SPLIT, members=members)
    each = np.array([member.predict(X[90:]) for member in model.estimators_])
    # At the minimum, no member's slope is below the mixture's.
    slopes = each @ (model.weights_ @ each - VALUES[90:])
    assert slopes.min() == pytest.approx(slopes @ model.weights_, abs=1e-6)
    assert np.isnan(model.oof_prediction_[:90]).all()
    assert_allclose(model.oof_prediction_[90:], model.predict(X[90:]))
    assert model.oof_score_ == pytest.approx(model.score(X[90:], VALUES[90:]))

    other = fit(model, np.r_[X[:90], 9 * X[90:]], np.r_[VALUES[:90], -VALUES[90:]])
    assert_array_equal([m.predict(X[90:]) for m in other.estimators_], each)


@NETS
def test_no_fold_learns_from_its_held_out_rows(model):
    shuffled = np.r_[VALUES[:43][::-1], VALUES[43:]]  # with the same mean and spread
    a, b = (fit(model, y=y, cv=KFold(3), weights="uniform") for y in (VALUES, shuffled))
    assert_allclose(a.oof_prediction_[:43], b.oof_prediction_[:43], atol=1e-5)
    assert np.abs(a.oof_prediction_[43:] - b.oof_prediction_[43:]).mean() > 0.1
    assert_allclose(a.weights_, 1 / 3)
    assert a.hull_gap_ > 0


@NETS
def test_members_average_their_folds(model):
    # Every fold holds out the last rows, whose predictions are thus the same average.
    splits = [(ROWS[:50], ROWS[90:]), (ROWS[20:90], ROWS[90:])]
    model = fit(model, cv=splits)
    assert len(model.estimators_) == 3
    assert_allclose(model.oof_prediction_[90:], model.predict(X[90:]))


@pytest.mark.parametrize("mix", ["logits", "probabilities"])
@pytest.mark.parametrize("model", [classifier(), StarEnsembleClassifier(**QUICK)])
def test_a_classifier_stores_probabilities(model, mix):
    model = fit(model, y=LABELS, cv=3, mix=mix, epochs_per_member=10)
    assert_allclose(model.oof_prediction_.sum(axis=1), 1)
    predicted = model.classes_[model.oof_prediction_.argmax(axis=1)]
    assert model.oof_score_ == accuracy_score(LABELS, predicted) > 0.8
    each = np.array([member.predict_proba(X) for member in model.estimators_])
    assert_allclose(each.sum(axis=2), 1)
    assert model.score(X, LABELS) > 0.85


def test_members_that_memorise_noise_lose_their_weight():
    rng = np.random.default_rng(0)
    rows, noise = rng.normal(size=(600, 20)), rng.normal(size=600)
    held, seen = (
        fit(StarEnsembleRegressor(random_state=0), rows[:150], noise[:150], **settings)
        for settings in ({"trees": False}, {"cv": None, "weights": "exact"})
    )
    assert held.weights_[:2].sum() > 0.6 > 0.1 > seen.weights_[:2].sum()
    assert held.score(rows[150:], noise[150:]) > -0.1
    assert seen.score(rows[150:], noise[150:]) < -0.2
    epochs = pd.DataFrame(held.history_).groupby("member").size()
    assert epochs.tolist() == [2, 4, 7, 13, 24, 8]


@pytest.mark.parametrize("cv", ["auto", 3, GroupKFold(3), "copies"])
def test_groups_and_copies_are_held_out_together(cv):
    rng = np.random.default_rng(0)
    groups = np.arange(240) // 4
    rows, noise = rng.normal(size=(60, 30))[groups], rng.normal(size=60)[groups]
    near = rows + 1e-3 * rng.normal(size=rows.shape)
    assert fit(DEFAULT, near, noise).oof_score_ > 0.3  # which is a leak
    if cv == "copies":
        model = fit(DEFAULT, rows, noise + 0.01 * rng.normal(size=240))
    else:
        model = fit(DEFAULT, near, noise, groups.astype(str)[:, None].tolist(), cv=cv)
    assert model.oof_score_ < 0.1


def test_oversampled_rows_of_whole_numbers_are_held_out_together():
    rng = np.random.default_rng(0)
    rows, y = rng.integers(0, 50, (220, 8)), np.arange(220) >= 200
    oversampled = np.r_[:200, np.repeat(np.arange(200, 220), 10)]
    model = fit(StarEnsembleClassifier(**QUICK), rows[oversampled], y[oversampled])
    assert model.oof_score_ < 0.7  # the labels are noise


def test_a_number_of_folds_is_stratified():
    class Counted(callbacks.Callback):
        def on_train_begin(self, net, X, y):
            seen.append((len(y), y.sum()))

    seen, net = [], classification_net(module__n_outputs=2, callbacks=[Counted()])
    classifier(net, n_members=1, star_epochs=0, cv=5).fit(X, (ROWS < 5) * 1)
    sizes, rare = np.transpose(seen)
    assert rare.tolist() == [4] * 5
    assert sizes.sum() == 4 * len(X)


def test_rows_held_out_twice_or_never():
    cv = ShuffleSplit(3, test_size=0.3, random_state=0)
    model = fit(DEFAULT, y=np.column_stack([VALUES, X[:, 3]]), cv=cv)
    held = np.isin(ROWS, [test for _, test in cv.split(X)])
    assert_array_equal(np.isfinite(model.oof_prediction_).all(axis=1), held)
    expected = r2_score(np.c_[VALUES, X[:, 3]][held], model.oof_prediction_[held])
    assert model.oof_score_ == pytest.approx(expected)
    assert expected > 0.9


@pytest.mark.parametrize(
    ("settings", "n_rows"),
    [
        ({"estimator": regression_net()}, 129),
        ({"weights": "exact"}, 129),
        ({"weights": "uniform"}, 129),
        ({"members": [FrozenEstimator(Ridge().fit(X, VALUES))]}, 129),
        ({}, 24),
    ],
)
def test_where_auto_is_none(settings, n_rows):
    data = X[:n_rows], VALUES[:n_rows]
    model = fit(DEFAULT)
    assert_array_equal(model.oof_prediction_, fit(DEFAULT, cv=5).oof_prediction_)
    with pytest.warns(UserWarning, match="groups has no effect"):
        model.set_params(**settings).fit(*data, groups=ROWS[:n_rows])
    assert not hasattr(model, "oof_score_")
    assert_array_equal(model.predict(X), fit(model, *data, cv=None).predict(X))


def test_each_fold_has_its_own_train_split_and_history():
    net = regression_net(mlp, train_split=ValidSplit(0.2))
    model = regressor(net, cv=2).fit(X, VALUES)
    history = pd.DataFrame(model.history_)
    assert history["fold"].tolist() == [0] * 12 + [1] * 12
    drawn = StarHistoryDisplay.from_estimator(model).valid_line_.get_ydata()
    assert_array_equal(drawn, history["valid_loss"][:12])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cv": "five"}, "cv, as a string"),
        ({"cv": 1}, "cv == 1"),
        ({"cv": 0.2}, "Expected `?cv"),
        ({"cv": 3, "groups": ROWS % 2}, r"only 2 group\(s\)"),
        ({"groups": ROWS[1:]}, "groups has the shape"),
        ({"cv": SPLIT, "groups": ROWS % 9}, "trains on groups that it holds out"),
        ({"cv": []}, "holds out no row"),
        ({"cv": [(ROWS, ROWS[:9])]}, "trains on rows that it holds out"),
        ({"cv": [(ROWS[:9], ROWS[:0])]}, "and held-out rows"),
        ({"cv": [(ROWS[:9], [500])]}, "positions in X"),
        (
            {
                "cv": 2,
                "estimator": regression_net(
                    train_split=ValidSplit(PredefinedSplit(ROWS % 2 - 1))
                ),
            },
            "splits each fold's",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_folds_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        fit(DEFAULT, **settings)
