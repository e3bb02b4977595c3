"""The LLBoost paper's experiments, on ResNet features of Fashion-MNIST.

Usage: python -m benchmarks.paper.experiments [controls] [seeds] [ranks] [splits]
"""

import warnings
from collections import defaultdict
from functools import cache, partial

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import RidgeClassifierCV
from sklearn.neural_network import MLPClassifier

from benchmarks._common.fashion import load_features
from benchmarks._common.report import (
    mean_and_spread,
    print_header,
    print_row,
    run_cases,
    timed,
)
from benchmarks._common.rivals import changed
from benchmarks._common.tables import split
from benchmarks.paper.controls import best_normal_draw, leading_directions
from skboost import LLBoostClassifier
from skboost.exceptions import HeadKeptWarning

HEAD = RidgeClassifierCV(np.logspace(-1, 5, 13))  # the paper trains on squared error
RANK = 212  # the paper's choice for ResNet-18 on CIFAR10
N_TRAINING_SEEDS = 5


@cache
def shirts(model_name):
    """Return all T-shirts and shirts among the cached images: a hard pair."""
    n_images = {"resnet-18": 50_000, "resnet-50": 6000}[model_name]
    parts = (
        load_features(model_name, "train", n_images),
        load_features(model_name, "t10k"),
    )
    X, y = map(np.concatenate, zip(*parts, strict=True))
    pair = np.isin(y, (0, 6))
    return X[pair].astype(np.float64), y[pair]


def two_classes(model_name, n_train, n_val):
    """Yield a seed, a head and its training, validation and test rows, 10 times."""
    for seed in range(10):
        rows = split(*shirts(model_name), n_train, n_val, seed)
        yield seed, clone(HEAD).fit(*rows[0]), rows


@cache
def large_head():
    X, y = load_features("resnet-18", "train", 50_000)
    train = X.astype(np.float64), y
    return clone(HEAD).fit(*train), train


def ten_classes(n_val):
    """Yield the same for one head, with 5 cuts of the 10,000 held-out images."""
    head, train = large_head()
    X, y = load_features("resnet-18", "t10k")
    for seed in range(5):
        _, val, test = split(X.astype(np.float64), y, 0, n_val, seed)
        yield seed, head, (train, val, test)


def boost(head, rows, seed, **params):
    """Return LLBoost on the head; ``solver="random"`` makes it the paper's."""
    (X_train, _), val, _ = rows
    model = LLBoostClassifier(
        FrozenEstimator(head), protect=X_train, preserve="outputs", random_state=seed
    )
    return model.set_params(**params).fit(*val)


def accuracies(model, rows):
    return [100 * model.score(*part) for part in rows]


def changes(after, before):
    """Format the gains in points, and on how many splits test accuracy rose or fell."""
    gains = np.subtract(after, before).T
    tally = f"{(gains[2] > 0).sum()} / {(gains[2] < 0).sum()}"
    return *(mean_and_spread(gain, "+.2f") for gain in gains), tally


def print_comparisons(problems):
    """Print each problem's head, then what each of its methods changes."""
    names = "train", "validation", "test", "rose / fell", "flips", "unseen changed, %"
    print_header("problem", "method", *names)
    for name, (trials, methods) in problems.items():
        before, after, flips = [], defaultdict(list), defaultdict(list)
        for seed, head, rows in trials:
            before.append(accuracies(head, rows))
            labels = head.predict(rows[0][0])
            for method, fit in methods.items():
                model = fit(head, rows, seed)
                after[method].append(accuracies(model, rows))
                n_flips = (model.predict(rows[0][0]) != labels).sum()
                flips[method].append((n_flips, changed(model, head, rows[2][0])))
        levels = (mean_and_spread(part, ".1f") for part in np.transpose(before))
        print_row(name, "head", *levels, "", "", "")
        for method in methods:
            means = (f"{mean:.1f}" for mean in np.mean(flips[method], axis=0))
            print_row("", method, *changes(after[method], before), *means)


def solvers(rank, names=("random", "convex")):
    return {name: partial(boost, solver=name, rank=rank) for name in names}


