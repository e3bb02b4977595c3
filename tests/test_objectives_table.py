"""Each objective in the table of docs/models.md is served, warned of or refused."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from catboost import CatBoostClassifier, CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats
from sklearn import ensemble
from sklearn import linear_model as lm
from sklearn.frozen import FrozenEstimator
from xgboost import XGBClassifier, XGBRegressor
from xgboost.core import XGBoostError

from skboost import LLBoostClassifier, LLBoostRegressor
from skboost._llboost.models import libraries

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
LIBRARIES = "sklearn", "xgboost", "lightgbm", "catboost"
X = np.random.default_rng(0).uniform(size=(60, 2))
VALUES, CLASSES = 0.1 + X[:, 0] / 4, np.digitize(X[:, 0], [0.3, 0.6])
# Copies of one far row, whose skewed targets tell the losses apart.
FAR, SKEWED = np.full((50, 2), 3.0), stats.beta(0.6, 4).ppf(np.linspace(0.01, 0.99, 50))
LEVEL, LEVELS = 0.8, [0.3, 0.8]
CATBOOST_OPTIONS = {
    "Quantile": f"alpha={LEVEL}",
    "MultiQuantile": "alpha=0.3,0.8",
    "Expectile": f"alpha={LEVEL}",
    "Huber": "delta=1",
    "Lq": "q=3",
    "Tweedie": "variance_power=1.3",
    "Focal": "focal_alpha=0.5;focal_gamma=2",
}
LIGHTGBM_ALIASES = {
    "regression": "regression_l2 l2 mean_squared_error mse l2_root "
    "root_mean_squared_error rmse",
    "regression_l1": "l1 mean_absolute_error mae",
    "mape": "mean_absolute_percentage_error",
    "cross_entropy": "xentropy",
    "cross_entropy_lambda": "xentlambda",
    "multiclass": "softmax",
    "multiclassova": "multiclass_ova ova ovr",
    "rank_xendcg": "xendcg xe_ndcg xe_ndcg_mart xendcg_mart",
}


def listed():
    """Return the table's first cell, library and name for each objective."""
    blocks = PAGE.read_text(encoding="utf-8").split("\n\n")
    table = next(block for block in blocks if block.startswith("| the patch minimises"))
    rows = ([c.strip() for c in line.split("|")[1:-1]] for line in table.splitlines())
    return [
        (claim, library, name.strip("`"))
        for claim, *cells in list(rows)[2:]
        for library, cell in zip(LIBRARIES, cells, strict=True)
        for name in filter(None, cell.split(", "))
    ]


def each(*words):
    cases = [case for case in listed() if any(word in case[0] for word in words)]
    ids = [f"{library}-{name}" for _, library, name in cases]
    return pytest.mark.parametrize(("claim", "library", "name"), cases, ids=ids)


def squared(y, predicted):
    return predicted - y, np.ones_like(y)


def fitted(library, name, classifier=False):
    y, multiclass = VALUES, re.match("multi[:c]|MultiClass|ov|softmax", name)
    if classifier or re.match("rank|lambdarank|xe_|xendcg|binary$", name):
        y = CLASSES if multiclass else (CLASSES > 0) * 1
    if re.match("MultiRMSE|SurvivalAft", name):
        y = np.c_[y, y + 1]
    elif re.match("MultiLogloss|MultiCrossEntropy", name):
        y = (X > 0.5) * 1
    objective = squared if name == "your own function" else name
    if library == "xgboost":
        kind, extra = XGBClassifier if classifier else XGBRegressor, {}
        if name == "reg:quantileerror":
            extra = {"quantile_alpha": np.array(LEVELS)}
        if name == "reg:expectileerror":
            pytest.importorskip("xgboost", "3.4")
            extra = {"expectile_alpha": LEVEL}
        # The wrapper has no way to give bounds of times, so the name is set afterwards.
        first = None if name == "survival:aft" else objective
        model = kind(objective=first, n_estimators=3, n_jobs=1, **extra).fit(X, y)
        return model if first else model.set_params(objective=name)
    if library == "lightgbm":
        kind = LGBMClassifier if classifier else LGBMRegressor
        small = {"n_estimators": 3, "n_jobs": 1, "min_child_samples": 3, "verbose": -1}
        model = kind(objective=objective, alpha=LEVEL, sigmoid=0.5, **small)
        if re.match("rank|lambdarank|xe_|xendcg", name):
            return super(kind, model).fit(X, y, group=[60])
        return model.fit(X, y)
    if name == "RMSPE":
        pytest.importorskip("catboost", "1.2.9")
    if library == "catboost":
        loss = ":".join(filter(None, [name, CATBOOST_OPTIONS.get(name)]))
        kind = CatBoostClassifier if classifier else CatBoostRegressor
        quiet = {"verbose": 0, "thread_count": 1, "allow_writing_files": False}
        return kind(iterations=3, depth=2, loss_function=loss, **quiet).fit(X, y)
    if name.endswith("Regressor"):
        settings = {"Quantile": {"quantile": LEVEL}, "Tweedie": {"power": 1.3}}
        return getattr(lm, name)(**settings.get(name[:-9], {})).fit(X, y)
    if classifier:
        return ensemble.GradientBoostingClassifier(loss=name, n_estimators=3).fit(X, y)
    if name == "huber":
        return ensemble.GradientBoostingRegressor(loss=name, n_estimators=3).fit(X, y)
    model = ensemble.HistGradientBoostingRegressor(name, quantile=LEVEL, max_iter=3)
    return model.fit(X, y)


