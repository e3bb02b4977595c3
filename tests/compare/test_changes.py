"""compare_models counts what changed, and its two intervals cover the truth."""

import pickle
from dataclasses import FrozenInstanceError
from types import SimpleNamespace
from xml.etree import ElementTree

import array_api_strict
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.datasets import load_iris, make_regression
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import f1_score, get_scorer, make_scorer

from skboost import compare_models, make_head
from skboost.plotting import ChangeDisplay

X, Y = load_iris(return_X_y=True)


def column(index):
    return SimpleNamespace(predict=lambda rows: rows[:, index])


def test_two_classifiers_of_any_kind():
    before = LogisticRegression(C=0.01).fit(X, Y)
    after = RandomForestClassifier(5, max_depth=2, random_state=0).fit(X, Y)
    report = pickle.loads(pickle.dumps(compare_models(before, after, X, Y[:, None])))
    old, new = before.predict(X), after.predict(X)
    assert_array_equal(report.changed, np.flatnonzero(old != new))
    assert_array_equal(report.fixed, np.flatnonzero((old != Y) & (new == Y)))
    assert_array_equal(report.broken, np.flatnonzero((old == Y) & (new != Y)))
    assert (report.score_before, report.score_after) == (
        before.score(X, Y),
        after.score(X, Y),
    )
    assert (
        report.max_drift
        == np.abs(after.predict_proba(X) - before.predict_proba(X)).max()
    )
    exact = stats.binomtest(
        len(report.changed), 150, alternative="less"
    ).proportion_ci()
    assert report.change_rate_bound == pytest.approx(exact.high)
    assert compare_models(before, after, X).fixed is None
    with pytest.raises(FrozenInstanceError):
        report.max_drift = 0


def test_scores_are_matched_by_class():
    weights = np.random.default_rng(0).normal(size=(4, 4))
    before = make_head(weights[:3], classes=list("bcd"))
    after = make_head(weights[::-1], [-99, 0, 0, 0.25], list("adcb"))
    assert compare_models(before, after, X).max_drift == pytest.approx(0.25)


@pytest.mark.parametrize("n_targets", [1, 2])
def test_two_regressors(n_targets):
    X, y = make_regression(100, 3, n_targets=n_targets, noise=30, random_state=0)
    before, after = Ridge(50).fit(X, y), Ridge().fit(X, y)
    report = compare_models(before, after, X, y)
    old, new = (
        ((m.predict(X) - y) ** 2).reshape(100, -1).sum(1) for m in (before, after)
    )
    assert_array_equal(report.fixed, np.flatnonzero(new < old))
    assert_array_equal(report.broken, np.flatnonzero(new > old))
    assert_allclose(
        [report.score_before, report.score_after],
        [before.score(X, y), after.score(X, y)],
    )
    rounded = make_head(after.coef_ * (1 + 1e-14), after.intercept_)
    assert compare_models(after, rounded, X).change_rate == 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "others", [[7e6], [7e6] * 9, [3e30, 50], [np.inf, np.nan], [0, 0, 0, 8e12]]
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_huge_predictions_hide_no_change_of_a_small_one(others, dtype):
    rows = np.array([[90, 130], *zip(others, others, strict=True)], dtype)
    assert compare_models(column(0), column(1), rows).changed.tolist() == [0]


