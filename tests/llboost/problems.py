"""Small problems with more features than protected rows, and helpers to boost them."""

import sys
import tracemalloc
from dataclasses import dataclass, replace

import numpy as np
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge

from skboost import LLBoostClassifier, LLBoostRegressor, make_head

KINDS = ["regression", "multi-output", "binary", "multiclass"]
SOLVERS = ["convex", "random"]
# The scorers that are computed for many candidates at once.
BATCHED = [
    *(
        (kind, name)
        for kind in ("regression", "multi-output")
        for name in (
            "neg_mean_squared_error",
            "neg_root_mean_squared_error",
            "neg_mean_absolute_error",
            "r2",
        )
    ),
    *(
        (kind, name)
        for kind in ("binary", "multiclass")
        for name in ("accuracy", "balanced_accuracy", "neg_log_loss")
    ),
]


@dataclass(frozen=True)
class Data:
    X: np.ndarray
    y: np.ndarray
    X_val: np.ndarray
    y_val: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray

    def map_rows(self, function):
        names = ("X", "X_val", "X_test")
        return replace(self, **{name: function(getattr(self, name)) for name in names})

    def map_targets(self, function):
        names = ("y", "y_val", "y_test")
        return replace(self, **{name: function(getattr(self, name)) for name in names})


def make_data(kind, n_train=20, n_val=80, n_features=50, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_train + n_val + 500, n_features))
    scores = X @ rng.normal(size=(n_features, 3)) + 1
    y = {
        "regression": scores[:, 0],
        "multi-output": scores,
        "binary": (scores[:, 0] > 0) * 1,
        "multiclass": scores.argmax(axis=1),
    }[kind]
    parts = np.split(np.arange(len(X)), [n_train, n_train + n_val])
    return Data(*(array[rows] for rows in parts for array in (X, y)))


def fit_head(data):
    head = Ridge() if data.y.dtype.kind == "f" else LogisticRegression(max_iter=1000)
    return head.fit(data.X, data.y)


def booster_for(head, **parameters):
    booster = LLBoostClassifier if is_classifier(head) else LLBoostRegressor
    n_candidates = parameters.pop("n_candidates", 300)
    draws = (
        {"n_candidates": n_candidates} if parameters.get("solver") == "random" else {}
    )
    return booster(head, **{"random_state": 0} | draws | parameters)


def boost(head, data, fit_parameters=(), **parameters):
    """Boost a fitted head, protecting ``data.X``."""
    model = booster_for(FrozenEstimator(head), **parameters)
    validation = {"X_val": data.X_val, "y_val": data.y_val, **dict(fit_parameters)}
    return model.fit(data.X, data.y, **validation)


def outputs(model, X):
    for method in ("decision_function", "predict_proba", "predict"):
        if hasattr(model, method):
            return getattr(model, method)(X)


def with_ones(X):
    return np.column_stack([X, np.ones(len(X))])


def weights_of(head):
    return np.column_stack([np.atleast_2d(head.coef_), np.ravel(head.intercept_)])


def outputs_only(head):
    return {} if isinstance(head, Ridge) else {"preserve": "outputs"}


def logits(scores):
    return np.hstack([0 * scores, scores]) if scores.shape[1] == 1 else scores


def awkward_rows(rng, shape, n_rows, n_features):
    X = rng.normal(size=(n_rows, n_features))
    match shape:
        case "decaying":
            rotation = np.linalg.qr(rng.normal(size=(n_features, n_features)))[0]
            return X * np.logspace(0, -9, n_features) @ rotation
        case "offset":
            return X + 1000
        case "column scales":
            return X * np.logspace(-3, 3, n_features)
        case "row scales":
            return X * 10 ** rng.uniform(-4, 0, (n_rows, 1))
        case "copies":
            X[1::3] = X[: len(X[1::3])]
        case "indicators":
            return (X > 0.8) * 1.0
    return X


def peak_of(function, *arguments):
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def mapped(folder, X):
    path = folder / f"{len(list(folder.iterdir()))}.npy"
    np.save(path, X)
    return np.load(path, mmap_mode="r")


def drifted_classes(n_classes, n_rows, n_new=400, dtype=np.float32):
    """Return a head, its rows, and new and test rows where the last features tell."""
    rng = np.random.default_rng(0)
    old, new = rng.normal(size=(2, n_classes, 20))
    old[:, 10:], new[:, :10] = 0, 0.3 * old[:, :10]

    def draw(means, n, noise):
        y = rng.integers(n_classes, size=n)
        return (means[y] + noise * rng.normal(size=(n, 20))).astype(dtype), y

    head = make_head(old.astype(dtype), classes=np.arange(n_classes))
    rows = draw(old, n_rows, np.repeat([1, 0.02], 10))[0]
    return head, rows, draw(new, n_new, 1), draw(new, 2000, 1)


def set_everywhere(monkeypatch, name, value):
    """Replace a constant or a function in every module of skboost that has it."""
    for path, module in list(sys.modules.items()):
        if path.startswith("skboost.") and name in vars(module):
            monkeypatch.setattr(module, name, value)
