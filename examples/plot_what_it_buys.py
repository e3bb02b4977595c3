"""
What a patch buys, and what it costs
====================================

A digit classifier has learnt from 600 images. Then a new scanner shifts each digit by a
pixel, and some of its images are labelled. A refit learns them, and changes its answers
for some of the old images. A patch learns them too, and changes none of those.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold

from skboost import LLBoostClassifier

images, y = load_digits(return_X_y=True)
plain, shifted = images / 16, np.roll(images / 16, 1, axis=1)
SIZES, N_SEEDS = [0, 50, 100, 200, 300], 4
METHODS = ["tuned refit", "LLBoost", "LLBoost with a kernel"]
folds = StratifiedKFold(3, shuffle=True, random_state=0)
refit = GridSearchCV(LogisticRegression(max_iter=500), {"C": [1, 10, 100]}, cv=folds)


def run(seed):
    """Yield both test accuracies and the changed labels, by size and by method."""
    order = np.random.default_rng(seed).permutation(len(y))
    old, pool, test = np.split(order, [600, 900])
    model = LogisticRegression().fit(plain[old], y[old])
    linear = LLBoostClassifier(FrozenEstimator(model), protect=plain[old])
    kernel = clone(linear).set_params(kernel="laplacian")
    for new in (pool[:n] for n in SIZES):
        models = [model] * len(METHODS)
        if len(new):
            both = np.vstack([plain[old], shifted[new]]), np.r_[y[old], y[new]]
            patches = (each.fit(shifted[new], y[new]) for each in (linear, kernel))
            models = [refit.fit(*both), *patches]
        for each in models:
            scores = (100 * each.score(X[test], y[test]) for X in (shifted, plain))
            changed = each.predict(plain) != model.predict(plain)
            yield *scores, 100 * changed[test].mean(), 100 * changed[old].mean()


results = np.array([list(run(seed)) for seed in range(N_SEEDS)])
results = results.reshape(N_SEEDS, len(SIZES), len(METHODS), 4).T

# %%
# The bands are one standard deviation over the splits. The middle panels show the cost:
# the guarantee covers the protected images, and not unseen ones of the same kind.

figure, axes = plt.subplots(1, 4, figsize=(11, 3.2), layout="constrained")
for ax, panel in zip(axes, results, strict=True):
    for method, style, values in zip(METHODS, ["s-", "o-", "x--"], panel, strict=True):
        mean, spread = values.mean(axis=1), values.std(axis=1, ddof=1)
        ax.plot(SIZES, mean, style, label=method)
        ax.fill_between(SIZES, mean - spread, mean + spread, alpha=0.15)
    ax.set(xlabel="New labelled images", xticks=SIZES)
axes[0].set(title="Unseen shifted images", ylabel="Accuracy, %")
axes[1].set(title="Unseen plain images", ylabel="Accuracy, %", ylim=(90, 100))
axes[2].set(title="Unseen plain images", ylabel="Labels changed, %")
axes[3].set(title="The 600 protected images", ylabel="Labels changed, %")
axes[3].sharey(axes[2])
axes[0].legend(loc="lower right")
plt.show()
