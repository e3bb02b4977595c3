"""Finding equal rows, in an order that depends on their content alone.

Shuffling rows, or repeating one instead of weighting it, must not change a fit. And
copies of a row must stay on one side of a split, or the row would be judged by itself.
``group_rows`` numbers the rows of one matrix. ``row_keys`` hashes rows, so that those
of different containers can be compared.
"""

import hashlib
import math
import zlib
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from skboost._utils.backend import HostArray, to_host
from skboost._utils.blocks import in_blocks, is_unread, row_blocks
from skboost._utils.containers import column_range, is_named, is_table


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


def row_keys(X: Any) -> HostArray:
    """Return a number for each row, the same in any container, process or machine."""
    if is_named(X):
        return np.sum([row_keys(X[name]) for name in X], axis=0)
    if is_unread(X):
        return np.concatenate([row_keys(block) for block in in_blocks(X)])
    if is_table(X):
        columns = nw.from_native(X, eager_only=True).iter_columns()
        bits = np.column_stack([_bits(column.to_numpy()) for column in columns])
    elif sparse.issparse(X):
        bits = sparse.csr_array(X, copy=True)
        bits.data = _bits(bits.data)
    else:
        values = np.asarray(to_host(X), dtype=None if hasattr(X, "shape") else object)
        bits = _bits(values.reshape(len(values), -1))
    factors = np.random.RandomState(0).randint(2**63, size=bits.shape[1], dtype="u8")
    return bits @ factors


def _bits(values: HostArray) -> HostArray:
    """Return an integer for each value, which is 0 for 0. Numbers count in float32."""
    try:
        with np.errstate(over="ignore"):
            numbers = np.nan_to_num(values.astype(np.float32) + 0, nan=np.pi)
    except (TypeError, ValueError):  # words, or records
        words = [zlib.crc32(str(value).encode()) for value in values.flat]
        return np.reshape(words, values.shape).astype(np.uint64)
    return numbers.view(np.uint32).astype(np.uint64)