def patch(model, X_new, y_new, **settings):
    kind = LLBoostClassifier if hasattr(model, "predict_proba") else LLBoostRegressor
    settings = {"kernel": "laplacian", "length_scale": 1.0, "gamma": 100} | settings
    return kind(FrozenEstimator(model), protect=X, **settings).fit(X_new, y_new)


def best_constant(claim, n_outputs):
    """Return the range in which the loss has its minimum on the skewed targets."""
    if "absolute" in claim or "pinball" in claim:
        levels = 0.5 if "absolute" in claim else LEVELS if n_outputs > 1 else LEVEL
        return np.quantile(SKEWED, np.add.outer([-0.03, 0.03], levels))
    if "Huber" in claim:
        return np.median(SKEWED), 0.95 * SKEWED.mean()

    def pull(value):
        level = LEVEL if "expectile" in claim else 0.5
        return np.where(value < SKEWED, level, 1 - level) @ (SKEWED - value)

    return optimize.brentq(pull, 0, 1) + np.array([-1e-3, 1e-3])


def test_every_row_is_run():
    assert len({claim for claim, _, _ in listed()}) == 12
    words = "error|loss|deviance|cross-entropy|refused"
    assert all(re.search(words, claim) for claim, _, _ in listed())


@each("error", "loss", "deviance", "regressor's")
def test_a_regressor_moves_to_the_minimum_of_its_loss(claim, library, name):
    model = fitted(library, name)
    n_outputs = model.predict(X[:1]).size
    y = SKEWED if n_outputs == 1 else np.c_[SKEWED, SKEWED]
    shown = "custom" if name == "your own function" else name
    settings = {"scoring": "r2"} if "scoring" in claim else {}
    if settings:
        with pytest.raises(ValueError, match=f"'{shown}'.*must_fix.*scoring"):
            patch(model, FAR, y)
    patched = patch(model, FAR, y, **settings)
    assert_array_equal(patched.predict(X), model.predict(X))
    low, high = best_constant(claim, n_outputs)
    predicted = patched.predict(FAR[:1])[0]
    assert np.all((low < predicted) & (predicted < high))
    if "stay" in claim:  # a step, which a plain sum would overshoot
        line = np.c_[np.linspace(2, 4, 50), FAR[:, 1]]
        steep = np.where(line[:, 0] < 3, 0.999, 0.001)
        around = patch(model, line, steep).predict(line + 0.01)
        assert 0 < around.min() < 0.01
        assert around.max() <= (1 if "between" in claim else np.inf)


@each("classifier's")
def test_a_classifiers_methods_agree(claim, library, name):
    model = fitted(library, name, classifier=True)
    y = (X[:, 1] * len(model.classes_)).astype(int)
    patched, rows = patch(model, X + 2, y, gamma=30), np.r_[X + 2, 4 * X]
    assert patched.score(X + 2, y) > 0.9
    assert_array_equal(patched.predict(X), model.predict(X).ravel())
    assert_array_equal(patched.predict_proba(X), model.predict_proba(X))
    shares, scores = patched.predict_proba(rows), patched.decision_function(rows)
    assert_allclose(shares.sum(axis=1), 1, rtol=1e-6)
    assert_array_equal(shares.argmax(axis=1), patched.predict(rows))
    by_score = scores > 0 if scores.ndim == 1 else scores.argmax(axis=1)
    assert_array_equal(by_score, patched.predict(rows))


@each("refused")
def test_the_rest_is_refused_by_name(claim, library, name):
    model = fitted(library, name, bool(re.match("binary|Multi", name)))
    with pytest.raises(ValueError, match=f"objective '{name}'"):
        patch(model, FAR, np.arange(50) % 2)


def test_the_table_has_all_of_xgboosts_objectives():
    with pytest.raises(XGBoostError) as caught:
        XGBRegressor(objective="none").fit(X, VALUES)
    known = set(re.findall(r"Objective candidate: (\S+)", str(caught.value)))
    ours = {name for _, library, name in listed() if library == "xgboost"}
    assert known - ours == {"reg:linear"}
    with warnings.catch_warnings(action="ignore"):  # that the alias is deprecated
        assert libraries.read_objective(fitted("xgboost", "reg:linear")).name in ours


@pytest.mark.parametrize("name", LIGHTGBM_ALIASES)
def test_lightgbms_aliases_are_read_as_their_objective(name):
    for alias in LIGHTGBM_ALIASES[name].split():
        model = fitted("lightgbm", alias, name.startswith("multi"))
        assert libraries.read_objective(model).name == name
