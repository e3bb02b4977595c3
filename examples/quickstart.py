"""
Quickstart
==========

Improve a digit classifier with new labelled images, while every image that it was
trained on keeps its scores. Then fit a Star ensemble to an unscaled table.
"""

import numpy as np
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_digits
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import LinearRegression, RidgeClassifier
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

from skboost import LLBoostClassifier, StarEnsembleRegressor

X, y = load_digits(return_X_y=True)

print("Test accuracy on 1,497 digits; 100 training and 200 new images\n")
print("seed  before  LLBoost (drift)    refit on both (drift)")
for seed in range(5):
    X_seen, X_test, y_seen, y_test = train_test_split(
        X, y, train_size=300, stratify=y, random_state=seed
    )
    X_train, X_new, y_train, y_new = train_test_split(
        X_seen, y_seen, train_size=100, stratify=y_seen, random_state=seed
    )
    # More features than training rows leave room to move in.
    features = RBFSampler(gamma=5e-4, n_components=1000, random_state=seed)
    head = make_pipeline(features, RidgeClassifier(alpha=0.1)).fit(X_train, y_train)

    boosted = LLBoostClassifier(FrozenEstimator(head), protect=X_train)
    boosted.fit(X_new, y_new)

    refit = clone(head).fit(X_seen, y_seen)
    line = f"{seed:4}  {head.score(X_test, y_test):6.3f}"
    for model in (boosted, refit):
        change = model.decision_function(X_train) - head.decision_function(X_train)
        line += f"  {model.score(X_test, y_test):7.3f} ({np.abs(change).max():.1e})"
    print(line)

print("\nDrift is the largest change of any score of a training image.")

# %%
# A Star ensemble of five snapshots and one more net, beside one net trained as long. On
# a table this small and noisy, a linear model is hard to beat.

X, y = load_diabetes(return_X_y=True, scaled=False)

print("\nTest R² on the diabetes table\n")
print("seed    Star  one net  linear")
for seed in range(3):
    X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=seed)
    models = [
        StarEnsembleRegressor(epochs_per_member=5, star_epochs=5, random_state=seed),
        StarEnsembleRegressor(
            n_members=1, epochs_per_member=30, star_epochs=0, random_state=seed
        ),
        LinearRegression(),
    ]
    scores = [model.fit(X_train, y_train).score(X_test, y_test) for model in models]
    print("{:4} {:7.3f} {:8.3f} {:7.3f}".format(seed, *scores))
