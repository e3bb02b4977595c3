"""The paper's formulas, judged by simulation, gradient descent and quadrature."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, sparse, special, stats

from skboost.theory import (
    expected_risk,
    improvement_lower_bound,
    improvement_probability,
    interpolating_solution,
)

both_chances = pytest.mark.parametrize(
    "function", [improvement_probability, improvement_lower_bound]
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def at_kappa(function, d, kappa):
    return function(d, gamma=1.0, epsilon=2 * np.asarray(kappa) - 1)


def on_sphere(rng, n_draws, shape, radius):
    draws = rng.normal(size=(n_draws, np.prod(shape)))
    draws *= radius / np.linalg.norm(draws, axis=1, keepdims=True)
    return draws.reshape(n_draws, *shape)


@pytest.mark.parametrize("outputs", [(), (1,), (3,)])
@pytest.mark.parametrize(("n", "d", "rank"), [(5, 20, 5), (8, 20, 3), (30, 6, 6)])
def test_the_solution_is_where_gradient_descent_ends(rng, n, d, rank, outputs):
    X = rng.normal(size=(n, d))
    if rank < min(n, d):
        X = rng.normal(size=(n, rank)) @ X[:rank]
    y, init = rng.normal(size=(n, *outputs)), rng.normal(size=(*outputs, d))
    singular = np.linalg.svd(X, compute_uv=False)
    for start in (None, init):
        weights = np.zeros_like(init) if start is None else start.copy()
        for _ in range(int(30 * (singular[0] / singular[rank - 1]) ** 2)):
            weights += 0.9 / singular[0] ** 2 * (y - X @ weights.T).T @ X
        assert_allclose(
            interpolating_solution(X, y, start), weights, atol=1e-9, strict=True
        )


def test_float32_rounding_is_not_taken_for_rank(rng):
    X = rng.normal(size=(20, 3)) @ rng.normal(size=(3, 50))
    y = rng.normal(size=20)
    rounded = interpolating_solution(X.astype(np.float32), y)
    assert rounded.dtype == np.float64
    assert_allclose(rounded, interpolating_solution(X, y), atol=1e-6)


def test_a_million_float32_features_keep_a_weak_row(rng):
    X = rng.standard_normal((3, 10**6), dtype=np.float32)
    X[2] /= 1000
    assert_allclose(X @ interpolating_solution(X, [1, 2, 3]), [1, 2, 3])


def test_lists_and_tables_equal_arrays_and_nothing_is_changed(rng):
    arrays = rng.normal(size=(4, 9)), rng.normal(size=(4, 2)), rng.normal(size=(2, 9))
    for array in arrays:
        array.flags.writeable = False
    coef = interpolating_solution(*arrays)
    for convert in (np.ndarray.tolist, pd.DataFrame):
        X, y, init = map(convert, arrays)
        assert_allclose(interpolating_solution(X, y, init), coef)
        assert expected_risk(convert(coef), 4, init) == pytest.approx(
            expected_risk(coef, 4, arrays[2])
        )


def test_one_output_may_be_a_vector_or_a_row(rng):
    X, y, init = rng.normal(size=(4, 9)), rng.normal(size=4), rng.normal(size=9)
    coef = interpolating_solution(X, y, init)
    assert_allclose(interpolating_solution(X, y, init[None]), coef, strict=True)
    assert_allclose(
        interpolating_solution(X, y[:, None], init), coef[None], strict=True
    )


@pytest.mark.parametrize("shape", [(12,), (3, 12)])
@pytest.mark.parametrize("n", [1, 6, 11, 12, 20])
def test_the_risk_is_the_mean_error_on_new_rows(rng, shape, n):
    coef = rng.normal(size=shape)
    for init in (None, 2 * rng.normal(size=shape)):
        errors = []
        for _ in range(150):
            X, X_new = rng.normal(size=(n, 12)), rng.normal(size=(50, 12))
            fitted = interpolating_solution(X, X @ coef.T, init)
            errors.append(np.sum((X_new @ (fitted - coef).T) ** 2) / 50)
        assert expected_risk(coef, n, init) == pytest.approx(
            np.mean(errors), abs=4 * stats.sem(errors) + 1e-15
        )


def test_the_risk_is_exact_one_row_short_of_a_million():
    risks = expected_risk(np.ones(10**6), [0, 10**6 - 1, 10**6, 10**7])
    assert risks.tolist() == [10**6, 1, 0, 0]


@pytest.mark.parametrize("shape", [(1,), (2,), (3,), (40,), (4, 10)])
@pytest.mark.parametrize(
    ("gamma", "norm", "epsilon"),
    [(0.2, 1, 0), (1, 3, 0.5), (0.5, 1, -0.4), (3, 1, 0), (0.5, 1, -2)],
)
def test_the_probability_is_the_share_of_good_starts(rng, shape, gamma, norm, epsilon):
    (coef,) = on_sphere(rng, 1, shape, norm)
    starts = on_sphere(rng, 20_000, shape, gamma)
    gains = norm**2 - np.sum((starts - coef).reshape(20_000, -1) ** 2, axis=1)
    chance = improvement_probability(
        coef.size, gamma=gamma, target_norm=norm, epsilon=epsilon
    )
    error = np.sqrt(chance * (1 - chance) / 20_000)
    assert np.mean(gains >= epsilon) == pytest.approx(chance, abs=4 * error)


def test_the_margin_is_in_units_of_the_unexplained_share(rng):
    (coef,) = on_sphere(rng, 1, (10,), 1.0)
    risks = [expected_risk(coef, 7, init) for init in on_sphere(rng, 2000, (10,), 0.3)]
    share = np.mean(expected_risk(coef, 7) - np.array(risks) >= 0.1 * (1 - 7 / 10))
    chance = improvement_probability(10, gamma=0.3, epsilon=0.1)
    assert share == pytest.approx(chance, abs=0.03)


@pytest.mark.parametrize(
    ("d", "kappa"),
    [(2, 0.9), (5, 1 - 1e-9), (500, 0.8), (10**6, 1e-9), (10**6, 5e-4), (10**6, 0.03)],
)
def test_far_tails_match_the_integral_of_proposition_3(d, kappa):
    # The integrand is scaled by its peak, and cut where it has fallen to nothing.
    peak = (np.log1p(-kappa) + np.log1p(kappa)) / 2
    end = np.arccos(kappa)
    area, _ = integrate.quad(
        lambda angle: np.exp((d - 2) * (np.log(np.sin(angle)) - peak)),
        max(0, end - 20 / np.sqrt(d)),
        end,
        epsabs=0,
    )
    exact = area * np.exp((d - 2) * peak - special.betaln((d - 1) / 2, 0.5))
    assert exact > 0
    assert_allclose(improvement_probability(d, gamma=2 * kappa), exact, rtol=1e-8)


def test_the_ends_of_the_range_of_kappa():
    kappa = [-3, -1, 0, 1, 3]
    assert at_kappa(improvement_probability, 9, kappa).tolist() == [1, 1, 0.5, 0, 0]
    assert at_kappa(improvement_probability, 1, kappa).tolist() == [1, 1, 0.5, 0.5, 0]
    assert at_kappa(improvement_lower_bound, 9, kappa).tolist() == [0.5] * 3 + [0] * 2
    overflowing = improvement_probability(9, gamma=1e-300, epsilon=[-1e300, 1e300])
    assert overflowing.tolist() == [1, 0]


def test_the_bound_lies_below_the_probability():
    d = np.r_[4:60, 101, 1000, 10**4, 10**6][:, None]
    kappa = np.r_[np.linspace(-1.5, 1.5, 301), np.geomspace(1e-7, 1, 200)]
    bound = at_kappa(improvement_lower_bound, d, kappa)
    assert np.all(bound >= 0)
    assert np.all(bound <= at_kappa(improvement_probability, d, kappa))


def test_the_bound_is_the_papers_expression():
    # At d = 6 and κ = 0.1, the expression's roots are √30, √4 and √0.99.
    expected = np.arccos(0.1) / np.pi - 30**0.5 * 3 * 0.1 * 0.99**0.5 / (8 * np.pi**0.5)
    bound = improvement_lower_bound(6, gamma=0.5, target_norm=5, epsilon=0.25)
    assert bound == pytest.approx(expected)


@pytest.mark.parametrize(
    ("epsilon", "z", "rounded"), [(0, 0.5, (0.31, 0.30)), (1e-6, 1, (0.16, 0.10))]
)
def test_the_papers_constants_belong_to_a_margin_of_zero(epsilon, z, rounded):
    chance = improvement_probability(10**6, gamma=1e-3, epsilon=epsilon)
    bound = improvement_lower_bound(10**6, gamma=1e-3, epsilon=epsilon)
    assert chance == pytest.approx(stats.norm.sf(z), abs=1e-6)
    assert bound == pytest.approx(0.5 - z / np.sqrt(2 * np.pi), abs=1e-3)
    assert (round(chance, 2), round(bound, 2)) == rounded


@both_chances
def test_arrays_broadcast_and_scalars_give_floats(function):
    table = function([[10], [1e6]], gamma=pd.Series([0.25, 0.5], dtype="float32"))
    assert table.shape == (2, 2)
    single = function(np.int8(10), gamma=0.5)
    assert type(single) is float
    assert table[0, 1] == pytest.approx(single, rel=1e-14)


@both_chances
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"n_features": 0}, ValueError, "n_features must be a whole number"),
        ({"n_features": 7.5}, ValueError, "n_features must be a whole number"),
        ({"n_features": True}, TypeError, "n_features must be a number"),
        ({"gamma": 0}, ValueError, "gamma .* above 0"),
        ({"gamma": [1, -1]}, ValueError, "gamma .* above 0"),
        ({"gamma": "scale"}, TypeError, "gamma must be a number"),
        ({"gamma": 1j}, TypeError, "gamma must be a number"),
        ({"target_norm": 0}, ValueError, "target_norm .* above 0"),
        ({"target_norm": np.inf}, ValueError, "target_norm must be finite"),
        ({"epsilon": np.nan}, ValueError, "epsilon must be finite"),
        ({"gamma": [1, 2], "epsilon": [0, 1, 2]}, ValueError, "do not broadcast"),
    ],
)
def test_bad_spheres_are_rejected(function, change, error, message):
    with pytest.raises(error, match=message):
        function(**{"n_features": 10, "gamma": 0.1} | change)


@pytest.mark.parametrize("d", [1, 2, 3, [3, 10]])
def test_the_bound_needs_four_dimensions(d):
    with pytest.raises(ValueError, match="Use improvement_probability"):
        improvement_lower_bound(d, gamma=0.1)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"X": np.ones((3, 2))}, ValueError, "Rows are samples"),
        ({"X": np.ones(2)}, ValueError, "Reshape your data"),
        ({"X": np.full((2, 3), np.nan)}, ValueError, "X contains NaN"),
        ({"X": sparse.eye(2, 3)}, TypeError, "toarray"),
        ({"y": sparse.eye(2)}, TypeError, "toarray"),
        ({"y": [1, np.inf]}, ValueError, "y contains infinity"),
        ({"y": None}, ValueError, "y must be an array"),
        ({"y": np.ones((2, 1, 1))}, ValueError, "y must be an array"),
        ({"init": 0.0}, ValueError, "init must be an array"),
        ({"init": np.ones((3, 1))}, ValueError, "one row per output"),
        ({"y": np.eye(2), "init": np.ones(3)}, ValueError, "one row per output"),
    ],
)
def test_bad_systems_are_rejected(change, error, message):
    with pytest.raises(error, match=message):
        interpolating_solution(**{"X": np.eye(2, 3), "y": [1, 2]} | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"coef": np.ones((3, 1))}, "ravel"),
        ({"coef": [1, np.nan, 1]}, "coef contains NaN"),
        ({"coef": []}, "minimum of 1"),
        ({"n_samples": -1}, "n_samples must be a whole number"),
        ({"n_samples": 0.5}, "n_samples must be a whole number"),
        ({"init": np.ones((3, 1))}, "one row per output"),
    ],
)
def test_bad_risks_are_rejected(change, message):
    with pytest.raises(ValueError, match=message):
        expected_risk(**{"coef": np.ones(3), "n_samples": 2} | change)
