"""Whether rows can stand for those that nobody listed."""

from collections.abc import Iterator, Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse, stats

from skboost._llboost.arrays.backend import HostArray, block_slices
from skboost._llboost.arrays.stored import fetch_rows, is_unread
from skboost._llboost.subspace.sources import is_table

# Copies are put down to chance unless they are less likely than this.
SIGNIFICANCE = 0.01


def in_blocks(X: Any) -> Iterator[Any]:
    """Yield rows that are in memory at once, and any others a block at a time."""
    if not is_unread(X):
        yield X
        return
    for rows in block_slices(*X.shape):
        yield fetch_rows(X, rows)


def unseen_rows(holdout: Any, protected: Any, new: Any) -> HostArray:
    """Mark the rows of a holdout that count: all but copies of the other two.

    A protected row never changes, so counting it would understate the change rate. But
    in a table of few distinct values a fresh row is often a copy by chance: as often as
    one of the seen rows has a copy among the others (Good, 1953). So many copies stay.

    A new row is likelier to change than others, so only its first copy can be left out.
    ``protected`` is None where there is only a summary.
    """
    own = _keys(holdout)
    unseen = np.ones(len(own), dtype=bool)
    first = np.isin(np.arange(len(own)), np.unique(own, return_index=True)[1])
    for rows, may_go in (protected, unseen), (new, first):
        if rows is None:
            continue
        keys, counts = np.unique(_keys(rows), return_counts=True)
        copies = np.flatnonzero(np.isin(own, keys) & unseen)
        by_chance, n_rows = counts[counts > 1].sum() / counts.sum(), unseen.sum()
        if stats.binom.sf(len(copies) - 1, n_rows, by_chance) < SIGNIFICANCE:
            n_kept = int((n_rows - len(copies)) * by_chance / (1 - by_chance))
            gone = np.random.default_rng(0).permutation(copies)[n_kept:]
            unseen[gone[may_go[gone]]] = False
    if not unseen.any():
        raise ValueError(
            f"All {len(own):,} rows of holdout are protected or new rows, so it says "
            "nothing of unseen ones. Give rows that neither trained the model nor are "
            "in this fit."
        )
    return unseen


def _keys(X: Any) -> HostArray:
    """Return a number for each row, the same for equal rows in any container."""
    if isinstance(X, Mapping):
        return np.sum([_keys(X[name]) for name in X], axis=0)
    if is_unread(X):
        return np.concatenate([_keys(block) for block in in_blocks(X)])
    if is_table(X):
        columns = nw.from_native(X, eager_only=True).iter_columns()
        bits = np.column_stack([_bits(column.to_numpy()) for column in columns])
    elif sparse.issparse(X):
        bits = sparse.csr_array(X, copy=True)
        bits.data = _bits(bits.data)
    else:
        values = np.asarray(X, dtype=None if hasattr(X, "shape") else object)
        bits = _bits(values.reshape(len(values), -1))
    return bits @ np.random.default_rng(0).integers(
        2**63, size=bits.shape[1], dtype="u8"
    )


def _bits(values: HostArray) -> HostArray:
    """Return an integer for each value, which is 0 for 0. Numbers count in float32."""
    try:
        with np.errstate(over="ignore"):
            numbers = np.nan_to_num(values.astype(np.float32) + 0, nan=np.pi)
    except (TypeError, ValueError):  # words, or records
        words = [hash(str(value)) for value in values.flat]
        return np.reshape(words, values.shape).astype(np.uint64)
    return numbers.view(np.uint32).astype(np.uint64)
