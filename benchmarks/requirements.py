"""must_fix, max_drift, a new class and rounds, each beside its plain alternative.

Usage: python benchmarks/requirements.py [must_fix] [max_drift] [new_class] [rounds]
"""

import copy
import pickle
import warnings
from functools import partial

import numpy as np
from fashion import load_features
from report import mean_and_spread, print_header, print_row, run_cases, seconds, timed
from scipy.special import softmax
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from tables import joined, split

from skboost import LLBoostClassifier, LLBoostRegressor
from skboost.exceptions import HeadKeptWarning

HEAD = LogisticRegression(max_iter=5000)


def weighted_refit(head, old, errors):
    """Refit with the errors weighted ever more, until they are right."""
    model = copy.deepcopy(head).set_params(warm_start=True)
    for weight in 4.0 ** np.arange(8):
        weights = np.r_[np.ones(len(old[1])), np.full(len(errors[1]), weight)]
        if model.fit(*joined(old, errors), weights).score(*errors) == 1:
            break
    return model


def gradient_steps(head, _, errors):
    """Take small steps on the errors' cross-entropy, until they are right."""
    model, (X, y) = copy.deepcopy(head), errors
    rate = 0.5 / np.mean(np.sum(X**2, axis=1))
    while model.score(X, y) < 1:
        residuals = softmax(model.decision_function(X), axis=1) - np.eye(10)[y]
        model.coef_ -= rate * residuals.T @ X / len(y)
    return model


def llboost(head, old, errors):
    model = LLBoostClassifier(FrozenEstimator(head), protect=old[0])
    return model.fit(*errors, must_fix=True)


def must_fix():
    """ResNet-18 features, 5,000 protected rows, 3 splits."""
    features, results, counts = (
        load_features("resnet-18", "train", 50_000),
        [],
        (1, 20, 100),
    )
    methods = llboost, weighted_refit, gradient_steps
    for seed in range(3):
        old, (X, y), test = split(*features, 5000, 2000, seed)
        head, refit_seconds = timed(clone(HEAD).fit, *old)
        wrong = np.flatnonzero(head.predict(X) != y)
        for count in counts:
            errors = X[wrong[:count]], y[wrong[:count]]
            for method in methods:
                model, elapsed = timed(method, head, old, errors)
                results += [
                    count * model.score(*errors),
                    np.sum(model.predict(old[0]) != head.predict(old[0])),
                    100 * np.mean(model.predict(test[0]) != head.predict(test[0])),
                    100 * (model.score(*test) - head.score(*test)),
                    elapsed / refit_seconds,
                ]
    names = "fixed", "flips", "unseen rows changed, %", "test, points", "time / a refit"
    print_header("errors", "method", *names)
    table = np.moveaxis(np.reshape(results, (3, len(counts), len(methods), -1)), 0, -1)
    for count, rows in zip(counts, table, strict=True):
        for method, (fixed, flips, changed, gain, time) in zip(
            methods, rows, strict=True
        ):
            print_row(
                count,
                method.__name__.replace("_", " "),
                f"{fixed.mean():.0f}",
                f"{flips.mean():.0f}",
                mean_and_spread(changed, ".1f"),
                mean_and_spread(gain, "+.2f"),
                f"{time.mean():.3f}",
            )


def max_drift():
    """1,000,000 protected rows of 50 columns, and 2,000 of a new segment."""
    rng = np.random.default_rng(0)
    X, slopes = rng.normal(size=(1_012_000, 50)), rng.normal(size=(2, 50))
    X[1_000_000:, :5] += 4
    y = X @ slopes[0] + rng.normal(size=len(X))
    y[1_000_000:] += X[1_000_000:] @ slopes[1] / 4 + 10
    old, new, test = zip(
        *(np.split(a, [1_000_000, 1_002_000]) for a in (X, y)), strict=True
    )
    head, refit = Ridge().fit(*old), Ridge()
    model = LLBoostRegressor(FrozenEstimator(head), protect=old[0], max_drift=0.3)
    print_header("method", "seconds", "largest drift", "test MSE / the head's")
    for name, fitted, rows in (
        ("LLBoost", model, new),
        ("refit", refit, joined(old, new)),
    ):
        elapsed = seconds(partial(fitted.fit, *rows), 3)
        drift = np.abs(fitted.predict(old[0]) - head.predict(old[0])).max()
        before, after = (
            np.mean((m.predict(test[0]) - test[1]) ** 2) for m in (head, fitted)
        )
        print_row(name, f"{elapsed:.2f}", f"{drift:.3f}", f"{after / before:.2f}")


def data_sets():
    yield "digits", *load_digits(return_X_y=True), 600, 500
    yield "ResNet-18", *load_features("resnet-18", "t10k"), 1500, 1500


def print_accuracies(name, results):
    accuracies, counts = np.array(results).T[:-2], np.mean(results, axis=0)[-2:]
    cells = (mean_and_spread(100 * each, ".1f") for each in accuracies)
    print_row(name, *cells, "{:.0f} / {:.0f}".format(*counts))


def new_class():
    """The head has seen nine of ten classes; each class is missing in one split."""
    print_header("data", "head", "LLBoost", "refit", "flips / refit's")
    for name, X, y, *sizes in data_sets():
        results = []
        for seed in range(10):
            old, new, test = split(X, y, *sizes, seed)
            old = [part[old[1] != seed] for part in old]
            head = clone(HEAD).fit(*old)
            model = LLBoostClassifier(
                FrozenEstimator(head), protect=old[0], new_classes="add"
            )
            models = head, model.fit(*new), clone(HEAD).fit(*joined(old, new))
            flips = (
                np.sum(m.predict(old[0]) != head.predict(old[0])) for m in models[1:]
            )
            results.append([*(m.score(*test) for m in models), *flips])
        print_accuracies(name, results)


def rounds():
    """Ten rounds after 200 protected rows, each with two errors to fix; 5 splits."""
    print_header("data", "head", "LLBoost", "refit", "fixes undone / pickle, kB")
    for name, X, y, _, _ in data_sets():
        results = []
        for seed in range(5):
            old, new, test = split(X, y, 200, 800, seed)
            head = latest = clone(HEAD).fit(*old)
            model = LLBoostClassifier(
                FrozenEstimator(head), protect=old[0], preserve="labels"
            )
            fixed, n_undone = np.zeros(800, dtype=bool), 0
            for rows in np.split(np.arange(800), 10):
                batch = new[0][rows], new[1][rows]
                fixed[rows[latest.predict(batch[0]) != batch[1]][:2]] = True
                latest = model.partial_fit(*batch, must_fix=fixed[rows])
                n_undone += np.sum(fixed & (model.predict(new[0]) != new[1]))
            models = head, model, clone(HEAD).fit(*joined(old, new))
            size = len(pickle.dumps(model)) / 1000
            results.append([*(m.score(*test) for m in models), n_undone, size])
        print_accuracies(name, results)


if __name__ == "__main__":
    warnings.simplefilter("ignore", HeadKeptWarning)
    run_cases(must_fix, max_drift, new_class, rounds)
