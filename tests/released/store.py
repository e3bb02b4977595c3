"""Fit and pickle one of everything. test_releases.py runs this on a release's code."""

import importlib
import inspect
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.cross_decomposition import PLSRegression
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier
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
METHODS = ["predict", "predict_proba", "decision_function"]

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


def rounds():
    """Return a model after two rounds, a third round, and the rows that it fixed."""
    model, X_new, y_new = booster(LogisticRegression(), X, LABELS)
    wrong = np.flatnonzero(model.estimator.predict(X_new) != y_new)[:3]
    model.partial_fit(X_new[wrong], y_new[wrong], must_fix=True)
    model.partial_fit(X_new[40:100], y_new[40:100])
    return pickle.dumps(model), (X_new[100:], y_new[100:]), (X_new[wrong], y_new[wrong])


def report():
    before, after = (Ridge(alpha).fit(X, VALUES) for alpha in (1, 100))
    changes = skboost.compare_models(before, after, X, pd.Series(VALUES, name="price"))
    return pickle.dumps(changes), dict(vars(changes)), repr(changes)


def record(model, X, y):
    outputs = {m: getattr(model, m)(X) for m in METHODS if hasattr(model, m)}
    fitted = [name for name in vars(model) if name.endswith("_")]
    return pickle.dumps(model), X, y, outputs, fitted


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
    unfitted = cases() | (cases_of_format_2() if version > 1 else {})
    models = {
        name: record(model.fit(X, y), X, y) for name, (model, X, y) in unfitted.items()
    }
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
        "rounds": [rounds()] if version > 1 else [],
        "reports": [report()] if version > 1 else [],
    }
    Path(sys.argv[1]).write_bytes(pickle.dumps(stored))
