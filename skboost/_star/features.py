"""What the default net sees of a table, and the target encoding that the trees share.

Numbers get robust standard scores, and the piecewise-linear encoding of Gorishniy,
Rubachev and Babenko. Categories get one-hot indicators, and with many levels a
cross-fitted target encoding. ``default_training`` fits the features, and the ensemble
applies them before its nets. ``trees`` uses the target encoding alone.

``X`` is always (n_rows, n_columns) floats from ``ColumnKinds``: a category is its code,
and a missing value is NaN.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from skboost._migrations import MigratesOnLoad
from skboost._star.columns import UNSEEN
from skboost._star.folds import MergedRows
from skboost._star.rows import Array, number_distinct

# Standard scores approach this bound smoothly, so no outlier swamps the net.
CLIP = 5.0
# A value is an outlier beyond so many times the 90th percentile of the distances from
# the median.
OUTLIER = 5.0
MAX_INDICATORS = 128
MAX_BINS = 16
# Wide tables and images get fewer bins a column, or none, to keep the net small.
MAX_RAMPS = 384
# Heights, against a standard score. What is small is learned late, and only if it
# helps.
RAMP_FOR_VALUES, RAMP_FOR_CLASSES = 0.15, 0.3
INDICATOR_HEIGHT = 0.6
# Target encoding is cross-fitted in so many parts.
N_PARTS = 10
# So few means hardly overfit, and cross-fitting would blur which level a row has.
FEW_LEVELS = 16
# The lowest code. A table of mean targets has this, then UNSEEN, then the levels.
MISSING = -2


class NetFeatures(MigratesOnLoad):
    """Centred features of a table whose ``categorical`` columns are codes.

    The first ``n_plain`` features are, in this order:

    - each number's softly clipped standard score;
    - indicators for columns of two values, for missing numbers and for categories;
    - one constant;
    - the mean targets of categories that have more levels than indicators.

    The rest are ramps, each of which rises across one bin between a number's quantiles.
    ``ramp_columns`` names the standard score that each ramp is made of.
    """

    def __init__(self, categorical: Array, *, classes: bool) -> None:
        self.categorical = categorical
        self.ramp_height = RAMP_FOR_CLASSES if classes else RAMP_FOR_VALUES

    def fit_apply(self, sample: MergedRows) -> Array:
        """Learn the scales, bins and categories, and return features to train on.

        They have the shape (n_merged, n_features), and differ from those of ``apply``
        in that the mean targets are cross-fitted.
        """
        X, missing = sample.X, np.isnan(sample.X)
        distinct = np.array([len(np.unique(c[~np.isnan(c)])) for c in X.T])
        self.numeric = ~self.categorical & (distinct > 2)
        self.binary = ~self.categorical & (distinct == 2)
        self.has_missing = ~self.categorical & missing.any(axis=0)
        self.low, self.high = (f.reduce(X[:, self.binary]) for f in (np.fmin, np.fmax))
        scales = [_robust_scale(column) for column in X[:, self.numeric].T]
        self.median, self.mean, self.scale = np.reshape(scales, (-1, 3)).T.copy()
        self.levels = []
        for column in X[:, self.categorical].T:
            codes, counts = np.unique(column, return_counts=True)
            n_rare = max(len(codes) - MAX_INDICATORS + 1, 0)
            rare = np.argsort(counts, kind="stable")[:n_rare]
            self.levels.append(assign_indicators(codes, codes[rare]))
        many = np.flatnonzero(self.categorical & (distinct >= MAX_INDICATORS))
        self.target_encoding, encoded = TargetEncoding.fit(sample, many)
        self.ramp_columns, self.ramp_edges = _find_ramps(self._scores(X))
        features = self._join(X, encoded).copy()  # training reads whole rows
        self.centre = features.mean(axis=0)
        self.n_plain = len(self.centre) - len(self.ramp_columns)
        features -= self.centre
        return features

    @property
    def folds(self) -> Array:
        """The one fold that may read each feature, or -1 if all may: (n_features,)."""
        folds, own = np.full(len(self.centre), -1), self.target_encoding.folds
        folds[self.n_plain - len(own) : self.n_plain] = own
        return folds

    def apply(self, X: Array) -> Array:
        """Return the features, of the shape (n_rows, n_features)."""
        features = self._join(X, self.target_encoding.apply(X))
        features -= self.centre
        return features

    def _join(self, X: Array, encoded: Array) -> Array:
        """Return the features before centring, given the mean targets.

        They are built with one feature in each row of memory, and transposed at the
        end. In the other order, joining the blocks takes as long as computing them.
        """
        scores = self._scores(X).T
        start, end = self.ramp_edges.T[:, :, None]
        ramps = scores[self.ramp_columns]
        ramps -= start
        ramps /= end - start
        np.clip(ramps, 0, 1, out=ramps)
        ramps *= self.ramp_height
        binary = np.clip((X[:, self.binary] - self.low) / (self.high - self.low), 0, 1)
        binary = INDICATOR_HEIGHT * np.where(np.isnan(binary), 0.5, binary).T
        blocks = [np.isnan(X.T[self.has_missing])]
        categories = np.fmin(X.T[self.categorical], np.inf)  # NaN becomes inf
        for column, (codes, position) in zip(categories, self.levels, strict=True):
            place = codes[:-1].searchsorted(column)
            chosen = np.where(codes[place] == column, position[place], -1)
            blocks.append(chosen == np.arange(position.max() + 1)[:, None])
        clipped = scores / np.hypot(1, scores / CLIP)
        constant = np.zeros((1, len(X)))  # a table of constants needs an input too
        indicators = INDICATOR_HEIGHT * np.vstack(blocks)
        return np.vstack([clipped, binary, indicators, constant, encoded.T, ramps]).T

    def _scores(self, X: Array) -> Array:
        """Return (n_rows, n_numeric) standard scores; the median fills NaN."""
        numbers = X[:, self.numeric]
        numbers = np.where(np.isnan(numbers), self.median, numbers)
        with np.errstate(over="ignore"):
            return np.clip((numbers - self.mean) / self.scale, -1e100, 1e100)


def _robust_scale(column: Array) -> tuple[float, float, float]:
    """Return the median, then the mean and spread with outliers clipped."""
    median = np.median(column[~np.isnan(column)])
    offsets = np.nan_to_num(column - median)
    reach = OUTLIER * np.quantile(np.abs(offsets[offsets != 0]), 0.9, method="lower")
    offsets = np.clip(offsets, -reach, reach) / reach
    return median, median + reach * offsets.mean(), reach * offsets.std()


def assign_indicators(codes: Array, rare: Array) -> tuple[Array, Array]:
    """Return the codes, inf if missing, and their indicators. The rare share one."""
    codes, rare = (np.where(np.isnan(c), np.inf, c) for c in (codes, rare))
    common = ~np.isin(codes, rare)
    return codes, np.where(common, np.cumsum(common) - 1, common.sum())


def _find_ramps(scores: Array) -> tuple[Array, Array]:
    """Return each quantile bin's column, (n_bins,), and its edges, (n_bins, 2)."""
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


