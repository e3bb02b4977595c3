"""What predicting costs: beside CatBoost, beside version 0.1.0, and at the extremes.

Usage: python -m benchmarks.star.predict [tables] [extremes]

Version 0.1.0, whose trees were scikit-learn's objects, is taken from git. It fits each
ensemble and is timed in a process of its own. Today's code then loads that pickle, so
both predict with the same model. Times are CPU times on one thread.
"""

import os
import pickle
import shutil
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from scipy.stats import gmean
from sklearn.base import is_classifier
from sklearn.datasets import make_classification, make_friedman1

from benchmarks._common.report import (
    cpu_seconds,
    peak_bytes,
    print_header,
    print_row,
    run_cases,
)
from benchmarks.star import table_rivals
from benchmarks.star.tables import CLASSIFICATION, REGRESSION
from skboost import StarEnsembleClassifier, StarEnsembleRegressor

RELEASE, ROOT = "f027a02", Path(__file__).parents[2]
TABLES = {table.item: table for table in REGRESSION + CLASSIFICATION}
# Small and large, narrow and wide, with few trees and with many, and 2 to 10 classes.
NAMES = [
    "Carseats",
    "College",
    "concrete",
    "ames",
    "Computers",
    "diamonds",
    "mlc_churn",
    "digits",
]
N_ROWS = 100_000


def predictor(model):
    return model.predict_proba if is_classifier(model) else model.predict


def trees_in_use(model):
    """Count the trees that ``predict`` reads. It skips a member of weight 0."""
    n_rounds, n_series, _ = model.estimators_[4].arrays.values.shape
    return f"{n_rounds * n_series if model.weights_[4] else 0:,}"


def fit_and_time(name):
    """Return a pickled ensemble, many rows, its predictions, and their seconds."""
    table = TABLES[name]
    X, X_test, y, _ = table.split(0)
    kind = StarEnsembleClassifier if table.classes else StarEnsembleRegressor
    model = kind(random_state=0).fit(X, y)
    rows = X_test.sample(N_ROWS, replace=True, random_state=0)
    start = time.process_time()
    predicted = predictor(model)(rows)
    return pickle.dumps(model), rows, predicted, time.process_time() - start


def in_release(folder, name):
    """Return what ``fit_and_time`` does with the release's code in ``folder``."""
    code = (
        "import pickle, sys; from benchmarks.star.predict import fit_and_time; "
        "pickle.dump(fit_and_time(sys.argv[1]), sys.stdout.buffer)"
    )
    paths = os.pathsep.join([folder, str(ROOT)])
    settings = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-W", "ignore", "-c", code, name]
    return pickle.loads(subprocess.check_output(command, cwd=folder, env=settings))


def one_row_seconds(model, table):
    """Return the median seconds of Star and of CatBoost, which take turns on 200 rows.

    CatBoost is called directly, on rows that were prepared for it beforehand.
    """
    X, X_test, y, _ = table.split(0)
    (_, prepare), (_, catboost) = (
        table_rivals.catboost(X, table.classes, 0).fit(X, y).steps
    )
    method = catboost.predict_proba if table.classes else catboost.predict
    rivals = (
        (predictor(model), X_test),
        (partial(method, thread_count=1), prepare.transform(X_test)),
    )
    times = [
        [cpu_seconds(predict, rows.iloc[[row]]) for predict, rows in rivals]
        for row in np.arange(200) % len(X_test)
    ]
    return np.median(times, axis=0)


def tables():
    """One row of a DataFrame, and 100,000 rows drawn from the test rows."""
    columns = "one row, ms", "/ CatBoost's", "100,000 rows, s", "/ 0.1.0's"
    print_header("table", "trees", *columns, "pickle / 0.1.0's", "relative difference")
    ratios = []
    with TemporaryDirectory() as folder:
        archive = Path(folder, "release.tar")
        command = ["git", "archive", "--output", archive, RELEASE, "skboost"]
        subprocess.run(command, cwd=ROOT, check=True)
        shutil.unpack_archive(archive, folder, filter="data")
        for name in NAMES:
            stored, rows, expected, before = in_release(folder, name)
            model, start = pickle.loads(stored), time.process_time()
            difference = np.abs(predictor(model)(rows) - expected).max()
            many = time.process_time() - start
            one, of_catboost = one_row_seconds(model, TABLES[name])
            size = len(pickle.dumps(model)) / len(stored)
            ratios.append([one / of_catboost, many / before, size])
            cells = 1000 * one, one / of_catboost, many, many / before, size
            difference /= np.abs(expected).max()
            cells = (f"{cell:.2f}" for cell in cells)
            print_row(name, trees_in_use(model), *cells, f"{difference:.0e}")
    one, many, size = (f"{mean:.2f}" for mean in gmean(ratios))
    print_row("geometric mean", "", "", one, "", many, size, "")


def extremes():
    """Memory above X and the result, after a fit on 2,000 rows."""
    classes = {"n_informative": 12, "n_classes": 100, "n_clusters_per_class": 1}
    problems = {
        "1,000,000 rows": (StarEnsembleRegressor, make_friedman1, 1_000_000, {}),
        "1,000 columns": (
            StarEnsembleRegressor,
            make_friedman1,
            20_000,
            {"n_features": 1000},
        ),
        "100 classes": (StarEnsembleClassifier, make_classification, 20_000, classes),
    }
    columns = "trees in use", "first call, ms", "rows", "seconds", "MB", "pickle, MB"
    print_header("", *columns)
    for name, (kind, make, n_rows, settings) in problems.items():
        X, y = make(n_rows, random_state=0, **settings)
        stored = pickle.dumps(kind(random_state=0).fit(X[:2000], y[:2000]))
        model = pickle.loads(stored)
        predict = predictor(model)
        first = cpu_seconds(predict, X[:1])
        peak = peak_bytes(partial(predict, X)) - n_rows * predict(X[:1]).nbytes
        print_row(
            name,
            trees_in_use(model),
            f"{1000 * first:.0f}",
            f"{n_rows:,}",
            f"{cpu_seconds(predict, X):.1f}",
            f"{peak / 1e6:.0f}",
            f"{len(stored) / 1e6:.1f}",
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    run_cases(tables, extremes)
