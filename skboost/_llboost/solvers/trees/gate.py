"""A box around a segment of new rows, to which every round is then confined.

Without it, trees cut up the protected rows too, and change unseen rows between them.
"""

from dataclasses import replace

import numpy as np

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.solvers.trees.grower import Grower
from skboost._llboost.solvers.trees.tree import Box, Tree, float32_boundary

# The largest share of the new rows that a gate may give up, and of the others admit.
MAX_LOST, MAX_ADMITTED = 0.08, 0.5
# The share of the gap between a protected row and a new one that the former keeps.
HUG = 0.1


def find_gate(
    new: HostArray,
    protected: HostArray,
    categorical: HostArray,
    rng: np.random.RandomState,
) -> Box:
    """Return a box with nearly all new rows and few protected ones, or all of space."""
    grower, table = Grower.of(new, protected, categorical), np.vstack([new, protected])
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
