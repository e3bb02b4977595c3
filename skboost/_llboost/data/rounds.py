"""The new rows of every round so far, which ``partial_fit`` solves for again."""

import copy
import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np
from array_api_compat import is_dask_array
from scipy import sparse

from skboost._llboost.arrays.backend import HostArray, to_host
from skboost._llboost.arrays.stored import fetch_rows, is_unread, with_known_length
from skboost._llboost.data.samples import Sample, join_rows, take_rows
from skboost._llboost.feature_subspace import FeatureSubspace
from skboost._llboost.subspace.sources import is_table

# Plain, for it is pickled: these fields of a Sample, and since format 3 a checksum.
Stored: TypeAlias = dict[str, Any]
FIELDS = "X", "y", "weights", "groups", "must_fix"
# Larger protected sets are summed over rows from all over, to so many cells. The second
# limit is for rows in a file, on a GPU or on a cluster.
MAX_SUMMED_CELLS, MAX_FETCHED_CELLS = 2**20, 2**15


def store(sample: Sample, protect: Any) -> Stored:
    """Return a copy that later changes to the user's arrays and files do not reach."""
    fields = {name: getattr(sample, name) for name in FIELDS}
    copies = {
        name: np.array(value) if isinstance(value, np.memmap) else copy.deepcopy(value)
        for name, value in fields.items()
    }
    return copies | {"checksum": _checksum(protect), "in_pickles": False}


def check_protect(stored: Stored, protect: Any) -> None:
    """Raise if the rows of ``protect`` are no longer those of the earlier rounds."""
    if stored.get("checksum") is not None and stored["checksum"] != _checksum(protect):
        raise ValueError(
            "The rows in protect have been overwritten since the last round, so the "
            "earlier ones would lose their guarantee. Give protect a copy that nothing "
            "writes to. To protect other rows from now, call set_params(protect=...)."
        )


def _checksum(protect: Any) -> int | None:
    """Sum values alone, which stay the same through pickling and between machines."""
    if isinstance(protect, FeatureSubspace):  # it can only grow
        return None
    total = 0
    named = isinstance(protect, Mapping) and not sparse.issparse(protect)
    for part in protect.values() if named else [protect]:
        for cells in _some_cells(part):
            total = zlib.crc32(cells, total)
    return total


def _some_cells(X: Any) -> Iterator[bytes]:
    if is_dask_array(X):  # rows from all over would cost a pass
        X = with_known_length(X.blocks[0])
    elif not hasattr(X, "shape"):
        X = np.array(X, dtype=object)
    n_rows = X.shape[0]
    width = X.nnz / n_rows if sparse.issparse(X) else math.prod(X.shape[1:])
    most = MAX_FETCHED_CELLS if is_unread(X) else MAX_SUMMED_CELLS
    n_taken = min(n_rows, math.ceil(most / max(width, 1)))
    rows = np.linspace(0, n_rows - 1, n_taken).astype(int)
    X = fetch_rows(X, rows) if is_unread(X) else take_rows(X, rows)
    yield str(n_rows).encode()
    if sparse.issparse(X):
        columns = list(sparse.find(X))
    elif is_table(X):
        columns = [each.to_numpy() for each in nw.from_native(X).iter_columns()]
    else:
        columns = [to_host(X)]
    for cells in columns:
        if (cells := np.asarray(cells)).dtype.kind in "fiub":
            yield cells.astype("<f8").tobytes()
        else:
            yield "\0".join(map(str, cells.flat)).encode()


def extend(stored: Stored, right: HostArray | None, latest: Sample) -> Sample:
    """Add a round. The earlier rows that ``right`` marks have to stay right."""
    earlier = Sample(**{name: stored[name] for name in FIELDS})
    if (earlier.groups is None) != (latest.groups is None):
        raise ValueError("Give groups in every call of partial_fit, or in none.")
    both = earlier, latest

    def joined(name: str) -> Any:
        return np.concatenate([getattr(sample, name) for sample in both])

    weighted = any(sample.weights is not None for sample in both)
    return Sample(
        join_rows([earlier.X, latest.X]),
        joined("y")
        if earlier.y.ndim == latest.y.ndim
        else np.concatenate([s.y.ravel() for s in both]),
        joined("row_weights") if weighted else None,
        None if latest.groups is None else joined("groups"),
        np.concatenate([sample.marks("must_fix") for sample in both]),
        None if right is None else np.r_[right, np.zeros(len(latest), dtype=bool)],
    )
