"""Added trees beside a refit, continued training and the kernel, all on LightGBM.

Usage: python -m benchmarks.llboost.trees [CASE ...], with the cases of its last line
"""

import resource
import warnings
from collections import defaultdict
from functools import partial

import numpy as np
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy.stats import gmean
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_digits, make_friedman1
from sklearn.frozen import FrozenEstimator

from benchmarks._common.release import in_release
from benchmarks._common.report import (
    cpu_seconds,
    mean_and_spread,
    print_header,
    print_row,
    run_cases,
)
from benchmarks._common.tables import joined
from benchmarks.llboost.defaults import Table
from benchmarks.llboost.kernel import CLASSIFICATION, REGRESSION, TREES, draw, segments
from skboost import LLBoostClassifier, LLBoostRegressor

N_SEEDS, CROSSING = 3, 0.03
METHODS = "trees", "kernel", "refit", "continued"
# No setting was chosen on these.
FRESH_REGRESSION = {
    Table(
        "modeldata", "hotel_rates", "avg_price_per_room"
    ): "market_segment == 'direct'",
    Table("modeldata", "deliveries", "time_to_delivery"): "day == 'Sat'",
    Table("modeldata", "Chicago", "ridership"): "temp < 25",
    Table("ISLR", "Wage", "wage", ("logwage",)): "education == '5. Advanced Degree'",
    Table("AER", "NMES1988", "visits"): "health == 'poor'",
}
FRESH_CLASSIFICATION = {
    Table("modeldata", "credit_data", "Status"): "Records == 'yes'",
    Table("modeldata", "wa_churn", "churn"): "internet_service == 'Fiber optic'",
    Table("Ecdat", "Fishing", "mode", ("price", "catch")): "pbeach > 120",
}


def patch(head, protect, **parameters):
    kind = LLBoostClassifier if is_classifier(head) else LLBoostRegressor
    return kind(FrozenEstimator(head), protect=protect, random_state=0, **parameters)


def updates(head, old, new, **parameters):
    """Yield each way to learn from the new rows."""
    yield "trees", patch(head, old[0], **parameters).fit(*new)
    yield "kernel", patch(head, old[0], kernel="laplacian", **parameters).fit(*new)
    yield "refit", clone(head).fit(*joined(old, new))
    more = clone(head).set_params(n_estimators=30)
    # LightGBM takes the classes from the rows, so each gets one of weight 0.
    firsts = np.unique(old[1], return_index=True)[1] if is_classifier(head) else []
    weights = np.r_[np.ones(len(new[1])), np.zeros(len(firsts))]
    rows = joined(new, [part[firsts] for part in old])
    yield "continued", more.fit(*rows, sample_weight=weights, init_model=head.booster_)


def error(model, X, y):
    found = model.predict(X)
    return np.mean(found != y if is_classifier(model) else (found - y) ** 2)


def changed(model, head, X):
    """Return the % of rows whose label changes, or whose value does by 1e-6 of it."""
    before, after = head.predict(X), model.predict(X)
    same = before == after if is_classifier(head) else np.isclose(after, before, 1e-6)
    return 100 * np.mean(~same)


def outputs(model, X):
    return model.predict_proba(X) if is_classifier(model) else model.predict(X)


