"""Intervals hold the share of targets that they are asked to."""

import numpy as np
import pytest
from nets import VALUES, X, regressor
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import ShuffleSplit, TimeSeriesSplit

from skboost import StarEnsembleRegressor

_rng = np.random.default_rng(0)
ROWS = _rng.uniform(-1, 1, (6000, 3))
NOISE = np.column_stack([0.1 + (ROWS[:, 1] > 0.5), np.full(len(ROWS), 30)])
Y = ROWS[:, :1] + NOISE * _rng.normal(size=NOISE.shape)


def brief(**parameters):
    settings = {"n_members": 1, "epochs_per_member": 1, "star_epochs": 0}
    return StarEnsembleRegressor(random_state=0, **settings | parameters)


def covers(ends, y):
    return (ends[..., 0] <= y) & (y <= ends[..., 1])


def test_new_rows_are_covered_where_noise_is_high_and_where_it_is_low():
    model = brief(cv=3).fit(ROWS[:1500], Y[:1500])
    rows, y, noisy = ROWS[1500:], Y[1500:], ROWS[1500:, 1] > 0.5
    wide, narrow = model.predict_interval(rows), model.predict_interval(rows, 0.5)
    assert wide.shape == (4500, 2, 2)
    assert_allclose(wide.mean(axis=2), model.predict(rows), atol=1e-12)
    assert covers(wide, narrow[..., 0]).all()
    assert_allclose(covers(narrow, y).mean(axis=0), 0.5, atol=0.04)
    assert_allclose(covers(wide, y).mean(axis=0), 0.9, atol=0.025)
    for part in noisy, ~noisy:
        assert covers(wide, y)[part, 0].mean() == pytest.approx(0.9, abs=0.06)
    assert_allclose(model.predict_interval(rows[:1]), wide[:1])


@pytest.mark.parametrize("own", [False, True])
def test_one_split_gives_the_split_conformal_interval(own):
    make = regressor if own else brief
    model = make(cv=[(range(90), range(90, 129))]).fit(X, VALUES)
    errors = np.sort(np.abs(model.predict(X[90:]) - VALUES[90:]))
    for coverage, rank in (0.9, 36), (0.91, 37), (0.975, 39):
        ends = model.predict_interval(X[:5], coverage)
        assert_allclose(np.diff(ends).ravel(), 2 * errors[rank - 1])
    with pytest.raises(ValueError, match="needs 49 independent held-out rows"):
        model.predict_interval(X, 0.98)


def test_a_weight_is_a_repeated_row():
    times = np.where(ROWS[:600, 1] > 0.5, 4, np.arange(600) % 8 > 0)
    rows = _rng.permutation(np.repeat(np.arange(600), times))
    weighted = brief(cv=2).fit(ROWS[:600], Y[:600, 0], times)
    repeated = brief(cv=2).fit(ROWS[rows], Y[rows, 0])
    ends = weighted.predict_interval(ROWS[:600])
    assert np.ptp(np.diff(ends)) > 1
    assert_allclose(ends, repeated.predict_interval(ROWS[:600]))


@pytest.mark.parametrize(
    "cv", [TimeSeriesSplit(2), ShuffleSplit(2, test_size=0.4, random_state=0)]
)
def test_rows_held_out_twice_or_never(cv):
    model = brief(cv=cv).fit(ROWS[:1200], Y[:1200, 0])
    covered = covers(model.predict_interval(ROWS[1200:]), Y[1200:, 0])
    assert covered.mean() == pytest.approx(0.9, abs=0.04)


def test_copies_of_a_row_in_different_groups():
    rows = np.r_[:700, :100]
    model = brief().fit(ROWS[rows], Y[rows, 0], groups=np.arange(800) % 303)
    covered = covers(model.predict_interval(ROWS[700:]), Y[700:, 0])
    assert covered.mean() == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize(
    ("rows", "given"),
    [
        (np.arange(300), {"groups": np.arange(300) // 60}),
        (np.arange(300), {"groups": (np.arange(300) // 60).astype(str)}),
        (np.arange(300), {"sample_weight": np.where(np.arange(300) < 5, 1e6, 1)}),
        (np.arange(300), {"sample_weight": np.where(np.arange(300) < 5, 1, 1e-6)}),
        (np.arange(300) % 5, {}),
    ],
    ids=["groups", "named groups", "large weights", "small weights", "copies"],
)
def test_five_independent_units_give_no_more_than_five_sixths(rows, given):
    model = brief(cv=2).fit(ROWS[rows], Y[rows, 0], **given)
    assert np.isfinite(model.predict_interval(ROWS[:3], 0.83)).all()
    with pytest.raises(ValueError, match=r"needs 6 independent .* worth 5\.0"):
        model.predict_interval(ROWS[:3], 0.84)


@pytest.mark.parametrize("n_levels", [4, 40])
def test_few_distinct_rows_get_intervals_as_wide_as_their_noise(n_levels):
    rng = np.random.default_rng(0)
    level = rng.integers(0, n_levels, 4000)
    rows, y = level.astype(str)[:, None], 10 * (level % 7) + rng.integers(0, 4, 4000)
    rows = np.char.add("shop ", rows)
    model = brief(n_members=2, epochs_per_member=3).fit(rows[:1500], y[:1500])
    ends = model.predict_interval(rows[1500:], 0.99)
    assert covers(ends, y[1500:]).mean() > 0.97
    assert np.diff(ends).mean() < 5
    assert np.mean((model.predict(rows) - y) ** 2) < 1.15 * np.var(range(4))
    order = rng.permutation(1500)
    model.fit(rows[order], y[order])
    assert_allclose(model.predict_interval(rows[1500:], 0.99), ends)


def test_a_table_of_few_levels_without_noise():
    rows = np.random.default_rng(0).integers(0, 2, (600, 2))
    y = rows @ [1, 10]
    ends = (
        brief(n_members=2, epochs_per_member=4)
        .fit(rows, y)
        .predict_interval(rows, 0.99)
    )
    assert covers(ends, y).all()
    assert np.diff(ends).max() < 1


def test_counts_and_one_common_row_are_many_rows():
    cells = np.indices((2, 2, 2)).reshape(3, -1).T
    rows, y = cells[:, :2], cells[:, 0] + cells[:, 2]
    counted = brief(cv=2).fit(rows, y, np.arange(70, 78))
    assert covers(counted.predict_interval(rows, 0.99), y).all()
    rows, y = (np.r_[0 * part[:300], part[:300]] for part in (ROWS, Y[:, 0]))
    ends = brief(cv=2).fit(rows, y).predict_interval(ROWS[300:], 0.99)
    assert covers(ends, Y[300:, 0]).mean() > 0.9


def test_an_output_without_errors_leaves_the_others_their_widths():
    y = np.c_[Y[:500, 0], np.full(500, 7)]
    ends = brief(cv=2).fit(ROWS[:500], y).predict_interval(ROWS[:50])
    assert_array_equal(ends[:, 1], 7)
    assert np.ptp(np.diff(ends[:, 0])) > 1


def test_what_intervals_need_is_named():
    with pytest.raises(NotFittedError):
        brief().predict_interval(X)
    model = brief(cv=2).fit(X, VALUES)
    for coverage in 0, 1, 90, np.nan, "0.9":
        with pytest.raises((ValueError, TypeError), match="coverage"):
            model.predict_interval(X, coverage)
    with pytest.raises(ValueError, match="with folds"):
        model.set_params(cv=None).fit(X, VALUES).predict_interval(X)
