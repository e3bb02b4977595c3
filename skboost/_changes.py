"""What changes from one fitted model to another, on some rows."""

import html
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats
from sklearn.utils import check_array

from skboost._change_rate import moved_rows, rate_bound

MOST_MOVES = 5  # that a table lists


@dataclass(frozen=True, eq=False, repr=False)
class ChangeReport:
    """The result of :func:`compare_models`. It prints as a short table.

    The fields from ``fixed`` on are None if no targets were given.

    Attributes
    ----------
    changed : ndarray of int
        The positions of the rows whose prediction changed. For a regressor that is by
        more than rounding: 1e-9 of the row's own prediction, or 1e-5 in float32. Near
        0, a third of the predictions' median size stands in for the row's own.
    max_drift : float
        The largest change of a prediction, or of a classifier's score, or else of its
        probability. NaN if the two classifiers share neither.
    change_rate : float
        The share of rows that changed.
    change_rate_bound : float
        An exact 95% upper bound on that share among rows like these (Clopper-Pearson).
    drifts : ndarray of shape (n_samples,)
        Each row's largest change.
    in_probability : bool
        Whether those are changes of probabilities.
    moves : tuple of (old label, new label, count), or None
        A classifier's changes of label, the commonest first.
    fixed, broken : ndarray of int
        The positions of the rows that became right, and wrong. For a regressor, those
        whose prediction moved nearer to the target, and farther from it.
    score_before, score_after : float
        Accuracy, or R².
    score_interval : tuple of float
        A paired 95% interval for ``score_after - score_before``.
    target : str or None
        The name of y, if it has one.
    """

    changed: NDArray[np.intp]
    max_drift: float
    change_rate: float
    change_rate_bound: float
    drifts: NDArray[np.float64]
    in_probability: bool
    moves: tuple[tuple[Any, Any, int], ...] | None
    fixed: NDArray[np.intp] | None = None
    broken: NDArray[np.intp] | None = None
    score_before: float | None = None
    score_after: float | None = None
    score_interval: tuple[float, float] | None = None
    target: str | None = None

    def __repr__(self) -> str:
        lines = self._lines()
        width = max(len(name) for name, _ in lines)
        return "\n".join(f"{name:{width}}  {value}" for name, value in lines)

    def _repr_html_(self) -> str:
        cells = ([html.escape(cell) for cell in line] for line in self._lines())
        rows = (f"<tr><th>{name}</th><td>{value}</td></tr>" for name, value in cells)
        # Jupyter would read text between dollar signs as mathematics.
        return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>'

    def _lines(self) -> list[tuple[str, str]]:
        rate = f"{self.change_rate:.1%}; at most {self.change_rate_bound:.1%}"
        lines = [
            ("rows changed", f"{len(self.changed):,} of {len(self.drifts):,} ({rate})"),
            *(
                (f"  {a} -> {b}", f"{n:,}")
                for a, b, n in (self.moves or ())[:MOST_MOVES]
            ),
            (
                "largest drift",
                f"{self.max_drift:.3g}" + " in probability" * self.in_probability,
            ),
        ]
        if self.fixed is None or self.broken is None or self.score_interval is None:
            return lines
        regression, (low, high) = self.moves is None, self.score_interval
        score = ("R²" if regression else "accuracy") + (
            f" of {self.target}" if self.target else ""
        )
        return [
            *lines,
            ("nearer" if regression else "fixed", f"{len(self.fixed):,}"),
            ("farther" if regression else "broken", f"{len(self.broken):,}"),
            (score, f"{self.score_before:.3f} -> {self.score_after:.3f}"),
            ("its change, 95%", f"{low:+.3f} to {high:+.3f}"),
        ]


