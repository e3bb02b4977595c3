"""Two models' scores on the same rows, and a paired interval for their difference.

Accuracy and R² have closed forms, on arrays of shape (n_rows, n_outputs). Any other
scorer gets a paired bootstrap. ``compare`` calls this.
"""

import math
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats
from sklearn.base import BaseEstimator
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.metrics import check_scoring
from sklearn.utils import ClassifierTags, RegressorTags, Tags

from skboost._utils.containers import take_rows

N_RESAMPLES = 200  # which give a standard error to within 5%
# Fewer changed rows do not show how the two models differ. As in Bonett and Price's
# interval, a made-up row that counts against each model then keeps it from collapsing.
MIN_CHANGED = 10
RESPONSES = ("predict", "predict_proba", "predict_log_proba", "decision_function")

Scores = tuple[float, float, tuple[float, float]]
NO_SCORES = math.nan, math.nan, (math.nan, math.nan)


def accuracies(old: NDArray[Any], new: NDArray[Any], truth: NDArray[Any]) -> Scores:
    """Return both accuracies, and Bonett and Price's interval (2012)."""
    was, now = ((labels == truth).all(axis=1) for labels in (old, new))
    n = len(was) + 2
    up, down = (np.sum(now & ~was) + 1) / n, (np.sum(was & ~now) + 1) / n
    half = stats.norm.ppf(0.975) * math.sqrt((up + down - (up - down) ** 2) / n)
    interval = max(-1.0, float(up - down - half)), min(1.0, float(up - down + half))
    return float(was.mean()), float(now.mean()), interval


def r2_scores(old: NDArray[Any], new: NDArray[Any], truth: NDArray[Any]) -> Scores:
    """Return both R², and a t interval by the delta method."""
    was, now = (old - truth) ** 2, (new - truth) ** 2
    n, spreads = len(truth), (truth - truth.mean(axis=0)) ** 2
    variances = spreads.mean(axis=0)
    if not variances.all():  # R² has no meaning for a constant target
        return NO_SCORES
    before, after = (1 - errors.mean(axis=0) / variances for errors in (was, now))
    influence = ((was - now - (after - before) * spreads) / variances).mean(axis=1)
    variance = influence.var(ddof=1) / n
    if np.count_nonzero((old != new).any(axis=1)) < MIN_CHANGED:
        variance += 2 * (2 / n) ** 2  # another row's target is off by two variances
    half = float(stats.t.ppf(0.975, n - 1) * math.sqrt(variance))
    change = float(after.mean() - before.mean())
    return float(before.mean()), float(after.mean()), (change - half, change + half)


class Bootstrap:
    """Scores two models with a scikit-learn scorer, on any of the rows of X.

    ``truth`` has the shape (n_rows, n_outputs), and ``differs`` marks the changed rows.
    """

    def __init__(
        self,
        scoring: Any,
        models: tuple[Any, Any],
        classifies: bool,
        X: Any,
        truth: NDArray[Any],
        differs: NDArray[np.bool_],
    ) -> None:
        self.differs = differs
        self.scorer = check_scoring(scoring=scoring)
        self.y = truth[:, 0] if truth.shape[1] == 1 else truth
        self.has_classes = classifies and self.y.ndim == 1
        self.models, self.X = models, X
        # scikit-learn's scorers only pass X on. A function may read it, or alter it.
        if type(self.scorer).__module__.startswith("sklearn.metrics"):
            before, after = (_Remembered(m, X, classifies) for m in models)
            self.models, self.X = (before, after), np.arange(len(truth))

    def __call__(self, rows: NDArray[np.intp]) -> Scores:
        """Return both scores, and a normal interval from the resamples' spread."""
        before, after = self._scores(rows)
        rng, changes = np.random.default_rng(0), []
        classes = self.y[rows] if self.has_classes else np.zeros(len(rows))
        _, firsts, codes = np.unique(classes, return_index=True, return_inverse=True)
        n_changed = self.differs[rows].sum()
        few = min(n_changed, len(rows) - n_changed + len(rows) // 3) < MIN_CHANGED
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UndefinedMetricWarning)  # said once above
            for _ in range(N_RESAMPLES):
                drawn = rng.integers(len(rows), size=len(rows))
                # Many scorers fail without a row of every class.
                missed = firsts[np.bincount(codes[drawn], minlength=len(firsts)) == 0]
                drawn = rows[np.r_[drawn, missed]]
                # A made-up row has the features of one row and the target of another.
                made_up = rng.choice(rows, (2, 2, 4 * few))
                pairs = ([np.r_[drawn, part] for part in each] for each in made_up)
                old, new = map(self._score, self.models, pairs)
                changes.append(new - old)
        half = float(stats.t.ppf(0.975, len(rows) - 1) * np.std(changes, ddof=1))
        if few and half < 1e-12:  # nothing varies among these rows, so they say nothing
            half = math.inf
        return before, after, (after - before - half, after - before + half)

    def if_defined(self, rows: NDArray[np.intp]) -> Scores:
        """Return the same, or NaN where the scorer fails, as for lack of a class."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UndefinedMetricWarning)
            try:
                return NO_SCORES if np.isnan(self._scores(rows)).any() else self(rows)
            except ValueError:
                return NO_SCORES

    def _scores(self, rows: NDArray[np.intp]) -> list[float]:
        return [self._score(model, [rows, rows]) for model in self.models]

    def _score(self, model: Any, positions: list[NDArray[np.intp]]) -> float:
        """Score a model on the features at some positions and the targets at others."""
        rows, targets = positions
        return float(self.scorer(model, take_rows(self.X, rows), self.y[targets]))


class _Remembered(BaseEstimator):
    """A model that takes positions in X, and predicts X only once."""

    def __init__(self, model: Any, X: Any, classifies: bool) -> None:
        self.model, self.X, self.classifies = model, X, classifies
        for name in filter(partial(hasattr, model), RESPONSES):
            setattr(self, name, _by_position(getattr(model, name), name, X))
        if hasattr(model, "classes_"):
            self.classes_ = model.classes_
        elif classifies:
            self.classes_ = np.unique(model.predict(X))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if self.classifies:
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        else:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        return tags


def _by_position(method: Callable[[Any], Any], name: str, X: Any) -> Any:
    """Return a model's method as a function of positions in X, which it runs once."""
    everything = cache(lambda: method(X))

    def respond(rows: NDArray[np.intp]) -> Any:
        values = everything()
        if isinstance(values, list) and np.ndim(values[0]) == 2:  # one for each label
            return [each[rows] for each in values]
        return np.asarray(values)[rows]

    respond.__name__ = name  # scorers go by it
    return respond
