"""What the protected rows are promised, and which directions that rules out."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from skboost._llboost.arrays.backend import Backend, HostArray
from skboost._llboost.arrays.features import Features
from skboost._llboost.arrays.rows import Rows, column_range, precision_of, row_blocks
from skboost._llboost.arrays.units import Units
from skboost._llboost.constraints.base import Constraint, LinearConstraint
from skboost._llboost.constraints.drift import MaxDrift, MaxResponseDrift
from skboost._llboost.constraints.labels import KEPT_MARGIN, KeepLabels
from skboost._llboost.constraints.outputs import KeepOutputs
from skboost._llboost.data.groups import group_rows
from skboost._llboost.data.settings import Settings
from skboost._llboost.fit.job import Job, allowed_rounding, sum_rounding
from skboost._llboost.heads.base import WeightsHead
from skboost._llboost.heads.linear.probing import spread_rows
from skboost._llboost.links.base import DecisionLink
from skboost._llboost.subspace.directions import Subspace, find_subspace
from skboost._llboost.subspace.summary import Summary

# Tall sparse rows that are wider than this are not searched for a hidden null space.
MAX_SPARSE_COLUMNS = 2048


@dataclass(frozen=True)
class Guarantee:
    """What the protected rows keep, and any directions ``held``, in ``units``.

    ``spectrum`` and ``summary`` are None where the rows were never factorised.
    """

    keeps_outputs: bool
    keeps_labels: bool
    held: Subspace | None = None
    units: Units | None = None
    spectrum: HostArray | None = None
    summary: Summary | None = None

    @property
    def rank(self) -> int:
        """The number of directions held."""
        return 0 if self.held is None else self.held.basis.size

    def promises(self, job: Job, *, margin: bool = True) -> tuple[Constraint, ...]:
        """List the constraints; without ``margin`` a kept label may come near a tie."""
        promises: list[Constraint] = []
        link, settings, rounding = job.link, job.settings, sum_rounding(job.head)
        if self.keeps_outputs:
            promises.append(KeepOutputs(allowed_rounding(job.head)))
        if self.keeps_labels:
            assert isinstance(link, DecisionLink)
            lead = settings.margin_or(KEPT_MARGIN) * margin
            promises.append(KeepLabels(link, lead, rounding))
        if (limit := settings.max_drift) is not None:
            if (response := job.head.response) is None:
                promises.append(MaxDrift(limit, rounding))
            else:
                promises.append(MaxResponseDrift(limit, rounding, response.room))
        return tuple(promises)


def linear_constraints(
    promises: tuple[Constraint, ...], scores: HostArray, backend: Backend
) -> tuple[LinearConstraint, ...]:
    """Return what a solver needs to keep the promises on rows with these scores."""
    each = (promise.on_rows(scores, backend) for promise in promises)
    return tuple(constraint for constraint in each if constraint is not None)


def choose_guarantee(
    head: WeightsHead, settings: Settings, units: Units | None, backend: Backend
) -> Guarantee:
    """Resolve ``rank``, ``preserve`` and ``max_drift`` on the protected rows."""
    rows, rank, preserve = head.protected, settings.rank, settings.preserve
    if head.keeps_outputs is not None:
        return Guarantee(head.keeps_outputs, preserve == "labels")
    labels = Guarantee(False, preserve != "outputs", None, units)
    if not settings.holds_directions:
        return labels

    undecided, (n_rows, width) = preserve == "auto" and rank is None, rows.matrix.shape
    if undecided:
        if n_rows > width and (values := _full_spectrum(head, backend)) is not None:
            return replace(labels, spectrum=values * (rows.n_rows / n_rows) ** 0.5)
        low, high = column_range(rows.matrix)
        n_varying = np.count_nonzero(low < high)
        undecided = rows.is_sample or (
            n_rows >= n_varying and group_rows(rows.matrix).max() + 1 >= n_varying
        )
        if undecided and sparse.issparse(rows.matrix) and width > MAX_SPARSE_COLUMNS:
            return labels

    # Weights decide which directions lead, but not what all of them span.
    subspace = rows.subspace(backend, weighted=rank is not None)
    held = subspace._directions(backend, head.has_intercept).leading(rank)
    spectrum, summary = held.spectrum.copy(), subspace._summary
    if units is not None and held.exact:
        held = find_subspace(summary, backend, head.has_intercept, units)
    elif units is not None:
        held = held.in_units(units, backend)
    if undecided and not _new_rows_leave(head, held, low, high, units, backend):
        return replace(labels, spectrum=spectrum)
    keeps_labels = preserve == "labels" or (preserve == "auto" and not held.exact)
    return Guarantee(held.exact, keeps_labels, held, units, spectrum, summary)


def _full_spectrum(head: WeightsHead, backend: Backend) -> HostArray | None:
    """Return the singular values, if one product shows that no null space is left.

    Columns of zeros do not count.
    """
    matrix = head.protected.matrix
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
    head: WeightsHead,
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
