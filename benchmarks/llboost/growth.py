"""How the time and memory of keeping labels grow with the rows, on synthetic data.

Usage: python -m benchmarks.llboost.growth [table] [text]
"""

import warnings
from functools import partial

import numpy as np
from scipy import sparse
from sklearn.datasets import make_classification
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression

from benchmarks._common.report import (
    peak_bytes,
    print_header,
    print_row,
    run_cases,
    seconds,
)
from benchmarks._common.rivals import changed, tuned_refit
from benchmarks._common.tables import joined, split
from skboost import LLBoostClassifier
from skboost.exceptions import HeadKeptWarning

COMPARED = "gain / refit's", "flips / refit's", "unseen changed, % / refit's"


def compare(old, new, test, unseen, repeats):
    """Return the booster's fit, its seconds and a refit's, and cells of their gains."""
    head = LogisticRegression(max_iter=1000).fit(*old)
    model = LLBoostClassifier(FrozenEstimator(head), protect=old[0])
    if sparse.issparse(old[0]):
        model.set_params(preserve="labels")
    refit, fit = tuned_refit(head, old, new), partial(model.fit, *new)
    both = joined(old, new)
    times = seconds(fit, repeats), seconds(partial(refit.fit, *both), repeats)
    gains = (100 * (m.score(*test) - head.score(*test)) for m in (model, refit))
    flips = (np.sum(m.predict(old[0]) != head.predict(old[0])) for m in (model, refit))
    rates = "{:.1f} / {:.1f}".format(
        *(changed(m, head, unseen) for m in (model, refit))
    )
    return (
        fit,
        *times,
        "{:+.1f} / {:+.1f}".format(*gains),
        "{} / {}".format(*flips),
        rates,
    )


def table():
    """50 columns, and 2,000 new rows, whose first ten columns are shifted."""
    names = "seconds", "refit, s", "ratio", *COMPARED
    print_header("classes", "protected rows", *names)
    for n_classes in (2, 5):
        for n_rows in (2000, 20_000, 200_000):
            X, y = make_classification(
                n_rows + 12_000,
                50,
                n_informative=30,
                n_redundant=0,
                n_classes=n_classes,
                random_state=0,
            )
            old, new, test = split(X, y, n_rows, 2000, seed=0)
            unseen = test[0].copy()
            for rows, _ in (new, test):
                rows[:, :10] += 2
            _, ours, theirs, *cells = compare(old, new, test, unseen, repeats=3)
            times = f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.1f}"
            print_row(n_classes, f"{n_rows:,}", *times, *cells)


def documents(n_rows, n_words=30_000, n_topics=5, length=80):
    """Return tf-idf rows of words that follow Zipf's law, tilted by their topic."""
    rng = np.random.default_rng(0)
    odds = np.exp(0.35 * rng.normal(size=(n_topics, n_words))) / np.arange(
        3, n_words + 3
    )
    y, words = rng.integers(n_topics, size=n_rows), np.zeros((n_rows, length), int)
    for topic, row in enumerate(odds):
        size = np.sum(y == topic), length
        words[y == topic] = rng.choice(n_words, size, p=row / row.sum())
    places = np.repeat(np.arange(n_rows), length), words.ravel()
    counts = sparse.csr_matrix((np.ones(words.size), places), (n_rows, n_words))
    return TfidfTransformer().fit_transform(counts), y


def text():
    """Sparse tf-idf rows of 30,000 words and five topics."""
    names = "seconds", "peak, MB", "refit, s", *COMPARED
    print_header("rows", *names)
    for n_rows in (1000, 10_000, 100_000):
        parts = split(*documents(n_rows * 3 // 2 + 5000), n_rows, n_rows // 2, seed=0)
        fit, ours, theirs, *cells = compare(*parts, parts[2][0], repeats=1)
        peak = f"{peak_bytes(fit) / 1e6:.0f}"
        sizes = f"{n_rows:,} + {n_rows // 2:,}"
        print_row(sizes, f"{ours:.2f}", peak, f"{theirs:.2f}", *cells)


if __name__ == "__main__":
    warnings.simplefilter("ignore", HeadKeptWarning)
    run_cases(table, text)
