"""A head, its rows and a guarantee, as the arrays and constraints that solvers take."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from skboost._llboost.arrays.backend import Backend, HostArray
from skboost._llboost.arrays.rows import Rows
from skboost._llboost.constraints.base import Constraint, LinearConstraint
from skboost._llboost.constraints.drift import MaxDrift, MaxLogDrift
from skboost._llboost.constraints.fixed import FIXED_MARGIN, FixLabels, FixValues
from skboost._llboost.constraints.labels import KEPT_MARGIN, KeepLabels
from skboost._llboost.constraints.outputs import TOLERANCE, KeepOutputs
from skboost._llboost.data.groups import join_groups, merge_copies
from skboost._llboost.data.near_copies import N_COMPARED, find_near_copies
from skboost._llboost.data.settings import Settings
from skboost._llboost.fit.coordinates import Coordinates, Reduction
from skboost._llboost.fit.guarantee import Guarantee
from skboost._llboost.fit.scoring import DistinctRows
from skboost._llboost.heads.base import Head, HeadRows
from skboost._llboost.heads.linear.adapter import as_matrix
from skboost._llboost.links.base import DecisionLink, Link
from skboost._llboost.links.log import Log
from skboost._llboost.solvers.problem import FixedRows, NewRows, Problem, ProtectedRows
from skboost._llboost.subspace.curvature import stand_ins


@dataclass(frozen=True)
class Posed:
    """What the solvers get, and the promises that the last step checks.

    ``fix`` is the promise that the ``fixed_rows`` come out right, and ``fixed`` its
    form for a solver. They are None if no new row has to.
    """

    problem: Problem
    coordinates: Coordinates
    promises: tuple[Constraint, ...]
    fix: Constraint | None
    fixed: FixedRows | None
    fixed_rows: HeadRows | None


@dataclass(frozen=True)
class _Drifting:
    """Protected rows that a step can move, or rows that stand for them."""

    matrix: Any
    weights: HostArray
    scores: HostArray | None = None
    constraints: tuple[LinearConstraint, ...] = ()


def pose(
    head: Head,
    new: DistinctRows,
    link: Link,
    guarantee: Guarantee,
    settings: Settings,
    backend: Backend,
) -> Posed:
    """Pose the problem in the coordinates of what is left to search."""
    promises = _promises(head, link, guarantee, settings)
    drifting = _drifting(head, link, guarantee, promises, settings, backend)
    marks = head.new.sample.marks("must_fix") | head.new.sample.marks("stay_right")
    fixed_rows = head.new.where(marks) if marks.any() else None

    matrices = {"new": new.given.matrix[new.rows]}
    if fixed_rows is not None:
        matrices["fixed"] = fixed_rows.matrix
    if drifting is not None:
        matrices["protected"] = drifting.matrix
    reduction = Reduction(
        matrices, guarantee.held, head.has_intercept, guarantee.units, backend
    )
    if drifting is None or settings.solver == "random":
        coordinates = reduction.span()
    elif head.protected.stored is not None:  # rows that come later need coordinates too
        coordinates = reduction.whole_complement()
    else:
        coordinates = reduction.cheapest(
            iterative=isinstance(link, DecisionLink) and drifting.scores is not None
        )

    features, weights, groups = coordinates.features, new.weights, new.copies
    protected, fixed, fix, lift = None, None, None, 1.0
    if settings.chooses_gamma:
        as_rows = partial(
            Rows, backend=backend, intercept=head.has_intercept, units=guarantee.units
        )
        groups = _groups(head, new, as_rows(matrices["new"]), as_rows)
        if (factor := _to_counts(new.given)) > 1:
            weights, lift = factor * weights, _to_counts(head.protected)
    if drifting is not None:
        protected = ProtectedRows(
            features["protected"],
            lift * drifting.weights,
            drifting.scores,
            drifting.constraints,
        )
    if fixed_rows is not None:
        fix = _fixing(head, fixed_rows, link, settings, backend)
        fixed = FixedRows(features["fixed"], (fix,))
    targets = link.targets(new.y, len(new.scores))
    learned = NewRows(features["new"], new.scores, targets, weights, groups)
    problem = Problem(link, learned, protected)
    return Posed(problem, coordinates, promises, fix, fixed, fixed_rows)


def linear_constraints(
    promises: tuple[Constraint, ...], scores: HostArray, backend: Backend
) -> tuple[LinearConstraint, ...]:
    """Return what a solver needs to keep the promises on rows with these scores."""
    each = (promise.on_rows(scores, backend) for promise in promises)
    return tuple(constraint for constraint in each if constraint is not None)


def _promises(
    head: Head, link: Link, guarantee: Guarantee, settings: Settings
) -> tuple[Constraint, ...]:
    """List what the protected rows are promised."""
    promises: list[Constraint] = []
    if guarantee.held.exact:
        promises.append(KeepOutputs(_allowed_rounding(head)))
    rounding = 4 * head.precision * head.terms
    if guarantee.keeps_labels:
        assert isinstance(link, DecisionLink)
        margin = settings.margin_or(KEPT_MARGIN) * (settings.solver == "convex")
        promises.append(KeepLabels(link, margin, rounding))
    if settings.max_drift is not None:
        kind = MaxLogDrift if isinstance(link, Log) else MaxDrift
        promises.append(kind(settings.max_drift, rounding))
    return tuple(promises)


def _drifting(
    head: Head,
    link: Link,
    guarantee: Guarantee,
    promises: tuple[Constraint, ...],
    settings: Settings,
    backend: Backend,
) -> _Drifting | None:
    """Return the protected rows as the solver needs them, if it does."""
    rows, random = head.protected, settings.solver == "random"
    if guarantee.held.exact or (random and not guarantee.keeps_labels):
        return None
    row_by_row = link.needs_rows and rows.subspace is None
    if guarantee.summary is not None and not (promises or row_by_row):
        return _Drifting(guarantee.summary.rows, guarantee.summary.weights)
    if rows.stored is not None:
        return _Drifting(*stand_ins(rows.stored, head.weights, link, backend))
    weights, scores = rows.sample.row_weights, head.scores(rows)
    if random:  # its draws depend on the order of the rows, and on their copies
        assert isinstance(link, DecisionLink)
        matrix = as_matrix(rows.matrix, whole=True)
        order, totals, _, _ = merge_copies(matrix, link.decide(scores).T, weights)
        return _Drifting(matrix[order], totals, scores[:, order])
    constraints = linear_constraints(promises, scores, backend)
    return _Drifting(rows.matrix, weights, scores if row_by_row else None, constraints)


def _fixing(
    head: Head, rows: HeadRows, link: Link, settings: Settings, backend: Backend
) -> FixLabels | FixValues:
    """Return the promise that these new rows come out right."""
    scores, n_outputs = head.scores(rows), len(head.weights)
    targets = link.targets(head.encode(rows.sample.y), n_outputs)
    if not isinstance(link, DecisionLink):
        if not np.isfinite(needed := link.scores_for(targets) - scores).all():
            raise ValueError("must_fix cannot bring a head with a log link to 0.")
        size = max(np.abs(targets).max(), np.abs(link.mean(scores, np)).max())
        tolerance = max(100 * TOLERANCE * size, _allowed_rounding(head))
        return FixValues(needed, targets, tolerance, backend)
    margins = settings.margin_or(FIXED_MARGIN) * rows.sample.marks("must_fix")
    rounding = 4 * head.precision * head.terms
    return FixLabels(link, scores, targets, margins, rounding, backend)


def _allowed_rounding(head: Head) -> float:
    """Return the most that the rounding of the head's own sums may move a score."""
    # A head of zeros has no scale of its own, but its targets do.
    target = 1.0 if head.classes is not None else np.abs(head.new.sample.y).max()
    return float(64 * head.precision * max(head.terms, 16 * target))


def _groups(
    head: Head, new: DistinctRows, rows: Rows, as_rows: Callable[[Any], Rows]
) -> HostArray:
    """Group the distinct rows: copies, and the user's groups or else near copies."""
    if (given := new.given.sample.groups) is None:
        targets = np.unique(new.y, axis=0, return_inverse=True)[1].ravel()
        old, classes = head.protected.matrix, head.classes is not None
        some = old[:: -(-old.shape[0] // N_COMPARED)]
        others = None if head.protected.subspace else as_rows(some)
        near = find_near_copies(rows, targets, classes=classes, others=others)
        return join_groups(new.copies, near)
    order = np.argsort(new.places, kind="stable")
    joined = join_groups(new.copies[new.places[order]], given[order])
    return joined[np.unique(new.places[order], return_index=True)[1]]


def _to_counts(rows: HeadRows) -> float:
    """Return the factor that makes weights which are shares count as whole rows."""
    if rows.subspace is not None:
        return 1.0
    return max(1.0, 1 / float(rows.sample.row_weights.mean()))
