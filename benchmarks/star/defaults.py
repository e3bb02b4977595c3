"""Star's defaults against other models for tables, and what each of its parts brings.

Usage: python -m benchmarks.star.defaults FOLDER

RealMLP is slow, and runs on the further tables only.
Each fit's result is kept in FOLDER, so a run that was stopped goes on where it was.
"""

import sys
import time
import warnings
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from scipy.stats import gmean
from sklearn.metrics import log_loss, mean_squared_error

from benchmarks._common.report import print_header, print_row
from benchmarks.star import table_rivals as rivals
from benchmarks.star.results import cached, gmean_and_spread, judge_intervals
from benchmarks.star.tables import CLASSIFICATION, FURTHER, LARGE, REGRESSION, seeds_of
from skboost import StarEnsembleClassifier, StarEnsembleRegressor
from skboost._star import procedure
from skboost._star.hull import best_weights


def star(X, classes, seed, **settings):
    kind = StarEnsembleClassifier if classes else StarEnsembleRegressor
    return kind(random_state=seed, **settings)


# Each method's maker, and the rows of the largest table that it gets.
METHODS = {
    "star": (star, np.inf),
    "trees": (rivals.trees, 20_000),
    "catboost": (rivals.catboost, np.inf),
    "linear": (rivals.linear, 20_000),
    "realmlp": (rivals.realmlp, 20_000),
    "no_folds": (partial(star, cv=None), 1500),
}
# Some members of the default fit, whose weights are fitted again out of fold.
PARTS = {
    "the nets and the star net": [0, 1, 2, 3, 5],
    "the nets and the trees": [0, 1, 2, 3, 4],
    "the trees alone": [4],
    "the last net alone": [3],
}
EQUAL = "all six, with equal weights"
SETS = {
    "the 24": REGRESSION + CLASSIFICATION,
    "further": FURTHER,
    "large": LARGE,
}


def measure(folder, method, table, seed):
    name = f"{method}-{table.item}-{seed}"
    return cached(folder, name, partial(fit_and_test, method, table, seed))


def fit_and_test(method, table, seed):
    """Return the test loss, and the CPU seconds of the fit."""
    X, X_test, y, y_test = table.split(seed)
    model = METHODS[method][0](X, table.classes, seed)
    with patch.object(procedure, "best_weights", wraps=best_weights) as spy:
        start = time.process_time()
        model.fit(X, y)
        result = {"seconds": time.process_time() - start}
    output = "predict_proba" if table.classes else "predict"
    loss = partial(log_loss if table.classes else mean_squared_error, y_test)
    predicted = getattr(model, output)(X_test)
    result["loss"] = loss(predicted)
    if method != "star":
        return result
    each = np.array([getattr(member, output)(X_test) for member in model.estimators_])
    held_out, *rest = spy.call_args.args
    for name, members in PARTS.items():
        weights = best_weights(held_out[members], *rest)
        result[name] = loss(np.tensordot(weights, each[members], 1).squeeze())
    result |= {EQUAL: loss(each.mean(axis=0)), "weight": model.weights_[4]}
    if not table.classes:
        result["intervals"] = judge_intervals(model.predict_interval(X_test), y_test)
        reach = np.quantile(np.abs(y - model.oof_prediction_), 0.9, method="higher")
        ends = predicted[:, None] + [-reach, reach]
        result["one width"] = judge_intervals(ends, y_test)
    return result


def over_seeds(ratios):
    """Format the geometric mean over tables, with its spread over the seeds."""
    return gmean_and_spread(ratios.dropna().groupby("seed").agg(gmean))


def report_tables(wide, n_rows):
    names, seconds = ["catboost", "trees", "realmlp", "linear"], wide["seconds"]
    ratios = wide["loss"][names].rdiv(wide["loss", "star"], axis=0)
    times = seconds[names].rdiv(seconds["star"], axis=0)
    columns = [f"/ {name}" for name in names]
    for tables in REGRESSION, CLASSIFICATION, FURTHER, LARGE:
        print_header("", "rows", *columns, "trees' weight", "seconds", "CatBoost's")
        for item in (table.item for table in tables):
            print_row(
                item,
                f"{n_rows[item]:,}",
                *ratios.loc[item].apply(over_seeds),
                f"{wide.loc[item, ('weight', 'star')].mean():.2f}",
                *(f"{s:.1f}" for s in seconds.loc[item, ["star", "catboost"]].mean()),
            )
    print_header("tables", *columns, *(f"time / {name}" for name in names[:3]))
    for name, tables in (
        {"MSE": REGRESSION, "log loss": CLASSIFICATION} | SETS
    ).items():
        items = [table.item for table in tables]
        cells = times.loc[items, names[:3]].apply(over_seeds)
        print_row(name, *ratios.loc[items].apply(over_seeds), *cells)


def report_parts(wide):
    losses = {name: wide[name, "star"] for name in (*PARTS, EQUAL)}
    print_header("loss / the defaults'", *SETS)
    for name, loss in (losses | {"`cv=None`": wide["loss", "no_folds"]}).items():
        ratios = loss / wide["loss", "star"]
        sets = (ratios.loc[[table.item for table in each]] for each in SETS.values())
        print_row(name, *map(over_seeds, sets))


def main(folder):
    tables = [table for each in SETS.values() for table in each]
    n_rows = {table.item: len(table.load()[1]) for table in tables}
    star(None, False, 0).fit(np.eye(30), np.arange(30))  # so that no import is timed
    results = pd.DataFrame(
        {"method": method, "table": table.item, "seed": seed}
        | measure(folder, method, table, seed)
        for method, (_, max_rows) in METHODS.items()
        for table in tables
        for seed in seeds_of(table)
        if n_rows[table.item] <= max_rows and (method != "realmlp" or table in FURTHER)
    )
    wide = results.set_index(["table", "seed", "method"]).unstack(sort=False)
    report_tables(wide, n_rows)
    report_parts(wide)


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    main(sys.argv[1])
