"""Added trees with every other option, and the rules that they give."""

import pickle

import numpy as np
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier, XGBRegressor

from skboost import FeatureSubspace, LLBoostClassifier, LLBoostRegressor
from skboost._llboost.trees import boosting
from skboost.exceptions import ConflictError, HeadKeptWarning

FEW = {"n_estimators": 8, "max_depth": 3, "n_jobs": 1}
LGB = FEW | {"verbose": -1, "min_child_samples": 5, "learning_rate": 0.3}


def rows(seed, n_rows, shift=0.0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(n_rows, 3)) + np.array([shift, 0, 0])
    return X, X[:, 1] + (X[:, 0] > 1) * (3 * X[:, 2] - 1)


OLD, NEW, TEST = rows(0, 150), rows(1, 80, 1.1), rows(2, 300, 1.1)
MODEL = LGBMRegressor(**LGB).fit(*OLD)


def patch(model=MODEL, protect=OLD[0], **parameters):
    kind = LLBoostClassifier if is_classifier(model) else LLBoostRegressor
    usual = {"max_trees": 8, "random_state": 0}
    return kind(FrozenEstimator(model), protect=protect, **usual | parameters)


def test_a_segment_is_learned_and_unseen_old_rows_stay():
    patched, unseen = patch(max_trees=20).fit(*NEW), rows(3, 1000)[0]
    assert patched.score(*TEST) > 0.8
    assert 0 < patched.n_trees_ <= 20
    assert_array_equal(patched.predict(unseen), MODEL.predict(unseen))
    assert not patched.rules_


def test_rows_outside_the_sample_block_leaves_and_are_gone_round(monkeypatch):
    monkeypatch.setattr(boosting, "MAX_SAMPLE", 20)
    protect = np.vstack([OLD[0], rows(3, 12, 1.1)[0]])
    patched = patch(protect=protect, max_trees=20).fit(*NEW)
    assert_array_equal(patched.predict(protect), MODEL.predict(protect))
    assert patched.score(*TEST) > 0.4 > MODEL.score(*TEST)


def test_a_small_second_segment_is_not_shut_out():
    X, y = rows(1, 150, 1.1)
    X[:10], y[:10] = X[:10] - [1.1, 0, 2], 9
    assert patch().fit(X, y).predict([[0.5, 0.5, -1.5]]) > 3


def test_noise_seldom_adds_trees_and_does_little_harm():
    noise, kept = np.random.default_rng(0).normal(size=(5, 80)), 0
    for errors in noise:
        patched = patch().fit(NEW[0], MODEL.predict(NEW[0]) + errors)
        kept += (patched.status_, patched.n_trees_) == ("weak_evidence", 0)
        assert np.mean((patched.predict(TEST[0]) - MODEL.predict(TEST[0])) ** 2) < 0.1
    assert kept >= 4


def test_rows_of_a_group_are_held_out_together():
    with pytest.warns(HeadKeptWarning, match="4 distinct"):
        patch().fit(*NEW, groups=np.arange(80) % 4)


def test_weights_count_as_copies_in_any_order():
    weights = np.arange(80) % 3
    copies = np.random.default_rng(0).permutation(np.repeat(np.arange(80), weights))
    weighted = patch().fit(*NEW, sample_weight=weights)
    repeated = patch(protect=OLD[0][::-1]).fit(NEW[0][copies], NEW[1][copies])
    assert_allclose(weighted.predict(TEST[0]), repeated.predict(TEST[0]))


def test_gamma_bounds_the_leaves_and_says_what_a_fix_needs():
    free = patch().fit(*NEW)
    assert free.gamma_ == pytest.approx(np.linalg.norm(free.perturbation_))
    bound = patch(gamma=free.gamma_ / 2).fit(*NEW)
    assert 0.999 < np.linalg.norm(bound.perturbation_) / bound.gamma_ <= 1
    row, target = NEW[0][:1], MODEL.predict(NEW[0][:1]) + 2
    with pytest.raises(ConflictError, match=r"gamma=2\.02"):
        patch(gamma=1.0).fit(row, target, must_fix=True)


def test_max_change_rate_stops_among_the_rounds():
    X, y = rows(1, 150)
    y, holdout, fixed = y + X[:, 2], rows(3, 1500)[0], np.arange(150) < 2
    free = patch(holdout=holdout).fit(X, y, must_fix=fixed)
    limited = patch(holdout=holdout, max_change_rate=free.change_rate_ * 0.7)
    limited.fit(X, y, must_fix=fixed)
    moved = ~np.isclose(limited.predict(holdout), MODEL.predict(holdout))
    assert 0 < moved.mean() <= limited.max_change_rate
    assert 2 < limited.n_trees_ < free.n_trees_
    assert [rule.position for rule in limited.rules_] == [0, 1]
    assert_allclose(limited.predict(X[:2]), y[:2])
    assert_array_equal(limited.predict(OLD[0]), MODEL.predict(OLD[0]))


def test_later_rounds_keep_earlier_rows_right():
    model = LGBMClassifier(**LGB).fit(OLD[0], OLD[1] > 0.5)
    patched = patch(model).partial_fit(NEW[0], NEW[1] > 0.5)
    right = patched.predict(NEW[0]) == (NEW[1] > 0.5)
    patched.partial_fit(TEST[0][:150], TEST[1][:150] <= 0.5)
    assert_array_equal(patched.predict(NEW[0])[right], (NEW[1] > 0.5)[right])
    assert_array_equal(patched.predict_proba(OLD[0]), model.predict_proba(OLD[0]))


