"""Columns as they come: wild cells, many levels, codes from a file, text, dates."""

import datetime
import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline
from skrub import StringEncoder, TableVectorizer

from skboost import StarEnsembleClassifier, StarEnsembleRegressor
from skboost._star.distinct import Distinct
from skboost._star.level_means import LevelMeans

_rng = np.random.default_rng(0)
SIZE = _rng.normal(size=120)
DAYS = [datetime.date(2020, 1, 1) + datetime.timedelta(n % 30) for n in range(120)]


def brief(kind=StarEnsembleRegressor, **parameters):
    settings = {"n_members": 2, "epochs_per_member": 1, "star_epochs": 0, "cv": 2}
    return kind(random_state=0, **settings | parameters)


@pytest.mark.parametrize("wild", [9999, -1e300])
def test_one_wild_cell_leaves_its_column_usable(wild):
    rng = np.random.default_rng(0)
    rows = np.c_[rng.normal(0, 1e-3, 600), rng.random(600) < 0.05]
    y = rows @ [1e3, 5]
    rows[0, 0] = rows[1, 1] = wild
    assert brief(cv=None).fit(rows[:300], y[:300]).score(rows[300:], y[300:]) > 0.9


@pytest.mark.parametrize("kind", [StarEnsembleRegressor, StarEnsembleClassifier])
def test_nets_and_trees_learn_many_levels_and_no_fold_sees_its_own(kind):
    rng = np.random.default_rng(0)
    code = rng.integers(0, 300, 4000)
    table = pd.DataFrame({"shop": pd.Categorical(code), "other": rng.random(4000)})
    y = rng.integers(0, 3, 300)[code]
    model = brief(kind, epochs_per_member=2).fit(table[:3000], y[:3000])
    for member in model.estimators_:
        assert member.score(table[3000:], y[3000:]) > 0.85
    model.set_params(epochs_per_member=1).fit(table[:900], rng.permutation(y[:900]))
    assert model.oof_score_ < (0.03 if kind is StarEnsembleRegressor else 0.4)


def test_many_levels_as_the_only_column():
    code = np.arange(3000) % 300
    rng = np.random.default_rng(0)
    y = rng.normal(size=300)[code] + rng.normal(0, 0.1, 3000)
    rows = np.char.add("shop ", code.astype(str))[:, None]
    assert brief(cv=None).fit(rows, y).score(rows, y) > 0.9


@pytest.mark.parametrize("grouped", [False, True])
def test_a_level_mean_leaves_out_the_row_its_group_and_the_held_out(grouped):
    rng = np.random.default_rng(0)
    code, rows = np.arange(400) % 20, np.arange(400)
    y = rng.normal(size=20)[code] + rng.normal(0, 0.01, 400)
    sample = Distinct(
        np.c_[code, rows] * 1.0,
        y[:, None],
        np.array([rows < 300]) * 1.0,
        rows,
        code if grouped else None,
    )
    means, encoded = LevelMeans.fit(sample, np.array([0]))
    expected = pd.Series(y[:300]).groupby(code[:300]).mean() - y[:300].mean()
    assert_allclose(means.apply(sample.X[:20])[:, 0], expected / y.std(), atol=5e-3)
    assert_array_equal(means.apply(np.array([[-1], [20], [np.nan]])), 0)
    applied = means.apply(sample.X)[:300]
    assert_allclose(encoded[:300], 0 if grouped else applied, atol=0.02)
    assert (encoded[:300] != applied).all()


@pytest.mark.parametrize(
    "levels",
    [["10", "20", "x"], ["02134", "1.50", "x"], ["True", "FALSE", "unknown"]],
)
def test_levels_are_matched_after_a_trip_through_a_file(levels):
    place = np.arange(120) % 4
    table = pd.DataFrame({"size": SIZE, "plan": np.array([*levels, None])[place]})
    model = brief().fit(table, SIZE + place)
    for part in table[place < 2], table[place != 2], table[place == 3]:
        served = pd.read_csv(io.StringIO(part.to_csv(index=False)))
        assert not isinstance(served["plan"][0], str)
        assert_allclose(model.predict(served), model.predict(part))


def test_numbers_as_levels_match_their_strings_unless_two_would():
    table = pd.DataFrame({"plan": pd.Categorical(np.arange(120) % 3), "size": SIZE})
    model = brief().fit(table, np.arange(120) % 3)
    assert_array_equal(model.predict(table.astype({"plan": str})), model.predict(table))
    model.fit(table.assign(plan=["1", "01", "2"] * 40), np.arange(120) % 3)
    one, unseen = (model.predict(table.assign(plan=plan)) for plan in (1, "new"))
    assert_array_equal(one, unseen)


@pytest.mark.parametrize("gap", [np.nan, None, pd.Categorical([None] * 120)])
def test_a_column_that_was_empty_is_ignored(gap):
    table = pd.DataFrame({"size": SIZE, "note": gap})
    model = brief().fit(table, SIZE)
    for note in "late", 3.5:
        assert_array_equal(model.predict(table.assign(note=note)), model.predict(table))


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"{n % 40 / 8}" for n in range(119)] + ["n/a"], "numbers as strings"),
        ([*map(str, DAYS[1:]), "n/a"], "dates as strings.*TableVectorizer"),
    ],
)
def test_numbers_and_dates_as_strings_are_refused(cells, message, frame):
    with pytest.raises(TypeError, match=f"'odd'.*{message}.*categorical dtype"):
        brief().fit(frame({"size": SIZE, "odd": cells}), SIZE)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_text_is_named_and_does_no_harm(frame):
    table = frame({"size": SIZE, "odd": [f"parcel {n} came late" for n in range(120)]})
    with pytest.warns(UserWarning, match="'odd'.*90 different values") as caught:
        model = brief().fit(table[:90], SIZE[:90])
    assert [warning.filename for warning in caught] == [__file__]
    assert model.score(table[90:], SIZE[90:]) > 0.95


def test_codes_with_leading_zeros_are_categories():
    table = pd.DataFrame({"size": SIZE, "zip": [f"{n % 40:05}" for n in range(120)]})
    tables = table, table.astype({"zip": "category"})
    assert_array_equal(*(brief().fit(each, SIZE).predict(each) for each in tables))


def test_declared_categories_may_look_like_numbers_in_both_libraries():
    columns = {"size": SIZE, "zip": [str(n % 40) for n in range(120)]}
    tables = (
        pd.DataFrame(columns).astype({"zip": "category"}),
        pl.DataFrame(columns).cast({"zip": pl.Categorical}),
    )
    assert_array_equal(*(brief().fit(table, SIZE).predict(table) for table in tables))


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    "cells", [DAYS, np.array(DAYS, "datetime64[ms]"), np.ones(120, "timedelta64[ms]")]
)
def test_dates_are_refused_alike(cells, frame):
    with pytest.raises(TypeError, match=r"'day'.*dates or times.*TableVectorizer"):
        brief().fit(frame({"size": SIZE, "day": cells}), SIZE)


def test_text_and_dates_through_skrub():
    late = np.arange(120) % 2
    notes = [f"parcel {n} came {['early', 'late'][n % 2]}" for n in range(120)]
    table = pd.DataFrame({"note": notes, "day": pd.to_datetime(DAYS)})
    y = late + table["day"].dt.day / 10
    vectorizer = TableVectorizer(high_cardinality=StringEncoder(random_state=0))
    model = make_pipeline(vectorizer, brief()).fit(table[:90], y[:90])
    assert model.score(table[90:], y[90:]) > 0.9
