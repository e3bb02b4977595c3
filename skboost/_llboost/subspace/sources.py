"""Rows as users hold them, checked and handed on a block at a time."""

import math
from collections.abc import Iterator
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from skboost._llboost.arrays.backend import (
    BLOCK_ENTRIES,
    Backend,
    HostArray,
    cpu_backend,
    to_host,
)
from skboost._llboost.arrays.cluster import reduce_chunks
from skboost._llboost.arrays.rows import FEATURE_FORMAT, count_entries
from skboost._llboost.subspace.summary import (
    Summary,
    block_entries,
    combine,
    is_compact,
)


def is_table(X: Any) -> bool:
    """Tell whether ``X`` is a table of pandas, polars, Arrow or their like."""
    return not isinstance(X, np.ndarray) and nw.dependencies.is_into_dataframe(X)


def column_names(X: Any) -> tuple[str, ...] | None:
    """Return the names of a table's columns, if they are all strings."""
    names = tuple(nw.from_native(X).columns) if is_table(X) else ()
    return names if names and all(isinstance(name, str) for name in names) else None


def read_blocks(
    X: Any, name: str, backend: Backend, weights: HostArray | None = None
) -> Iterator[Summary]:
    """Yield the rows of ``X`` in blocks; an error calls it ``name``.

    An array is cut before it is converted, so a file is never read as a whole.
    """
    if is_table(X) or sparse.issparse(X) or len(getattr(X, "shape", ())) != 2:
        X = _as_matrix(X, name, backend)
    n_rows, n_features = X.shape
    check_subspace_fits(n_rows, n_features, count_entries(X), backend)
    entries = 2 * max(block_entries(n_features), BLOCK_ENTRIES)
    step = max(1, entries * n_rows // max(1, count_entries(X)))
    for start in range(0, n_rows, step):
        rows = slice(start, min(start + step, n_rows))
        block = _as_matrix(X if step >= n_rows else X[rows, :], name, backend)
        part = Summary.of(block, None if weights is None else weights[rows], backend)
        if not math.isfinite(part.radius):
            block = backend.fetch(block)
            sums = np.ravel(abs(block).astype(np.float64).sum(axis=1))
            row = start + np.argmin(sums < 1e150)
            raise ValueError(
                f"{name} contains NaN, infinity or a value too large to square, in its "
                f"row {row}. Drop or impute such rows."
            )
        yield part


def subspace_entries(n_rows: int, n_features: int, n_entries: int) -> int:
    """Count the float64 numbers that summarising and factorising rows take."""
    return 5 * min(n_rows, n_features) ** 2 + 3 * min(n_entries, n_features**2)


def check_subspace_fits(
    n_rows: int, n_features: int, n_entries: int, backend: Backend
) -> None:
    """Refuse rows whose factorisation needs more memory than the device has."""
    backend.require_memory(
        f"The subspace of {n_rows:,} rows of {n_features:,} features",
        8 * subspace_entries(n_rows, n_features, n_entries),
        "It grows with the square of the smaller of the two. Protect fewer rows, or "
        "reduce the features first.",
    )


def summarise(X: Any, weights: HostArray | None, backend: Backend) -> Summary:
    """Summarise an estimator's own rows, which need no copy while they are few."""
    parts = read_blocks(X, "The protected matrix", backend, weights)
    compact = is_compact(count_entries(X), X.shape[1])
    return next(parts) if compact else combine(parts, backend)


def _as_matrix(X: Any, name: str, backend: Backend) -> Any:
    if backend.owns(X) and X.ndim == 2 and X.size:
        xp = backend.xp
        if xp.isdtype(X.dtype, ("bool", "integral", "real floating")):
            return X if X.dtype == xp.float32 else backend.asarray(X)
        X = backend.to_host(X)  # for check_array to refuse
    try:
        return check_array(
            to_host(X), ensure_all_finite=False, ensure_min_samples=0, **FEATURE_FORMAT
        )
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be a matrix of numbers with one row per sample, and no "
            f"labels beside it. {error}"
        ) from error


def summarise_on_cluster(X: Any, device: str) -> Summary | None:
    """Summarise each chunk of a Dask array on its worker; None means no rows."""
    return reduce_chunks(X, _summarise_chunk, _merge, device)


def _summarise_chunk(chunk: Any, index: int, backend: Backend) -> Summary:
    return combine(read_blocks(chunk, f"Chunk {index} of X", backend), backend)


def _merge(summaries: list[Summary]) -> Summary:
    return combine(summaries, cpu_backend(0))
