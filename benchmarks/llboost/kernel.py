"""A kernel's patch of a linear model, on tables with a new segment, and its cost.

Usage: python -m benchmarks.llboost.kernel [regression] [size]
"""

import warnings
from collections import defaultdict
from functools import partial

import numpy as np
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import clone
from sklearn.datasets import make_friedman1
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import RidgeCV
from sklearn.metrics import mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks._common.report import (
    mean_and_spread,
    peak_bytes,
    print_header,
    print_row,
    run_cases,
    timed,
)
from benchmarks._common.tables import joined, split
from benchmarks.llboost.defaults import Table, encode, read
from skboost import LLBoostClassifier, LLBoostRegressor

N_SEEDS, N_NEW, N_OLD = 5, 200, 1500
LINEAR = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-2, 3, 11)))
TREES = {"n_jobs": 1, "verbose": -1}
REGRESSION = {
    Table("modeldata", "ames", "Sale_Price"): "Bldg_Type != 'OneFam'",
    Table("modeldata", "concrete", "compressive_strength"): "fly_ash > 0",
    Table("modeldata", "Sacramento", "price"): "city == 'SACRAMENTO'",
    Table("ggplot2", "diamonds", "price"): "color == 'J'",
    Table("AER", "CPS1988", "wage"): "parttime == 'yes'",
    Table("Ecdat", "Computers", "price"): "screen == 17",
}
CLASSIFICATION = {
    Table("modeldata", "hpc_data", "class"): "protocol == 'J'",
    Table("modeldata", "mlc_churn", "churn"): "international_plan == 'yes'",
}


def segments(tables):
    """Yield each table's name, its other rows, and those of the segment."""
    for table, query in tables.items():
        frame = read(table)
        (X, y), inside = encode(frame, table.target), frame.eval(query).to_numpy()
        yield table.item, (X[~inside], y[~inside]), (X[inside], y[inside])


def draw(others, segment, seed):
    """Return protected, new, and unseen rows of the segment and of the others."""
    n_others = len(others[1])
    old, alike, unseen = split(*others, min(N_OLD, n_others // 2), n_others // 5, seed)
    new, test, _ = split(*segment, N_NEW, 2000, seed)
    return (
        old,
        new,
        test,
        joined(alike, unseen),
        [part[:N_NEW] for part in alike],
        unseen,
    )


def with_near_copies(X, seed):
    noise = np.random.default_rng(seed).normal(size=X[:100].shape)
    return np.vstack([X, X[:100] * (1 + 1e-7 * noise)])


def updates(head, old, new, protect):
    """Yield each way to learn from the new rows."""
    patch = partial(LLBoostRegressor, FrozenEstimator(head), protect=protect)
    yield "kernel", patch(kernel="laplacian").fit(*new)
    yield "trees=True", patch(trees=True, random_state=0).fit(*new)
    yield "refit", clone(head).fit(*joined(old, new))


def error_ratio(model, head, X, y):
    before, after = (mean_squared_error(y, each.predict(X)) for each in (head, model))
    return after / before


def largest_and_median_drift(model, head, protect, unseen):
    """Return the worst protected row's move, and a typical unseen row's, over y's."""
    spread = head.predict(protect).std()
    moves = (np.abs(model.predict(X) - head.predict(X)) for X in (protect, unseen))
    return next(moves).max() / spread, np.median(next(moves)) / spread


def regression():
    """Test MSE as a share of the old model's, and drift as a share of its spread."""
    methods = "kernel", "trees=True", "refit"
    others = "kernel, unseen old rows", "alike: kernel", "alike: refit"
    print_header("table", *methods, *others)
    drifts = defaultdict(list)
    for name, *parts in segments(REGRESSION):
        cells = defaultdict(list)
        for seed in range(N_SEEDS):
            old, new, test, old_test, alike, unseen = draw(*parts, seed)
            head, protect = clone(LINEAR).fit(*old), with_near_copies(old[0], seed)
            for method, model in updates(head, old, new, protect):
                cells[method].append(error_ratio(model, head, *test))
                cells[f"{method}, unseen old rows"].append(
                    error_ratio(model, head, *old_test)
                )
                drifts[method].append(
                    largest_and_median_drift(model, head, protect, old_test[0])
                )
            for method, model in updates(head, old, alike, protect):
                cells[f"alike: {method}"].append(error_ratio(model, head, *unseen))
        print_row(name, *(mean_and_spread(cells[k], ".2f") for k in methods + others))
    print_header("method", "worst protected row", "median unseen old row")
    for method, values in drifts.items():
        protected, unseen = np.transpose(values)
        print_row(method, f"{protected.max():.2g}", mean_and_spread(unseen, ".3f"))


def size():
    """Friedman's first problem under boosted trees, with 200 rows of a segment."""
    names = "seconds", "peak, GB", "rows held", "µs a row / the trees'", "test score"
    print_header("protected rows", "promise", *names)
    for n_rows, parameters in (
        (10_000, {}),
        (200_000, {"max_drift": 0.5}),
        (200_000, {"preserve": "labels"}),
    ):
        X, y = make_friedman1(n_rows + 5200, noise=1, random_state=0)
        X[n_rows:, 5:7] += 1
        y[n_rows:] += 10 * X[n_rows:, 8]
        kind, trees = LLBoostRegressor, LGBMRegressor(**TREES)
        if "preserve" in parameters:
            kind, trees, y = LLBoostClassifier, LGBMClassifier(**TREES), y > 17
        old, new, test = zip(
            *(np.split(a, [n_rows, n_rows + 200]) for a in (X, y)), strict=True
        )
        head = FrozenEstimator(trees.fit(*old))
        model = kind(head, protect=old[0], kernel="laplacian", **parameters)
        peak, elapsed = timed(peak_bytes, partial(model.fit, *new))
        costs = (1e6 * timed(m.predict, test[0])[1] / 5000 for m in (model, head))
        print_row(
            f"{n_rows:,}",
            parameters or "outputs",
            f"{elapsed:.0f}",
            f"{peak / 1e9:.1f}",
            f"{len(model.estimator_.correction.points):,}",
            "{:.0f} / {:.0f}".format(*costs),
            f"{head.score(*test):.2f} to {model.score(*test):.2f}",
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_cases(regression, size)
