"""
Quickstart
==========

Fix reported mistakes of boosted trees by rules, and take on a retrained model under a
limit on the decisions that change. Then tune a patch of a linear model, and fit Star.
"""

import numpy as np
import pandas as pd
from lightgbm import Booster, LGBMClassifier
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_digits, make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.utils import shuffle

from skboost import (
    LLBoostClassifier,
    StarEnsembleRegressor,
    compare_models,
    wrap_booster,
)

rng = np.random.default_rng(0)


def applicants(n, weight_of_years=0.0):
    """Return made-up applicants' income, debt and years in a job, and who repays."""
    values = rng.integers([20, 0, 0], [120, 60, 30], (n, 3))
    odds = (values - [70, 30, 15]) @ [1 / 12, -1 / 8, weight_of_years]
    X = pd.DataFrame(values, columns=["income", "debt", "years"])
    return X, pd.Series(odds + rng.logistic(size=n) > 0)


def refit(model, old, new, weight=1.0):
    X, y = (pd.concat(parts) for parts in zip(old, new, strict=True))
    weights = np.where(np.arange(len(y)) < len(old[1]), 1.0, weight)
    return clone(model).fit(X, y, sample_weight=weights)


def n_changed(model, other, X):
    return len(compare_models(model, other, X).changed)


old, reported, unseen = applicants(1000), applicants(20), applicants(10_000)
trees = LGBMClassifier(n_estimators=30, n_jobs=1, verbose=-1).fit(*old)
wrong = [part[trees.predict(reported[0]) != reported[1]] for part in reported]
booster = LLBoostClassifier(FrozenEstimator(trees), protect=old[0], random_state=0)
patched = clone(booster).fit(*wrong, must_fix=True)
# This is what save_model writes: LightGBM's own format, which needs no skboost.
text = patched.estimator_.booster_.model_to_string()
served = wrap_booster(Booster(model_str=text), [False, True])
refits = (refit(trees, old, wrong, weight) for weight in 4.0 ** np.arange(6))
weighted = next(each for each in refits if each.score(*wrong) == 1)

print(f"1. Fix {len(wrong[1])} mistakes of a LightGBM model\n")
print(patched.rules_, end="\n\n")
print("   decisions changed   of 1,000 protected   of 10,000 unseen")
for name, each in (("the patched file", served), ("weighted refit", weighted)):
    counts = (f"{n_changed(trees, each, rows[0]):18}" for rows in (old, unseen))
    print(f"   {name:18} ", *counts)

# %%
# Now years in a job have begun to count, and a retrained model knows it. It teaches the
# old one. The protected rows keep their labels, but that says little of tomorrow's. A
# holdout of unlabelled rows does, and can set a limit.

new, holdout, test = (applicants(n, 0.3) for n in (2000, 3000, 10_000))
retrained, protected = clone(trees).fit(*new), old[0][:100]
booster.set_params(protect=protected, teacher=FrozenEstimator(retrained))
limited = clone(booster).set_params(holdout=holdout[0], max_change_rate=0.05)

print("\n2. Take on a retrained model\n")
print("   on test rows        accuracy  changed  of 100 protected")
for name, each in (
    ("before", trees),
    ("taught, at most 5%", limited.fit(new[0])),
    ("taught, no limit", booster.fit(new[0])),
    ("retrained", retrained),
):
    report, flips = (
        compare_models(trees, each, *test),
        n_changed(trees, each, protected),
    )
    print(
        f"   {name:18} {report.score_after:9.3f} {report.change_rate:8.1%} {flips:17}"
    )

# %%
# A linear model of digits meets a scanner that shifts each by a pixel. ``gamma`` limits
# the size of a patch, and ``rank`` is the number of directions of the old images that
# it must leave alone. The folds cut only new images, so the search has no leak.

X, y = shuffle(*load_digits(return_X_y=True), random_state=0)
X = X / 16
old, new, test = np.split(np.arange(len(y)), [600, 900])
model = LogisticRegression().fit(X[old], y[old])
booster = LLBoostClassifier(FrozenEstimator(model), protect=X[old])
shifted = np.roll(X, 1, axis=1)
search = GridSearchCV(booster, {"gamma": [2, 8, 32], "rank": [None, 5, 20]}, cv=3)
search.fit(shifted[new], y[new])
tuned = GridSearchCV(LogisticRegression(max_iter=500), {"C": [1, 10, 100]}, cv=3)

print(f"\n3. Learn from {len(new)} shifted images; tuned to {search.best_params_}\n")
print("   test accuracy     shifted  plain  changed: protected  unseen")
for name, each in (
    ("before", model),
    ("patched, tuned", search),
    ("patched, default", clone(booster).fit(shifted[new], y[new])),
    ("refit, tuned", tuned.fit(np.vstack([X[old], shifted[new]]), y[:900])),
):
    scores = (f"{each.score(rows[test], y[test]):6.3f}" for rows in (shifted, X))
    counts = [n_changed(model, each, X[rows]) for rows in (old, test)]
    print(f"   {name:18}", *scores, f"{counts[0]:19} {counts[1]:7}")

# %%
# A Star ensemble with all its defaults, on a smooth function and on a small, noisy
# table, where a linear model is hard to beat.

print("\n4. A Star ensemble\n")
print("   test R²     Star  boosted trees  linear")
for name, table in (
    ("Friedman", make_friedman1(1000, noise=1, random_state=0)),
    ("diabetes", load_diabetes(return_X_y=True, scaled=False)),
):
    X_train, X_test, y_train, y_test = train_test_split(*table, random_state=0)
    rivals = (
        StarEnsembleRegressor(random_state=0),
        HistGradientBoostingRegressor(),
        LinearRegression(),
    )
    scores = (each.fit(X_train, y_train).score(X_test, y_test) for each in rivals)
    print("   {:9} {:6.3f} {:14.3f} {:7.3f}".format(name, *scores))
