"""One small regression tree on a table, by way of scikit-learn's."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn import config_context
from sklearn.tree import DecisionTreeRegressor

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.solvers.trees.tree import Cut, Tree, float32_boundary

# The commonest categories of a column that a cut may single out.
MAX_CATEGORIES = 32
# A cut that parts missing values from the rest lists the categories of so many rows.
MIN_ROWS = 5
# What stands for infinity, which scikit-learn refuses. Sums of it must stay finite.
LARGEST = 1e30


@dataclass(frozen=True)
class Grower:
    """Grows on the ``numeric`` columns, and a flag for each of the ``category_cuts``.

    scikit-learn takes values within 1e-7 for equal, so ``scales`` enlarge small ones.
    They are powers of two, and lose no digit.
    """

    numeric: HostArray
    scales: HostArray
    category_cuts: list[Cut]

    @classmethod
    def of(cls, new: HostArray, protected: HostArray, categorical: HostArray) -> Self:
        """List the cuts that are worth trying between and within these rows."""
        both = np.vstack([new, protected])
        low, high, gaps = np.fmin.reduce(both), np.fmax.reduce(both), np.isnan(both)
        varies = (low < high) | (gaps.any(axis=0) & ~gaps.all(axis=0))
        numeric = np.flatnonzero(varies & ~categorical)
        exponents = np.frexp(np.maximum(-low, high)[numeric])[1]
        cuts = [
            Cut(int(column), categories=codes)
            for column in np.flatnonzero(varies & categorical)
            for codes in _category_sets(new[:, column], protected[:, column])
        ]
        return cls(numeric, 2.0 ** np.clip(-exponents, 0, 100), cuts)

    def features(self, table: HostArray) -> HostArray:
        """Return the rows as ``grow`` takes them."""
        numbers = np.clip(table[:, self.numeric] * self.scales, -LARGEST, LARGEST)
        flags = (cut.goes_right(table[:, cut.column]) for cut in self.category_cuts)
        return np.column_stack([numbers, *flags]).astype(np.float32)

    def grow(
        self,
        features: HostArray,
        targets: HostArray,
        weights: HostArray,
        **options: Any,
    ) -> Tree:
        """Return the shape of a least-squares tree. Its values and counts are 0."""
        size = np.abs(targets).max()
        if not (size and features.size):
            return Tree.leaf(0)
        model = DecisionTreeRegressor(**options)
        with config_context(skip_parameter_validation=True):
            # Only its check of the input finds the gaps.
            model.fit(features, targets / size, weights, np.isnan(features).any())
        nodes = model.tree_
        splits = nodes.feature, nodes.threshold, nodes.missing_go_to_left
        cuts = [
            None if feature < 0 else self._cut(feature, threshold, not gap_left)
            for feature, threshold, gap_left in zip(*splits, strict=True)
        ]
        children = np.c_[nodes.children_left, nodes.children_right].tolist()
        zeros = np.zeros(len(cuts))
        return Tree.linked(0, cuts, children, zeros, zeros.astype(int))

    def _cut(self, feature: int, threshold: float, gap_right: bool) -> Cut:
        if feature >= len(self.numeric):
            return self.category_cuts[feature - len(self.numeric)]
        threshold = float32_boundary(threshold / self.scales[feature])
        return Cut(int(self.numeric[feature]), threshold, gap_right)


def _category_sets(new: HostArray, protected: HostArray) -> list[tuple[int, ...]]:
    """Return single categories, and the set of those that are typical of new rows."""
    codes = [column[~np.isnan(column)].astype(int) for column in (new, protected)]
    size = max(each.max(initial=0) for each in codes) + 1
    in_new, in_old = (np.bincount(each, minlength=size) for each in codes)
    common = np.argsort(-in_new, kind="stable")[
        : min(MAX_CATEGORIES, np.sum(in_new > 0))
    ]
    # A value that few rows have, such as an address, teaches nothing and is private.
    typical = (in_new * len(protected) > 2 * in_old * len(new)) & (in_new > 1)
    present = (in_new + in_old >= MIN_ROWS) & np.isnan(new).any()
    sets: list[tuple[int, ...]] = [(code,) for code in common.tolist()]
    sets += [tuple(np.flatnonzero(each).tolist()) for each in (typical, present)]
    return [each for each in dict.fromkeys(sets) if each]
