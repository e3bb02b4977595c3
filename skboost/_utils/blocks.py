"""Rows a block at a time, so that memory does not grow with their number.

``block_slices`` cuts any range. ``RowSource`` makes one pass over a matrix that stays
in a file, on a GPU or on a Dask cluster, as a map and a reduce. Heads of weights use it
for protected rows that are too many to hold.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, TypeAlias, TypeVar

import array_api_compat
import numpy as np
from scipy import sparse
from sklearn.metrics import pairwise_distances_argmin_min
from tqdm.auto import tqdm

from skboost._utils.backend import (
    Backend,
    HostArray,
    backend_near,
    cpu_backend,
    off_host,
    to_host,
)
from skboost._utils.containers import count_entries

# Arrays that grow with the data are cut into blocks of about this many entries.
BLOCK_ENTRIES = 2**21

# Each block's place among all rows, and the block: on the host, or on the device.
Blocks: TypeAlias = Iterator[tuple[slice, Any]]

# With more scores than this, the protected rows' are not held.
MANY_SCORES = 2**20
# The rows that show a stored matrix's rank, units and head.
SAMPLE_PER_FEATURE, MIN_SAMPLE = 4, 500

Part = TypeVar("Part")

# Parts that one task merges. Each may be as large as d x d.
FAN_IN = 8


def block_slices(n_items: int, entries_per_item: int) -> Iterator[slice]:
    """Cut ``range(n_items)`` so that a block holds about ``BLOCK_ENTRIES`` entries."""
    step = max(1, BLOCK_ENTRIES // max(1, entries_per_item))
    for start in range(0, n_items, step):
        yield slice(start, min(start + step, n_items))


def times_weights(rows: Any, coef: Any) -> HostArray:
    """Return ``rows @ coef.T``, with no float64 copy of large float32 weights."""
    blocks = list(block_slices(coef.shape[0], math.prod(coef.shape[1:])))
    if coef.ndim == 1 or len(blocks) == 1 or coef.dtype in (rows.dtype, np.float64):
        return rows @ coef.T
    return np.hstack([rows @ coef[some].astype(np.float64).T for some in blocks])


def affine_scores(rows: Any, weights: HostArray) -> HostArray:
    """Return the scores, of shape (n_rows, n_outputs), that some weights give.

    ``weights`` has the shape (n_outputs, n_features), or one more column of intercepts.
    """
    scores = rows @ weights[:, : rows.shape[1]].T
    scores += weights[:, rows.shape[1] :].sum(axis=1)
    return scores


def row_blocks(matrix: Any, n_outputs: int = 1) -> Iterator[slice]:
    """Cut a dense or sparse matrix into blocks that leave room for their outputs."""
    n_rows = matrix.shape[0]
    return block_slices(n_rows, max(n_outputs, count_entries(matrix) // n_rows))


def is_mapped(X: Any) -> bool:
    """Tell whether ``X`` is a matrix of numbers in a file, to be read in blocks."""
    return isinstance(X, np.memmap) and X.ndim == 2 and X.dtype.kind in "biuf"


def is_unread(X: Any) -> bool:
    """Tell whether ``X`` is a matrix in a file, on a GPU or on a cluster."""
    elsewhere = off_host(X) or array_api_compat.is_dask_array(X)
    return is_mapped(X) or (elsewhere and X.ndim == 2)


def with_known_length(X: Any) -> Any:
    """Count the rows of a Dask array that a filter has left unknown."""
    unknown = array_api_compat.is_dask_array(X) and np.isnan(X.shape).any()
    return X.copy().compute_chunk_sizes() if unknown else X


def rows_to_sample(matrix: Any, n_outputs: int) -> HostArray | None:
    """Return some rows from all over, or None if the matrix is best held as a whole."""
    n_rows, width = matrix.shape
    size = max(MIN_SAMPLE, SAMPLE_PER_FEATURE * width)
    far = n_rows * width > BLOCK_ENTRIES if is_mapped(matrix) else is_unread(matrix)
    many = far or n_rows * n_outputs > MANY_SCORES
    if sparse.issparse(matrix) or n_rows <= 2 * size or not many:
        return None
    return np.sort(np.random.default_rng(0).choice(n_rows, size, replace=False))


def fetch_rows(X: Any, rows: HostArray | slice) -> HostArray:
    """Return some rows of a dense matrix on the host, wherever it is."""
    if array_api_compat.is_dask_array(X):
        return np.asarray(to_host(X[rows].compute()))
    if array_api_compat.is_cupy_array(X):
        with X.device:  # CuPy computes on the current GPU, wherever the array is
            return X[rows].get()
    if off_host(X) and not isinstance(rows, slice):
        xp = array_api_compat.array_namespace(X)
        return to_host(xp.take(X, xp.asarray(rows, device=X.device), axis=0))
    return np.asarray(to_host(X[rows, :]))


@dataclass(frozen=True)
class RowSource:
    """A dense matrix in memory, in a file, on a GPU or on a cluster.

    ``given`` are the same rows before any transformers, and ``positions`` their places
    in the user's input, if some were dropped. Dask's workers compute on ``device``.
    """

    matrix: Any
    n_outputs: int
    given: Any
    weights: HostArray | None = None
    positions: HostArray | None = None
    device: str = "auto"
    verbose: int = 0

    def reduce(
        self,
        read: Callable[[Blocks, Backend], Part],
        merge: Callable[[list[Part]], Part],
        backend: Backend,
        purpose: str,
    ) -> Part:
        """Make one pass. On a cluster each chunk is ``read`` alone, and then merged."""
        matrix, description = self.matrix, f"LLBoost, {purpose}"
        n_rows, silent = matrix.shape[0], not self.verbose
        with tqdm(desc=description, total=n_rows, disable=silent, unit=" rows") as bar:
            if not array_api_compat.is_dask_array(matrix):
                return read(_blocks(matrix, 0, self.n_outputs, backend, bar), backend)
            starts, n_outputs = [0, *accumulate(matrix.chunks[0])], self.n_outputs

            def read_chunk(chunk: Any, index: int, worker: Backend) -> Part:
                return read(_blocks(chunk, starts[index], n_outputs, worker), worker)

            whole = reduce_chunks(matrix, read_chunk, merge, self.device)
            bar.update(n_rows)
        assert whole is not None
        return whole

    def nearest(self, X: HostArray) -> HostArray:
        """Return the index of the row that is nearest to each of these."""
        found = self.reduce(partial(_nearest, X), _least, cpu_backend(0), "conflict")
        return found[1].astype(int)


def _blocks(
    matrix: Any, start: int, n_outputs: int, backend: Backend, bar: Any = None
) -> Blocks:
    """Yield the blocks of a matrix whose first row is at ``start`` among all rows."""
    n_rows, width = matrix.shape
    # A row has one set of features, but several sets of scores at a time.
    for rows in block_slices(n_rows, max(width, 4 * n_outputs)):
        block = backend.adopt(matrix[rows, :])
        yield slice(start + rows.start, start + rows.stop), block
        if bar is not None:
            bar.update(rows.stop - rows.start)


def _nearest(X: HostArray, blocks: Blocks, backend: Backend) -> HostArray:
    """Return for each row of ``X`` the least distance to a row, and that row."""
    parts = []
    for rows, block in blocks:
        places, distances = pairwise_distances_argmin_min(X, backend.fetch(block))
        parts.append(np.array([distances, rows.start + places]))
    return _least(parts)


def _least(parts: list[HostArray]) -> HostArray:
    """Merge results of ``_nearest``, which have the shape (2, n_rows)."""
    stack = np.array(parts)
    return np.take_along_axis(stack, stack[:, :1].argmin(axis=0)[None], axis=0)[0]


def in_blocks(X: Any) -> Iterator[Any]:
    """Yield rows that are in memory at once, and any others a block at a time."""
    if is_unread(X):
        yield from (fetch_rows(X, rows) for rows in block_slices(*X.shape))
    else:
        yield X


def reduce_chunks(
    X: Any,
    read: Callable[[Any, int, Backend], Part],
    merge: Callable[[list[Part]], Part],
    device: str,
) -> Part | None:
    """Call ``read(chunk, index, backend)`` on the workers, and merge in a tree.

    None means no rows. The tasks are pure, so Dask can run them again if it loses a
    worker.
    """
    from dask.delayed import delayed

    if X.ndim != 2:
        raise ValueError(f"X must have 2 dimensions, rows and features, not {X.ndim}.")
    chunks = X.rechunk({1: -1}).to_delayed().ravel()
    shared = delayed(read, traverse=False)  # it may hold a model, so send it once
    level = [delayed(_read)(shared, chunk, i, device) for i, chunk in enumerate(chunks)]
    while len(level) > 1:
        groups = (level[i : i + FAN_IN] for i in range(0, len(level), FAN_IN))
        level = [delayed(_merge_present)(merge, *group) for group in groups]
    return level[0].compute()


def _read(read: Callable[..., Any], chunk: Any, index: int, device: str) -> Any:
    """Read one chunk, on a worker."""
    if chunk.shape[0] == 0:  # as a filter may leave
        return None
    with backend_near(chunk, device) as backend:
        return read(chunk, index, backend)


def _merge_present(merge: Callable[[list[Any]], Any], *parts: Any) -> Any:
    present = [part for part in parts if part is not None]
    return merge(present) if present else None
