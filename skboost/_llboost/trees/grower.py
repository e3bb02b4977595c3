"""Growing one small regression tree, and the box that confines all of them.

Where the new rows are a segment, every round is confined to a box around it, the
*gate*. Without it, trees cut up the protected rows too, and change unseen rows between
them.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn import config_context
from sklearn.tree import DecisionTreeRegressor

from skboost._llboost.models.tree import Box, Cut, Tree, float32_boundary
from skboost._utils.backend import HostArray

# The commonest categories of a column that a cut may single out.
MAX_CATEGORIES = 32
# A cut that parts missing values from the rest lists the categories of so many rows.
MIN_ROWS = 5
# What stands for infinity, which scikit-learn refuses. Sums of it must stay finite.
LARGEST = 1e30

# The largest share of the new rows that a gate may give up, and of the others admit.
MAX_LOST, MAX_ADMITTED = 0.08, 0.5
# The share of the distance between a protected row and a new one that the former keeps.
HUG = 0.1


@dataclass(frozen=True)
class TreeGrower:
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
        low, high, missing = np.fmin.reduce(both), np.fmax.reduce(both), np.isnan(both)
        varies = (low < high) | (missing.any(axis=0) & ~missing.all(axis=0))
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
            # Only its check of the input finds the missing values.
            model.fit(features, targets / size, weights, np.isnan(features).any())
        nodes = model.tree_
        splits = nodes.feature, nodes.threshold, nodes.missing_go_to_left
        cuts = [
            None if feature < 0 else self._cut(feature, threshold, not missing_left)
            for feature, threshold, missing_left in zip(*splits, strict=True)
        ]
        children = np.c_[nodes.children_left, nodes.children_right].tolist()
        zeros = np.zeros(len(cuts))
        return Tree.linked(0, cuts, children, zeros, zeros.astype(int))

    def _cut(self, feature: int, threshold: float, missing_right: bool) -> Cut:
        if feature >= len(self.numeric):
            return self.category_cuts[feature - len(self.numeric)]
        threshold = float32_boundary(threshold / self.scales[feature])
        return Cut(int(self.numeric[feature]), threshold, missing_right)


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


def find_gate(
    new: HostArray,
    protected: HostArray,
    categorical: HostArray,
    rng: np.random.RandomState,
) -> Box:
    """Return a box with nearly all new rows and few protected ones, or all of space."""
    grower, table = (
        TreeGrower.of(new, protected, categorical),
        np.vstack([new, protected]),
    )
    is_new = np.arange(len(table)) < len(new)
    weights = np.where(is_new, 1 / len(new), 1 / len(protected))
    tree = grower.grow(
        grower.features(table),
        is_new.astype(float),
        weights,
        max_leaf_nodes=6,
        min_samples_leaf=5,
        min_impurity_decrease=0.01,
        random_state=rng,
    )
    leaves, size = tree.apply(table), len(tree.cuts)
    of_new, of_old = (
        tree.totals(np.bincount(leaves, weights * side, size))
        for side in (is_new, ~is_new)
    )
    # A few new rows that have a leaf largely to themselves are a second segment.
    apart = tree.totals(
        (of_new > of_old / 4) * np.array([not c for c in tree.cuts], int)
    )
    node, box, children = 0, [], tree.children()
    while cut := tree.cuts[node]:
        lesser, greater = sorted(children[node], key=of_new.__getitem__)
        if apart[lesser] or of_new[greater] < 1 - MAX_LOST:
            break
        box.append((cut, greater > lesser))
        node = greater
    return tuple(box) if of_old[node] <= MAX_ADMITTED else ()


def hug_protected(tree: Tree, new: HostArray, protected: HostArray) -> Tree:
    """Move the thresholds that have a protected row on just one side towards that row.

    In a gate where those are few, an unseen row between the two is likely a new one.
    """
    table = np.vstack([new, protected])
    cuts, rows = list(tree.cuts), {0: np.arange(len(table))}
    for node, pair in tree.children().items():
        cut, here = cuts[node], rows[node]
        assert cut is not None
        values = table[here, cut.column]
        right = cut.goes_right(values)
        rows.update(zip(pair, (here[~right], here[right]), strict=True))
        if cut.categories or not len(old := values[here >= len(new)]):
            continue
        low = float(np.fmax.reduce(values[~right], initial=-np.inf))
        high = float(np.fmin.reduce(values[right], initial=np.inf))
        if (low in old) != (high in old) and high - low < np.inf:
            moved = low + (high - low) * (HUG if low in old else 1 - HUG)
            cuts[node] = replace(cut, threshold=float32_boundary(moved))
    return replace(tree, cuts=tuple(cuts))
