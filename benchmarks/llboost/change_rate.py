"""max_change_rate: whether its promise is true, and what it gains beside two rivals.

Usage: python -m benchmarks.llboost.change_rate [promise] [features]

The rivals blend the old model's probabilities with a refit's, or refit on a mixture of
the labels and the old probabilities (Jiang and others, "Churn Reduction via
Distillation"). They see the labels of the protected rows, which LLBoost does not.
"""

import warnings
from collections import defaultdict

import numpy as np
from lightgbm import LGBMClassifier
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression

from benchmarks._common.fashion import load_features
from benchmarks._common.report import (
    mean_and_spread,
    print_header,
    print_row,
    run_cases,
    timed,
)
from benchmarks._common.tables import joined, split
from skboost import LLBoostClassifier, LLBoostRegressor, make_head

LIMITS = 0.01, 0.02, 0.05
N_HOLDOUT, N_DRAWS = 2000, 200
# The weights of the labels, beside the old probabilities, that distillation tries.
LABEL_WEIGHTS = 0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0


def promise():
    """Draws from a known population, in which 40,000 rows give the true rate."""
    rng, limit = np.random.default_rng(0), 0.05
    everyone, weights = rng.normal(size=(40_000, 4)), np.array([1.0, 0, 0, 0])
    linear, values = make_head(weights, classes=[0, 1]), make_head(weights)
    trees = LGBMClassifier(n_estimators=10, num_leaves=4, n_jobs=1, verbose=-1)
    trees = FrozenEstimator(trees.fit(everyone[:500], linear.predict(everyone[:500])))
    labels = {"preserve": "labels"}
    print_header("head", "draws that bind", "true rate, %", "draws above the limit, %")
    for name, model in {
        "linear classifier": LLBoostClassifier(linear, **labels),
        "linear regressor": LLBoostRegressor(values, max_drift=0.5),
        "kernel": LLBoostClassifier(linear, kernel="laplacian", length_scale=3),
        "added trees": LLBoostClassifier(trees, max_trees=20),
    }.items():
        old, rates, n_bound = model.estimator.predict(everyone), [], 0
        for _ in range(N_DRAWS):
            protect, holdout, X = (rng.normal(size=(n, 4)) for n in (5, 500, 80))
            y = X[:, 0] + X[:, 1]
            model.set_params(protect=protect, holdout=holdout, max_change_rate=limit)
            model.fit(X, y if model.max_drift else (y > 0) * 1)
            moves = np.abs(model.predict(everyone) - old)
            rates.append(100 * np.mean(moves > (model.max_drift or 0)))
            n_bound += model.change_rate_ > 0.6 * limit
        above = 100 * np.mean(np.array(rates) > 100 * limit)
        print_row(name, n_bound, mean_and_spread(rates, ".2f"), f"{above:.1f}")


def distilled_linear(head, X, targets, penalty):
    """Return the probabilities of a logistic regression on soft targets."""
    X, start = np.c_[X, np.ones(len(X), X.dtype)], np.c_[head.coef_, head.intercept_]
    mean = np.r_[X[:, :-1].mean(axis=0), 0].astype(X.dtype)
    X, start[:, -1] = X - mean, start @ mean + start[:, -1]  # which converges sooner

    def loss(flat):
        W = flat.reshape(start.shape)
        logs = log_softmax(X @ W.T.astype(X.dtype), axis=1)
        ridge = penalty * (W - start)
        gradient = (np.exp(logs) - targets).T.astype(X.dtype) @ X + ridge
        return np.sum(ridge * (W - start)) / 2 - np.sum(
            targets * logs
        ), gradient.ravel()

    options = {"maxiter": 100}
    W = minimize(loss, start.ravel(), jac=True, method="L-BFGS-B", options=options).x
    W = W.reshape(start.shape)
    return lambda rows: np.exp(
        log_softmax((rows - mean[:-1]) @ W[:, :-1].T + W[:, -1], 1)
    )


def rivals(head, old, new, test, unseen, distil, settings):
    """Return each rival's change rate and accuracy, for all its settings."""
    (X, y), found = joined(old, new), defaultdict(list)
    labels, teacher = y[:, None] == head.classes_, head.predict_proba(X)
    before = head.predict_proba(unseen), head.predict_proba(test[0])

    def record(name, on_unseen, on_test):
        changed = on_unseen.argmax(1) != before[0].argmax(1)
        right = head.classes_[on_test.argmax(1)] == test[1]
        found[name].append((changed.mean(), 100 * right.mean()))

    for name in ("blend", "distilled"):
        record(name, *before)
    for setting in settings:
        for weight in LABEL_WEIGHTS:
            predict = distil(head, X, weight * labels + (1 - weight) * teacher, setting)
            after = predict(unseen), predict(test[0])
            record("distilled", *after)
        for share in np.linspace(0.01, 1, 100):  # the last one was the plain refit
            record(
                "blend",
                *(a + share * (b - a) for a, b in zip(before, after, strict=True)),
            )
    return found


def best_at(results, rate):
    """Return the best accuracy at that rate, or on a line between two settings."""
    rates, scores = np.array(results).T
    low, high = np.nonzero((rates[:, None] <= rate) & (rates > rate))
    shares = (rate - rates[low]) / (rates[high] - rates[low])
    between = scores[low] + shares * (scores[high] - scores[low])
    return max([*scores[rates <= rate], *between])


def compare(head, old, new, test, holdout, unseen, distil, settings, **parameters):
    """Yield for each limit the gains, the unseen rows changed, the time and its use."""
    others = rivals(head, old, new, test, unseen, distil, settings)
    model = LLBoostClassifier(FrozenEstimator(head), protect=old[0], **parameters)
    base, before = 100 * head.score(*test), head.predict(unseen)
    free = timed(model.set_params(random_state=0).fit, *new)[1]
    free_rate = np.mean(model.predict(unseen) != before)
    for limit in (None, *LIMITS):
        seconds = free
        if limit:
            model.set_params(holdout=holdout, max_change_rate=limit)
            seconds = timed(model.fit, *new)[1]
        rate = np.mean(model.predict(unseen) != before)
        gains = 100 * model.score(*test), *(best_at(r, rate) for r in others.values())
        used = rate / limit if limit and free_rate > limit else np.nan
        yield *(np.array(gains) - base), 100 * rate, seconds / free, used


def show(name, runs):
    for limit, run in zip((None, *LIMITS), np.transpose(runs, (1, 2, 0)), strict=True):
        gains = (mean_and_spread(values, "+.2f") for values in run[:3])
        print_row(
            name,
            f"{limit:.0%}" if limit else "none",
            *gains,
            f"{run[3].mean():.2f}",
            f"{run[4].mean():.1f}",
            f"{np.nanmean(run[5]):.0%}" if limit else "",
        )
        name = ""


def header():
    names = "LLBoost", "blend", "distilled", "unseen rows changed, %", "time / no limit"
    print_header("data", "limit", *names, "used, where it binds")


def feature_problem(seed):
    plain = load_features("resnet-18", "t10k")
    old, (holdout, _), (unseen, _) = split(*plain, 3000, N_HOLDOUT, seed)
    new, test, _ = split(
        *load_features("resnet-18", "train", 2600, 30), 600, 2000, seed
    )
    return LogisticRegression(max_iter=1000).fit(*old), old, new, test, holdout, unseen


def features():
    """Points of accuracy on images turned by 30 degrees, for a head on ResNet-18."""
    header()
    runs = [
        list(compare(*feature_problem(seed), distilled_linear, (1, 10, 100)))
        for seed in range(3)
    ]
    show("ResNet-18", runs)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_cases(promise, features)
