"""Fit and pickle one of everything. test_releases.py runs this on a release's code."""

import importlib
import inspect
import pickle
import sys
from contextlib import suppress
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pandas as pd
import torch
import xgboost as xgb
from catboost import CatBoostClassifier
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.cross_decomposition import PLSRegression
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
)
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import MultinomialNB
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR
from skorch import NeuralNetClassifier

import skboost
import skboost.nn

MODULES = ["", ".nn", ".theory", ".datasets", ".plotting"]
METHODS = ["predict", "predict_proba", "decision_function", "predict_interval"]
LGB = {"n_estimators": 4, "min_child_samples": 2, "verbose": -1, "n_jobs": 1}
XGB = {"n_estimators": 4, "enable_categorical": True, "n_jobs": 1}
CAT = {"iterations": 4, "verbose": 0, "thread_count": 1, "allow_writing_files": False}

rng = np.random.default_rng(0)
X = rng.normal(size=(200, 30))
SCORES = X @ rng.normal(size=(30, 3))
VALUES, LABELS = SCORES[:, 0], SCORES.argmax(axis=1)
OLD, NEW = slice(15), slice(15, None)


def booster(head, X, y, *, summary=False, **parameters):
    """Return an unfitted booster of a fitted head, and the rows to fit it on."""
    kind = (
        skboost.LLBoostClassifier if is_classifier(head) else skboost.LLBoostRegressor
    )
    head = FrozenEstimator(head.fit(X[OLD], y[OLD]))
    protect = skboost.FeatureSubspace.from_array(X[OLD]) if summary else X[OLD]
    return kind(head, protect=protect, random_state=0, **parameters), X[NEW], y[NEW]


def network():
    torch.manual_seed(0)
    layers = torch.nn.Linear(30, 40), torch.nn.Tanh(), torch.nn.Linear(40, 3)
    return torch.nn.Sequential(*layers)


def net():
    loss = torch.nn.CrossEntropyLoss
    return NeuralNetClassifier(network(), criterion=loss, train_split=None, verbose=0)


def chained():
    first, X_new, y_new = booster(Ridge(), X[:22], VALUES[:22], gamma=1.0)
    head = FrozenEstimator(first.fit(X_new, y_new))
    return skboost.LLBoostRegressor(head, protect=X[:22]), X[22:], VALUES[22:]


def star(kind, y, estimator=None, rows=X, **parameters):
    epochs = {"n_members": 2, "epochs_per_member": 1, "star_epochs": 1}
    return kind(estimator, random_state=0, **epochs | parameters), rows, y


def cases():
    names, table = np.array(list("abc"))[LABELS], pd.DataFrame(X).add_prefix("x")
    scaled = make_pipeline(StandardScaler(), LogisticRegression())
    mlp = MLPClassifier(hidden_layer_sizes=40, max_iter=20, random_state=0)
    frozen = [FrozenEstimator(Ridge().fit(X, VALUES))]
    return {
        "default head": (skboost.LLBoostRegressor(random_state=0), X[:30], VALUES[:30]),
        "ridge": booster(Ridge(), X, SCORES),
        "random solver": booster(Ridge(), X, VALUES, solver="random", n_candidates=50),
        "sparse": booster(Ridge(), sparse.csr_array(X), VALUES),
        "centring head": booster(PLSRegression(), X, VALUES),
        "no coef_": booster(SVR(kernel="linear"), X, VALUES),
        "logistic": booster(LogisticRegression(), X, names),
        "labels": booster(LogisticRegression(), X, LABELS, preserve="labels"),
        "no link": booster(SVC(kernel="linear"), X, VALUES > 0),
        "softmax link": booster(MultinomialNB(), X + 5, LABELS),
        "borrowed link": booster(OneVsRestClassifier(LogisticRegression()), X, LABELS),
        "pipeline": booster(scaled, table, names),
        "raw regressor": booster(skboost.make_head(X[0], 1.0), X, VALUES),
        "raw classifier": booster(skboost.make_head(X[:3], 0, [2, 0, 1]), X, LABELS),
        "perceptron": booster(mlp, X, LABELS),
        "skorch": booster(net(), np.float32(X), LABELS),
        "summary": booster(Ridge(), table, VALUES, summary=True),
        "chained": chained(),
        "star regressor": star(skboost.StarEnsembleRegressor, VALUES),
        "star classifier": star(skboost.StarEnsembleClassifier, names),
        "star of a net": star(skboost.StarEnsembleClassifier, LABELS, net()),
        "star of models": star(skboost.StarEnsembleRegressor, VALUES, members=frozen),
    }


