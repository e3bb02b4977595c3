"""The generator's law, its independence of sizes, and its checks."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from skboost.datasets import make_gaussian_regression
from skboost.theory import expected_risk, interpolating_solution

SMALL = {"n_train": 5, "n_val": 4, "n_test": 3, "n_features": 6, "random_state": 0}


def make(**changes):
    return make_gaussian_regression(**SMALL | changes)


@pytest.mark.parametrize(("n_targets", "outputs"), [(1, ()), (2, (2,))])
def test_noiseless_targets_follow_the_true_weights(n_targets, outputs):
    data = make(n_targets=n_targets, n_val=0, target_norm=3)
    assert data.coef.shape == (*outputs, 6)
    assert np.linalg.norm(data.coef) == pytest.approx(3)
    for part, n_rows in (("train", 5), ("val", 0), ("test", 3)):
        X, y = data[f"X_{part}"], data[f"y_{part}"]
        assert (X.shape, y.shape) == ((n_rows, 6), (n_rows, *outputs))
        assert_allclose(y, X @ data.coef.T)


@pytest.mark.parametrize("spectrum", [None, [4, 1, 0.25]])
def test_features_and_noise_are_independent_gaussians(spectrum):
    sizes = dict.fromkeys(("n_train", "n_val", "n_test"), 20_000)
    data = make(**sizes, n_features=3, n_targets=2, noise=0.5, spectrum=spectrum)
    columns = []
    for part in ("train", "val", "test"):
        X, y = data[f"X_{part}"], data[f"y_{part}"]
        columns += [X / np.sqrt(spectrum or 1), (y - X @ data.coef.T) / 0.5]
    columns = np.hstack(columns)
    assert_allclose(columns.T @ columns / 20_000, np.eye(15), atol=0.04)
    assert stats.kstest(columns.ravel(), "norm").pvalue > 0.001


def test_the_weights_point_anywhere():
    # On the sphere in three dimensions, each coordinate is uniform on [-1, 1].
    first = [make(n_features=3, random_state=seed).coef[0] for seed in range(300)]
    assert stats.kstest(first, stats.uniform(-1, 2).cdf).pvalue > 0.001


def test_the_defaults_are_the_setting_of_theorem_2():
    errors = []
    for seed in range(200):
        data = make(n_features=20, n_test=50, random_state=seed)
        coef = interpolating_solution(data.X_train, data.y_train)
        errors.append(np.mean((data.X_test @ coef - data.y_test) ** 2))
    assert np.mean(errors) == pytest.approx(
        expected_risk(data.coef, 5), abs=4 * stats.sem(errors)
    )


def test_zeros_give_pure_noise_and_constant_features():
    data = make(target_norm=0, noise=1, spectrum=[1, 1, 1, 1, 1, 0])
    assert not data.coef.any()
    assert not data.X_train[:, 5].any()
    assert data.y_train.all()


@pytest.mark.parametrize("size", ["n_train", "n_val", "n_test"])
def test_a_larger_set_extends_a_smaller_one_and_changes_nothing_else(size):
    small, large = make(noise=1), make(noise=1, **{size: 50})
    for key, values in small.items():
        assert_allclose(large[key][: len(values)], values, atol=1e-14)


def test_seeds_work_as_in_scikit_learn():
    state = np.random.RandomState(0)
    assert_array_equal(make(random_state=state).X_test, make().X_test)
    assert np.all(make(random_state=state).X_test != make().X_test)
    assert np.all(make(random_state=None).coef != make(random_state=None).coef)


def test_any_vector_serves_as_the_spectrum_and_is_left_alone():
    spectrum = np.arange(6.0)
    spectrum.flags.writeable = False
    expected = make(spectrum=spectrum).X_train
    for form in (range(6), pd.Series(spectrum), spectrum.astype(np.float32)):
        assert_array_equal(make(spectrum=form).X_train, expected, strict=True)


def test_a_million_features():
    data = make(n_train=2, n_val=0, n_test=0, n_features=10**6)
    assert data.X_train.std() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("n_train", -1, ValueError),
        ("n_val", 0.2, TypeError),
        ("n_test", None, TypeError),
        ("n_features", 0, ValueError),
        ("n_targets", 0, ValueError),
        ("noise", -1, ValueError),
        ("noise", np.nan, ValueError),
        ("target_norm", np.inf, ValueError),
        ("target_norm", "1", TypeError),
        ("spectrum", 2.0, ValueError),
        ("spectrum", np.ones(5), ValueError),
        ("spectrum", np.ones((6, 1)), ValueError),
        ("spectrum", np.eye(6), ValueError),
        ("spectrum", -np.ones(6), ValueError),
        ("spectrum", np.full(6, np.nan), ValueError),
    ],
)
def test_a_bad_argument_is_named(name, value, error):
    with pytest.raises(error, match=name):
        make(**{name: value})
