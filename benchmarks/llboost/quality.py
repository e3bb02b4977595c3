"""What LLBoost gains on unseen rows, beside the plain head and a refit on both sets.

Usage: python -m benchmarks.llboost.quality [classification] [regression] [spectra]
"""

import warnings
from functools import partial

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.metrics import mean_squared_error

from benchmarks._common.fashion import load_features
from benchmarks._common.report import (
    mean_and_spread,
    print_header,
    print_row,
    run_cases,
)
from benchmarks._common.rivals import changed, tuned_refit
from benchmarks._common.tables import gaussian, joined, real_tables, split
from skboost import LLBoostClassifier, LLBoostRegressor
from skboost.exceptions import HeadKeptWarning


def fit_all(booster, head, train, val, seed):
    """Return the head, both solvers on it, and a refit on both sets."""
    head = clone(head).fit(*train)
    boosted = [
        booster(
            FrozenEstimator(head), solver=solver, protect=train[0], random_state=seed
        )
        for solver in ("convex", "random")
    ]
    refit = tuned_refit(head, train, val).fit(*joined(train, val))
    return [head, *(model.fit(*val) for model in boosted), refit]


def classification():
    """Accuracy in %: the head's, then each method's change in points."""
    X, y = load_features("resnet-50", "t10k", 5000)
    pair = np.isin(y, (0, 6))
    cases = {
        "ResNet-50, 10 classes, 300 + 300": (X, y, 300, 300, None),
        "ResNet-50, 2 classes, 100 + 100": (X[pair], y[pair], 100, 100, None),
        "ResNet-18, 10 classes, 5,000 + 2,000, rank 212": (
            *load_features("resnet-18", "t10k"),
            *(5000, 2000, 212),
        ),
    }
    print_header("problem", "method", "new rows", "test", "flips", "unseen changed, %")
    for name, (X, y, n_train, n_val, rank) in cases.items():
        results = []
        for seed in range(10 if rank is None else 3):
            train, val, test = split(X, y, n_train, n_val, seed)
            booster = partial(LLBoostClassifier, rank=rank, preserve="outputs")
            models = fit_all(
                booster, LogisticRegression(max_iter=3000), train, val, seed
            )
            scores = [[100 * m.score(*rows) for rows in (val, test)] for m in models]
            labels = np.array([m.predict(train[0]) for m in models])
            unseen = [changed(m, models[0], test[0]) for m in models]
            flips = (labels != labels[0]).sum(axis=1)
            results.append(np.column_stack([scores, flips, unseen]))
        results = np.transpose(results, (1, 2, 0))
        print_row(
            name, "head", *(mean_and_spread(r, ".1f") for r in results[0, :2]), "", ""
        )
        for method, result in zip(
            ("convex", "random", "refit"), results[1:], strict=True
        ):
            gains = (mean_and_spread(r, "+.2f") for r in result[:2] - results[0, :2])
            print_row("", method, *gains, *(f"{r.mean():.1f}" for r in result[2:]))


def regression():
    """MSE: the head's, then each method's as a share of it. Validation / test."""
    cases = {
        "Gaussian, noiseless, 100 + 100": gaussian,
        "Gaussian, noise 0.5, 100 + 100": partial(gaussian, noise=0.5),
        "pure noise, 100 + 100": partial(gaussian, signal=0.0, noise=1.0),
    }
    for name, X, y in real_tables():
        for sizes in ((50, 50), (80, 20)):
            cases["{}, {} + {}".format(name, *sizes)] = partial(split, X, y, *sizes)
    compare_errors(cases, Ridge())


def spectra():
    """The same under RidgeCV, whose head has fitted the protected span already."""
    cases = {
        "{}, {} + {}".format(name, *sizes): partial(split, X, y, *sizes)
        for name, X, y in real_tables()
        for sizes in ((20, 60), (80, 20))
        if name.startswith("meats")
    }
    compare_errors(cases, RidgeCV(np.logspace(-8, 2, 21)))


def compare_errors(cases, ridge):
    print_header("problem", "head", "convex", "its worst test", "random", "refit")
    for name, draw in cases.items():
        errors = []
        for seed in range(20):
            train, val, test = draw(seed)
            errors.append(
                [
                    [mean_squared_error(y, model.predict(X)) for X, y in (val, test)]
                    for model in fit_all(LLBoostRegressor, ridge, train, val, seed)
                ]
            )
        head, *others = np.transpose(errors, (1, 2, 0))
        convex, *rest = (
            f"{val.mean():.2f} / {mean_and_spread(test, '.3f')}"
            for val, test in others / head
        )
        worst = f"{max(others[0][1] / head[1]):.2f}"
        print_row(name, "{:.3g} / {:.3g}".format(*head.mean(1)), convex, worst, *rest)


if __name__ == "__main__":
    warnings.simplefilter("ignore", HeadKeptWarning)
    run_cases(classification, regression, spectra)
