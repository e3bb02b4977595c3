"""Defaults give the right result, or raise and name the way out."""

import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from catboost import CatBoostRegressor
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge

from skboost import LLBoostClassifier, LLBoostRegressor

LGB = {"n_estimators": 10, "verbose": -1, "n_jobs": 1}
XGB = {"n_estimators": 10, "max_depth": 3, "n_jobs": 1}
CAT = {"iterations": 10, "verbose": 0, "thread_count": 1, "allow_writing_files": False}
OLD, NEW, TEST = np.split(np.random.default_rng(0).normal(size=(2000, 3)), [400, 600])
APART = np.array([0, 0, 8])
NOISE = np.random.default_rng(1).normal(size=2000)


def patch(model, protect=OLD, **parameters):
    kind = LLBoostClassifier if is_classifier(model) else LLBoostRegressor
    weights = parameters.get("kernel") or hasattr(model, "coef_")
    usual = {"random_state": 0} | ({} if weights else {"max_trees": 15})
    return kind(FrozenEstimator(model), protect=protect, **usual | parameters)


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        (LogisticRegression(), {}),
        (LogisticRegression(), {"kernel": "laplacian"}),
        (lgb.LGBMClassifier(**LGB, min_child_samples=3), {}),
    ],
)
def test_picked_mistakes_are_refused_and_an_always_wrong_segment_is_not(
    model, parameters
):
    X = np.random.default_rng(0).normal(size=(500, 60))
    y = X[:, 0] + NOISE[:500] > 0
    model.fit(X[:40], y[:40])
    wrong = 40 + np.flatnonzero(model.predict(X[40:]) != y[40:])
    patched = patch(model, X[:40], **parameters)
    with pytest.raises(ValueError, match="no fair sample"):
        patched.fit(X[wrong], y[wrong])
    segment = X[40:] + 8 * (np.arange(60) == 1)
    segment = segment[model.predict(segment)]
    never = np.zeros(len(segment), bool)
    assert patched.fit(segment[::2], never[::2]).score(segment[1::2], never[1::2]) > 0.8


@pytest.mark.parametrize(
    "model",
    [
        lgb.LGBMRegressor(objective="mape", **LGB),
        CatBoostRegressor(loss_function="MAPE", **CAT),
        CatBoostRegressor(loss_function="RMSPE", **CAT),
    ],
)
def test_a_model_of_relative_errors_gains_in_those(model):
    power = 2 if "RMSPE" in str(model.get_params()) else 1
    if power == 2:
        pytest.importorskip("catboost", "1.2.9")
    y = np.exp(3 + NOISE)
    patched = patch(model.fit(OLD, y[:400])).fit(NEW + APART, 3 * y[400:600])
    before, after = (
        np.mean(np.abs(each.predict(TEST + APART) / (3 * y[600:]) - 1) ** power)
        for each in (model, patched)
    )
    assert after < before


@pytest.mark.parametrize("objective", ["poisson", "gamma", "tweedie"])
def test_few_trees_under_a_log_link_do_not_overshoot(objective):
    model = lgb.LGBMRegressor(objective=objective, **LGB).fit(
        OLD, np.exp(OLD[:, 0] / 9)
    )
    patched = patch(model, max_trees=2).fit(NEW + APART, np.full(200, 14.0))
    assert 5 < patched.predict(TEST + APART).mean() < 15


def test_patched_quantiles_seldom_cross_and_cover():
    levels = np.array([0.1, 0.5, 0.9])
    model = xgb.XGBRegressor(
        objective="reg:quantileerror", quantile_alpha=levels, **XGB
    )
    model.fit(OLD, OLD[:, 0] + NOISE[:400])
    y = 2 * np.r_[NEW, TEST][:, 1] + NOISE[400:]
    patched = patch(model, max_trees=60).fit(NEW + APART, np.tile(y[:200, None], 3))
    low, middle, high = patched.predict(TEST + APART).T
    assert np.mean((low > middle) | (middle > high)) < 0.1
    assert 0.7 < np.mean((low < y[200:]) & (y[200:] < high)) < 0.9


@pytest.mark.parametrize("objective", ["poisson", "regression"])
def test_an_init_score_is_not_learned_a_second_time(objective):
    exposure, model = np.full(400, 9.0), lgb.LGBMRegressor(objective=objective, **LGB)
    model.fit(OLD, exposure * np.exp(OLD[:, 0] / 3), init_score=np.log(exposure))
    with pytest.raises(ValueError, match=r"init_score.*sample_weight"):
        patch(model).fit(NEW + APART, np.full(200, 18.0))
    patched = patch(model).fit(NEW + APART, np.full(200, 2.0), exposure[:200])
    assert patched.predict(TEST + APART).mean() == pytest.approx(2, rel=0.1)


