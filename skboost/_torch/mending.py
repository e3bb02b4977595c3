"""The least change of a last layer that restores the promises to protected rows."""

from dataclasses import replace

import numpy as np

from skboost._llboost.core.constraints import (
    FixLabels,
    Inequalities,
    KeepLabels,
    LinearConstraint,
    MaxDrift,
    Outputs,
    check_outputs,
    contrast,
)
from skboost._llboost.linear.convex.projection import Infeasible
from skboost._llboost.linear.convex.search import fix_rows
from skboost._llboost.linear.head import HANDICAP
from skboost._llboost.linear.problem import ConstrainedRows, NewRows, PenalisedRows
from skboost._torch.reading import LayerRows
from skboost._torch.request import Request
from skboost._utils.backend import Array, HostArray, cpu_backend
from skboost._utils.design_matrix import DesignMatrix


class Moved(LinearConstraint):
    """A constraint on rows whose scores have already changed by ``offsets``."""

    def __init__(self, constraint: LinearConstraint, offsets: HostArray) -> None:
        self.constraint, self.offsets = constraint, offsets

    def shortfalls(self, rows: slice, change: Array) -> Array:
        return self.constraint.shortfalls(rows, change + self.offsets[:, rows])

    def inequalities(self, rows: HostArray, change: HostArray) -> Inequalities:
        offsets = self.offsets[:, rows]
        worst = self.constraint.inequalities(rows, change + offsets)
        return replace(
            worst, bounds=worst.bounds - contrast(offsets, worst.up, worst.down)
        )


def mend(
    request: Request, new: LayerRows, features: HostArray, origin: HostArray
) -> bool:
    """Write that change into the copy's affine last layer; False if none exists.

    ``new`` and ``features`` are the copy's new rows, and its features of the protected
    ones. A numeric gamma bounds the layer's distance from the weights ``origin``.
    """
    last = request.copy.last
    old = request.original.last.scores(request.protected.features).astype(float)
    if len(origin) > len(old):  # added classes start below the old ones
        old = np.vstack([-old, old]) / 2 if len(old) == 1 else old
        old = np.vstack(
            [old, *[old.mean(axis=0) - HANDICAP] * (len(origin) - len(old))]
        )
    # In half precision, all the room that rounding may need would be a large step.
    for share in (1 / 64, 1 / 16, 1 / 4, 1) if request.is_half else (1,):
        if not _project(request, new, features, old, origin, share * request.rounding):
            return False
        outputs = Outputs(old), Outputs(last.scores(features))
        if not check_outputs([outputs], request.link, request.promises).broken:
            return True
    return False


def _project(
    request: Request,
    new: LayerRows,
    features: HostArray,
    old: HostArray,
    origin: HostArray,
    rounding: float,
) -> bool:
    """Move the layer until the promises hold, with room for this much rounding."""
    backend, copy, layer = cpu_backend(0), request.copy, request.copy.last.layer
    gamma = None if request.booster.gamma == "auto" else request.booster.gamma
    # The solver bounds its step's own norm, so under a gamma that starts at the origin.
    weights, has_bias = (
        copy.last.weights() if gamma is None else origin,
        layer.bias is not None,
    )

    def rows_of(matrix: HostArray) -> DesignMatrix:
        return DesignMatrix.of(matrix, backend, intercept=has_bias)

    scores = rows_of(features).times(weights)
    constraints: list[LinearConstraint] = []
    for promise in request.promises:
        if isinstance(promise, KeepLabels):
            # As for a fix, even a row that was nearly tied gets room for rounding.
            link, labels = promise.link, promise.link.decide(old)
            leads = np.minimum(link.leads(old, labels, np), promise.margin)
            constraints.append(
                FixLabels(link, scores, labels, leads, rounding, backend)
            )
        else:
            assert isinstance(promise, MaxDrift)
            constraints.append(Moved(promise, scores - old))
    protected = PenalisedRows(
        rows_of(features), np.ones(len(features)), None, tuple(constraints)
    )
    marked = request.fixed[new.samples]
    fixed = ConstrainedRows(rows_of(new.features[:1]), ())
    if marked.any():
        rows = rows_of(new.features[marked])
        fixed = ConstrainedRows(
            rows, (request.fix(rows.times(weights), request.y[marked], 0),)
        )
    # The new rows count in the distance too, so that what was learned stays.
    targets, ones = request.targets(request.y), np.ones(len(new.samples))
    learned = NewRows(rows_of(new.features), new.scores.T, targets, ones, new.samples)
    try:
        step = copy.last.weights() - weights
        weights = weights + fix_rows(step, fixed, protected, learned, gamma)
    except Infeasible:
        return False
    copy.last.write(copy.model, weights[:, : layer.in_features], weights[:, -1])
    return True
