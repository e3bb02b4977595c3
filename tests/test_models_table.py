"""Each row of the table in docs/models.md says what happens to those models."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from catboost import CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from numpy.testing import assert_allclose
from sklearn import ensemble, svm
from sklearn import linear_model as lm
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.cross_decomposition import PLSRegression
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor
from skorch import NeuralNetClassifier
from xgboost import XGBClassifier, XGBRegressor

from skboost import (
    LLBoostClassifier,
    LLBoostRegressor,
    StarEnsembleRegressor,
    make_head,
)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
OLD, NEW = slice(24), slice(24, None)
X = np.random.default_rng(0).uniform(size=(120, 40))
TARGETS = {
    "values": np.exp(X[:, :3].sum(axis=1)),
    "outputs": X[:, :2] + X[:, 2:4],
    "binary": (X[:, 0] > X[:, 1]) * 1,
    "classes": X[:, :3].argmax(axis=1),
    "labels": (X[:, :3] > 0.5) * 1,
}
LOGISTIC = lm.LogisticRegression()
MLP = {"hidden_layer_sizes": 60, "max_iter": 20, "random_state": 0}
FEW_TREES = {"n_estimators": 5, "n_jobs": 1, "random_state": 0}
LIGHTGBM = FEW_TREES | {"min_child_samples": 3, "verbose": -1}


class Net(torch.nn.Sequential):
    def __init__(self):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            layers = torch.nn.Linear(40, 60), torch.nn.Tanh(), torch.nn.Linear(60, 3)
        super().__init__(*layers, torch.nn.Softmax(dim=-1))

    def forward(self, rows):
        return super().forward(rows.float())


def on(targets, *models):
    return [(targets, model) for model in models]


CASES = {
    "`LinearRegression`, `Ridge`, `Lasso`, `LinearSVR`, `PLSRegression`": on(
        "values",
        lm.LinearRegression(),
        lm.Ridge(),
        lm.Lasso(0.1),
        svm.LinearSVR(random_state=0),
        PLSRegression(),
    ),
    "`LogisticRegression`, `RidgeClassifier`, `SGDClassifier`, `LinearSVC`, "
    "`LinearDiscriminantAnalysis`": on(
        "classes",
        LOGISTIC,
        lm.RidgeClassifier(),
        lm.SGDClassifier(alpha=1, random_state=0),
        svm.LinearSVC(random_state=0),
        LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.5),
    ),
    "`QuantileRegressor`, `HuberRegressor`": on(
        "values", lm.QuantileRegressor(alpha=0.01), lm.HuberRegressor()
    ),
    "`PoissonRegressor`, `GammaRegressor`, `TweedieRegressor`": on(
        "values",
        lm.PoissonRegressor(),
        lm.GammaRegressor(),
        lm.TweedieRegressor(power=1.5),
    ),
    "`MLPClassifier`, `MLPRegressor`, a skorch net": [
        ("classes", MLPClassifier(**MLP)),
        ("values", MLPRegressor(**MLP)),
        ("classes", NeuralNetClassifier(Net, train_split=None, verbose=0)),
    ],
    "XGBoost's linear booster": [
        ("values", XGBRegressor(booster="gblinear", **FEW_TREES)),
        ("classes", XGBClassifier(booster="gblinear", **FEW_TREES)),
    ],
    "`make_head(coef, intercept, classes)`": [
        ("values", make_head(X[0], 0.0)),
        ("classes", make_head(X[:3] / 10, np.zeros(3), [0, 1, 2])),
    ],
    "a `Pipeline` that ends in a linear model": on(
        "classes", make_pipeline(StandardScaler(), LOGISTIC)
    ),
    "a fitted search over a linear model, a patched linear model": on(
        "values",
        GridSearchCV(lm.Ridge(), {"alpha": [1, 10]}, cv=2),
        LLBoostRegressor(lm.Ridge(), gamma=0.1, random_state=0),
    ),
    "linear `SVR`, binary linear `SVC`, `MultinomialNB`": [
        ("values", svm.SVR(kernel="linear")),
        ("binary", svm.SVC(kernel="linear")),
        ("classes", MultinomialNB()),
    ],
    "`OneVsRestClassifier`, `MultiOutputRegressor` or `BaggingRegressor` of linear "
    "models": [
        ("classes", OneVsRestClassifier(LOGISTIC)),
        ("outputs", MultiOutputRegressor(lm.Ridge())),
        ("values", ensemble.BaggingRegressor(lm.Ridge(), **FEW_TREES)),
    ],
    "`FixedThresholdClassifier` or `TunedThresholdClassifierCV` of a linear model": on(
        "binary",
        FixedThresholdClassifier(LOGISTIC, threshold=0.3),
        TunedThresholdClassifierCV(LOGISTIC, scoring="f1", cv=2),
    ),
    "multilabel `RidgeClassifier`, `MLPClassifier` or `MultiOutputClassifier`": on(
        "labels",
        lm.RidgeClassifier(),
        MLPClassifier(**MLP),
        MultiOutputClassifier(LOGISTIC),
    ),
    "multilabel `OneVsRestClassifier`": on("labels", OneVsRestClassifier(LOGISTIC)),
    "XGBoost, LightGBM, CatBoost, `GradientBoosting*`, `HistGradientBoosting*`": [
        *on("values", XGBRegressor(**FEW_TREES), LGBMRegressor(**LIGHTGBM)),
        (
            "values",
            CatBoostRegressor(3, verbose=0, thread_count=1, allow_writing_files=False),
        ),
        *on(
            "classes",
            ensemble.GradientBoostingClassifier(n_estimators=5, random_state=0),
            ensemble.HistGradientBoostingClassifier(max_iter=5, min_samples_leaf=3),
            XGBClassifier(**FEW_TREES),
            LGBMClassifier(**LIGHTGBM),
        ),
    ],
    "a tree, a forest": [
        *on(
            "values",
            DecisionTreeRegressor(random_state=0),
        ),
        *on(
            "classes", ensemble.RandomForestClassifier(min_samples_leaf=5, **FEW_TREES)
        ),
    ],
    "a threshold classifier or a `TransformedTargetRegressor` around XGBoost or "
    "LightGBM": [
        ("binary", FixedThresholdClassifier(XGBClassifier(**FEW_TREES), threshold=0.4)),
        (
            "values",
            TransformedTargetRegressor(
                LGBMRegressor(**LIGHTGBM), func=np.log, inverse_func=np.exp
            ),
        ),
    ],
    "`SVR`, multiclass `SVC(break_ties=True)`, `KNeighborsRegressor`, `GaussianNB`, "
    "`CalibratedClassifierCV`": [
        *on("values", svm.SVR(), KNeighborsRegressor()),
        *on(
            "classes",
            svm.SVC(kernel="linear", break_ties=True),
            GaussianNB(),
            CalibratedClassifierCV(LOGISTIC, cv=2),
        ),
    ],
    "a Star ensemble": on(
        "values",
        StarEnsembleRegressor(
            n_members=2, epochs_per_member=2, star_epochs=1, random_state=0
        ),
    ),
    "`VotingClassifier` with hard voting": on(
        "classes", ensemble.VotingClassifier([("a", LOGISTIC), ("b", GaussianNB())])
    ),
}
each_model = pytest.mark.parametrize(
    ("row", "index"),
    [
        pytest.param(row, index, id=f"{type(model).__name__}-{targets}")
        for row, models in CASES.items()
        for index, (targets, model) in enumerate(models)
    ],
)


@cache
def table():
    """Return the cells of the page's first table, by the first one of each row."""
    blocks = PAGE.read_text(encoding="utf-8").split("\n\n")
    lines = next(block for block in blocks if block.startswith("|")).splitlines()[2:]
    rows = (line.strip("| ").split(" | ") for line in lines)
    return {first: rest for first, *rest in rows}