@dataclass(frozen=True)
class TargetEncoding(MigratesOnLoad):
    """Each level's shrunken mean of the standardised targets, in each fold.

    Each of the ``columns`` has a table of the shape (n_codes, n_folds, n_targets), from
    the fold's own training rows. scikit-learn's ``TargetEncoder`` takes no weights,
    and merged copies of a row need them.
    """

    columns: Array
    tables: list[Array]

    @classmethod
    def fit(cls, sample: MergedRows, columns: Array) -> tuple[Self, Array]:
        """Return the means, and the sample's encoding, which is cross-fitted.

        A model that trained on ``apply``'s would trust a rare level's mean too much.
        """
        tables, encoded = [], [np.empty((len(sample.X), 0))]
        targets, parts = _standardise(sample.y), None
        for column in columns:
            level = _positions(sample.X[:, column])
            many = len(np.unique(level)) > FEW_LEVELS
            parts = parts or (_CrossFitting.split(sample) if many else None)
            folds = [
                _fit_fold(level, targets, weight, parts if many else None)
                for weight in sample.weight
            ]
            tables.append(np.stack([table for table, _ in folds], axis=1))
            encoded += [values for _, values in folds]
        return cls(columns, tables), np.hstack(encoded)

    @property
    def folds(self) -> Array:
        """The fold that each column of the encoding belongs to: (n_encoded,)."""
        each = [np.indices(table.shape[1:])[0].ravel() for table in self.tables]
        return np.concatenate([np.arange(0), *each])

    def apply(self, X: Array) -> Array:
        """Return all folds' encodings, (n_rows, n_encoded). An unseen level gets 0."""
        encoded = [np.empty((len(X), 0))]
        for column, table in zip(self.columns, self.tables, strict=True):
            level = _positions(X[:, column])
            level[level >= len(table)] = UNSEEN - MISSING
            encoded.append(table[level].reshape(len(X), -1))
        return np.hstack(encoded)


