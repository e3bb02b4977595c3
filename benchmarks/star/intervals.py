"""Star's 90% intervals against others, on the real tables.

Usage: python -m benchmarks.star.intervals FOLDER

It shares FOLDER with defaults.py. MAPIE comes with the ``bench`` extra.
"""

import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd
import torch
from scipy.stats import gmean
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import KFold

from benchmarks._common.report import mean_and_spread, print_header, print_row
from benchmarks.star.defaults import measure
from benchmarks.star.results import cached, gmean_and_spread, judge_intervals
from benchmarks.star.tables import FURTHER, REGRESSION, seeds_of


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


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    report_intervals(sys.argv[1])
