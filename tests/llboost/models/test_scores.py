"""A correction moves the scores that a model's real outputs follow from."""

import pickle
from functools import partial

import lightgbm
import numpy as np
import pytest
import xgboost
from catboost import CatBoostClassifier
from numpy.testing import assert_allclose, assert_array_equal
from problems import booster_for
from sklearn import ensemble
from sklearn import linear_model as lm
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import fbeta_score, make_scorer
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, PowerTransformer, StandardScaler

from skboost._llboost.models import libraries
from skboost.exceptions import HeadKeptWarning

RNG = np.random.default_rng(0)
OLD, NEW = RNG.normal(size=(80, 3)), RNG.normal(size=(60, 3)) + np.array([0, 0, 2])
NOISY = OLD[:, 0] + 0.7 * RNG.normal(size=80)
FIX = np.arange(60) < 4
XGB = {"n_estimators": 5, "n_jobs": 1}
LGBM = XGB | {"min_child_samples": 5, "verbose": -1}
CAT = {"iterations": 5, "verbose": 0, "thread_count": 1, "allow_writing_files": False}
KERNEL = {"kernel": "laplacian", "length_scale": 2.0, "gamma": 30}


def patch(model, y, must_fix=FIX, **settings):
    patched = booster_for(FrozenEstimator(model), protect=OLD, **settings)
    return pickle.loads(pickle.dumps(patched.fit(NEW, y, must_fix=must_fix)))


