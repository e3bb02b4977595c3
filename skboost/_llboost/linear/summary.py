"""A few weighted rows with the Gram matrix of any number of streamed ones.

Blocks are added to a Gram matrix where that is accurate, and otherwise to a QR factor
(tall-skinny QR). Summaries merge, so Dask can reduce them in a tree. A
``FeatureSubspace`` holds one.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dtpqrt
from sklearn.utils import check_array

from skboost._utils.backend import Backend, HostArray, cpu_backend, to_host
from skboost._utils.blocks import BLOCK_ENTRIES, reduce_chunks
from skboost._utils.containers import (
    FEATURE_FORMAT,
    count_entries,
    is_table,
    precision_of,
    stack_rows,
)
from skboost._utils.design_matrix import ScaledRows, gram_with_ones

# Smaller blocks gain too little from float32 products to give up digits for them.
SINGLE_PRECISION_ENTRIES = 2**20
# A Gram matrix is trusted while the eigenvalues of its correlation matrix lie above
# this floor. Float32 products move them by up to 1e-5.
FLOORS = {"float32": 2e-4, "float64": 1e-7}
# A check of the floor stands until there is this many times the energy, or the rows.
GROWTH = 4


@dataclass(frozen=True)
class Summary:
    """Weighted rows with the count, the sum and the Gram matrix of the real ones.

    So they have the same span, singular vectors and squared drift, with or without an
    intercept. ``precision`` is the relative rounding of the real rows' entries, and
    ``radius`` the length of the longest.
    """

    rows: Any
    weights: HostArray
    n_samples: int
    precision: float
    radius: float

    @classmethod
    def of(cls, rows: Any, weights: HostArray | None, backend: Backend) -> Self:
        """Let rows stand for themselves. The radius is finite only if they all are."""
        n_rows = rows.shape[0]
        weights = np.ones(n_rows) if weights is None else weights
        precision = precision_of(np.dtype(backend.float_type(rows)))
        return cls(rows, weights, n_rows, precision, _longest(rows, backend))


def is_compact(n_entries: int, n_features: int) -> bool:
    """Tell whether rows take no more room than condensing them would leave."""
    return n_entries <= (n_features + 1) ** 2


def block_entries(n_features: int) -> int:
    """Return the size of a block whose product dwarfs the cost of adding it up."""
    return max(4 * n_features**2, 2**15)


def combine(parts: Iterable[Summary], backend: Backend) -> Summary:
    """Summarise all the parts in one pass. The result shares no memory with them."""
    waiting: list[Summary] = []
    moments, n_entries, n_samples, precision, radius = None, 0, 0, 0.0, 0.0
    for part in parts:
        width = part.rows.shape[1]
        n_samples += part.n_samples
        n_entries += count_entries(part.rows)
        precision, radius = max(precision, part.precision), max(radius, part.radius)
        if n_entries < block_entries(width):
            # A loader may fill the same buffer again.
            waiting.append(replace(part, rows=_copy(part.rows, backend)))
            continue
        moments = moments or _Moments(width, backend)
        moments.add(*_stack([*waiting, part], backend))
        waiting, n_entries = [], 0
    if moments is None and is_compact(n_entries, width):
        rows, weights = _stack(waiting, backend)
        rows = backend.fetch(rows)
    else:
        moments = moments or _Moments(width, backend)
        if waiting:
            moments.add(*_stack(waiting, backend))
        rows, weights = _as_weighted_rows(moments.factor())
    return Summary(rows, weights, n_samples, precision, radius)


class _Moments:
    """The Gram matrix of ``[rows, 1]``, with each block added as cheaply as is safe.

    A product in the rows' own precision squares the condition number, so it serves
    only where the rows are seen to leave no null space. Otherwise float32 rows are
    multiplied in float64, and float64 rows update a QR factor.
    """

    def __init__(self, n_features: int, backend: Backend) -> None:
        self.backend = backend
        self.gram = backend.zeros(n_features + 1, n_features + 1)
        self.triangle: HostArray | None = None
        # For each precision, the column energies up to which the floor surely holds.
        self.limits = dict.fromkeys(FLOORS, np.zeros(n_features + 1))
        # And, once it has failed, the number of rows at which it is worth another try.
        self.n_rows, self.next_try = 0, dict.fromkeys(FLOORS, 0)

    def add(self, rows: Any, weights: HostArray) -> None:
        """Take in a block of weighted rows."""
        backend = self.backend
        self.n_rows += rows.shape[0]
        if backend.float_type(rows) == "float32":
            large = not sparse.issparse(rows) and rows.size >= SINGLE_PRECISION_ENTRIES
            if not (large and self._try(rows, weights, "float32")):
                self.gram = self.gram + gram_with_ones(rows, weights, backend)
        elif not self._try(rows, weights, "float64"):
            scaled = ScaledRows(backend.fetch(rows), backend, True, np.sqrt(weights))
            for _, block in scaled.host_blocks():
                self._update_triangle(block)

    def factor(self) -> HostArray:
        """Return F, no taller than wide, such that ``F.T @ F`` is the Gram matrix."""
        gram = self.backend.to_host(self.gram)
        if self.triangle is None:
            return _square_root(gram)
        if gram.any():
            self._update_triangle(_square_root(gram))
        return self.triangle

    def _try(self, rows: Any, weights: HostArray, dtype: str) -> bool:
        """Add the rows by products in ``dtype``, if the sum can then be trusted."""
        if self.n_rows < self.next_try[dtype]:
            return False
        with np.errstate(over="ignore", invalid="ignore"):
            total = self.gram + gram_with_ones(rows, weights, self.backend, dtype)
        backend, kind = self.backend, np.finfo(dtype)
        energies = backend.to_host(backend.xp.linalg.diagonal(total))
        # Within the limits nothing needs checking: more rows only raise eigenvalues.
        if not (energies <= self.limits[dtype]).all():
            in_range = kind.tiny / kind.eps**2 < energies[:-1].max() < kind.max / GROWTH
            gram = backend.to_host(total)
            if not (in_range and _lies_above(_correlations(gram)[0], FLOORS[dtype])):
                self.next_try[dtype] = GROWTH * self.n_rows
                return False
            self.limits[dtype] = GROWTH * energies
        self.gram = total
        return True

    def _update_triangle(self, block: HostArray) -> None:
        """Update the QR factor with rows of shape (n_rows, n_features + 1)."""
        if self.triangle is None:
            self.triangle = np.zeros(self.gram.shape, order="F")
        panel = min(64, len(self.triangle))
        self.triangle = dtpqrt(0, panel, self.triangle, block, overwrite_a=True)[0]


def rows_with_gram(gram: HostArray) -> tuple[HostArray, HostArray]:
    """Return rows and weights that, with a column of ones, have this Gram matrix."""
    return _as_weighted_rows(_square_root(gram))


def _correlations(gram: HostArray) -> tuple[HostArray, HostArray]:
    """Scale the columns that are not zero to unit length; also return all lengths."""
    lengths = np.sqrt(gram.diagonal())
    live = lengths > 0
    correlations = gram[live][:, live] if not live.all() else gram.copy()
    correlations /= lengths[live]
    correlations /= lengths[live, None]
    return correlations, lengths


def _lies_above(matrix: HostArray, floor: float) -> bool:
    """Tell whether correlations stay positive definite if ``floor`` is taken off."""
    # The column of ones is always summed in float64.
    floors = np.r_[np.full(len(matrix) - 1, floor), FLOORS["float64"]]
    try:
        np.linalg.cholesky(matrix - np.diag(floors))
    except np.linalg.LinAlgError:
        return False
    return True


def _square_root(gram: HostArray) -> HostArray:
    """Return F with ``F.T @ F = gram``, each column as accurate as its own length."""
    correlations, lengths = _correlations(gram)
    if _lies_above(correlations, FLOORS["float64"]):
        root = np.linalg.cholesky(correlations).T
    else:
        energy, vectors = np.linalg.eigh(correlations)
        real = energy > 8 * np.finfo(np.float64).eps * energy[-1]
        root = (vectors[:, real] * np.sqrt(energy[real])).T
    factor = np.zeros((len(root), len(gram)))
    factor[:, lengths > 0] = root
    return factor * lengths


def _as_weighted_rows(factor: HostArray) -> tuple[HostArray, HostArray]:
    """Reflect a factor of ``[rows, 1]`` so that its last column is constant again."""
    ones, rows = factor[:, -1], factor[:, :-1]
    scale = -math.copysign(math.sqrt(np.mean(ones**2)), ones.sum())
    normal = (ones - scale) / np.linalg.norm(ones - scale)
    rows = rows - np.outer(2 * normal, normal @ rows)
    return rows / scale, np.full(len(rows), scale**2)


def _longest(rows: Any, backend: Backend) -> float:
    """Return the Euclidean length of the longest row."""
    if sparse.issparse(rows):
        return math.sqrt(rows.astype(np.float64).power(2).sum(axis=1).max())
    xp = backend.xp if backend.owns(rows) else np
    with np.errstate(over="ignore", invalid="ignore"):
        squares = float(xp.max(xp.vecdot(rows, rows)))
        if not 1e-20 < squares < math.inf:  # beyond what float32 can square
            rows = xp.astype(rows, xp.float64)
            squares = float(xp.max(xp.vecdot(rows, rows)))
    return math.sqrt(squares)


def _copy(rows: Any, backend: Backend) -> Any:
    return backend.xp.asarray(rows, copy=True) if backend.owns(rows) else rows.copy()


def _stack(parts: Sequence[Summary], backend: Backend) -> tuple[Any, HostArray]:
    """Join the rows: sparse if any are, else on the device if they all are."""
    matrices = [part.rows for part in parts]
    weights = np.concatenate([part.weights for part in parts])
    if len(matrices) == 1:
        return matrices[0], weights
    if all(map(backend.owns, matrices)):
        return backend.xp.concat(matrices), weights
    return stack_rows(*map(backend.fetch, matrices)), weights


def block_summaries(
    X: Any, name: str, backend: Backend, weights: HostArray | None = None
) -> Iterator[Summary]:
    """Yield each block of ``X`` as its own summary. An error calls X ``name``.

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


def check_subspace_fits(
    n_rows: int, n_features: int, n_entries: int, backend: Backend
) -> None:
    """Refuse rows whose factorisation needs more memory than the device has."""
    backend.require_memory(
        f"The subspace of {n_rows:,} rows of {n_features:,} features",
        8 * (5 * min(n_rows, n_features) ** 2 + 3 * min(n_entries, n_features**2)),
        "It grows with the square of the smaller of the two. Protect fewer rows, or "
        "reduce the features first.",
    )


def summarise(X: Any, weights: HostArray | None, backend: Backend) -> Summary:
    """Summarise an estimator's own rows, which need no copy while they are few."""
    parts = block_summaries(X, "The protected matrix", backend, weights)
    compact = is_compact(count_entries(X), X.shape[1])
    return next(parts) if compact else combine(parts, backend)


def _as_matrix(X: Any, name: str, backend: Backend) -> Any:
    """Return rows as floats. Those on the backend's device stay there."""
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

    def read(chunk: Any, index: int, backend: Backend) -> Summary:
        return combine(block_summaries(chunk, f"Chunk {index} of X", backend), backend)

    return reduce_chunks(X, read, lambda parts: combine(parts, cpu_backend(0)), device)
