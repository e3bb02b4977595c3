"""What the default net sees of a table."""

from itertools import pairwise
from typing import Any

import numpy as np

from skboost._star.distinct import Distinct
from skboost._star.hull import Array
from skboost._star.level_means import LevelMeans

# Standard scores approach this bound smoothly, so no outlier swamps the net.
CLIP = 5.0
# A cell is wild beyond so many times the distance from the median that 90% stay within.
WILD = 5.0
MAX_FLAGS = 128
MAX_BINS = 16
# Wide tables and images get fewer bins a column, or none, to keep the net small.
MAX_RAMPS = 384
# Against a standard score. What is small is learned late, and only if it helps.
RAMP_FOR_VALUES, RAMP_FOR_CLASSES = 0.15, 0.3
FLAG_HEIGHT = 0.6


class Features:
    """Centred features of a table of floats, whose ``categorical`` columns are codes.

    The first ``n_plain`` are each number's softly clipped standard score, flags for
    categories, columns of two values and missing numbers, and the mean targets of
    categories with more levels than flags. The rest are ramps, which rise across one
    bin between a number's quantiles: the piecewise-linear encoding of Gorishniy,
    Rubachev and Babenko. ``ramp_columns`` names the plain feature of each.
    """

    def __init__(self, categorical: Array, *, classes: bool) -> None:
        self.categorical = categorical
        self.ramp_height = RAMP_FOR_CLASSES if classes else RAMP_FOR_VALUES

    def fit_apply(self, sample: Distinct) -> Array:
        """Learn the scales, bins and categories, and return features to train on."""
        X, missing = sample.X, np.isnan(sample.X)
        distinct = np.array([len(np.unique(c[~np.isnan(c)])) for c in X.T])
        self.numeric = ~self.categorical & (distinct > 2)
        self.binary = ~self.categorical & (distinct == 2)
        self.has_gaps = ~self.categorical & missing.any(axis=0)
        self.low, self.high = (f.reduce(X[:, self.binary]) for f in (np.fmin, np.fmax))
        scales = [_robust_scale(column) for column in X[:, self.numeric].T]
        self.median, self.mean, self.scale = np.reshape(scales, (-1, 3)).T.copy()
        self.levels = []
        for column in X[:, self.categorical].T:
            codes, counts = np.unique(column, return_counts=True)
            n_rare = len(codes) - MAX_FLAGS + 1 if len(codes) >= MAX_FLAGS else 0
            rare = np.argsort(counts, kind="stable")[:n_rare]
            self.levels.append(_assign_flags(codes, codes[rare]))
        many = np.flatnonzero(self.categorical & (distinct >= MAX_FLAGS))
        self.level_means, encoded = LevelMeans.fit(sample, many)
        self.ramp_columns, self.ramp_edges = _find_bins(self._scores(X))
        features = self._join(X, encoded)
        self.centre = features.mean(axis=0)
        self.n_plain = len(self.centre) - len(self.ramp_columns)
        features -= self.centre
        return features

    @property
    def folds(self) -> Array:
        """The one fold that may read each feature, or -1 if all may."""
        folds, own = np.full(len(self.centre), -1), self.level_means.folds
        folds[self.n_plain - len(own) : self.n_plain] = own
        return folds

    def apply(self, X: Array) -> Array:
        """Return the features of these rows."""
        features = self._join(X, self.level_means.apply(X))
        features -= self.centre
        return features

    def _join(self, X: Array, encoded: Array) -> Array:
        scores = self._scores(X)
        start, end = self.ramp_edges.T
        ramps = scores[:, self.ramp_columns]
        ramps -= start
        ramps /= end - start
        np.clip(ramps, 0, 1, out=ramps)
        ramps *= self.ramp_height
        binary = np.clip((X[:, self.binary] - self.low) / (self.high - self.low), 0, 1)
        flags = [np.nan_to_num(binary, nan=0.5), np.isnan(X[:, self.has_gaps])]
        for column, (codes, flag) in zip(
            X.T[self.categorical], self.levels, strict=True
        ):
            column = np.where(np.isnan(column), np.inf, column)
            place = np.searchsorted(codes, column).clip(max=len(codes) - 1)
            chosen = np.where(codes[place] == column, flag[place], -1)
            flags.append(chosen[:, None] == np.arange(flag.max() + 1))
        return np.hstack(
            [
                scores / np.hypot(1, scores / CLIP),
                FLAG_HEIGHT * np.hstack(flags),
                np.zeros((len(X), 1)),  # a table of constants needs an input too
                encoded,
                ramps,
            ]
        )

    def _scores(self, X: Array) -> Array:
        numbers = X[:, self.numeric]
        numbers = np.where(np.isnan(numbers), self.median, numbers)
        with np.errstate(over="ignore"):
            return np.clip((numbers - self.mean) / self.scale, -1e100, 1e100)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "scaler" not in state:
            return
        # A release kept scikit-learn's transformers.
        scaler, one_hot = vars(self).pop("scaler"), vars(self).pop("one_hot")
        self.median = self.mean = self.scale = np.empty(0)
        if scaler is not None:
            self.median = scaler[0].statistics_
            self.mean, self.scale = scaler[1].mean_, scaler[1].scale_
        self.levels, self.level_means = [], LevelMeans(np.arange(0), [])
        if one_hot is not None:
            pairs = zip(
                one_hot.categories_, one_hot.infrequent_categories_, strict=True
            )
            self.levels = [
                _assign_flags(c, c[:0] if r is None else r) for c, r in pairs
            ]


def _robust_scale(column: Array) -> tuple[float, float, float]:
    """Return the median, then the mean and spread with wild cells pulled in."""
    median = np.median(column[~np.isnan(column)])
    offsets = np.nan_to_num(column - median)
    reach = WILD * np.quantile(np.abs(offsets[offsets != 0]), 0.9, method="lower")
    offsets = np.clip(offsets, -reach, reach) / reach
    return median, median + reach * offsets.mean(), reach * offsets.std()


def _assign_flags(codes: Array, rare: Array) -> tuple[Array, Array]:
    """Return the codes, with inf for a gap, and their flags. The rare share one."""
    codes, rare = (np.where(np.isnan(c), np.inf, c) for c in (codes, rare))
    common = ~np.isin(codes, rare)
    return codes, np.where(common, np.cumsum(common) - 1, common.sum())


def _find_bins(scores: Array) -> tuple[Array, Array]:
    """Return the column of each bin, and its two edges."""
    n_bins = min(MAX_BINS, MAX_RAMPS // max(scores.shape[1], 1))
    columns: list[int] = []
    edges: list[tuple[float, float]] = []
    for index, column in enumerate(scores.T if n_bins > 1 else ()):
        levels = np.linspace(0, 1, n_bins + 1)
        # Edges that are values of the column leave no sliver between two ties.
        cuts = np.unique(np.quantile(column, levels, method="nearest"))
        columns += [index] * (len(cuts) - 1)
        edges += pairwise(cuts)
    return np.array(columns, dtype=int), np.reshape(edges, (-1, 2))
