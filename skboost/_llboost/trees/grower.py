"""Growing one small regression tree, and the box that confines all of them.

A tree chooses among a few random cuts of each column, as extremely randomised trees do
(Geurts and others, 2006). The sums on one side of all those cuts, for several leaves at
once, are then one matrix product.

Where the new rows are a segment, every round is confined to a box around it, the
*gate*. Without it, trees cut up the protected rows too, and change unseen rows between
them.
"""

from dataclasses import replace

import numpy as np

from skboost._llboost.models.tree import Box, Cut, Tree, float32_boundary
from skboost._utils.backend import HostArray

# The commonest categories of a column that a cut may single out.
MAX_CATEGORIES = 32
# A cut that parts missing values from the rest lists the categories of so many rows.
MIN_ROWS = 5
# A tree tries about so many thresholds in all, within these bounds for each column.
N_THRESHOLDS, PER_COLUMN = 128, (3, 32)
# It also tries so many of the last tree's cuts, and thresholds near them. That homes in
# on a sharp step.
N_USEFUL = 8
# What stands for infinity where a threshold is put between two values.
LARGEST = 1e30

# The largest share of the new rows that a gate may give up, and of the others admit.
MAX_LOST, MAX_ADMITTED = 0.08, 0.5
# The share of the distance between a protected row and a new one that the former keeps.
HUG = 0.1