@cache
def fitted(row, index):
    targets, model = CASES[row][index]
    y = TARGETS[targets]
    return clone(model).fit(X[OLD], y[OLD]), y


def patch(model, y, **settings):
    """Return the model to ship, once it is seen to learn and to keep old outputs."""
    kind = LLBoostClassifier if is_classifier(model) else LLBoostRegressor
    booster = kind(FrozenEstimator(model), protect=X[OLD], gamma=5.0, **settings)
    patched = booster.fit(X[NEW], y[NEW]).estimator_
    for method in ("predict", "predict_proba"):
        if hasattr(model, method):
            after, before = (getattr(m, method)(X[OLD]) for m in (patched, model))
            assert_allclose(after, before, atol=1e-4)
    after, before = (m.score(X[NEW], y[NEW]) for m in (patched, model))
    assert after > before
    return patched


def test_every_row_has_cases():
    assert list(table()) == list(CASES)


@each_model
def test_without_a_kernel(row, index):
    (model, y), claim = fitted(row, index), table()[row][0]
    if claim == "refused":
        with pytest.raises(ValueError, match="kernel="):
            patch(model, y)
        return
    kind = type(patch(model, y, random_state=0))
    if claim in ("a copy", "a copy with added trees"):
        own = model.estimator if isinstance(model, FrozenEstimator) else model
        assert kind is type(own)
    elif claim == "a copy of the model inside":
        assert kind is type(model.estimator)
    else:
        assert claim in ("a plain linear model", "the model beside added trees")
        assert kind.__module__.startswith("skboost.")


@each_model
def test_with_a_kernel(row, index):
    (model, y), claim = fitted(row, index), table()[row][1]
    if claim == "refused":
        with pytest.raises(ValueError, match=r"highest score|no scores"):
            patch(model, y, kernel="laplacian")
    else:
        assert claim == "yes"
        patch(model, y, kernel="laplacian", length_scale=5.0)
