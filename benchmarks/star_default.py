"""Star's defaults against other models for tables, and what each of its parts brings.

Usage: python benchmarks/star_default.py FOLDER

Each fit's result is kept in FOLDER, so a run that was stopped goes on where it was.
"""

import sys
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
import star_table_rivals as rivals
import torch
from report import print_header, print_row
from scipy.stats import gmean
from sklearn.metrics import log_loss, mean_squared_error
from star_results import cached, gmean_and_spread
from star_tables import CLASSIFICATION, REGRESSION

from skboost import StarEnsembleClassifier, StarEnsembleRegressor


def star(X, classes, seed, **settings):
    kind = StarEnsembleClassifier if classes else StarEnsembleRegressor
    return kind(random_state=seed, **settings)


# Each method's maker, its number of seeds, and the rows of the largest table it gets.
METHODS = {
    "star": (star, 3, 20_000),
    "trees": (rivals.trees, 3, 20_000),
    "linear": (rivals.linear, 3, 20_000),
    "catboost": (rivals.catboost, 3, 20_000),
    "tabm": (rivals.tabm, 1, 1500),
    "realmlp": (rivals.realmlp, 1, 1500),
    "plain_mlp": (rivals.plain_mlp, 3, 3000),
    "plain_mlp_folds": (partial(rivals.plain_mlp, cv=5), 3, 3000),
    "no_folds": (partial(star, cv=None), 3, 3000),
    "no_star_net": (partial(star, star_epochs=0), 3, 3000),
}
# For the nets of the default fit, in place of their fitted weights.
OTHER_WEIGHTS = {"equal_weights": np.full(6, 1 / 6), "last_member": np.eye(6)[4]}
ABLATION = {
    "plain_mlp": "`cv=None`, and a plain MLP",
    "plain_mlp_folds": "`cv=5`, and a plain MLP",
    "no_folds": "`cv=None`",
    "equal_weights": "the same six nets, with equal weights",
    "last_member": "the last member alone",
    "no_star_net": "`star_epochs=0`",
}


def fits():
    for table in REGRESSION + CLASSIFICATION:
        n_rows = len(table.load()[1])
        for method, (_, n_seeds, max_rows) in METHODS.items():
            if n_rows <= max_rows:
                yield from ((method, table, seed) for seed in range(n_seeds))


def measure(folder, method, table, seed):
    name = f"{method}-{table.item}-{seed}"
    return cached(folder, name, partial(fit_and_test, method, table, seed))


def fit_and_test(method, table, seed):
    """Return the test loss, and the CPU seconds of the fit."""
    X, X_test, y, y_test = table.split(seed)
    model = METHODS[method][0](X, table.classes, seed)

    def loss():
        if table.classes:
            return log_loss(y_test, model.predict_proba(X_test))
        return mean_squared_error(y_test, model.predict(X_test))

    start = time.process_time()
    model.fit(X, y)
    result = {"seconds": time.process_time() - start, "loss": loss()}
    if method == "star":
        for name, weights in OTHER_WEIGHTS.items():
            model.weights_ = weights
            result[name] = loss()
    return result


def report_speed():
    """Time fits on parts of the diamonds table, in interleaved rounds."""
    X, y = REGRESSION[-1].load()
    cases = [(rivals.plain_mlp, 1000), (star, 1000), (star, 10_000)]
    seconds = np.zeros((4, len(cases)))
    for seed, case in np.ndindex(seconds.shape):
        make, n_rows = cases[case]
        start = time.process_time()
        make(X[:n_rows], False, seed).fit(X[:n_rows], y[:n_rows])
        seconds[seed, case] = time.process_time() - start
    plain, small, large = seconds[1:].T  # the first round warms up
    print_header("1,000 rows, seconds", "/ plain MLP", "10,000 rows / 1,000 rows")
    print_row(*(f"{np.median(v):.2f}" for v in (small, small / plain, large / small)))


def over_seeds(ratios):
    """Format the geometric mean over tables, with its spread over the seeds."""
    return gmean_and_spread(ratios.dropna().groupby("seed").agg(gmean))


def report_tables(loss, seconds):
    names = ["trees", "linear", "catboost"]
    ratios = loss[names].rdiv(loss["star"], axis=0)
    for measured, tables in ("MSE", REGRESSION), ("log loss", CLASSIFICATION):
        print_header(measured, "rows", *(f"/ {name}" for name in names), "seconds")
        items = [table.item for table in tables]
        for table, item in zip(tables, items, strict=True):
            print_row(
                item,
                f"{len(table.load()[1]):,}",
                *ratios.loc[item].apply(over_seeds),
                f"{seconds.loc[item, 'star'].mean():.1f}",
            )
        print_row("**all**", "", *ratios.loc[items].apply(over_seeds), "")
    times = seconds[names].rdiv(seconds["star"], axis=0)
    print_header("", *(f"/ {name}" for name in names))
    print_row("fitting time", *(f"{cell:.1f}" for cell in gmean(times)))


def report_rivals(loss, seconds):
    names = ["star", "tabm", "realmlp", "catboost"]
    loss = loss.dropna(subset=names)
    ratios = loss[names].div(loss["trees"], axis=0)
    print_header("table", *names)
    for (table, _), row in ratios.iterrows():
        print_row(table, *(f"{cell:.3f}" for cell in row))
    for name, tables in ("MSE", REGRESSION), ("log loss", CLASSIFICATION):
        kind = ratios.index.isin([table.item for table in tables], level="table")
        print_row(f"**{name}**", *(f"{cell:.3f}" for cell in gmean(ratios[kind])))
    times = seconds.loc[loss.index, names]
    print_row("**seconds in all**", *(f"{cell:.0f}" for cell in times.sum()))


def report_ablation(loss):
    loss = loss.dropna(subset=list(ABLATION))
    values = loss.index.isin([table.item for table in REGRESSION], level="table")
    print_header("setting", "MSE", "log loss")
    for method, name in ABLATION.items():
        ratios = loss[method] / loss["star"]
        print_row(name, over_seeds(ratios[values]), over_seeds(ratios[~values]))


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    results = pd.DataFrame(
        {"method": method, "table": table.item, "seed": seed}
        | measure(sys.argv[1], method, table, seed)
        for method, table, seed in fits()
    )
    wide = results.set_index(["table", "seed", "method"]).unstack(sort=False)
    loss = wide["loss"].assign(**{name: wide[name, "star"] for name in OTHER_WEIGHTS})
    report_tables(loss, wide["seconds"])
    report_rivals(loss, wide["seconds"])
    report_ablation(loss)
    report_speed()