def shops(n_rows=120):
    """Return a table with categories, words and gaps, and its targets."""
    table = pd.DataFrame({"shop": pd.Categorical(10 * LABELS), "size": X[:, 0]})
    table["town"] = pd.Categorical(np.array(list("ab"))[(X[:, 1] > 0) * 1])
    table.loc[::9, "size"] = np.nan
    return table[:n_rows], (LABELS + X[:, 0] + (X[:, 1] > 0))[:n_rows]


def cases_of_format_2():
    table, prices = shops()
    numbers, positive, kernel = X[:, :3], VALUES > 0, {"kernel": "laplacian"}
    trees = HistGradientBoostingRegressor(max_iter=5, min_samples_leaf=2)
    counts = clone(trees).set_params(loss="poisson")
    forest = RandomForestClassifier(10, random_state=0)
    threshold = FixedThresholdClassifier(LogisticRegression(), threshold=0.3)
    two = FrozenEstimator(LogisticRegression().fit(X[:9], positive[:9] * 1))
    grown = skboost.LLBoostClassifier(two, protect=X[:9], new_classes="add")
    return {
        "kernel": booster(trees, table, prices, **kernel),
        "kernel of counts": booster(counts, numbers, np.exp(X[:, 0]), **kernel),
        "kernel of a forest": booster(forest, numbers, X[:, 0] > 0, **kernel),
        "kernel of classes": booster(LogisticRegression(), X, LABELS, kernel="rbf"),
        "threshold": booster(threshold, X, positive),
        "several labels": booster(
            OneVsRestClassifier(LogisticRegression()), X, (SCORES > 0) * 1
        ),
        "new class": (grown, X[NEW], np.where(X[NEW, 0] > 0.5, 2, positive[NEW])),
        "max_drift": booster(Ridge(), numbers, X[:, 0] ** 3, max_drift=0.5),
        "star of a table": star(skboost.StarEnsembleRegressor, prices, rows=table),
        "star of its classes": star(
            skboost.StarEnsembleClassifier, prices > 1, rows=table
        ),
    }


def cases_of_format_3():
    """Return cases whose first rows, if a fourth entry counts any, must be fixed."""
    table, prices = shops()
    numbers, positive = X[:, :3], X[:, 0] + X[:, 1] > 0
    labels, few = np.array(list("abc"))[LABELS[:120]], {"trees": True, "max_trees": 4}
    cats = CatBoostClassifier(cat_features=["shop", "town"], **CAT)
    stages = GradientBoostingClassifier(n_estimators=4, random_state=0)
    scaled = make_pipeline(StandardScaler(), lgb.LGBMClassifier(**LGB))
    logs = TransformedTargetRegressor(Ridge(), func=np.log, inverse_func=np.exp)
    trees = {
        "LightGBM": (lgb.LGBMRegressor(**LGB), table, prices),
        "XGBoost": (xgb.XGBClassifier(**XGB), table, LABELS[:120]),
        "CatBoost": (cats, table, labels),
        "stages": (stages, numbers, positive),
        "bins": (HistGradientBoostingRegressor(max_iter=4), table, prices),
        "a forest": (RandomForestClassifier(5, random_state=0), numbers, positive),
        "a threshold": (
            FixedThresholdClassifier(scaled, threshold=0.3),
            numbers,
            positive,
        ),
        "logarithms": (logs, numbers, np.exp(X[:, 0] ** 2 / 3)),
        "two outputs": (Ridge(), numbers, numbers[:, :2] ** 2),
    }
    found = {
        f"trees of {name}": (*booster(*case, **few), 12) for name, case in trees.items()
    }
    for name, native in {
        "LightGBM": lgb.LGBMClassifier(**LGB).fit(table[OLD], prices[OLD] > 1).booster_,
        "XGBoost": xgb.XGBClassifier(**XGB).fit(table, prices > 2).get_booster(),
    }.items():
        wrapped = skboost.wrap_booster(native, ["low", "high"])
        model = skboost.LLBoostClassifier(
            wrapped, protect=table[OLD], random_state=0, **few
        )
        targets = np.where(prices[NEW] > 1, "high", "low")
        found[f"booster of {name}"] = model, table[NEW], targets, 12
    unseen = {"holdout": rng.normal(size=(300, 30)), "max_change_rate": 0.2}
    return found | {
        "holdout": booster(LogisticRegression(), X, positive, **unseen),
        "star of trees": star(skboost.StarEnsembleRegressor, VALUES, trees=True),
        # So many rows give the intervals trees of their own.
        "star of many rows": star(
            skboost.StarEnsembleRegressor, X[:, ::15].ravel(), rows=X.reshape(400, 15)
        ),
        "star of classes and trees": star(
            skboost.StarEnsembleClassifier, labels, rows=table, trees=True
        ),
    }