def readable(folds: Array, n_folds: int) -> Array:
    """Return which columns each fold may read, in the shape (n_folds, n_columns).

    Those are its own, and those that ``folds`` marks with -1. Another fold's means
    hold the targets of the rows that this one holds out.
    """
    return (folds < 0) | (folds == np.arange(n_folds)[:, None])


@dataclass(frozen=True)
class _CrossFitting:
    """The inner folds of the target encoding: each row's ``part`` and ``group``.

    A group lies in one part. A row's mean comes from the other parts, and from the
    share ``kept`` of its own group, which has the shape (n_rows, 1).
    """

    part: Array
    group: Array
    kept: Array

    @classmethod
    def split(cls, sample: MergedRows) -> Self:
        """Split the user's groups, or else the rows of equal X, into parts."""
        if sample.groups is not None:
            group, kept = sample.groups, np.zeros(len(sample.X))
        else:
            # In different parts, the rows of one X would each be encoded by the targets
            # that they do not have, which gives theirs away. But they may be all that
            # their level has, so only one row's share of them is left out.
            group = number_distinct(sample.X)
            kept = 1 - 1 / np.bincount(group)[group]
        part = np.random.default_rng(0).permutation(group.max() + 1) % N_PARTS
        return cls(part[group], group, kept[:, None])


def _fit_fold(
    level: Array, targets: Array, weight: Array, parts: _CrossFitting | None
) -> tuple[Array, Array]:
    """Return one fold's (n_codes, n_targets) table, and its encoding of these rows.

    ``level`` and ``weight`` have the shape (n_rows,). ``targets`` and the encoding have
    the shape (n_rows, n_targets).
    """
    n_rows = np.count_nonzero(weight)
    weight = weight * (n_rows / weight.sum())
    targets = targets - weight @ targets / n_rows
    terms = weight[:, None] * np.c_[np.ones(len(level)), targets]
    totals = _sum_by(level, terms)
    # Empirical Bayes: shrink by the variance within levels over that between them.
    seen = totals[totals[:, 0] > 0]
    explained = np.sum(seen[:, 1:] ** 2 / seen[:, :1], axis=0)
    total = weight @ targets**2
    within = (total - explained + total / n_rows) / (n_rows - len(seen) + 1)
    between = np.maximum(explained - len(seen) * within, 0) / n_rows
    prior = (within + 1e-9) / (between + 1e-3 * within + 1e-9)

    def means(sums: Array) -> Array:
        return sums[:, 1:] / (sums[:, :1] + prior)

    if parts is None:
        return means(totals), means(totals)[level]
    cell = level * N_PARTS + parts.part
    others = totals[level] - _sum_by(cell, terms)[cell]
    own_group = parts.kept * _sum_by(parts.group, terms)[parts.group]
    return means(totals), means(others + own_group)


def _sum_by(index: Array, terms: Array) -> Array:
    """Add up the rows of ``terms`` that have the same ``index``."""
    return np.column_stack([np.bincount(index, term, -MISSING) for term in terms.T])


def _positions(codes: Array) -> Array:
    """Return each code's row in a table of mean targets."""
    return np.fmax(codes, MISSING).astype(int) - MISSING


def _standardise(y: Array) -> Array:
    """Return values, or an indicator a class (one for two classes), standardised."""
    if y.ndim == 1:
        classes = np.unique(y)
        y = 1.0 * (y[:, None] == (classes if len(classes) > 2 else classes[:1]))
    spread = y.std(axis=0)
    return (y - y.mean(axis=0)) / np.where(spread > 0, spread, 1)