def compare_models(
    before: Any, after: Any, X: ArrayLike, y: ArrayLike | None = None
) -> ChangeReport:
    """Report what changes from one fitted model to another.

    A guarantee covers the protected rows alone. On old rows that were held out, this
    tells what happens to rows like them.

    Parameters
    ----------
    before, after : object
        Two classifiers or two regressors of any kind, with ``predict``. A classifier
        has ``classes_``, or predicts labels that are not floats.
    X : array-like of shape (n_samples, n_features)
        Rows as both models take them. The bound and the interval assume that they are
        independent, and played no part in fitting either model.
    y : array-like of shape (n_samples,) or (n_samples, n_outputs), default=None
        Their targets.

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
    old, new = (_columns(model.predict(X)) for model in (before, after))
    kinds = {
        hasattr(m, "classes_") or p.dtype.kind != "f"
        for m, p in ((before, old), (after, new))
    }
    if len(kinds) > 1 or old.shape != new.shape or not len(old):
        raise ValueError(
            "Give two classifiers or two regressors with the same outputs, and at "
            f"least one row. They predict {old.dtype} of the shape {old.shape}, and "
            f"{new.dtype} of the shape {new.shape}."
        )
    classifies, moves, in_probability = kinds.pop(), None, False
    if classifies:
        differs = (old != new).any(axis=1)
        drifts, in_probability = _score_drifts(before, after, X, len(old))
        pairs = Counter(zip(_labels(old[differs]), _labels(new[differs]), strict=True))
        moves = tuple((a, b, count) for (a, b), count in pairs.most_common())
    else:
        drifts = np.abs(new.astype(np.float64) - old).max(axis=1)
        differs = moved_rows(old, new)
    n, k = len(old), int(differs.sum())
    fields: tuple[Any, ...]
    fields = np.flatnonzero(differs), float(drifts.max()), k / n, rate_bound(k, n)
    fields += (drifts, in_probability, moves)
    if y is None:
        return ChangeReport(*fields)

    truth = _columns(
        check_array(
            y, ensure_2d=False, dtype=None if classifies else float, input_name="y"
        )
    )
    if truth.shape != old.shape:
        raise ValueError(
            f"y has the shape {truth.shape}, but the predictions have {old.shape}. "
            "Give one target for each."
        )
    gains, *scores = (_accuracies if classifies else _r2_scores)(old, new, truth)
    fixed, broken = (np.flatnonzero(differs & (sign * gains > 0)) for sign in (1, -1))
    fields += (fixed, broken, *scores, _name_of(y))
    return ChangeReport(*fields)


def _columns(values: Any) -> NDArray[Any]:
    values = np.asarray(values)
    return values[:, None] if values.ndim == 1 else values


def _labels(rows: NDArray[Any]) -> list[Any]:
    return (
        rows[:, 0].tolist() if rows.shape[1] == 1 else list(map(tuple, rows.tolist()))
    )


def _name_of(y: Any) -> str | None:
    if nw.dependencies.is_into_dataframe(y):
        return ", ".join(map(str, nw.from_native(y).columns))
    return None if (name := getattr(y, "name", None)) is None else str(name)


def _score_drifts(
    before: Any, after: Any, X: Any, n_rows: int
) -> tuple[NDArray[np.float64], bool]:
    """Return each row's largest change of a score, or if True of a probability.

    Only the classes that both models have count.
    """
    for method in ("decision_function", "predict_proba"):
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


def _accuracies(
    old: NDArray[Any], new: NDArray[Any], truth: NDArray[Any]
) -> tuple[NDArray[Any], float, float, tuple[float, float]]:
    """Return each row's gain, both scores, and Bonett and Price's interval (2012)."""
    if isinstance(truth.flat[0], str) != isinstance(old.flat[0], str):
        raise ValueError("y and the predictions are labels of two types. Convert y.")
    was, now = ((labels == truth).all(axis=1) for labels in (old, new))
    n = len(was) + 2
    up, down = (np.sum(now & ~was) + 1) / n, (np.sum(was & ~now) + 1) / n
    half = stats.norm.ppf(0.975) * math.sqrt((up + down - (up - down) ** 2) / n)
    interval = max(-1.0, float(up - down - half)), min(1.0, float(up - down + half))
    return now * 1 - was, float(was.mean()), float(now.mean()), interval


def _r2_scores(
    old: NDArray[Any], new: NDArray[Any], truth: NDArray[Any]
) -> tuple[NDArray[Any], float, float, tuple[float, float]]:
    """Return each row's gain, both scores, and a t interval by the delta method."""
    was, now = (old - truth) ** 2, (new - truth) ** 2
    n, spreads = len(truth), (truth - truth.mean(axis=0)) ** 2
    gains, variances = (was - now).sum(axis=1), spreads.mean(axis=0)
    if not variances.all():  # R² has no meaning for a constant target
        return gains, math.nan, math.nan, (math.nan, math.nan)
    before, after = (1 - errors.mean(axis=0) / variances for errors in (was, now))
    influence = ((was - now - (after - before) * spreads) / variances).mean(axis=1)
    half = float(stats.t.ppf(0.975, n - 1) * influence.std(ddof=1) / math.sqrt(n))
    change = float(after.mean() - before.mean())
    return (
        gains,
        float(before.mean()),
        float(after.mean()),
        (change - half, change + half),
    )
