"""A box around a segment of new rows, to which every round is then confined.

Without it, trees cut up the protected rows too, and change unseen rows between them.
"""

import numpy as np

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.solvers.trees.grower import Grower
from skboost._llboost.solvers.trees.tree import Box

# The largest share of the new rows that a gate may give up, and of the others admit.
MAX_LOST, MAX_ADMITTED = 0.08, 0.5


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