class TreeGrower:
    """Lists the cuts that are worth trying between and within some rows.

    It grows on *features*: each numeric column, once for each way that its missing
    values can go, and a flag for each set of categories.

    A finite ``max_depth`` is for CatBoost, whose file doubles with each level. Sending
    missing values right costs it a level too, so that needs some rows that have them.
    """

    def __init__(
        self,
        new: HostArray,
        protected: HostArray,
        categorical: HostArray,
        max_depth: float,
    ) -> None:
        self._max_depth = max_depth
        both = np.vstack([new, protected])
        self._missing = np.isnan(both).any(axis=0)
        numeric = np.flatnonzero(~categorical).tolist()
        self._numeric = [Cut(j) for j in numeric]
        self._numeric += [Cut(j, 0.0, True) for j in numeric if self._missing[j]]
        self._flags = [
            Cut(j, categories=codes)
            for j in np.flatnonzero(categorical).tolist()
            for codes in _category_sets(new[:, j], protected[:, j])
        ]
        self._useful = np.zeros(0, dtype=int)
        self._list_thresholds(self.features(both), len(new))

    def features(self, table: HostArray) -> HostArray:
        """Return (n_features, n_rows) values, of which only NaN always goes right."""
        numbers = table.T[[cut.column for cut in self._numeric]]
        left = [i for i, cut in enumerate(self._numeric) if not cut.missing_right]
        numbers[left] = np.fmax(numbers[left], -np.inf)
        flags = [cut.goes_right(table[:, cut.column]) for cut in self._flags]
        return np.vstack([numbers, *flags], dtype=np.float32)

    def grow(
        self,
        features: HostArray,
        targets: HostArray,
        weights: HostArray,
        rng: np.random.RandomState,
        *,
        max_leaves: int,
        least_weight: float,
        least_gain: float = 0.0,
    ) -> Tree:
        """Return the shape of a least-squares tree. Its values and counts are 0.

        Each step splits the better half of the leaves, which is nearly best-first.
        """
        size = np.abs(targets).max()
        if not (size and len(self._thresholds)):
            return Tree.leaf(0)
        drawn = (self._starts + rng.random(len(self._starts)) * self._spans).astype(int)
        offsets = rng.standard_normal((2, len(self._useful))) * [[1.5], [6.0]]
        near = np.clip(self._useful + offsets.round(), 0, len(self._thresholds) - 1)
        drawn = np.concatenate([self._useful, *near.astype(int), drawn])
        # The last of these cuts sends all rows left, and so gives a leaf's totals.
        goes_left = np.ones((len(drawn) + 1, len(targets)), dtype=bool)
        goes_left[:-1] = features[self._sources[drawn]] <= self._thresholds[drawn, None]
        sides = goes_left.astype(np.float32).T
        terms = np.array([weights, weights * targets / size], dtype=np.float32)
        least_gain = max(least_gain / size**2, 1e-6 * terms[1] @ (targets / size))

        # For each node: its rows, its sums left of every cut, and its best cut.
        n_nodes = 2 * max_leaves - 1
        rows = np.ones((n_nodes, len(targets)), dtype=bool)
        sums = np.empty((n_nodes, 2, len(goes_left)), dtype=np.float32)
        gains, best = np.zeros(n_nodes), np.zeros(n_nodes, dtype=int)
        children, depths = np.zeros((n_nodes, 2), dtype=int), np.ones(n_nodes)
        sums[0], start, stop = terms @ sides, 0, 1
        while stop < n_nodes:
            best[start:stop], gains[start:stop] = _best_cuts(
                sums[start:stop], least_weight
            )
            gains[depths > self._max_depth] = 0
            most = min((stop + 3) // 4, (n_nodes - stop) // 2)
            split = np.argsort(-gains, kind="stable")[:most]
            if not len(split := split[gains[split] > least_gain]):
                break
            start, middle, stop = stop, stop + len(split), stop + 2 * len(split)
            rows[start:middle] = left = rows[split] & goes_left[best[split]]
            depths[start:middle] = depths[middle:stop] = depths[split] + 1
            rows[middle:stop] = rows[split] ^ left
            product = (left[:, None] * terms).reshape(-1, len(targets)) @ sides
            sums[start:middle] = product.reshape(len(split), 2, -1)
            sums[middle:stop] = sums[split] - sums[start:middle]
            children[split], gains[split] = np.arange(start, stop).reshape(2, -1).T, 0

        self._useful = drawn[best[children[:, 0] > 0][:N_USEFUL]]
        masses, links = sums[:stop, 0, -1].tolist(), children[:stop].tolist()
        cuts = [
            self._cut(drawn[cut], masses[right] > masses[left]) if left else None
            for cut, (left, right) in zip(best[:stop], links, strict=True)
        ]
        return Tree.linked(0, cuts, links, np.zeros(stop), np.zeros(stop, dtype=int))

    def _list_thresholds(self, features: HostArray, n_new: int) -> None:
        """List every threshold, and the spans of that list that a tree draws from."""
        order = np.argsort(features, axis=1)
        values = np.take_along_axis(features, order, axis=1)
        low, high = values[:, :-1], values[:, 1:]
        differs = ~((low == high) | np.isnan(low))
        self._sources = np.nonzero(differs)[0]
        low, high = low[differs], high[differs]
        middle = np.clip([low, high], -LARGEST, LARGEST).mean(axis=0)
        # Between neighbouring floats the middle may round up. Below a NaN it is NaN.
        middle = np.where(middle < high, middle, low)
        self._thresholds = np.where(np.isnan(high), np.float32(np.inf), middle)

        counts = differs.sum(axis=1)
        firsts, n_fine = np.cumsum(counts) - counts, np.sum(counts > PER_COLUMN[0])
        n_drawn = np.minimum(
            counts, np.clip(N_THRESHOLDS // max(n_fine, 1), *PER_COLUMN)
        )
        own = np.repeat(np.arange(len(counts)), n_drawn)
        spans = counts[own] / n_drawn[own]
        starts = firsts[own] + (np.arange(len(own)) - np.searchsorted(own, own)) * spans

        # The edges of a segment have to be hit exactly, so every tree tries the cuts
        # with the largest and the least surplus of new rows below them.
        fine = counts > n_drawn
        shares = np.where(order[fine] < n_new, order.shape[1] - n_new, -n_new)
        surplus = np.cumsum(shares, axis=1)[:, :-1] * differs[fine]
        ranks = np.maximum(np.cumsum(differs[fine], axis=1) - 1, 0)
        edges = np.c_[surplus.argmax(axis=1), surplus.argmin(axis=1)]
        edges = firsts[fine, None] + np.take_along_axis(ranks, edges, axis=1)
        self._starts = np.r_[edges.ravel(), starts]
        self._spans = np.r_[np.zeros(edges.size), spans]

    def _cut(self, index: int, right_is_heavier: bool) -> Cut:
        """Return a listed cut. Missing values that no row had follow the most rows."""
        if (feature := self._sources[index]) >= len(self._numeric):
            return self._flags[feature - len(self._numeric)]
        cut = self._numeric[feature]
        way = right_is_heavier and self._max_depth == np.inf
        way = cut.missing_right if self._missing[cut.column] else way
        return Cut(cut.column, float32_boundary(float(self._thresholds[index])), way)


def _best_cuts(sums: HostArray, least_weight: float) -> tuple[HostArray, HostArray]:
    """Return each leaf's best cut, and what that takes off its sum of squares.

    ``sums`` is (n_leaves, 2, n_cuts + 1): the weights and the weighted targets left of
    each cut, and last those of the whole leaf.
    """
    weight, total = sums[:, 0, :-1], sums[:, 1, :-1]
    whole = sums[:, 0, -1:] + 1e-30
    rest, excess = whole - weight, total - weight * (sums[:, 1, -1:] / whole)
    allowed = np.minimum(weight, rest) >= least_weight
    gains = excess**2 * whole / np.where(allowed, weight * rest, np.inf)
    return gains.argmax(axis=1), gains.max(axis=1)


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
    max_depth: float,
    rng: np.random.RandomState,
) -> Box:
    """Return a box with nearly all new rows and few protected ones, or all of space."""
    grower, table = (
        TreeGrower(new, protected, categorical, max_depth),
        np.vstack([new, protected]),
    )
    is_new = np.arange(len(table)) < len(new)
    weights = np.where(is_new, 1 / len(new), 1 / len(protected))
    tree = grower.grow(
        grower.features(table),
        is_new.astype(float),
        weights,
        rng,
        max_leaves=6,
        least_weight=4.5 * weights.min(),
        least_gain=0.02,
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
