"""Trees written into CatBoost and HistGradientBoosting, and the same beside the model.

Usage: python -m benchmarks.llboost.native [catboost] [bins] [fixes] [cost]
"""

import pickle
import time
import timeit
import warnings
from functools import partial

import numpy as np
from catboost import CatBoostClassifier, CatBoostRegressor
from scipy.stats import gmean
from sklearn import ensemble
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.frozen import FrozenEstimator

from benchmarks._common.report import (
    mean_and_spread,
    print_header,
    print_row,
    run_cases,
)
from benchmarks.llboost.fixes import N_FIXES, SAME, load
from benchmarks.llboost.fixes import draw as draw_reported
from benchmarks.llboost.kernel import CLASSIFICATION, REGRESSION, draw, segments
from benchmarks.llboost.trees import FRESH_CLASSIFICATION, FRESH_REGRESSION
from skboost import LLBoostClassifier, LLBoostRegressor

SEEDS, N_MANY = range(3), 20_000
QUIET = {"verbose": 0, "thread_count": 1, "allow_writing_files": False}
TABLES = REGRESSION | FRESH_REGRESSION, CLASSIFICATION | FRESH_CLASSIFICATION


class Hidden(BaseEstimator):
    """A model whose library LLBoost cannot see, so that trees stay beside it."""

    def __init__(self, model):
        self.model = model

    def fit(self, X, y):
        return self

    def __sklearn_is_fitted__(self):
        return True

    def predict(self, X):
        return self.model.predict(X).ravel()


class HiddenRegressor(RegressorMixin, Hidden):
    pass


class HiddenClassifier(ClassifierMixin, Hidden):
    @property
    def classes_(self):
        return self.model.classes_

    def predict_proba(self, X):
        return self.model.predict_proba(X)

    def decision_function(self, X):
        if hasattr(self.model, "decision_function"):
            return self.model.decision_function(X)
        return self.model.predict(X, prediction_type="RawFormulaVal")


def patched(model, protect, X, y, *, beside=False, **fixes):
    """Return the model to serve, once its protected outputs are seen to be the same."""
    if classifies := is_classifier(model):
        kind, hidden, method = LLBoostClassifier, HiddenClassifier, "predict_proba"
    else:
        kind, hidden, method = LLBoostRegressor, HiddenRegressor, "predict"
    head = FrozenEstimator(hidden(model) if beside else model)
    patch = kind(head, protect=protect, trees=True, random_state=0)
    served = patch.fit(X, y, **fixes).estimator_
    assert beside or type(served) is type(model)
    assert is_classifier(served) == classifies
    assert np.array_equal(*(getattr(each, method)(protect) for each in (served, model)))
    return served


def error(model, X, y):
    found = model.predict(X).ravel()
    return np.mean(found != y if is_classifier(model) else (found - y) ** 2)


def added_megabytes(served, model):
    """A CatBoost's pickle is its file, and its parameters."""
    return (len(pickle.dumps(served)) - len(pickle.dumps(model))) / 1e6


def compare_errors(kinds):
    print_header(
        "table", "error / the old model's", "/ the trees' beside it", "MB added"
    )
    ratios = []
    for kind, tables in zip(kinds, TABLES, strict=True):
        for name, *parts in segments(tables):
            rows = []
            for seed in SEEDS:
                old, new, test, *_ = draw(*parts, seed)
                model = kind(random_state=seed).fit(*old)
                served, beside = (
                    patched(model, old[0], *new, beside=b) for b in (0, 1)
                )
                own, *others = (error(each, *test) for each in (served, model, beside))
                rows.append([*np.divide(own, others), added_megabytes(served, model)])
            print_row(
                name, *(mean_and_spread(each, ".2f") for each in np.transpose(rows))
            )
            ratios.append(np.array(rows)[:, :2])
    print_row("all", *(mean_and_spread(each, ".3f") for each in gmean(ratios).T), "")


def catboost():
    """CatBoost on the segments of the trees benchmark: test MSE, or the share wrong."""
    compare_errors(
        [partial(k, **QUIET) for k in (CatBoostRegressor, CatBoostClassifier)]
    )


def bins():
    """The same for HistGradientBoosting."""
    compare_errors(
        [
            ensemble.HistGradientBoostingRegressor,
            ensemble.HistGradientBoostingClassifier,
        ]
    )


def with_errors(table, seed):
    """Return a CatBoost, its rows, twenty of its later errors, and unseen rows."""
    frame, X, y = load(*table)
    words = list(X.select_dtypes("category"))
    X[words] = X[words].astype(object).fillna("none").astype(str)
    old, reported, test = draw_reported(frame, [None] * 3, np.random.default_rng(seed))
    model = CatBoostClassifier(cat_features=words, random_state=seed, **QUIET)
    model.fit(X.iloc[old], y[old])
    copies = X.iloc[np.r_[old, reported]].duplicated().to_numpy()[len(old) :]
    is_wrong = model.predict(X.iloc[reported]).ravel() != y[reported]
    wrong = reported[is_wrong & ~copies][:N_FIXES]
    return model, X.iloc[old], (X.iloc[wrong], y[wrong]), X.iloc[test]


def fixes():
    """Twenty fixes of CatBoost, with the % of unseen labels that change."""
    print_header("table", "most MB added", "% changed", "with trees beside it")
    for table in SAME:
        rows = []
        for seed in SEEDS:
            model, old, wrong, unseen = with_errors(table, seed)
            both = [
                patched(model, old, *wrong, beside=b, must_fix=True) for b in (0, 1)
            ]
            before = model.predict(unseen).ravel()
            changed = [100 * np.mean(m.predict(unseen).ravel() != before) for m in both]
            rows.append([added_megabytes(both[0], model), *changed])
        sizes, *shares = np.transpose(rows)
        print_row(
            table[1], f"{sizes.max():.2f}", *(mean_and_spread(s, ".2f") for s in shares)
        )


def slowdowns(served, model, X):
    """Return the time to predict over the original's, for one row and for many."""
    many = np.arange(N_MANY) % len(X)
    for rows, number in (
        (X[:1], 50),
        (X.iloc[many] if hasattr(X, "iloc") else X[many], 1),
    ):
        calls = (partial(m.predict, rows, thread_count=1) for m in (served, model))
        after, before = (
            min(timeit.repeat(call, timer=time.process_time, number=number, repeat=9))
            for call in calls
        )
        yield f"{after / before:.2f}"


def cost():
    """The time that a patched CatBoost takes to predict, over the original's."""
    print_header("table", "patch", "one row", f"{N_MANY:,} rows")
    for table in SAME[:6]:
        model, old, wrong, unseen = with_errors(table, 0)
        served = patched(model, old, *wrong, must_fix=True)
        print_row(table[1], "20 fixes", *slowdowns(served, model, unseen))
    for name, *parts in segments(REGRESSION):
        old, new, test, *_ = draw(*parts, 0)
        model = CatBoostRegressor(**QUIET).fit(*old)
        served = patched(model, old[0], *new)
        print_row(name, "a segment", *slowdowns(served, model, test[0]))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_cases(catboost, bins, fixes, cost)
