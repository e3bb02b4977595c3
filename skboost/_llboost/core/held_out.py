"""Cross-validation on the new rows: their folds, and rows that are nearly copies.

A row that was exported twice, jittered or augmented must be held out with its twins.
Otherwise it is judged by them, and every step looks safe. Such groups are the connected
components of a nearest-neighbour graph, which is found with random projection trees.
The convex and the tree solver both call this.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from skboost._utils.backend import HostArray
from skboost._utils.containers import every_nth
from skboost._utils.design_matrix import ScaledRows

# With fewer groups of new rows a standard error means nothing.
MIN_GROUPS = 5

N_FOLDS = 3

# A row's copies are this many times nearer to it than any other row.
JUMP = 2.5
# Less will do for neighbours that share a real-valued target.
SAME_TARGET_JUMP = 1.15
MAX_COPIES = 64
# Distances are taken in this many random directions, among this many rows at a time.
N_DIRECTIONS, LEAF_ROWS = 64, 1024
# So many rows of each kind show whether closeness is usual.
N_COMPARED = 100


@dataclass(frozen=True)
class Evidence:
    """The held-out loss of the head, the best step's gain, and its standard error."""

    loss: float
    gain: float
    error: float
    n_groups: int


def assign_folds(groups: HostArray, targets: HostArray, n_parts: int) -> HostArray:
    """Return each row's fold. Groups go to the folds in turn, sorted by target."""
    first = np.unique(groups, return_index=True)[1]
    targets = targets[:, first]
    if targets.dtype == bool:  # eight labels to a key, with the last one still foremost
        targets = np.packbits(targets, axis=0, bitorder="little")
    return np.argsort(np.lexsort(targets))[groups] % n_parts


def find_near_copies(
    rows: ScaledRows,
    targets: HostArray,
    *,
    classes: bool,
    others: ScaledRows | None = None,
) -> HostArray:
    """Label the rows, so that near copies share a label.

    ``targets`` numbers each row's distinct target, or its class. ``others`` are rows
    that were gathered apart from these.
    """
    n_rows, width = rows.shape
    rng = np.random.default_rng(0)
    used = np.flatnonzero(rows.lengths)
    directions = np.zeros((width, min(len(used), N_DIRECTIONS)))
    few = len(used) <= N_DIRECTIONS
    directions[used] = (
        np.eye(len(used)) if few else rng.choice([-1.0, 1.0], (len(used), N_DIRECTIONS))
    )
    backend = rows.backend
    points = backend.to_host(rows.dot(backend.asarray(directions)))
    telling = not classes and targets.max() >= n_rows / MAX_COPIES * 2
    pairs = [
        leaf[_pairs(points[leaf], targets[leaf], telling)]
        for _ in range(1 if n_rows <= LEAF_ROWS else 2)
        for leaf in _leaves(points, np.arange(n_rows), rng)
    ]
    ends = np.hstack(pairs)
    if (ends[0] == ends[1]).all():
        return np.arange(n_rows)
    links = sparse.coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(n_rows,) * 2)
    groups = connected_components(links, directed=False)[1]
    # A tight class is no set of copies, and nothing could be learned with it held out.
    whole = np.bincount(targets)[targets] if classes else n_rows
    sizes = np.bincount(groups)[groups]
    natural = sizes > np.minimum(whole / 2, n_rows / 5)
    twins = np.flatnonzero((sizes > 1) & ~natural)
    if others is not None and len(twins) > n_rows / 2:
        outside = backend.to_host(others.dot(backend.asarray(directions)))
        natural |= _recur(points, twins[every_nth(len(twins), N_COMPARED)], outside)
    return np.where(natural, n_rows + np.arange(n_rows), groups)


def _recur(points: HostArray, twins: HostArray, outside: HostArray) -> bool:
    """Tell whether outside rows lie just as near to the rows as their twins do.

    Then the closeness is in the data, as with texts that share a word, and unseen rows
    will have it too.
    """
    own = np.median(np.partition(cdist(points[twins], points), 1)[:, 1])
    return bool(0.8 * own < np.median(cdist(outside, points).min(axis=1)) < 1.25 * own)


def _leaves(
    points: HostArray, rows: HostArray, rng: np.random.Generator
) -> Iterator[HostArray]:
    """Halve the rows along random directions, which seldom parts near copies."""
    if len(rows) <= LEAF_ROWS:
        yield rows
        return
    order = np.argsort(points[rows] @ rng.standard_normal(points.shape[1]))
    for half in np.array_split(rows[order], 2):
        yield from _leaves(points, half, rng)


def _pairs(points: HostArray, targets: HostArray, telling: bool) -> HostArray:
    """Link each row to the neighbours that lie before a jump in its distances."""
    most = min(MAX_COPIES, len(points) // 5)
    points = points - points.mean(axis=0)
    lengths = np.vecdot(points, points)
    if most < 2 or not lengths.any():
        return np.zeros((2, 0), dtype=int)
    points = (points / np.sqrt(lengths.mean())).astype(np.float32)
    lengths = np.vecdot(points, points)
    squares = points @ (-2 * points.T)
    squares += lengths
    nearest = np.sort(squares, axis=1)[:, : most + 1]
    # Below this, float32 cannot tell distances apart.
    near = np.maximum(nearest + lengths[:, None], 1e-6 * (1 + lengths[:, None]))
    ratios = near[:, 1:] / near[:, :-1]

    def within(jump: float) -> HostArray:
        last = (np.arange(most) * (ratios > jump**2)).max(axis=1)
        return squares <= nearest[np.arange(len(last)), last, None]

    linked = within(JUMP)
    if telling:
        linked |= within(SAME_TARGET_JUMP) & (targets == targets[:, None])
    return np.array(np.divmod(np.flatnonzero(linked), len(points)))
