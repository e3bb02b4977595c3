"""preserve="labels" beside a refit, where rows outnumber features."""

import time
import warnings
from functools import partial

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from benchmarks._common.fashion import load_features
from benchmarks._common.report import (
    mean_and_spread,
    peak_bytes,
    print_header,
    print_row,
)
from benchmarks._common.rivals import changed, tuned_refit
from benchmarks._common.tables import joined, split
from skboost import LLBoostClassifier
from skboost.exceptions import HeadKeptWarning

# Protected and new rows, and the number of splits.
SIZES = {(1000, 1000): 10, (5000, 2000): 4}
METHODS = "convex", "random", "refit, tuned", "refit, C=1"


def measure(X, y, sizes, seed):
    """Yield each method's gains, flips, spoilt test rows, time, peak and baseline."""
    train, val, test = split(X, y, *sizes, seed)
    head = LogisticRegression(max_iter=5000).fit(*train)
    was_right = head.predict(test[0]) == test[1]
    for model, rows in (
        (LLBoostClassifier(FrozenEstimator(head), protect=train[0]), val),
        (
            LLBoostClassifier(
                FrozenEstimator(head),
                protect=train[0],
                solver="random",
                random_state=seed,
            ),
            val,
        ),
        (tuned_refit(head, train, val), joined(train, val)),
        (clone(head), joined(train, val)),
    ):
        start = time.process_time()
        model.fit(*rows)
        elapsed = time.process_time() - start
        own = isinstance(model, LLBoostClassifier) and seed == 0
        peak = peak_bytes(partial(model.fit, *rows)) if own else 0
        yield (
            *(100 * (model.score(*part) - head.score(*part)) for part in (val, test)),
            np.sum(model.predict(train[0]) != head.predict(train[0])),
            100 * np.mean(was_right & (model.predict(test[0]) != test[1])),
            elapsed,
            peak / (train[0].nbytes + val[0].nbytes),
            changed(model, head, test[0]),
            100 * was_right.mean(),
        )


if __name__ == "__main__":
    print_header(
        "rows",
        "method",
        "new rows",
        "test",
        "flips",
        "unseen rows changed, %",
        "right, now wrong, %",
        "CPU seconds",
        "time / the last row's",
        "peak / features",
    )
    warnings.simplefilter("ignore", HeadKeptWarning)
    with threadpool_limits(1):  # LogisticRegression is faster so, on few cores
        X, y = load_features("resnet-18", "t10k")
        for sizes, n_seeds in SIZES.items():
            runs = np.array(
                [list(measure(X, y, sizes, seed)) for seed in range(n_seeds)]
            )
            label = (
                "{:,} + {:,}".format(*sizes)
                + f", {n_seeds} splits; head {runs[:, 0, -1].mean():.1f}%"
            )
            for name, run in zip(METHODS, runs.transpose(1, 2, 0), strict=True):
                gains = (mean_and_spread(gain, "+.2f") for gain in run[:2])
                print_row(
                    label,
                    name,
                    *gains,
                    f"{run[2].mean():.0f}",
                    f"{run[6].mean():.1f}",
                    f"{run[3].mean():.2f}",
                    f"{run[4].mean():.2f}",
                    f"{run[4].sum() / runs[:, -1, 4].sum():.2f}",
                    f"{run[5, 0]:.1f}" if run[5, 0] else "",
                )
                label = ""