def test_balanced_classes_are_not_taken_for_an_init_score():
    y = OLD[:, 0] > np.median(OLD[:, 0])
    patched = patch(lgb.LGBMClassifier(**LGB).fit(OLD, y))
    assert patched.fit(NEW + APART, NEW[:, 1] > 0).status_ == "boosted"


def test_one_against_all_keeps_its_class_weights():
    y = np.where(np.r_[OLD, NEW, TEST][:, 0] + NOISE > 2, 2, np.arange(2000) % 2)
    model = lgb.LGBMClassifier(objective="multiclassova", is_unbalance=True, **LGB)
    patched = patch(model.set_params(num_leaves=3).fit(OLD, y[:400]))
    rare = TEST[y[600:] == 2] + APART
    recall = np.mean(patched.fit(NEW + APART, y[400:600]).predict(rare) == 2)
    assert recall > np.mean(model.predict(rare) == 2) - 0.1


@pytest.mark.parametrize(
    "model",
    [
        CatBoostRegressor(ignored_features=[2], **CAT),
        lgb.LGBMRegressor(feature_contri=[1, 1, 0], **LGB),
        lgb.LGBMRegressor(interaction_constraints=[[0, 1]], **LGB),
    ],
)
def test_an_ignored_column_stays_ignored(model):
    patched = patch(model.fit(OLD, OLD[:, 0])).fit(NEW[:3], [9.0] * 3, must_fix=True)
    assert_allclose(patched.predict(NEW[:3] + APART), 9)


@pytest.mark.parametrize(
    "model",
    [
        xgb.XGBRegressor(interaction_constraints="[[0, 1], [2]]", **XGB),
        lgb.LGBMRegressor(interaction_constraints=[[0, 1], [2]], **LGB),
        HistGradientBoostingRegressor(interaction_cst="pairwise", max_iter=3),
    ],
)
@pytest.mark.parametrize("kernel", [None, "laplacian"])
def test_interaction_constraints_are_not_broken(model, kernel):
    with pytest.raises(ValueError, match="interaction constraints"):
        patch(model.fit(OLD, OLD[:, 0]), kernel=kernel).fit(NEW, NEW[:, 1])


def test_monotone_columns_of_a_loaded_xgboost_are_read_from_its_trees():
    model = xgb.XGBRegressor(monotone_constraints=(0, -1, 0), n_estimators=10)
    raw = model.fit(OLD, OLD @ [1, -1, 1] + NOISE[:400]).get_booster().save_raw()
    (loaded := xgb.XGBRegressor()).load_model(raw)
    (rule,) = patch(loaded).fit(NEW[:1], [9.0], must_fix=True).rules_
    assert {condition.column for condition in rule.conditions} == {"x0", "x2"}


def test_a_model_that_reads_the_patch_in_another_way_is_refused():
    class Capped(lgb.LGBMRegressor):
        def predict(self, X):
            return super().predict(X, num_iteration=10)

    with pytest.raises(ValueError, match="reads the patch in another way"):
        patch(Capped(**LGB).fit(OLD, OLD[:, 0])).fit(NEW + APART, NEW[:, 0] + 5)
    early = lgb.LGBMClassifier(pred_early_stop=True, **LGB).fit(OLD, OLD[:, 0] > 0)
    with pytest.raises(ValueError, match="pred_early_stop"):
        patch(early).fit(NEW + APART, NEW[:, 1] > 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_moves_of_large_predictions_count_as_changes(dtype):
    unit = 7200 if dtype is np.float32 else 1  # seconds, on top of a date
    model = xgb.XGBRegressor(**XGB) if dtype is np.float32 else Ridge()
    model.fit(OLD, 1.7e9 + unit * OLD[:, 0])
    patched = patch(model, OLD[:30], holdout=TEST, trees=True)
    patched.fit(NEW, 1.7e9 + unit * (NEW[:, 0] + NEW[:, 1]))
    moves = np.abs(patched.predict(TEST) - model.predict(TEST))
    assert patched.change_rate_ >= np.mean(moves > unit / 10) > 0.2
    assert_array_equal(patched.predict(OLD[:30]), model.predict(OLD[:30]))