def test_each_output_has_its_own_rounding():
    rows = np.float32([[4e9, 0.5, 4e9 + 512, 0.5], [4e9, 0.5, 4e9, 0.501]])
    assert compare_models(column([0, 1]), column([2, 3]), rows).changed.tolist() == [1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sums_in_another_order_are_no_change_even_near_zero(dtype):
    terms = np.random.default_rng(0).normal(size=(5000, 64)).astype(dtype)
    terms[:3000] = 0
    terms[3000:3100, 0] -= terms[3000:3100].sum(axis=1)
    rows = np.c_[terms.sum(axis=1), terms[:, ::-1].cumsum(axis=1)[:, -1]]
    assert not np.allclose(*rows.T, rtol=0.1, atol=0)
    assert compare_models(column(0), column(1), rows).change_rate == 0


@pytest.mark.parametrize("n_rows", [30, 300])
@pytest.mark.parametrize(("up", "down"), [(0.02, 0.0), (0.05, 0.04), (0.3, 0.1)])
def test_a_classifiers_intervals_cover(n_rows, up, down):
    rng, hits = np.random.default_rng(0), []
    for _ in range(500):
        rows = np.array([[0, 1], [1, 0], [1, 1]])[
            rng.choice(3, n_rows, p=[up, down, 1 - up - down])
        ]
        report = compare_models(column(0), column(1), rows, np.ones(n_rows, int))
        low, high = report.score_interval
        hits.append([report.change_rate_bound >= up + down, low <= up - down <= high])
        width = high - low
    assert np.mean(hits, axis=0).min() >= 0.93
    assert width < 6 * np.sqrt((up + down + 2 / n_rows) / n_rows)


def test_a_regressors_interval_covers():
    rng, hits = np.random.default_rng(0), []
    for _ in range(1000):
        y, first, second = rng.normal(size=(3, 200))
        rows = np.c_[y + 0.7 * first, y + 0.4 * first + 0.3 * second]
        low, high = compare_models(column(0), column(1), rows, y).score_interval
        hits.append(low <= 0.49 - 0.25 <= high)
    assert 0.93 <= np.mean(hits) <= 0.97


def test_labels_and_names_stay_text():
    labels = ["<b>$x_$", "a & </table>"]
    before, after = (make_head([1.0], b, labels) for b in (0.0, 1.0))
    y = pd.Series(labels[::-1], name="<script>")
    display = ChangeDisplay.from_estimators(before, after, [[-0.5], [-9]], y)
    table = ElementTree.fromstring(display.report._repr_html_())
    assert {element.tag for element in table.iter()} == {"table", "tr", "th", "td"}
    assert all(text in "".join(table.itertext()) for text in (*labels, "<script>"))
    display.figure_.canvas.draw()
    assert [bar.get_width() for bar in display.bars_] == [1]
    assert display.ax_.get_title().endswith("1 fixed, 0 broken")


def test_a_regressors_display_splits_nearer_from_farther():
    rows = np.array([[0.0, 1], [0, 1], [0, -2], [5, 5]])
    display = ChangeDisplay.from_estimators(column(0), column(1), rows, [1, 2, 3, 4])
    assert [bars.datavalues.sum() for bars in display.bars_] == [2, 1]


@pytest.mark.parametrize(
    ("after", "y", "message"),
    [
        (make_head(X[0]), None, "two classifiers or two regressors"),
        (make_head(X[:3], classes=[0, 1, 2]), Y[1:], "one target for each"),
        (make_head(X[:3], classes=[0, 1, 2]), Y.astype(str), "two types"),
    ],
)
def test_what_cannot_be_compared_is_refused(after, y, message):
    with pytest.raises(ValueError, match=message):
        compare_models(make_head(X[:3], classes=[0, 1, 2]), after, X, y)


BEFORE, AFTER = (LogisticRegression(C=C).fit(X[:, :2], Y) for C in (0.01, 10))
TABLE = pd.DataFrame({"old": 0, "new": [0, 1] * 4, "region": list("aabb") * 2})


def named(name):
    return SimpleNamespace(predict=lambda table: table[name])


def test_a_segments_report_is_that_of_its_rows_alone():
    by = np.arange(150) % 7
    report = pickle.loads(
        pickle.dumps(compare_models(BEFORE, AFTER, X[:, :2], Y, by=by))
    )
    assert list(report.segments) == list(range(7))
    for value, segment in report.segments.items():
        alone = compare_models(BEFORE, AFTER, X[by == value, :2], Y[by == value])
        np.testing.assert_equal(vars(segment), vars(alone))
    gains = [s.score_after - s.score_before for s in report.segments.values()]
    listed = [int(line.split()[0]) for line in repr(report).splitlines()[-5:]]
    assert [gains[value] for value in listed] == sorted(gains)[:5]


@pytest.mark.parametrize(
    ("table", "by", "values"),
    [
        (TABLE, "region", ["a", "b"]),
        (pl.from_pandas(TABLE), ["region"], ["a", "b"]),
        (TABLE, ["old", "region"], [(0, "a"), (0, "b")]),
        (TABLE, [np.nan, float("nan"), 2.5, 2.5] * 2, [2.5, None]),
        (TABLE, [1, "1"] * 4, [1, "1"]),
        (TABLE, pd.Series([pd.NA, 3] * 4, dtype="Int64", index=[5] * 8), [3, None]),
        (TABLE, pd.Categorical([None, "x"] * 4, ["x", "unused"]), ["x", None]),
        (TABLE, pl.Series([None, float("nan"), 1.0, 1.0] * 2), [1.0, None]),
        (TABLE, np.array([[True], [False]] * 4), [False, True]),
        (TABLE, np.array(["2020", "NaT"] * 4, "M8[ns]"), [pd.Timestamp("2020"), None]),
    ],
)
def test_segments_as_users_hold_them(table, by, values):
    segments = compare_models(named("old"), named("new"), table, by=by).segments
    assert list(segments) == values
    assert [len(segment.drifts) for segment in segments.values()] == [4, 4]


def test_segments_stay_text():
    by = ["<img src=x>", "</table>"] * 4
    report = compare_models(named("old"), named("new"), TABLE, by=by)
    table = ElementTree.fromstring(report._repr_html_())
    assert [cell.text.strip() for cell in table.iter("th")][-2:] == by[1::-1]


def test_a_scorers_interval_is_the_same_in_every_run_and_near_the_exact_one():
    def accuracy(model, rows, y):
        return np.mean(model.predict(rows) == y)

    rows = np.random.default_rng(0).binomial(1, [0.7, 0.8], (2000, 2))
    exact, first, second = (
        compare_models(column(0), column(1), rows, np.ones(2000, int), scoring=scoring)
        for scoring in (None, accuracy, accuracy)
    )
    assert first.score_interval == second.score_interval
    assert_allclose(first.score_interval, exact.score_interval, atol=0.004)


@pytest.mark.parametrize(
    "scoring", ["roc_auc", "neg_log_loss", make_scorer(f1_score, pos_label="no")]
)
def test_any_scorer_scores_the_whole_and_its_segments(scoring, monkeypatch):
    monkeypatch.setattr("skboost._compare.scores.N_RESAMPLES", 10)
    y, rows = np.where(Y == 1, "yes", "no"), X[:, :2]
    models = [LogisticRegression(C=C).fit(rows, y) for C in (0.01, 10)]
    by = np.digitize(np.arange(150), [30, 51])  # the second has one "yes"
    report = compare_models(*models, rows, y, by=by, scoring=scoring)
    for part, mask in ((report, by >= 0), (report.segments[1], by == 1)):
        expected = [get_scorer(scoring)(m, rows[mask], y[mask]) for m in models]
        assert_allclose([part.score_before, part.score_after], expected)
        assert np.isfinite(part.score_interval).all()
    assert np.isnan(report.segments[0].score_after) == isinstance(scoring, str)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"by": "region"}, "not a column"),
        ({"by": Y[1:]}, "149 values for 150"),
        ({"scoring": "accuracy"}, "Give y"),
        ({"scoring": ["accuracy"], "y": Y}, "one scorer"),
        ({"scoring": f1_score, "y": Y}, "make_scorer"),
        ({"scoring": "accuracy", "y": Y, "by": range(150)}, "100 values at most"),
    ],
)
def test_bad_segments_and_scorers_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        compare_models(BEFORE, AFTER, X[:, :2], **settings)


@pytest.mark.parametrize("scoring", [None, "neg_mean_absolute_error", "accuracy"])
def test_few_rows_that_show_no_change_do_not_prove_that_there_is_none(scoring):
    y = np.arange(20) % 2 if scoring == "accuracy" else np.linspace(0, 1, 20)
    report = compare_models(column(0), column(1), np.c_[y, y], y, scoring=scoring)
    low, high = report.score_interval
    assert -0.5 < low < -0.03 < 0.03 < high < 0.5


def test_targets_may_be_on_a_device():
    rows = np.array([[0, 1], [1, 1], [1, 0], [0, 1]])
    y = array_api_strict.asarray(
        [1, 1, 0, 0], device=array_api_strict.Device("device1")
    )
    assert compare_models(column(0), column(1), rows, y).fixed.tolist() == [0, 2]
