"""What the convex and the random solver share: posing the problem.

``choose_guarantee`` resolves ``preserve`` and ``rank`` into directions to avoid. A fit
is sized up before it starts. And since no held-out rows vouch for a fix, its harm is
estimated on simulated rows like the protected ones.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import safe_sparse_dot

from skboost._llboost.core.head import Head, Settings
from skboost._llboost.core.job import Guarantee, Job, Patch, Solver
from skboost._llboost.core.links import DecisionLink
from skboost._llboost.linear.affine import spread_rows
from skboost._llboost.linear.problem import (
    Coordinates,
    NewRows,
    PenalisedRows,
    Problem,
    Reduction,
    WeightsHead,
)
from skboost._llboost.linear.subspace import Subspace, empty_subspace, find_subspace
from skboost._llboost.linear.summary import Summary, check_subspace_fits
from skboost._utils import containers
from skboost._utils.backend import Backend, HostArray, choose_device, open_backend
from skboost._utils.blocks import BLOCK_ENTRIES, row_blocks
from skboost._utils.design_matrix import DesignMatrix, ScaledRows, Units
from skboost._utils.groups import group_rows

# Tall sparse rows that are wider than this are not searched for a hidden null space.
MAX_SPARSE_COLUMNS = 2048

# The protected rows that stand for unseen ones.
N_SIMULATED = 256
# Fixes are ruinous if they change this share of those rows' labels.
RUINOUS_SHARE = 0.2


@dataclass(frozen=True)
class HeldDirections(Guarantee):
    """A guarantee that is kept by avoiding the directions ``held``, in ``units``.

    ``summary`` is None where the protected rows were never factorised.
    """

    held: Subspace | None = None
    units: Units | None = None
    summary: Summary | None = None

    @property
    def rank(self) -> int:
        return 0 if self.held is None else self.held.basis.size


def choose_guarantee(
    head: WeightsHead, settings: Settings, units: Units | None, backend: Backend
) -> HeldDirections:
    """Resolve ``rank``, ``preserve`` and ``max_drift`` on the protected rows."""
    rows, rank, preserve = head.protected, settings.rank, settings.preserve
    if head.keeps_outputs is not None:
        return HeldDirections(head.keeps_outputs, preserve == "labels")
    labels = HeldDirections(False, preserve != "outputs", units=units)
    if not settings.holds_directions:
        return labels

    undecided, (n_rows, width) = preserve == "auto" and rank is None, rows.matrix.shape
    if undecided:
        if n_rows > width and (values := _full_spectrum(head, backend)) is not None:
            return replace(labels, spectrum=values * (rows.n_rows / n_rows) ** 0.5)
        low, high = containers.column_range(rows.matrix)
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
    return HeldDirections(held.exact, keeps_labels, spectrum, held, units, summary)


def _full_spectrum(head: WeightsHead, backend: Backend) -> HostArray | None:
    """Return the singular values, if one product shows that no null space is left.

    Columns of zeros do not count.
    """
    matrix = head.protected.matrix
    if sparse.issparse(matrix) and matrix.shape[1] > MAX_SPARSE_COLUMNS:
        return None
    features = DesignMatrix.of(matrix, backend, intercept=head.has_intercept)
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
    sample = np.where(low < high, containers.as_dense(sample), low)
    scaled = ScaledRows(sample, backend, head.has_intercept, units=units)
    rows = backend.asarray(scaled.host())
    # A row of an unseen category leaves the span along the other categories' flags.
    graded = _has_values_between(head.protected.matrix, low, high)
    graded = backend.asarray(np.r_[graded, [0] * head.has_intercept])
    parts = held.remove_from(rows) * graded, rows
    left, whole = (backend.to_host(backend.xp.vecdot(part, part)) for part in parts)
    precision = max(head.precision, containers.precision_of(head.new.matrix.dtype))
    return bool(np.mean(left > max(1e-8, 1e3 * precision) ** 2 * whole) > 0.5)


def _has_values_between(matrix: Any, low: HostArray, high: HostArray) -> HostArray:
    """Mark the columns that take more than two values."""
    if not sparse.issparse(matrix):
        blocks = (matrix[rows] for rows in row_blocks(matrix))
        return np.any([((low < b) & (b < high)).any(axis=0) for b in blocks], axis=0)
    columns, values = matrix.indices, matrix.data
    between = (low[columns] < values) & (values < high[columns])
    return (np.bincount(columns, between, len(low)) > 0) | ((low < 0) & (high > 0))


class WeightsSolver(Solver):
    """Poses a ``problem`` in the ``coordinates`` of what is left to search."""

    #: Whether it works by gradients, and not by draws.
    is_convex: ClassVar[bool]

    guarantee: HeldDirections

    def __init__(self, job: Job, units: Units | None = None) -> None:
        super().__init__(job)
        assert isinstance(job.head, WeightsHead)
        self.head, settings = job.head, job.settings
        self._pose(choose_guarantee(self.head, settings, units, job.backend))
        if not self.has_room and self._may_keep_labels():
            self._keep_labels()

    @classmethod
    @contextmanager
    def backend(cls, head: Head, settings: Settings) -> Iterator[Backend]:
        assert isinstance(head, WeightsHead)
        flops = count_flops(head, settings, convex=cls.is_convex)
        device = choose_device(settings.device, settings.data_gpu, flops)
        with open_backend(device, settings.seed) as backend:
            check_memory(head, settings, backend, convex=cls.is_convex)
            yield backend

    def harm_of_fixes(self, patch: Patch) -> str | None:
        assert patch.step is not None
        learned = 0 if patch.learned is None else patch.learned
        return describe_harm(self.job, patch.step - learned)

    def _may_keep_labels(self) -> bool:
        """Tell whether outputs are kept only because ``preserve="auto"`` saw room."""
        settings = self.job.settings
        automatic = settings.preserve == "auto" and settings.rank is None
        return automatic and self.guarantee.keeps_outputs

    def _keep_labels(self) -> None:
        old = self.guarantee
        self._pose(HeldDirections(False, True, old.spectrum, units=old.units))

    def _protected(self) -> PenalisedRows | None:
        """Return the protected rows, as the head has them, if the search needs them."""
        raise NotImplementedError

    def _reduce(self, reduction: Reduction, protected: PenalisedRows) -> Coordinates:
        """Choose the coordinates for a problem with these protected rows."""
        return reduction.span()

    def _pose(self, guarantee: HeldDirections) -> None:
        """Set the promises, the coordinates and the problem for this guarantee."""
        job, head, rows = self.job, self.head, self.job.training
        self.guarantee = guarantee
        self.promises = guarantee.promises(job, margin=self.is_convex)
        protected = None if guarantee.keeps_outputs else self._protected()

        matrices: dict[str, Any] = {"new": rows.matrix()}
        if job.fixed is not None:
            matrices["fixed"] = job.fixed.matrix
        if protected is not None:
            matrices["protected"] = protected.features.matrix
        held = guarantee.held or empty_subspace(head.weights.shape[1], job.backend)
        layout = held, head.has_intercept, guarantee.units, job.backend
        reduction = Reduction(matrices, *layout, for_draws=not self.is_convex)
        if protected is None:
            self.coordinates = reduction.span()
        else:
            self.coordinates = self._reduce(reduction, protected)
            features = self.coordinates.features["protected"]
            weights = rows.drift_weight * protected.weights
            protected = replace(protected, features=features, weights=weights)
        self.has_room = self.coordinates.size > 0

        features = self.coordinates.features["new"]
        groups = rows.extend(job.new.copies)
        learned = NewRows(features, rows.scores, rows.targets, rows.weights, groups)
        self.problem = Problem(rows.loss, learned, protected)


def within(step: HostArray, gamma: float) -> HostArray:
    """Return the step, shortened if rounding has made it longer than ``gamma``."""
    norm = np.linalg.norm(step)
    return step * (gamma / norm) if norm > gamma else step


def count_flops(head: WeightsHead, settings: Settings, *, convex: bool) -> float:
    """Estimate the work that a GPU would take over, which is none of the sparse."""
    (n_new, width), n_old = head.new.matrix.shape, head.protected.n_rows
    n_products = 1000 if convex else settings.n_candidates / 10
    search = n_products * head.n_outputs * n_new * min(n_new, width)
    dense = not sparse.issparse(head.protected.matrix)
    return 2.0 * dense * (n_old * width * min(n_old, width) + search)


def check_memory(
    head: WeightsHead, settings: Settings, backend: Backend, *, convex: bool
) -> None:
    """Refuse a fit whose float64 arrays would not fit, judging by shapes alone."""
    old, rank, k = head.protected.matrix, settings.rank, head.n_outputs
    (n_old, width), n_new = old.shape, head.new.matrix.shape[0]
    classifies, n_entries = head.classes is not None, containers.count_entries(old)
    tall = settings.preserve == "auto" and (rank is not None or n_old > width)
    may_move = settings.preserve == "labels" or settings.max_drift is not None or tall
    if rank is not None or not may_move:
        check_subspace_fits(n_old, width, n_entries, backend)
    n_held = n_old * (not may_move) if rank is None else min(int(rank), n_old)
    penalised = convex and rank is not None and classifies and head.protected.has_rows
    n_constrained = n_old * (may_move or penalised)
    n_rows = n_new + n_constrained
    size = min(n_rows, max(0, width - n_held))
    # The convex solver leaves many protected rows as they are, and sparse ones sparse.
    n_formed = n_new if convex and n_rows > width else n_rows
    gram = 5 * size**2 + (0 if sparse.issparse(old) else n_formed * width)
    if sparse.issparse(old) and classifies and convex and may_move and rank is None:
        size, n_formed, gram = min(width, n_entries), 0, 4 * n_entries
    n_folds = 4 if convex and settings.gamma == "auto" and classifies else 1
    n_points = 8 if head.new.sample.marks("must_fix").all() else 30 * n_folds
    scores = k * (2 * n_new + 5 * classifies * n_constrained)
    blocks = 2 * min(n_rows * width, 2**18) + n_folds * min(k * n_rows, 2**19)
    search = (2 * n_formed + k * n_points) * size + scores + convex * blocks
    remedy = (
        f"Most of that is for constraining {n_old:,} protected rows. Protect fewer, or "
        "give dense rows to the convex solver, which reads them in blocks."
        if n_constrained > n_new
        else f"Memory grows with the {n_new:,} new rows, times {width:,} features and "
        f"{k:,} output(s). Use fewer new rows or features."
    )
    backend.require_memory("This fit", 8 * (max(search, gram) + 8 * k * width), remedy)


def share_changed(job: Job, step: HostArray) -> float:
    """Estimate the share of unseen rows like the protected whose label it changes."""
    assert isinstance(job.link, DecisionLink)
    before, after = map(job.link.decide, _simulated_scores(job, step))
    return float((before != after).any(axis=0).mean())


def describe_harm(job: Job, step: HostArray) -> str | None:
    """Describe what the step does to unseen rows, if that is ruinous."""
    assert job.fixed is not None
    if isinstance(job.link, DecisionLink):
        share = share_changed(job, step)
        rows = f"about {share:.0%} of other rows like the protected"
        return None if share < RUINOUS_SHARE else f"change the labels of {rows}"
    old, new = _simulated_scores(job, step)
    needed = job.head.scores(job.fixed, step) - job.head.scores(job.fixed)
    drift, error = (float(np.sqrt(np.mean(d**2))) for d in (new - old, needed))
    spread = float(np.sqrt(old.var(axis=1).mean()))
    # A move no larger than the errors that it fixes may well be for the better.
    usual = max(np.clip(error, spread / 2, spread), job.settings.max_drift or 0)
    if spread == 0 or drift <= usual:
        return None
    return (
        f"move other rows like the protected by about {drift:.3g}, where the model's "
        f"outputs spread by {spread:.3g}"
    )


def _simulated_scores(job: Job, step: HostArray) -> tuple[HostArray, HostArray]:
    """Return scores of made-up rows like the protected ones, before and after."""
    head, old = job.head, job.head.protected
    assert isinstance(head, WeightsHead)
    n_rows = len(old.sample)
    most = max(16, min(N_SIMULATED, BLOCK_ENTRIES // head.n_outputs))
    # Only all of a summary's rows together stand for the real ones.
    some = containers.every_nth(n_rows, most if old.has_rows else n_rows)
    rows = old.take(np.arange(n_rows)[some])
    before, after = head.scores(rows), head.scores(rows, step)
    # A few rows are used many times, each with another draw of what they do not show.
    draws = np.arange(max(most, before.shape[1])) % before.shape[1]
    before, after = before[:, draws], after[:, draws]
    moved = np.flatnonzero(step.any(axis=1))
    if (features := head.between_protected(len(draws))) is not None:
        after[moved] = before[moved] + step[moved] @ features.T
    elif len(moved):
        count = old.n_rows if old.has_rows else old.sample.row_weights.sum()
        unshown = _unshown_spread(rows.matrix, count)
        factor: Any = np.linalg.qr((step[moved, : len(unshown)] * unshown).T, mode="r")
        noise = np.random.default_rng(0).standard_normal((len(factor), len(draws)))
        after[moved] += factor.T @ noise
    return before, after


def _unshown_spread(matrix: HostArray, n_rows: float) -> HostArray:
    """Return for each column the spread that a sample of ``n_rows`` does not show.

    That is the diagonal part of its covariance under oracle approximating shrinkage
    (Chen and others, 2010), estimated from some of the rows.
    """
    rows = containers.as_float64(matrix)
    mean, squares = rows.mean(axis=0), (rows**2).mean(axis=0)
    varies = squares - mean**2 > 1e-14 * squares
    spread = np.sqrt(np.where(varies, squares - mean**2, 0.0))
    rows = rows if sparse.issparse(rows) else rows - mean
    rows = rows * (varies / (spread + ~varies))
    gram = safe_sparse_dot(rows, rows.T, dense_output=True) / rows.shape[0]
    gram = gram - gram.mean(axis=0) - gram.mean(axis=1)[:, None] + gram.mean()
    width, energy = varies.sum(), np.sum(gram**2)
    shrinkage = (energy + width**2) / ((n_rows + 1) * max(energy - width, 1e-12))
    return spread * np.sqrt(min(1.0, shrinkage))
