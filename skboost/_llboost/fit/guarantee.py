"""What the protected rows are promised, and which directions that rules out."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from array_api_compat import is_dask_array
from scipy import sparse

from skboost._llboost.arrays.backend import Backend, HostArray
from skboost._llboost.arrays.features import Features
from skboost._llboost.arrays.rows import Rows, column_range, precision_of, row_blocks
from skboost._llboost.arrays.units import Units
from skboost._llboost.data.groups import group_rows
from skboost._llboost.data.settings import Settings
from skboost._llboost.feature_subspace import FeatureSubspace
from skboost._llboost.heads.base import Head, HeadRows
from skboost._llboost.heads.linear.probing import spread_rows
from skboost._llboost.subspace.directions import Subspace, empty_subspace, find_subspace
from skboost._llboost.subspace.sources import summarise
from skboost._llboost.subspace.summary import Summary

# Tall sparse rows that are wider than this are not searched for a hidden null space.
MAX_SPARSE_COLUMNS = 2048


@dataclass(frozen=True)
class Guarantee:
    """The directions held, among rows in ``units``, and whether labels are kept.

    ``spectrum`` and ``summary`` are None where the rows were never factorised.
    """

    held: Subspace
    keeps_labels: bool
    units: Units | None
    spectrum: HostArray | None = None
    summary: Summary | None = None

    def labels_instead(self, head: Head, backend: Backend) -> "Guarantee":
        """Return the guarantee that holds no direction, and keeps labels."""
        nothing = empty_subspace(head.weights.shape[1], backend)
        return Guarantee(nothing, True, self.units, self.spectrum)


def choose_guarantee(
    head: Head,
    rows: HeadRows,
    settings: Settings,
    units: Units | None,
    backend: Backend,
) -> Guarantee:
    """Resolve ``rank``, ``preserve`` and ``max_drift`` on these protected rows."""
    rank, preserve = settings.rank, settings.preserve
    nothing = empty_subspace(head.weights.shape[1], backend)
    if head.held is not None:
        return Guarantee(
            replace(nothing, exact=head.held.exact), preserve == "labels", None
        )
    if rank is None and (preserve == "labels" or settings.max_drift is not None):
        return Guarantee(nothing, preserve != "outputs", units)

    undecided, (n_rows, width) = preserve == "auto" and rank is None, rows.matrix.shape
    if undecided:
        spectrum = (
            _full_spectrum(head, rows.matrix, backend) if n_rows > width else None
        )
        if spectrum is not None:
            spectrum *= (rows.all_features.shape[0] / n_rows) ** 0.5
            return Guarantee(nothing, True, units, spectrum)
        low, high = column_range(rows.matrix)
        n_varying = np.count_nonzero(low < high)
        undecided = rows.stored is not None or (
            n_rows >= n_varying and group_rows(rows.matrix).max() + 1 >= n_varying
        )
        if undecided and sparse.issparse(rows.matrix) and width > MAX_SPARSE_COLUMNS:
            return Guarantee(nothing, True, units)

    # Weights decide which directions lead, but not what all of them span.
    subspace = rows.subspace or _summarise(rows, backend, weighted=rank is not None)
    held = subspace._directions(backend, head.has_intercept).leading(rank)
    spectrum, summary = held.spectrum.copy(), subspace._summary
    if units is not None and held.exact:
        held = find_subspace(summary, backend, head.has_intercept, units)
    elif units is not None:
        held = held.in_units(units, backend)
    if undecided and not _new_rows_leave(head, held, low, high, units, backend):
        return Guarantee(nothing, True, units, spectrum)
    keeps_labels = preserve == "labels" or (preserve == "auto" and not held.exact)
    return Guarantee(held, keeps_labels, units, spectrum, summary)


def _summarise(rows: HeadRows, backend: Backend, *, weighted: bool) -> FeatureSubspace:
    if rows.stored is not None and is_dask_array(rows.stored.matrix):
        return FeatureSubspace.from_array(rows.stored.matrix, device=rows.stored.device)
    weights = (rows.stored or rows.sample).weights if weighted else None
    return FeatureSubspace(summarise(rows.all_features, weights, backend))


def _full_spectrum(head: Head, matrix: Any, backend: Backend) -> HostArray | None:
    """Return the singular values, if one product shows that no null space is left.

    Columns of zeros do not count.
    """
    if sparse.issparse(matrix) and matrix.shape[1] > MAX_SPARSE_COLUMNS:
        return None
    features = Features.of(matrix, backend, intercept=head.has_intercept)
    with np.errstate(over="ignore", invalid="ignore"):
        gram = backend.to_host(features.gram(np.ones(features.n_rows)))
    used = gram.diagonal() > 0
    if not (np.isfinite(gram).all() and used.any()):
        return None
    gram, floor = gram[np.ix_(used, used)], max(1e-10, 1e4 * head.precision**2)
    energy = np.linalg.eigvalsh(gram)[::-1]
    if energy[-1] > floor * energy[0]:
        return np.sqrt(energy)
    lengths = np.sqrt(gram.diagonal())
    energy, vectors = np.linalg.eigh(gram / lengths / lengths[:, None])
    if energy[0] < floor * energy[-1]:
        return None
    return np.linalg.svdvals((vectors * np.sqrt(energy)).T * lengths)


def _new_rows_leave(
    head: Head,
    held: Subspace,
    low: HostArray,
    high: HostArray,
    units: Units | None,
    backend: Backend,
) -> bool:
    """Tell whether most new rows leave the span along features that vary within it.

    A blank pixel, an unseen category or a dead unit leaves too little to search.
    """
    sample = spread_rows(head.new.matrix)
    sample = np.where(
        low < high, sample.toarray() if sparse.issparse(sample) else sample, low
    )
    rows = backend.asarray(
        Rows(sample, backend, head.has_intercept, units=units).host()
    )
    # A row of an unseen category leaves the span along the other categories' flags.
    graded = np.r_[
        _has_values_between(head.protected.matrix, low, high), [0] * head.has_intercept
    ]
    left, whole = (
        backend.to_host(backend.xp.vecdot(part, part))
        for part in (held.remove_from(rows) * backend.asarray(graded), rows)
    )
    precision = max(head.precision, precision_of(head.new.matrix.dtype))
    return bool(np.mean(left > max(1e-8, 1e3 * precision) ** 2 * whole) > 0.5)


def _has_values_between(matrix: Any, low: HostArray, high: HostArray) -> HostArray:
    """Mark the columns that take more than two values."""
    if not sparse.issparse(matrix):
        blocks = (matrix[rows] for rows in row_blocks(matrix))
        return np.any([((low < b) & (b < high)).any(axis=0) for b in blocks], axis=0)
    columns, values = matrix.indices, matrix.data
    between = (low[columns] < values) & (values < high[columns])
    return (np.bincount(columns, between, len(low)) > 0) | ((low < 0) & (high > 0))
