"""Orders and splits of rows that depend on their content alone.

Shuffling rows, or repeating one instead of weighting it, must not change a fit. And
copies of a row must stay on one side of a split, or it would be judged by itself.
"""

import hashlib
import math
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.arrays.rows import column_range, row_blocks


def group_rows(X: Any) -> HostArray:
    """Label the distinct rows 0, 1, ... in an order that their content decides."""
    if not sparse.issparse(X):
        table = np.asarray(X, dtype=None if hasattr(X, "shape") else object)
        table = table.reshape(len(table), -1)
        try:
            X = table if table.dtype == np.float32 else np.asarray(table, np.float64)
        except (TypeError, ValueError):  # text, categories, records
            return np.unique([_digest(row) for row in table], return_inverse=True)[1]
        if not np.isfinite(X).all():
            X = np.nan_to_num(X, nan=math.pi, posinf=math.e, neginf=-math.e)

    # Random projections of the scaled columns order rows the same way whether they
    # are dense or sparse, in float32 or float64. Two of them tell copies apart.
    if sparse.issparse(X):
        X = sparse.csr_array(X, dtype=np.float64, copy=True)
    scale = np.abs(column_range(X)).max(axis=0)
    directions = np.random.default_rng(0).standard_normal((X.shape[1], 2))
    directions /= np.where(scale > 1e-300, scale, 1)[:, None]
    keys = np.vstack([X[block] @ directions for block in row_blocks(X)])
    order = np.argsort(keys[:, 0])
    rounding = 1e-14 * math.sqrt(X.shape[1])
    starts = np.abs(np.diff(keys[order], axis=0)).max(axis=1) > rounding
    groups = np.empty(len(order), dtype=np.intp)
    groups[order] = np.r_[0, np.cumsum(starts)]
    return groups


def _digest(row: HostArray) -> bytes:
    """Return a short digest of a row of any objects, the same in every process."""
    return hashlib.sha256(str(row.tolist()).encode()).digest()


def merge_copies(
    X: Any, y: HostArray, weights: HostArray
) -> tuple[HostArray, HostArray, HostArray, HostArray]:
    """Return one index per distinct (row, target), its total weight and its group.

    The last array maps each of the original rows to its place among these.
    """
    groups = group_rows(X)
    if groups.max() + 1 == len(groups):
        rows = np.argsort(groups)
        return rows, weights[rows].astype(float), groups[rows], groups
    _, rows, inverse = np.unique(
        np.column_stack([groups, y]), axis=0, return_index=True, return_inverse=True
    )
    return rows, np.bincount(inverse.ravel(), weights), groups[rows], inverse.ravel()


def join_groups(*labellings: HostArray) -> HostArray:
    """Join rows that share a group in any labelling, and count groups as they come."""
    rows = np.arange(len(labellings[0]))
    firsts = [np.unique(g, return_index=True, return_inverse=True) for g in labellings]
    if all(len(labels) == len(rows) for labels, _, _ in firsts):
        return rows
    partners = np.concatenate([first[group] for _, first, group in firsts])
    ends = np.tile(rows, len(labellings)), partners
    links = sparse.coo_array((np.ones(len(partners)), ends), shape=(len(rows),) * 2)
    return connected_components(links, directed=False)[1]


def choose_validation_rows(
    X: Any,
    strata: HostArray,
    given_groups: HostArray | None,
    fraction: float,
    rng: np.random.RandomState,
) -> HostArray:
    """Mark about ``fraction`` of each stratum's distinct rows or groups, never all."""
    groups = group_rows(X)
    if given_groups is not None:
        order = np.argsort(groups, kind="stable")
        groups[order] = join_groups(groups[order], given_groups[order])
    n_groups = groups.max() + 1
    groups = rng.permutation(n_groups)[groups]
    # A group's turn comes at its position within its stratum; the last one's never.
    turn = np.zeros(n_groups)
    for stratum in np.unique(strata):
        members = np.unique(groups[strata == stratum])
        position = (np.arange(len(members)) + 0.5) / len(members)
        position[-1] = np.inf
        turn[members] = np.maximum(turn[members], position)
    count = min(math.ceil(round(fraction * n_groups, 9)), np.isfinite(turn).sum())
    if count == 0:
        raise ValueError(
            f"No row can be set aside for validation: X has {n_groups} sample(s) with "
            "distinct features or groups, and the head needs them all (one for each "
            "class). Give more rows, or pass X_val and y_val."
        )
    return np.isin(groups, np.argsort(turn, kind="stable")[:count])