def controls():
    """Figures 2 and 8: LLBoost beside the best of many standard-normal draws."""

    def normal(head, rows, seed, n_draws, rank, project):
        held = leading_directions(rows[0][0], rank) if project else None
        return best_normal_draw(head, *rows[1], n_draws, seed, held)

    def normals(n_draws, rank):
        draw = partial(normal, n_draws=n_draws, rank=rank)
        return {
            "normal": partial(draw, project=False),
            "projected normal": partial(draw, project=True),
        }

    problems = {
        f"ResNet-50, 2 classes, {n_train} + 100": (
            two_classes("resnet-50", n_train, 100),
            solvers(None) | normals(10_000, None),
        )
        for n_train in (100, 800)
    }
    problems[f"ResNet-18, 10 classes, 50,000 + 5,000, rank {RANK}"] = (
        ten_classes(5000),
        solvers(RANK, ["random"]) | normals(1000, RANK),
    )
    print_comparisons(problems)


def search_and_boost(rows, seed):
    """Yield each method's name, model and seconds, on one split."""
    # The hidden layer is wider than the training set, so that a null space exists.
    net = MLPClassifier((1024,), batch_size=100, tol=0.01, n_iter_no_change=5)
    nets, times = zip(
        *(
            timed(clone(net).set_params(random_state=state).fit, *rows[0])
            for state in N_TRAINING_SEEDS * seed + np.arange(N_TRAINING_SEEDS)
        ),
        strict=True,
    )
    scores = [net.score(*rows[1]) for net in nets]
    yield "first seed", nets[0], times[0]
    yield "best seed", nets[np.argmax(scores)], sum(times)
    worst = np.argmin(scores)
    yield "worst seed", nets[worst], times[worst]
    for name, index in (("first", 0), ("worst", worst)):
        for solver in ("random", "convex"):
            model, seconds = timed(boost, nets[index], rows, seed, solver=solver)
            yield f"{name} seed + {solver}", model, times[index] + seconds


def seeds():
    """Figure 3: LLBoost on one net, against the best of five training seeds."""
    scores, costs = defaultdict(list), defaultdict(list)
    for seed in range(10):
        rows = split(*shirts("resnet-18"), 800, 100, seed)
        for method, model, seconds in search_and_boost(rows, seed):
            scores[method].append(accuracies(model, rows))
            costs[method].append(seconds)
    print_header("method", "train", "validation", "test", "rose / fell", "seconds")
    first = scores["first seed"]
    levels = *(mean_and_spread(part, ".1f") for part in np.transpose(first)), ""
    for method, values in scores.items():
        cells = levels if values is first else changes(values, first)
        print_row(method, *cells, f"{np.mean(costs[method]):.1f}")


def ranks():
    """Figure 10: the rank held, where rows outnumber features."""

    def sweep(solver, values):
        return {
            f"{solver}, rank {rank}": partial(boost, solver=solver, rank=rank)
            for rank in values
        }

    values = (12, 50, RANK, 400, 500)
    print_comparisons(
        {
            "ResNet-18, 2 classes, 2,600 + 100": (
                two_classes("resnet-18", 2600, 100),
                sweep("random", values) | sweep("convex", (12, RANK, 500)),
            ),
            "ResNet-18, 10 classes, 50,000 + 5,000": (
                ten_classes(5000),
                sweep("random", (50, RANK, 500)),
            ),
        }
    )


def splits():
    """Figures 11 and 12: whether a validation gain carries over to test rows."""

    def refit(head, rows, seed):
        return clone(head).fit(*map(np.concatenate, zip(*rows[:2], strict=True)))

    problems = {}
    for n_rows, rank in ((200, None), (1000, RANK), (2000, RANK)):
        name = f"ResNet-18, 2 classes, {n_rows:,} + {n_rows:,}"
        problems[name if rank is None else f"{name}, rank {rank}"] = (
            two_classes("resnet-18", n_rows, n_rows),
            solvers(rank) | {"refit": refit},
        )
    for n_val in (2000, 9000):
        problems[f"ResNet-18, 10 classes, 50,000 + {n_val:,}, rank {RANK}"] = (
            ten_classes(n_val),
            solvers(RANK, ["random"]),
        )
    print_comparisons(problems)


if __name__ == "__main__":
    warnings.simplefilter("ignore", HeadKeptWarning)
    run_cases(controls, seeds, ranks, splits)
