"""Star's 90% intervals against others, and what a million predictions cost.

Usage: python -m benchmarks.star.intervals FOLDER

It shares FOLDER with defaults.py, and needs ``pip install mapie``.
"""

import pickle
import sys
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
import torch
from scipy.stats import gmean
from sklearn.datasets import make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import KFold

from benchmarks._common.report import (
    mean_and_spread,
    peak_bytes,
    print_header,
    print_row,
    seconds,
)
from benchmarks.star.defaults import measure
from benchmarks.star.results import cached, gmean_and_spread, judge_intervals
from benchmarks.star.tables import FURTHER, REGRESSION, seeds_of
from skboost import StarEnsembleRegressor


def cross_conformal(X, y, X_test, seed):
    from mapie.regression import CrossConformalRegressor

    trees = HistGradientBoostingRegressor(random_state=seed)
    folds = KFold(5, shuffle=True, random_state=seed)
    model = CrossConformalRegressor(trees, confidence_level=0.9, cv=folds)
    return model.fit_conformalize(X, y).predict_interval(X_test)[1][:, :, 0]


def quantile_trees(X, y, X_test, seed):
    make = partial(HistGradientBoostingRegressor, "quantile", random_state=seed)
    ends = [make(quantile=q).fit(X, y).predict(X_test) for q in (0.05, 0.95)]
    return np.sort(np.column_stack(ends))


def judge_rival(rival, table, seed):
    X, X_test, y, y_test = table.split(seed)
    return judge_intervals(rival(X, y, X_test, seed), y_test)


def results_of(folder, table, seed):
    star = measure(folder, "star", table, seed)
    yield "Star", star["intervals"]
    yield "one width", star["one width"]
    for rival in cross_conformal, quantile_trees:
        name = f"{rival.__name__}-{table.item}-{seed}"
        yield (
            rival.__name__,
            cached(folder, name, partial(judge_rival, rival, table, seed)),
        )


def report_intervals(folder):
    results = pd.DataFrame(
        {"method": method, "table": table.item, "seed": seed} | result
        for table in REGRESSION + FURTHER
        if not table.classes
        for seed in seeds_of(table)
        for method, result in results_of(folder, table, seed)
    ).set_index(["method", "table", "seed"])
    shares, costs = ["covered", "widest fifth", "narrowest fifth"], ["width", "score"]
    print_header("", *shares, "least table", *(f"{cost} / Star's" for cost in costs))
    for method in results.index.unique("method"):
        own = results.loc[method]
        means = 100 * own[shares].groupby("seed").mean()
        ratios = (own[costs] / results.loc["Star", costs]).groupby("seed").agg(gmean)
        print_row(
            method,
            *(mean_and_spread(means[share].to_numpy(), ".1f") for share in shares),
            f"{100 * own['covered'].groupby('table').mean().min():.1f}",
            *ratios.apply(gmean_and_spread),
        )


def report_cost():
    X, y = make_friedman1(1_000_000, noise=1, random_state=0)
    model = StarEnsembleRegressor(random_state=0).fit(X[:2000], y[:2000])
    start = time.process_time()
    peak = peak_bytes(partial(model.predict, X)) - y.nbytes
    spent = time.process_time() - start
    print_header("MB above X and y", "CPU seconds", "one row, ms", "pickle, MB")
    print_row(
        f"{peak / 1e6:.0f}",
        f"{spent:.0f}",
        f"{1000 * seconds(partial(model.predict, X[:1]), 9):.0f}",
        f"{len(pickle.dumps(model)) / 1e6:.1f}",
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    report_intervals(sys.argv[1])
    report_cost()