@pytest.mark.parametrize(
    "inner", [XGBClassifier(**FEW), RandomForestClassifier(**FEW, random_state=0)]
)
def test_a_threshold_around_a_pipeline_decides_what_is_kept_and_fixed(inner):
    model = FixedThresholdClassifier(
        make_pipeline(StandardScaler(), inner), threshold=0.85
    )
    model.fit(OLD[0], OLD[1] > 0.5)
    X, y = rows(1, 80, 0.6)
    fixed = (model.predict(X) != (y > 0.5)) & (np.arange(80) < 30)
    shipped = patch(model, preserve="labels").fit(X, y > 0.5, must_fix=fixed).estimator_
    assert type(shipped) is FixedThresholdClassifier
    native = type(shipped.estimator_[-1]) is type(inner)
    assert native == isinstance(inner, XGBClassifier)
    assert_array_equal(shipped.predict(OLD[0]), model.predict(OLD[0]))
    assert fixed.sum() > 2
    assert_array_equal(shipped.predict(X[fixed]), y[fixed] > 0.5)


def test_a_monotone_model_stays_monotone_through_two_patches():
    model = XGBRegressor(**FEW, monotone_constraints=(0, 1, 0)).fit(*OLD)
    for _ in range(2):
        model = patch(model).fit(NEW[0], NEW[1] - 3 * NEW[0][:, 1]).estimator_
    line = np.c_[np.full(50, 1.5), np.linspace(0, 1, 50), np.full(50, 0.5)]
    assert np.diff(model.predict(line)).min() >= 0
    assert model.predict(line).mean() < 0


def test_several_outputs_of_any_model_are_learned_fixed_and_pickled():
    model = Ridge().fit(OLD[0], np.c_[OLD[1], -OLD[1]])
    y = np.c_[NEW[1], -NEW[1]]
    patched = patch(model, trees=True).fit(NEW[0], y, must_fix=np.arange(80) < 1)
    shipped = pickle.loads(pickle.dumps(patched.estimator_))
    assert_allclose(shipped.predict(NEW[0][:1]), y[:1])
    assert_array_equal(shipped.predict(OLD[0]), model.predict(OLD[0]))
    assert shipped.score(TEST[0], np.c_[TEST[1], -TEST[1]]) > 0.5
    assert list(patched.rules_[0].change) == [0, 1]


def test_wide_sparse_rows_are_fixed_by_their_own_columns():
    X = sparse.random(61, 5000, density=0.02, format="csr", random_state=0)
    model = XGBRegressor(**FEW).fit(X[:60], OLD[1][:60])
    patched = patch(model, X[:60]).fit(X[60:], [7.0], must_fix=True)
    assert patched.predict(X[60:]) == pytest.approx(7)
    assert_array_equal(patched.predict(X[:60]), model.predict(X[:60]))


def test_a_copy_of_a_protected_row_moves_only_as_far_as_that_may():
    X, target = OLD[0][[7]], MODEL.predict(OLD[0][[7]]) + 1
    with pytest.raises(ConflictError, match=r"protected rows \[7\]"):
        patch(max_drift=0.9).fit(X, target, must_fix=True)
    patched = patch(max_drift=1.1).fit(X, target, must_fix=True)
    moved = patched.predict(OLD[0]) != MODEL.predict(OLD[0])
    assert np.flatnonzero(moved).tolist() == [7]
    with pytest.raises(ConflictError, match=r"new rows \[0, 2\]"):
        patch().fit(NEW[0][[0, 1, 0]], [1.0, 2.0, 3.0], must_fix=True)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"rank": 1}, "no rank"),
        ({"solver": "random"}, "random solver"),
        ({"trees": True, "kernel": "rbf"}, "Give one"),
        ({"length_scale": 1.0}, "belongs to a kernel"),
        ({"protect": FeatureSubspace.from_array(OLD[0])}, "Set protect to the rows"),
        ({"trees": False}, "trees=True"),
        ({"trees": 1}, "trees must be"),
        ({"max_trees": 0}, "max_trees must be"),
    ],
)
def test_what_trees_do_not_serve_is_refused(parameters, message):
    with pytest.raises(ValueError, match=message):
        patch(**parameters).fit(*NEW)


def test_copies_of_protected_rows_leave_no_room():
    with pytest.warns(HeadKeptWarning, match="copies of protected"):
        assert patch().fit(OLD[0], OLD[1] + 1).status_ == "no_direction"


def test_rows_that_rounding_pushes_too_far_are_left_alone(monkeypatch):
    monkeypatch.setattr("skboost._llboost.core.job.sum_rounding", lambda head: 0.0)
    model, (X, y) = XGBRegressor(**FEW).fit(OLD[0], OLD[1] + 1000), rows(1, 80)
    # Float32 is this coarse near 1,000, so a row at the limit is rounded beyond it.
    limit = 100.9 * 2.0**-14
    patched = patch(model, OLD[0][:20], max_drift=limit, max_trees=3)
    patched.fit(X, y + 1001, must_fix=np.arange(80) < 1)
    assert (
        np.abs(patched.predict(OLD[0][:20]) - model.predict(OLD[0][:20])).max() <= limit
    )
    assert patched.n_trees_ > 1
    assert patched.predict(X[:1]) == pytest.approx(y[0] + 1001)
