"""``compare_models``: two models' predictions, on all rows, by segment and by rule.

Each model predicts once. A report on any subset of the rows is then made from those
predictions, with the scores of ``scores``.
"""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import check_array

from skboost._compare.report import ChangeReport, RuleReport
from skboost._compare.scores import Bootstrap, Scores, accuracies, r2_scores
from skboost._llboost.core.change_rate import moved_rows, rate_bound
from skboost._llboost.models.boosters import check_wrapped
from skboost._llboost.trees.rule_trees import covered_in_model
from skboost._llboost.trees.rules import Rules, as_rules
from skboost._utils.backend import to_host
from skboost._utils.containers import column_names

MOST_SCORED_SEGMENTS = 100  # a bootstrap takes about a second


def compare_models(
    before: Any,
    after: Any,
    X: Any,
    y: ArrayLike | None = None,
    *,
    by: Any = None,
    scoring: Any = None,
    rules: Any = None,
) -> ChangeReport:
    """Report what changes from one fitted model to another.

    A guarantee covers the protected rows alone. On old rows that were held out, this
    tells what happens to rows like them.

    Parameters
    ----------
    before, after : object
        Two classifiers or two regressors of any kind, with ``predict``. A classifier
        has ``classes_``, or predicts labels that are not floats. Or two torch modules,
        which run in eval mode: the labels say what their outputs mean, as in
        :func:`~skboost.nn.boost_model`. Without labels, several outputs are classes
        and one is a value.
    X : array-like of shape (n_samples, n_features)
        Rows as both models take them. The bound and the interval assume that they are
        independent, and played no part in fitting either model. For torch modules
        also a DataLoader, a Dataset or a tuple (X, y); where they label tokens, each
        token is a row.
    y : array-like of shape (n_samples,) or (n_samples, n_outputs), default=None
        Their targets, unless X holds them.
    by : array-like of shape (n_samples,), or column name, default=None
        Each row's segment, such as its region. The report's ``segments`` then has a
        report for each value. Several columns give tuples.
    scoring : str or callable, default=None
        A scikit-learn scorer, such as ``"roc_auc"``, in place of accuracy or R². Its
        interval comes from a paired bootstrap, the same in every run. With it, ``by``
        may have 100 values at most, and a segment that it cannot score gets NaN.
    rules : sequence of Rule, default=None
        The rules that ``after`` has. The report's ``rules`` then says what each does,
        and ``to_html`` shows them.

    Returns
    -------
    report : ChangeReport
        The rows that changed, and with ``y`` whether for the better.

    Examples
    --------
    >>> from skboost import compare_models, make_head
    >>> before, after = (make_head([1.0], b, ["no", "yes"]) for b in (0.0, 1.0))
    >>> X, y = [[-2.0], [-0.5], [0.5], [2.0]], ["no", "yes", "yes", "yes"]
    >>> compare_models(before, after, X, y)
    rows changed     1 of 4 (25.0%; at most 75.1%)
      no -> yes      1
    largest drift    1
    fixed            1
    broken           0
    accuracy         0.750 -> 1.000
    its change, 95%  -0.383 to +0.717
    """
    if not (scoring is None or isinstance(scoring, str) or callable(scoring)):
        raise ValueError("scoring must be one scorer or its name. Call once for each.")
    for model in before, after:
        check_wrapped(model)
    y = to_host(y)
    segments, target = _read_segments(by, X), _name_of(y)
    if scoring is not None and len(set(segments or ())) > MOST_SCORED_SEGMENTS:
        raise ValueError(
            f"With scoring, by may have {MOST_SCORED_SEGMENTS} values at most. Group "
            "the rare ones, or leave scoring out."
        )
    samples = None
    if _are_torch_modules(before, after, X):
        from skboost._torch.reading import run_both

        before, after, y, samples = run_both(before, after, X, y)
        X = np.arange(len(samples[0]))
    pair = _Predictions.of(before, after, X, y)
    if pair.truth is None and scoring is not None:
        raise ValueError("scoring needs the rows' targets. Give y.")
    groups = _rows_by_segment(segments, len(pair.old), samples)

    score: Callable[[NDArray[np.intp]], Scores] = pair.usual_scores
    score_segment = score
    if pair.truth is not None and scoring is not None:
        rows = X, pair.truth, pair.differs
        score = Bootstrap(scoring, (before, after), pair.classifies, *rows)
        score_segment = score.if_defined
    names: dict[str, Any] = {"target": target, "scoring": _scorer_name(scoring)}
    reports = {
        value: replace(pair.report(group, score_segment), **names)
        for value, group in groups.items()
    }
    whole = pair.report(np.arange(len(pair.old)), score)
    by_rule = None if rules is None else _by_rule(as_rules(rules), before, X, whole)
    return replace(whole, **names, segments=reports or None, rules=by_rule)