@pytest.mark.parametrize(
    ("model", "cuts"),
    [
        (ensemble.AdaBoostClassifier(n_estimators=5), [-0.5, 0.5]),
        (lm.SGDClassifier("modified_huber", random_state=0), [0]),
        (lm.SGDClassifier("log_loss", random_state=0), [-0.5, 0.5]),
        (OneVsRestClassifier(lm.LogisticRegression()), [-0.5, 0.5]),
        (
            lightgbm.LGBMClassifier(
                boosting_type="rf", subsample=0.5, subsample_freq=1, **LGBM
            ),
            [0],
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_scores_that_are_no_logits_stay_and_agree(model, cuts):
    model.fit(OLD, np.digitize(NOISY, cuts))
    y, rows = np.digitize(NEW[:, 1], cuts), np.r_[NEW, 2 * NEW, 2 * OLD]
    patched = patch(model, y, **KERNEL | {"gamma": 200})
    assert_array_equal(patched.predict(NEW[FIX]), y[FIX])
    assert_array_equal(patched.predict_proba(rows).argmax(1), patched.predict(rows))
    for method in ("predict", "predict_proba", "decision_function"):
        if hasattr(model, method):
            after, before = (getattr(m, method)(OLD) for m in (patched, model))
            assert_array_equal(after, before)


def with_its_own_threshold(X, y):
    model = CatBoostClassifier(**CAT).fit(X, y)
    model.set_probability_threshold(0.6)
    return model


def around_fitted(inner, X, y, **settings):
    return FixedThresholdClassifier(inner.fit(X, y), **settings)


FOREST = ensemble.RandomForestClassifier(4, random_state=0)
SCALED = make_pipeline(StandardScaler(), xgboost.XGBClassifier(**XGB))
RECALL_OF_0 = make_scorer(fbeta_score, beta=2, pos_label=0)
LINEAR = [
    partial(
        around_fitted,
        make_pipeline(StandardScaler(), lm.LogisticRegression()),
        threshold=0.6,
    ),
    partial(around_fitted, lm.LogisticRegression(), threshold=0.2),
    TunedThresholdClassifierCV(lm.LogisticRegression(), scoring=RECALL_OF_0, cv=2).fit,
]
OTHERS = [
    FixedThresholdClassifier(FOREST, threshold=0.25).fit,  # many rows lie on it
    FixedThresholdClassifier(FOREST, threshold=0.5, pos_label=0).fit,
    partial(around_fitted, SCALED, threshold=0.7),
    make_pipeline(
        StandardScaler(),
        FixedThresholdClassifier(lm.RidgeClassifier(), threshold=0.3, pos_label=0),
    ).fit,
    FixedThresholdClassifier(
        ensemble.GradientBoostingClassifier(loss="exponential", n_estimators=5),
        threshold=0.35,
    ).fit,
    with_its_own_threshold,
]


@pytest.mark.filterwarnings("ignore:The fixes take a step")
@pytest.mark.parametrize(
    ("fit", "settings"),
    [(fit, {}) for fit in LINEAR] + [(f, KERNEL) for f in LINEAR[2:] + OTHERS],
)
def test_labels_are_kept_and_fixed_at_any_threshold(fit, settings):
    model = fit(OLD, (NOISY > 0) * 1)
    y = model.predict(NEW + np.array([0.3, 0, 0]))
    wrong = np.flatnonzero(model.predict(NEW) != y)
    fix = np.arange(60) == wrong[NEW[wrong, 2].argmax()]
    patched = patch(model, y, fix, preserve="labels", **settings)
    assert patched.status_ == "boosted"
    if not isinstance(model, CatBoostClassifier):
        assert type(patched.estimator_) is type(model)
    assert_array_equal(patched.predict(OLD), model.predict(OLD))
    assert_array_equal(patched.predict(NEW[fix]), y[fix])


def under(regressor, transformer=None):
    logs = {} if transformer else {"func": np.log, "inverse_func": np.exp}
    return TransformedTargetRegressor(regressor, transformer=transformer, **logs)


POISSON = ensemble.HistGradientBoostingRegressor("poisson", max_iter=5)
SHARES = partial(xgboost.XGBRegressor, objective="reg:logistic", **XGB)


@pytest.mark.parametrize(
    "model",
    [
        under(make_pipeline(StandardScaler(), xgboost.XGBRegressor(**XGB))),
        under(POISSON, MaxAbsScaler()),
        under(lm.Ridge(), PowerTransformer("box-cox")),
        lightgbm.LGBMRegressor(reg_sqrt=True, **LGBM),
        SHARES(),
    ],
    ids=["log", "scaled counts", "box-cox", "root", "shares"],
)
def test_promises_are_in_the_units_of_predict(model):
    model.fit(OLD, np.exp(NOISY / 2) / 8)
    y = np.exp(NEW[:, 1]) / 25
    limited = patch(model, y, None, max_drift=1e-3, **KERNEL | {"gamma": 0.7})
    drift = np.abs(limited.predict(OLD) - model.predict(OLD)).max()
    assert drift == pytest.approx(limited.train_drift_, rel=1e-3)
    assert 0.99e-3 < drift <= 1e-3
    patched = patch(model, y, **KERNEL)
    assert_array_equal(patched.predict(OLD), model.predict(OLD))
    assert_allclose(patched.predict(NEW[FIX]), y[FIX], rtol=1e-5)
    assert patched.predict(NEW * 1.1).min() > 0
    assert patched.score(NEW, y) > 0.7


@pytest.mark.parametrize("objective", ["reg:logistic", "count:poisson"])
def test_a_linear_booster_is_checked_on_its_predictions(objective):
    model = xgboost.XGBRegressor(booster="gblinear", objective=objective, **XGB)
    model.fit(OLD, np.exp(NOISY / 2) / 8)
    patched = patch(model, np.exp(NEW[:, 1]) / 25, None, max_drift=0.02, gamma=5)
    assert type(patched.estimator_) is type(model)
    assert 0.019 < np.abs(patched.predict(OLD) - model.predict(OLD)).max() <= 0.02


@pytest.mark.parametrize(
    ("model", "target", "message"),
    [
        (SHARES(), 2.0, "between 0 and 1"),
        (SHARES(), 1.0, "never predicts"),
        (under(lm.Ridge()), -1.0, "transforms its targets"),
    ],
)
def test_targets_beyond_a_models_range_are_named(model, target, message):
    model.fit(OLD, np.exp(NOISY / 2) / 8)
    with pytest.raises(ValueError, match=message):
        patch(model, np.full(60, target), **KERNEL)


@pytest.mark.parametrize("method", ["predict", "predict_proba"])
def test_the_last_check_calls_the_returned_model(method):
    """Here one method has a rule of its own, once the weights are not the old ones."""
    wide = RNG.normal(size=(70, 30))
    model = type("Model", (lm.LogisticRegression,), {})()
    old = model.fit(wide[:10], wide[:10, 0] > 0).coef_.copy()

    def moody(self, X):
        values = getattr(lm.LogisticRegression, method)(self, X)
        return values if np.array_equal(self.coef_, old) else values[::-1]

    setattr(type(model), method, moody)
    preserve = "labels" if method == "predict" else "outputs"
    patched = booster_for(FrozenEstimator(model), protect=wide[:10], preserve=preserve)
    with pytest.warns(HeadKeptWarning):
        patched.set_params(gamma=3).fit(wide[10:], wide[10:, 0] > 0)
    assert_array_equal(patched.coef_, old)


@pytest.mark.parametrize(
    ("names", "parameter", "value", "field"),
    [
        (("reg:quantileerror", "quantile"), "quantile_alpha", 0.1, "levels"),
        (("reg:tweedie", "tweedie"), "tweedie_variance_power", 1.2, "power"),
        (("reg:logistic", "binary"), "scale_pos_weight", 3, "positive_weight"),
    ],
)
def test_a_file_keeps_the_objective(names, parameter, value, field, tmp_path):
    path, y = tmp_path / "model.json", 1.0 * (NOISY > 0)
    first = xgboost.XGBRegressor(objective=names[0], **{parameter: value}, **XGB)
    first.fit(OLD, y).save_model(path)
    (wrapper := xgboost.XGBRegressor()).load_model(path)
    same = {parameter.removeprefix("quantile_"): value}
    second = lightgbm.LGBMRegressor(objective=names[1], **same, **LGBM).fit(OLD, y)
    native = lightgbm.Booster(model_str=second.booster_.model_to_string())
    for model in (wrapper, xgboost.Booster(model_file=path), native):
        assert_allclose(
            getattr(libraries.read_objective(model), field), value, rtol=1e-6
        )


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (xgboost.XGBClassifier(scale_pos_weight=4, **XGB), 0.8),
        (lightgbm.LGBMClassifier(scale_pos_weight=2, class_weight={1: 2}, **LGBM), 0.8),
        (CatBoostClassifier(scale_pos_weight=4, **CAT), 0.8),
        (CatBoostClassifier(class_weights={0: 4, 1: 1}, **CAT), 0.2),
    ],
    ids=["xgboost", "lightgbm", "catboost", "catboost by label"],
)
def test_class_weights_count(model, expected):
    far = np.full((20, 3), 30 * (0.5 - expected))  # where the model says otherwise
    model = FrozenEstimator(model.fit(OLD, (NOISY > 0) * 1))
    patched = booster_for(model, protect=OLD, **KERNEL)
    patched.fit(far, np.arange(20) % 2)
    assert patched.predict_proba(far)[0, 1] == pytest.approx(expected, abs=0.01)