def fitted(model, X, y, n_fixed=0):
    fixes = {"must_fix": np.arange(len(y)) < n_fixed} if n_fixed else {}
    return record(model.fit(X, y, **fixes), X, y, fixes)


def rounds(head, **parameters):
    """Return a model after two rounds, a third round, and the rows that it fixed."""
    model, X_new, y_new = booster(head, X, LABELS, **parameters)
    wrong = np.flatnonzero(model.estimator.predict(X_new) != y_new)[:3]
    model.partial_fit(X_new[wrong], y_new[wrong], must_fix=True)
    model.partial_fit(X_new[40:100], y_new[40:100])
    return pickle.dumps(model), (X_new[100:], y_new[100:]), (X_new[wrong], y_new[wrong])


def report(**options):
    before, after = (Ridge(alpha).fit(X, VALUES) for alpha in (1, 100))
    y = pd.Series(VALUES, name="price")
    changes = skboost.compare_models(before, after, X, y, **options)
    fields = {name: v for name, v in vars(changes).items() if name != "segments"}
    return pickle.dumps(changes), fields, repr(changes)


def record(model, X, y, fixes=None):
    outputs = {}
    for method in METHODS:
        # An ensemble without folds has no intervals.
        with suppress(AttributeError, ValueError):
            outputs[method] = getattr(model, method)(X)
    assert "predict" in outputs
    return {
        "pickle": pickle.dumps(model),
        "X": X,
        "y": y,
        "fixes": fixes or {},
        "outputs": outputs,
        "attributes": [name for name in vars(model) if name.endswith("_")],
        "rules": [
            (r.position, r.change, [dict(vars(c)) for c in r.conditions])
            for r in getattr(model, "rules_", ())
        ],
    }


def signatures():
    """Map each public function, class and method to its parameters."""
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"skboost{suffix}")
        for name in module.__all__:
            item = getattr(module, name)
            members = inspect.getmembers(item, inspect.isroutine)
            ours = [
                (f".{method}", function)
                for method, function in members
                if method[0] != "_" and str(function.__module__).startswith("skboost")
            ]
            for method, function in [("", item), *ours]:
                found[f"skboost{suffix}:{name}{method}"] = [
                    (p.name, p.kind, p.default)
                    for p in inspect.signature(function).parameters.values()
                ]
    return found


if __name__ == "__main__":
    version = int(sys.argv[2])
    unfitted, later_rounds, reports = cases(), [], []
    if version >= 2:
        unfitted |= cases_of_format_2()
        later_rounds.append(rounds(LogisticRegression()))
        reports.append(report())
    if version >= 3:
        unfitted |= cases_of_format_3()
        later_rounds.append(rounds(lgb.LGBMClassifier(**LGB), max_trees=4))
        reports.append(report(by=LABELS, scoring="neg_mean_absolute_error"))
    models = {name: fitted(*case) for name, case in unfitted.items()}
    data = (X[OLD], None), (X[NEW], LABELS[NEW])
    of_a_network = skboost.nn.boost_model(network(), *data)[1]
    features = skboost.nn.extract_features(network(), data[1])[0]
    models["boost_model"] = record(of_a_network, features, None)
    subspaces = [
        (pickle.dumps(skboost.FeatureSubspace.from_array(rows)), rows)
        for rows in (X[OLD], X, np.float32(X), pd.DataFrame(X).add_prefix("x"))
    ]
    stored = {
        "source": skboost.__file__,
        "models": models,
        "subspaces": subspaces,
        "signatures": signatures(),
        "rounds": later_rounds,
        "reports": reports,
    }
    Path(sys.argv[1]).write_bytes(pickle.dumps(stored))
