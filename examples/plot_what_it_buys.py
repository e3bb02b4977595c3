"""
What LLBoost buys, and what it costs
====================================

A digit classifier has learnt from 100 images, and more labelled images arrive. A refit
on all of them gains the most, and changes the scores of the old images. LLBoost gains
much of that, and leaves those scores as they were.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import train_test_split

from skboost import LLBoostClassifier

images, labels = load_digits(return_X_y=True)
SIZES, N_SEEDS = [25, 50, 100, 200], 6
METHODS = ["refit on old and new", "LLBoost", "LLBoost, the paper's random search"]


def run(seed):
    """Yield the gain on 1,497 test images and the drift, by size and by method."""
    # More features than old images leave directions in which those cannot move.
    X = RBFSampler(gamma=5e-4, n_components=500, random_state=seed).fit_transform(
        images
    )
    X_old, X, y_old, y = train_test_split(
        X, labels, train_size=100, stratify=labels, random_state=seed
    )
    X_test, y_test = X[max(SIZES) :], y[max(SIZES) :]
    head = RidgeClassifier(alpha=0.1).fit(X_old, y_old)
    convex = LLBoostClassifier(FrozenEstimator(head), protect=X_old, random_state=seed)
    random = clone(convex).set_params(solver="random", n_candidates=1000)
    for n in SIZES:
        for model in (
            clone(head).fit(np.r_[X_old, X[:n]], np.r_[y_old, y[:n]]),
            convex.fit(X[:n], y[:n]),
            random.fit(X[:n], y[:n]),
        ):
            gain = model.score(X_test, y_test) - head.score(X_test, y_test)
            change = model.decision_function(X_old) - head.decision_function(X_old)
            yield 100 * gain, np.abs(change).max()


results = np.array([list(run(seed)) for seed in range(N_SEEDS)])
gains, drifts = results.reshape(N_SEEDS, len(SIZES), len(METHODS), 2).T

# %%
# The bands are one standard deviation over the splits. The paper's random search keeps
# the old scores too, but what it gains on the new images does not carry over.

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
styles = ["s-", "o-", "x--"]
for method, style, gain, drift in zip(METHODS, styles, gains, drifts, strict=True):
    mean, spread = gain.mean(axis=1), gain.std(axis=1, ddof=1)
    left.plot(SIZES, mean, style, label=method)
    left.fill_between(SIZES, mean - spread, mean + spread, alpha=0.15)
    right.semilogy(SIZES, drift.max(axis=1), style, label=method)
left.axhline(0, color="grey", linewidth=0.8)
left.set(title="Unseen images", ylabel="Gain in accuracy, points")
right.set(title="The 100 old images", ylabel="Largest change of a score")
for ax in (left, right):
    ax.set(xlabel="New labelled images", xticks=SIZES)
right.legend(loc="center")
plt.show()
