"""Columns as they come: codes from a file, empty columns, text and dates."""

import datetime
import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from nets import brief
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline
from skrub import StringEncoder, TableVectorizer

_rng = np.random.default_rng(0)
SIZE = _rng.normal(size=120)
DAYS = [datetime.date(2020, 1, 1) + datetime.timedelta(n % 30) for n in range(120)]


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


@pytest.mark.parametrize("missing", [np.nan, None, pd.Categorical([None] * 120)])
def test_a_column_that_was_empty_is_ignored(missing):
    table = pd.DataFrame({"size": SIZE, "note": missing})
    model = brief().fit(table, SIZE)
    for note in "late", 3.5:
        assert_array_equal(model.predict(table.assign(note=note)), model.predict(table))


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"{n % 40 / 8}" for n in range(119)] + ["n/a"], "numbers as strings"),
        ([*map(str, DAYS[1:]), "n/a"], "dates .*as strings.*TableVectorizer"),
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
