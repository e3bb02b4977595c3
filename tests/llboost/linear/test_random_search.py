"""The fast search draws its winners from the same law as the paper's loop."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from paper import plain_search
from problems import boost, fit_head, make_data, weights_of, with_ones
from scipy import stats

from skboost._llboost.linear import screens
from skboost._llboost.linear.screens import ClassScreen, Margins, Screen, reveal
from skboost._utils.backend import cpu_backend


def accuracy(scores, y):
    return np.mean((scores.argmax(1) if scores.shape[1] > 1 else scores[:, 0] > 0) == y)


def squared(scores, y):
    return -np.mean((scores - y.reshape(scores.shape)) ** 2)


def absolute(scores, y):
    return -np.mean(np.abs(scores - y.reshape(scores.shape)))


def custom(model, X, y):
    return -np.mean(np.abs(model.predict(X) - y))


@pytest.mark.parametrize(
    ("kind", "sizes", "rank", "gamma", "scoring", "measure", "max_margins"),
    [
        ("binary", (10, 25, 60), 10, 1.0, None, accuracy, 4096),
        ("binary", (10, 150, 14), 10, 1.0, None, accuracy, 4096),  # few directions
        ("binary", (10, 60, 5), 0, 0.7, None, accuracy, 4096),  # nothing hidden
        ("multiclass", (15, 30, 60), 15, 2.0, None, accuracy, 4096),
        ("multiclass", (40, 200, 20), 5, 0.3, None, accuracy, 4096),  # most dropped
        ("multiclass", (15, 60, 40), 15, 2.0, None, accuracy, 45),  # partly screened
        ("multiclass", (15, 60, 40), 15, 2.0, None, accuracy, 1),  # not screened
        ("multiclass", (15, 30, 60), 15, 2.0, None, accuracy, None),  # by class
        ("regression", (10, 20, 60), 10, 2.0, None, squared, 0),
        ("multi-output", (30, 40, 20), 6, 1.0, "neg_mean_absolute_error", absolute, 0),
        ("regression", (10, 20, 40), 10, 2.0, custom, absolute, 0),
    ],
)
def test_winners_follow_the_law_of_the_plain_loop(
    kind, sizes, rank, gamma, scoring, measure, max_margins, monkeypatch
):
    monkeypatch.setattr(screens, "MAX_MARGINS", max_margins)
    monkeypatch.setattr(Screen, "block_size", 16)
    if max_margins is None:
        monkeypatch.setattr(screens, "MANY_CLASSES", 3)
        monkeypatch.setattr(screens, "MANY_ROWS", 1)
    monkeypatch.setattr(screens, "ROWS_PER_BLOCK", 16)
    data = make_data(kind, *sizes)
    head = fit_head(data)
    weights, X, X_val = weights_of(head), with_ones(data.X), with_ones(data.X_val)
    rng = np.random.default_rng(0)
    settings = {"solver": "random", "gamma": gamma, "rank": rank, "scoring": scoring}
    if data.y.dtype.kind != "f":
        settings["preserve"] = "outputs"

    def score(weights):
        return measure(X_val @ weights.T, data.y_val)

    def summary(delta, best):
        # What the validation rows feel, and what they do not.
        felt, unseen = X_val @ delta.T, with_ones(data.X_test) @ delta.T
        norms = map(np.linalg.norm, (delta, felt, unseen))
        return np.round([best, *norms, felt[0, 0], felt.sum(), unseen[0, 0]], 5)

    plain = [
        summary(*plain_search(X, weights, score, gamma, 50, rank, rng))
        for _ in range(1000)
    ]
    models = (
        boost(head, data, n_candidates=50, random_state=s, **settings)
        for s in range(200)
    )
    fast = [summary(model.perturbation_, model.best_score_) for model in models]

    assert np.mean(np.array(plain)[:, 1] > 0) > 0.9
    assert stats.ks_2samp(plain, fast, method="asymp").pvalue.min() > 1e-3
    gains = (np.array(sample)[:, 0] for sample in (plain, fast))
    assert stats.ttest_ind(*gains).pvalue > 1e-3


@pytest.mark.parametrize("kind", [Screen, ClassScreen])
@pytest.mark.parametrize(("n_classes", "n_directions"), [(3, 3), (3, 40), (12, 12)])
def test_the_screen_bounds_uniform_points_exactly(kind, n_classes, n_directions):
    rng, backend, n_dimensions = np.random.default_rng(0), cpu_backend(0), 150
    features = rng.normal(size=(70, n_directions))
    features /= np.linalg.norm(features, axis=1, keepdims=True) * np.sqrt(2)
    # Classes meet unequal numbers of rows, and of many the first meets none.
    contrasts, odds = np.zeros((n_classes, 70)), np.arange(n_classes) + (n_classes < 4)
    for column in contrasts.T:
        column[rng.choice(n_classes, 2, replace=False, p=odds / odds.sum())] = 1, -1
    thresholds, stakes = rng.uniform(0, 0.1, 70), np.repeat([1.0, -1.0], [20, 50])
    ends = np.array([contrasts.argmax(axis=0), contrasts.argmin(axis=0)])
    screen = kind(
        Margins(features, ends, thresholds, stakes, n_classes, n_dimensions), backend
    )

    survivors = screen.draw(5000, floor=-np.inf)
    points, remainders = screen.complete(survivors, np.arange(5000))

    gains = (np.sum(points @ features.T * contrasts, axis=1) > thresholds) @ stakes
    assert (survivors.bounds >= gains).all()
    assert np.mean(survivors.bounds == gains) > 0.9
    points = points.reshape(5000, -1)
    assert_allclose(np.sum(points**2, axis=1) + remainders**2, 1, rtol=1e-4)
    assert_allclose(n_dimensions * np.cov(points.T), np.eye(points.shape[1]), atol=0.08)


def test_coordinates_revealed_in_stages_are_uniform_on_the_sphere():
    backend = cpu_backend(0)
    first, left = reveal(np.ones(20_000, np.float32), 2, 6, backend)
    second, left = reveal(left, 3, 4, backend)
    for coordinate in (*first.T, *second.T, left):
        assert stats.kstest(coordinate**2, stats.beta(0.5, 2.5).cdf).pvalue > 1e-3


def test_host_draws_are_independent_normals():
    draws = cpu_backend(0).normal(2, 500_001)
    assert stats.kstest(draws.ravel(), "norm").pvalue > 1e-3
    assert stats.poisson(1e6 * 2 * stats.norm.sf(4)).interval(0.999)[0] < np.sum(
        abs(draws) > 4
    )
    # The two halves share their radii.
    assert abs(np.corrcoef(draws**2)[0, 1]) < 0.005


@pytest.mark.parametrize("kind", ["regression", "multiclass"])
def test_auto_doubles_gamma_until_the_score_falls(kind):
    data = make_data(kind)
    head = fit_head(data)
    model = boost(head, data, solver="random")
    gammas, scores = (
        model.search_results_[key] for key in ("gamma", "validation_score")
    )
    assert gammas[0] == boost(head, data, gamma="scale").gamma_
    assert_allclose(gammas[1:] / gammas[:-1], 2)
    assert gammas[0] < model.gamma_ == gammas[scores.argmax()] < gammas[-1]


def test_auto_halves_gamma_for_a_head_that_is_nearly_right():
    data = make_data("regression")
    head = fit_head(data)
    targets = {"y_val": head.predict(data.X_val) + 0.01 * data.X_val[:, 0]}
    model = boost(head, data, targets, solver="random")
    assert 0 < model.gamma_ < boost(head, data, gamma="scale").gamma_ / 8


def test_the_seed_decides_the_winner():
    data = make_data("multiclass")
    head = fit_head(data)
    first, again, other = (
        boost(head, data, solver="random", random_state=seed).perturbation_
        for seed in (0, 0, 1)
    )
    assert_array_equal(first, again)
    assert not np.allclose(first, other)


@pytest.mark.parametrize("kind", ["regression", "multiclass"])
def test_memory_does_not_grow_with_the_candidates(kind):
    data = make_data(kind)
    head, peaks = fit_head(data), []
    for n_candidates in (20_000, 200_000):
        tracemalloc.start()
        boost(head, data, solver="random", gamma=2.0, n_candidates=n_candidates)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_the_units_of_the_targets_do_not_matter(unit):
    data = make_data("regression")
    plain, scaled = (
        boost(fit_head(rows), rows, solver="random")
        for rows in (data, data.map_targets(lambda y: unit * y))
    )
    assert_allclose(scaled.perturbation_ / unit, plain.perturbation_, atol=1e-6)