def _by_rule(
    rules: Rules, model: Any, X: Any, whole: ChangeReport
) -> tuple[RuleReport, ...]:
    """Split a report's rows by the rules that cover them."""
    own = column_names(X) or ()
    # Only the model knows the columns that its transformers make, or an array's names.
    columns = (each.column for rule in rules for each in rule.conditions)
    if all(column in own for column in columns) or not hasattr(model, "fit"):
        covered = rules.covers(X)
    else:
        covered = covered_in_model(rules, model, X)
    reports = []
    for rule, marks in zip(rules, covered.T, strict=True):
        kinds: Any = whole.changed, whole.fixed, whole.broken
        own_rows: Any = (rows if rows is None else rows[marks[rows]] for rows in kinds)
        reports.append(RuleReport(rule, np.flatnonzero(marks), *own_rows))
    return tuple(reports)


@dataclass(frozen=True)
class _Predictions:
    """What two models give each row, with a column for each output."""

    old: NDArray[Any]
    new: NDArray[Any]
    truth: NDArray[Any] | None
    classifies: bool
    differs: NDArray[np.bool_]
    drifts: NDArray[np.float64]
    in_probability: bool

    @classmethod
    def of(cls, before: Any, after: Any, X: Any, y: Any) -> "_Predictions":
        old, new = (_columns(model.predict(X)) for model in (before, after))
        kinds = {
            hasattr(m, "classes_") or p.dtype.kind != "f"
            for m, p in ((before, old), (after, new))
        }
        if len(kinds) > 1 or old.shape != new.shape or not len(old):
            raise ValueError(
                "Give two classifiers or two regressors with the same outputs, and at "
                f"least one row. They predict {old.dtype} of the shape {old.shape}, "
                f"and {new.dtype} of the shape {new.shape}."
            )
        classifies = kinds.pop()
        truth = None if y is None else _check_targets(y, old, classifies)
        if classifies:
            drifts = _score_drifts(before, after, X, len(old))
            return cls(old, new, truth, True, (old != new).any(axis=1), *drifts)
        moves = np.abs(new.astype(np.float64) - old).max(axis=1)
        return cls(old, new, truth, False, moved_rows(old, new), moves, False)

    def usual_scores(self, rows: NDArray[np.intp]) -> Scores:
        assert self.truth is not None
        scores = accuracies if self.classifies else r2_scores
        return scores(self.old[rows], self.new[rows], self.truth[rows])

    def report(
        self, rows: NDArray[np.intp], score: Callable[[NDArray[np.intp]], Scores]
    ) -> ChangeReport:
        changed, drifts = np.flatnonzero(self.differs[rows]), self.drifts[rows]
        old, new, moves = self.old[rows[changed]], self.new[rows[changed]], None
        if self.classifies:
            pairs = Counter(zip(_labels(old), _labels(new), strict=True))
            moves = tuple((a, b, count) for (a, b), count in pairs.most_common())
        rates = len(changed) / len(rows), rate_bound(len(changed), len(rows))
        largest = float(drifts.max())
        fields = changed, largest, *rates, drifts, self.in_probability, moves
        if self.truth is None:
            return ChangeReport(*fields)
        truth = self.truth[rows[changed]]
        was, now = (
            (p != truth).any(axis=1) if self.classifies else ((p - truth) ** 2).sum(1)
            for p in (old, new)
        )
        fixed, broken = changed[now < was], changed[now > was]
        return ChangeReport(*fields, fixed, broken, *score(rows))


def _are_torch_modules(before: Any, after: Any, X: Any) -> bool:
    """Tell whether to call the models; one that has ``predict`` is asked for that."""
    models, torch = (before, after), sys.modules.get("torch")
    predict = all(hasattr(model, "predict") for model in models)
    if torch and all(isinstance(model, torch.nn.Module) for model in models):
        data = torch.utils.data
        return not predict or isinstance(X, data.DataLoader | data.Dataset)
    if not predict:
        raise ValueError("Give two models that have predict, or two torch modules.")
    return False


def _check_targets(y: Any, predicted: NDArray[Any], classifies: bool) -> NDArray[Any]:
    """Return y in the shape of the predictions, (n_rows, n_outputs), or raise."""
    dtype = None if classifies else float
    truth = _columns(check_array(y, ensure_2d=False, dtype=dtype, input_name="y"))
    if truth.shape != predicted.shape:
        raise ValueError(
            f"y has the shape {truth.shape}, but the predictions have "
            f"{predicted.shape}. Give one target for each."
        )
    if isinstance(truth.flat[0], str) != isinstance(predicted.flat[0], str):
        raise ValueError("y and the predictions are labels of two types. Convert y.")
    return truth


