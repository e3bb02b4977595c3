"""
Quickstart
==========

Fix the reported mistakes of a digit classifier, and see what else changes. Then tune a
patch for a new kind of image, and fit a Star ensemble to a table.
"""

import numpy as np
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_digits, make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.utils import shuffle

from skboost import LLBoostClassifier, StarEnsembleRegressor, compare_models

X, y = shuffle(*load_digits(return_X_y=True), random_state=0)
X = X / 16
old, new, test = np.split(np.arange(len(y)), [600, 900])
model = LogisticRegression().fit(X[old], y[old])
booster = LLBoostClassifier(FrozenEstimator(model), protect=X[old])


def refit(X_more, y_more):
    return clone(model).fit(np.vstack([X[old], X_more]), np.r_[y[old], y_more])


def n_changed(other):
    return len(compare_models(model, other, X[old]).changed)


wrong = new[model.predict(X[new]) != y[new]]
patched = clone(booster).fit(X[wrong], y[wrong], must_fix=True)

print(f"1. Fix {len(wrong)} mistakes, and protect {len(old)} old images\n")
print("   image   ", *(f"{row:4}" for row in wrong))
print("   truth   ", *(f"{label:4}" for label in y[wrong]))
for name, each in (
    ("before", model),
    ("patched", patched),
    ("refit", refit(X[wrong], y[wrong])),
):
    labels = (f"{label:4}" for label in each.predict(X[wrong]))
    print(f"   {name:8}", *labels, f"  old labels changed: {n_changed(each)}")

# %%
# The guarantee covers the protected images. A report on held-out ones shows the rest.

print(f"\n2. What the patch does to {len(test)} images that played no part\n")
print(compare_models(model, patched, X[test], y[test]))

# %%
# Now a new scanner shifts each digit by a pixel. ``gamma`` limits the size of a patch,
# and ``rank`` is the number of directions of the old images that it must leave alone.
# The folds cut only new images, so the search has no leak. The default needs no search.

shifted = np.roll(X, 1, axis=1)
search = GridSearchCV(booster, {"gamma": [2, 8, 32], "rank": [None, 5, 20]}, cv=3)
search.fit(shifted[new], y[new])

print(f"\n3. Learn from {len(new)} shifted images; tuned to {search.best_params_}\n")
print("   test accuracy     shifted  plain  old labels changed")
for name, each in (
    ("before", model),
    ("patched, tuned", search),
    ("patched, default", clone(booster).fit(shifted[new], y[new])),
    ("refit", refit(shifted[new], y[new])),
):
    scores = (f"{each.score(rows[test], y[test]):6.3f}" for rows in (shifted, X))
    print(f"   {name:18}", *scores, f"{n_changed(each):19}")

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