def crossed(old, new, test, alike):
    """Swap some protected rows for the segment's, and some new ones for others."""
    n_old = min(int(CROSSING * len(old[1])), len(test[1]) // 4)
    n_new = int(CROSSING * len(new[1]))
    return (
        joined([part[n_old:] for part in old], [part[:n_old] for part in test]),
        joined([part[n_new:] for part in new], [part[:n_new] for part in alike]),
        [part[n_old:] for part in test],
    )


def compare(regression, classification):
    """Print each table's errors, and their geometric mean as a share of a refit's."""
    tables = [(LGBMRegressor, *each) for each in segments(regression)]
    tables += [(LGBMClassifier, *each) for each in segments(classification)]
    for crossing in (False, True):
        print_header(
            f"crossing: {crossing}", "old model", *METHODS, "% changed", "trees"
        )
        ratios, moved, identical = defaultdict(list), defaultdict(list), True
        for kind, name, *parts in tables:
            errors, shares, sizes = defaultdict(list), defaultdict(list), []
            for seed in range(N_SEEDS):
                old, new, test, _, alike, unseen = draw(*parts, seed)
                if crossing:
                    old, new, test = crossed(old, new, test, alike)
                head = kind(**TREES).fit(*old)
                unit = 0.01 if is_classifier(head) else error(head, *test)
                errors["old"].append(error(head, *test) / unit)
                for method, model in updates(head, old, new):
                    errors[method].append(error(model, *test) / unit)
                    shares[method].append(changed(model, head, unseen[0][:1000]))
                    if method == "trees":
                        sizes.append(model.n_trees_)
                        kept = outputs(model, old[0]) == outputs(head, old[0])
                        identical &= kept.all()
            for method in METHODS:
                ratios[method].append(np.divide(errors[method], errors["refit"]))
                moved[method].append(np.mean(shares[method]))
            form = ".1f" if kind is LGBMClassifier else ".2f"
            print_row(
                name,
                *(mean_and_spread(values, form) for values in errors.values()),
                " / ".join(f"{moved[method][-1]:.1f}" for method in METHODS),
                f"{np.mean(sizes):.0f}",
            )
        means = (mean_and_spread(gmean(ratios[method]), ".3f") for method in METHODS)
        shares = " / ".join(f"{np.mean(moved[method]):.1f}" for method in METHODS)
        print_row("over a refit's", "", *means, shares, f"identical: {identical}")


def tuned():
    """The kernel benchmark's segments: MSE over the old model's, or % wrong."""
    compare(REGRESSION, CLASSIFICATION)


def fresh():
    """Segments that played no part in tuning: MSE over the old model's, or % wrong."""
    compare(FRESH_REGRESSION, FRESH_CLASSIFICATION)


def digits():
    """Mirrored digits, with labels kept."""
    X, y = load_digits(return_X_y=True)
    mirrored = X[1200:].reshape(-1, 8, 8)[:, :, ::-1].reshape(-1, 64)
    results = defaultdict(list)
    for seed in range(N_SEEDS):
        old, new, test, unseen, _, _ = draw(
            (X[:1200], y[:1200]), (mirrored, y[1200:]), seed
        )
        head = LGBMClassifier(**TREES).fit(*old)
        models = {"old model": head, **dict(updates(head, old, new, preserve="labels"))}
        for method, model in models.items():
            scores = 100 * model.score(*test), 100 * model.score(*unseen)
            shares = (changed(model, head, rows[0]) for rows in (unseen, old))
            results[method].append([*scores, *shares])
    print_header(
        "", "mirrored", "unseen old rows", "% of those changed", "% of protected"
    )
    for method, rows in results.items():
        print_row(
            method, *(mean_and_spread(each, ".1f") for each in np.transpose(rows))
        )


def seconds_and_errors():
    """Return those of added trees alone, by table and seed."""
    found = []
    for kind, tables in (
        (LGBMRegressor, REGRESSION | FRESH_REGRESSION),
        (LGBMClassifier, CLASSIFICATION | FRESH_CLASSIFICATION),
    ):
        for _, *parts in segments(tables):
            for seed in range(N_SEEDS):
                old, new, test, *_ = draw(*parts, seed)
                model = patch(kind(**TREES).fit(*old), old[0])
                found.append([cpu_seconds(model.fit, *new), error(model, *test)])
    return np.reshape(found, (-1, N_SEEDS, 2))


def release():
    """All the segments, as a share of what version 0.1.0 has: geometric means."""
    before = in_release("benchmarks.llboost.trees", "seconds_and_errors")
    ratios = gmean(seconds_and_errors() / before).T
    print_header("CPU time", "error")
    print_row(*(mean_and_spread(each, ".3f") for each in ratios))


def time_patches(n_rows, cases):
    """Friedman's first problem, with 200 rows of a segment that overlaps the others."""
    X, values = make_friedman1(n_rows + 5200, noise=1, random_state=0)
    X[n_rows:, 5:7] += 0.7
    values[n_rows:] += 10 * X[n_rows:, 8]
    names = "CPU seconds", "a refit's", "predicting old rows / new rows", "test score"
    print_header(
        f"{n_rows:,} protected rows", *names, "% of unseen changed", "peak, GB"
    )
    unseen = make_friedman1(5000, random_state=1)[0]
    for kind, parameters in cases:
        y = values if kind is LGBMRegressor else values > 17
        old, new, test = zip(
            *(np.split(a, [n_rows, n_rows + 200]) for a in (X, y)), strict=True
        )
        # With 200 rows more, a refit takes as long as this fit.
        refit = cpu_seconds((head := kind(**TREES)).fit, *old)
        seconds = cpu_seconds((model := patch(head, old[0], **parameters)).fit, *new)
        costs = [
            [
                min(map(partial(cpu_seconds, each.predict), [rows] * 3))
                for each in (model, head)
            ]
            for rows in (unseen, test[0])
        ]
        print_row(
            parameters or "outputs",
            f"{seconds:.1f}",
            f"{refit:.1f}",
            " / ".join(f"{after / before:.2f}" for after, before in costs),
            f"{head.score(*test):.2f} to {model.score(*test):.2f}",
            f"{changed(model, head, unseen):.2f}",
            f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f}",
        )


def size():
    """The time of a patch, and of its predictions as a multiple of the old model's."""
    time_patches(10_000, [(LGBMRegressor, {}), (LGBMRegressor, {"max_drift": 0.5})])


def kernel_size():
    """The same for the kernel."""
    time_patches(10_000, [(LGBMRegressor, {"kernel": "laplacian"})])


def million():
    """The same for a million rows. The peak is the whole process's, in Linux's unit."""
    time_patches(1_000_000, [(LGBMRegressor, {})])


def million_labels():
    """The same for a classifier that keeps its labels."""
    time_patches(1_000_000, [(LGBMClassifier, {"preserve": "labels"})])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_cases(tuned, fresh, digits, release, size, kernel_size, million, million_labels)
