"""What the default net sees of a table."""

from itertools import pairwise
from typing import Self

import numpy as np
from sklearn import config_context
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from skboost._star.hull import Array

# Standard scores approach this bound smoothly, so no outlier swamps the net.
CLIP = 5.0
MAX_CATEGORIES = 128
MAX_BINS = 16
# Wide tables and images get fewer bins a column, or none, to keep the net small.
MAX_RAMPS = 384
# Against a standard score. What is small is learned late, and only if it helps.
RAMP_FOR_VALUES, RAMP_FOR_CLASSES = 0.15, 0.3
FLAG_HEIGHT = 0.6

plain_arrays = config_context(array_api_dispatch=False, transform_output="default")


class Features:
    """Centred features of a table of floats, whose ``categorical`` columns are codes.

    The first ``n_plain`` are each number's softly clipped standard score, and flags for
    categories, columns of two values and missing numbers. The rest are ramps, which
    rise across one bin between a number's quantiles: the piecewise-linear encoding of
    Gorishniy, Rubachev and Babenko. ``owners`` names the plain feature of each.
    """

    def __init__(self, categorical: Array, *, classes: bool) -> None:
        self.categorical = categorical
        self.ramp_height = RAMP_FOR_CLASSES if classes else RAMP_FOR_VALUES

    @plain_arrays
    def fit(self, X: Array) -> Self:
        """Learn the scales, bins and categories of these rows."""
        missing = np.isnan(X)
        distinct = np.array([len(np.unique(c[~np.isnan(c)])) for c in X.T])
        self.numeric = ~self.categorical & (distinct > 2)
        self.binary = ~self.categorical & (distinct == 2)
        self.has_gaps = ~self.categorical & missing.any(axis=0)
        self.low, self.high = (f.reduce(X[:, self.binary]) for f in (np.fmin, np.fmax))
        self.one_hot = self.scaler = None
        if self.categorical.any():
            self.one_hot = OneHotEncoder(
                handle_unknown="ignore",
                max_categories=MAX_CATEGORIES,
                sparse_output=False,
            ).fit(X[:, self.categorical])
        if self.numeric.any():
            steps = SimpleImputer(strategy="median"), StandardScaler()
            self.scaler = make_pipeline(*steps).fit(X[:, self.numeric])
        self.ramp_columns, self.ramp_edges = _find_bins(self._scores(X))
        self.centre = np.zeros(1)
        self.centre = self.apply(X).mean(axis=0)
        self.n_plain = len(self.centre) - len(self.ramp_columns)
        self.owners = np.r_[np.arange(self.n_plain), self.ramp_columns]
        return self

    @plain_arrays
    def apply(self, X: Array) -> Array:
        """Return the features of these rows."""
        scores = self._scores(X)
        start, end = self.ramp_edges.T
        ramps = np.clip((scores[:, self.ramp_columns] - start) / (end - start), 0, 1)
        binary = np.clip((X[:, self.binary] - self.low) / (self.high - self.low), 0, 1)
        flags = [np.nan_to_num(binary, nan=0.5), np.isnan(X[:, self.has_gaps])]
        if self.one_hot is not None:
            flags.append(self.one_hot.transform(X[:, self.categorical]))
        features = np.hstack(
            [
                scores / np.hypot(1, scores / CLIP),
                FLAG_HEIGHT * np.hstack(flags),
                np.zeros((len(X), 1)),  # a table of constants needs an input too
                self.ramp_height * ramps,
            ]
        )
        features -= self.centre
        return features

    def _scores(self, X: Array) -> Array:
        numbers = X[:, self.numeric]
        return numbers if self.scaler is None else self.scaler.transform(numbers)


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
