"""The coverage of Star's 90% intervals where rows are not independent or not distinct.

Usage: python -m benchmarks.star.coverage

Each problem returns X, y and the arguments of ``fit``, then 3,000 new rows with their
targets. New rows come from new groups.
"""

import numpy as np
import torch

from benchmarks._common.report import mean_and_spread, print_header, print_row
from skboost import StarEnsembleRegressor

N_SEEDS, N_NEW = 20, 3000


def sites(rng, sizes):
    """Return rows in groups, where a group's own effect is most of the noise."""
    groups = np.repeat(np.arange(len(sizes)), sizes)
    X = np.c_[rng.normal(size=len(sizes))[groups], rng.normal(size=(len(groups), 2))]
    noise = rng.normal(size=len(sizes))[groups] + rng.normal(0, 0.2, len(groups))
    return X, X[:, 1] + noise, {"groups": groups}


def grouped(rng, sizes):
    return *sites(rng, sizes), *sites(rng, [1] * N_NEW)[:2]


def weighted(rng, weight):
    X, y, _ = sites(rng, [1] * len(weight))
    return X, y, {"sample_weight": weight}, *sites(rng, [1] * N_NEW)[:2]


def discrete(rng, n_levels):
    """Return 600 rows of two columns with few levels, and ratings from 1 to 5."""
    X = rng.integers(0, n_levels, (600 + N_NEW, 2))
    y = 1 + rng.binomial(4, rng.random((n_levels, n_levels))[*X.T])
    return X[:600], y[:600], {}, X[600:], y[600:]


PROBLEMS = {
    "5 groups of 60": lambda rng: grouped(rng, [60] * 5),
    "10 groups of 30": lambda rng: grouped(rng, [30] * 10),
    "40 groups of uneven size": lambda rng: grouped(rng, rng.geometric(0.1, 40)),
    "12 of 300 rows have the weight": lambda rng: weighted(
        rng, np.where(np.arange(300) < 12, 1000, 1)
    ),
    "log-normal weights": lambda rng: weighted(rng, rng.lognormal(0, 1.5, 300)),
    "4 distinct X in 600 rows": lambda rng: discrete(rng, 2),
    "36 distinct X in 600 rows": lambda rng: discrete(rng, 6),
}


def measure(problem, seed):
    """Return the share of new rows covered and the mean width, or NaN if refused."""
    X, y, given, X_new, y_new = problem(np.random.default_rng(seed))
    star = StarEnsembleRegressor(n_members=2, random_state=seed).fit(X, y, **given)
    try:
        low, high = star.predict_interval(X_new).T
    except ValueError:
        return np.nan, np.nan
    return 100 * np.mean((low <= y_new) & (y_new <= high)), np.mean(high - low)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print_header("rows", f"refused, of {N_SEEDS}", "covered, %", "width")
    for name, problem in PROBLEMS.items():
        results = np.array([measure(problem, seed) for seed in range(N_SEEDS)])
        given = results[~np.isnan(results[:, 0])]
        cells = [mean_and_spread(each, ".1f") if len(each) else "" for each in given.T]
        print_row(name, N_SEEDS - len(given), *cells)