def _scorer_name(scoring: Any) -> str | None:
    if scoring is None or isinstance(scoring, str):
        return scoring
    return str(getattr(scoring, "__name__", "score"))


def _columns(values: Any) -> NDArray[Any]:
    values = np.asarray(to_host(values))
    return values[:, None] if values.ndim == 1 else values


def _labels(rows: NDArray[Any]) -> list[Any]:
    return [row[0] if len(row) == 1 else tuple(row) for row in rows.tolist()]


def _name_of(y: Any) -> str | None:
    """Return the name of a series, or the names of a table's columns."""
    if nw.dependencies.is_into_dataframe(y):
        return ", ".join(map(str, nw.from_native(y).columns))
    return None if (name := getattr(y, "name", None)) is None else str(name)


def _score_drifts(
    before: Any, after: Any, X: Any, n_rows: int
) -> tuple[NDArray[np.float64], bool]:
    """Return each row's largest change of a score, or if True of a probability.

    Only the classes that both models have count.
    """
    for method in ("torch_scores", "decision_function", "predict_proba"):
        if not (hasattr(before, method) and hasattr(after, method)):
            continue
        old, new = (getattr(model, method)(X) for model in (before, after))
        if isinstance(old, list) and np.ndim(old) == 3:  # a matrix for each label
            old, new = np.hstack(old), np.hstack(new)
        old, new = _columns(old), _columns(new)
        classes = [getattr(model, "classes_", ()) for model in (before, after)]
        if (old.shape[1], new.shape[1]) == tuple(map(len, classes)):
            _, here, there = np.intersect1d(classes[0], classes[1], return_indices=True)
            old, new = old[:, here], new[:, there]
        if old.shape == new.shape and old.size:
            drifts = np.abs(new.astype(np.float64) - old).max(axis=1)
            return drifts, method == "predict_proba"
    return np.full(n_rows, math.nan), False


def _read_segments(by: Any, X: Any) -> list[Any] | None:
    """Return each sample's value: None if missing, and a tuple for several columns."""
    if by is None:
        return None
    if np.isscalar(by) or (isinstance(by, list) and _are_columns(by, X)):
        names = by if isinstance(by, list) else [by]
        if not _are_columns(names, X):
            raise ValueError(
                f"by={by!r} is not a column of X. Name a column of a DataFrame, or "
                "give a value for each row."
            )
        by = X[names]
    if nw.dependencies.is_into_dataframe(by):
        columns = list(map(_values, nw.from_native(by, eager_only=True).iter_columns()))
    elif nw.dependencies.is_into_series(by):
        columns = [_values(nw.from_native(by, series_only=True))]
    else:
        # As objects, numbers beside text stay numbers. Fine dates would become numbers.
        if isinstance(by, np.ndarray) and by.dtype == "datetime64[ns]":
            by = by.astype("datetime64[us]")
        table = np.array(by.tolist() if hasattr(by, "tolist") else list(by), object)
        columns = [list(map(_plain, c)) for c in table.reshape(len(table), -1).T]
    return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))


def _rows_by_segment(
    segments: list[Any] | None, n_rows: int, samples: tuple[NDArray[Any], int] | None
) -> dict[Any, NDArray[np.intp]]:
    """Return each value's rows, with the values in order where they have one.

    If rows are tokens, ``samples`` has the sample of each, and the number of samples.
    """
    if segments is None:
        return {}
    owners, n_samples = samples or (range(n_rows), n_rows)
    if len(segments) != n_samples:
        raise ValueError(
            f"by has {len(segments):,} values for {n_samples:,} rows. Give one for "
            "each row, or the names of columns of X."
        )
    rows = defaultdict(list)
    for row, sample in enumerate(owners):
        rows[segments[sample]].append(row)
    values = list(rows)
    with suppress(TypeError):
        values = sorted(values, key=lambda value: (value is None, value))
    return {value: np.array(rows[value]) for value in values}


def _are_columns(names: list[Any], X: Any) -> bool:
    """Tell whether a list names columns of X. One as long as X holds segments."""
    if not nw.dependencies.is_into_dataframe(X) or len(names) == len(X) > 1:
        return False
    return all(name in nw.from_native(X).columns for name in names)


def _values(column: Any) -> list[Any]:
    pairs = zip(column.to_list(), column.is_null().to_list(), strict=True)
    return [None if missing else _plain(value) for value, missing in pairs]


def _plain(value: Any) -> Any:
    """Return None for NaN and its kin, which as keys would each be a segment."""
    same = value == value
    return value if isinstance(same, bool | np.bool_) and same else None
