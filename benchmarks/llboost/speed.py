"""Time whole fits beside their rivals, in one run. Keep the machine otherwise idle.

Usage: python -m benchmarks.llboost.speed [small] [cifar] [convex]
"""

import os
import warnings
from functools import partial

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from benchmarks._common.fashion import load_features
from benchmarks._common.report import print_header, print_row, run_cases, seconds
from benchmarks._common.tables import joined, split
from benchmarks._common.torch_search import TorchSearch, held_directions
from skboost import LLBoostClassifier
from skboost.exceptions import HeadKeptWarning

N_CANDIDATES = 100_000


def random_search(train, val, rank, multiples, batch_sizes, repeats):
    with threadpool_limits(1):
        head = LogisticRegression(max_iter=3000).fit(*train)
    weights = np.column_stack([head.coef_, head.intercept_])
    scale = np.linalg.norm(weights) / np.sqrt(weights.shape[1])

    # The baseline's time does not depend on gamma. It gets its best batch size.
    def baseline(n_candidates, batch_size):
        held = held_directions(train[0], rank)
        search = TorchSearch(head.coef_, head.intercept_, held, *val)
        return search(scale, n_candidates, batch_size)

    trial = 8 * max(batch_sizes)
    batch = min(batch_sizes, key=lambda b: seconds(partial(baseline, trial, b), 3))
    found = []
    slow = seconds(lambda: found.append(baseline(N_CANDIDATES, batch)[0]), repeats)
    print(
        f"\nHead: accuracy {head.score(*val):.4f}. PyTorch at 'scale', batches of "
        f"{batch}: accuracy {found[0]:.4f}, {slow:.2f} s."
    )
    print_header('gamma / "scale"', "validation accuracy", "seconds", "speed-up")
    for multiple in multiples:
        model = LLBoostClassifier(
            FrozenEstimator(head),
            solver="random",
            gamma=float(multiple * scale),
            rank=rank,
            preserve="outputs",
            n_candidates=N_CANDIDATES,
            device="cpu",
            random_state=0,
        )
        fit = partial(model.fit, *train, X_val=val[0], y_val=val[1])
        fast = seconds(fit, max(3, repeats))
        print_row(
            multiple, f"{model.best_score_:.4f}", f"{fast:.3f}", f"{slow / fast:.0f}"
        )


def small():
    """T-shirts against shirts: d = 2048, 100 + 100 rows."""
    X, y = load_features("resnet-50", "t10k", 5000)
    pair = np.isin(y, (0, 6))
    train, val, _ = split(X[pair], (y[pair] == 6) * 1, 100, 100, seed=0)
    multiples = [1, 4, 16, 64, 256, 1024, 16384]
    random_search(train, val, None, multiples, [128, 512, 2048], repeats=7)


def cifar():
    """Ten classes: d = 512, 50,000 + 10,000 rows, rank 212."""
    train = load_features("resnet-18", "train", 50_000)
    val = load_features("resnet-18", "t10k")
    multiples = [1, 2, 4, 8, 16, 64, 16384]
    random_search(train, val, 212, multiples, [8, 16, 32, 64, 256], repeats=1)


def convex():
    """The default fit beside one refit: d = 2048, 300 + 300 rows, ten classes."""
    X, y = load_features("resnet-50", "t10k", 5000)
    print_header(
        "threads", "refit, s", "frozen head", "ratio", "unfitted head", "ratio"
    )
    train, val, _ = split(X, y, 300, 300, seed=0)
    both = joined(train, val)
    head = LogisticRegression(max_iter=1000).fit(*train)
    # On few cores LogisticRegression is much faster with one thread, so show both.
    for threads in (1, os.cpu_count()):
        with threadpool_limits(threads):
            refit, cells = seconds(partial(clone(head).fit, *both), 5), []
            for estimator in (FrozenEstimator(head), None):
                model = LLBoostClassifier(estimator, device="cpu")
                ours = seconds(
                    partial(model.fit, *train, X_val=val[0], y_val=val[1]), 5
                )
                cells += [f"{ours:.2f}", f"{ours / refit:.1f}"]
        print_row(threads, f"{refit:.2f}", *cells)


if __name__ == "__main__":
    warnings.simplefilter("ignore", HeadKeptWarning)
    run_cases(small, cifar, convex, threads=None)
