"""The least change of a last layer that restores the promises to protected rows."""

from dataclasses import replace

import numpy as np

from skboost._llboost.arrays.backend import Array, HostArray, cpu_backend
from skboost._llboost.arrays.features import Features
from skboost._llboost.constraints.base import (
    Inequalities,
    LinearConstraint,
    Outputs,
    contrast,
)
from skboost._llboost.constraints.drift import MaxDrift
from skboost._llboost.constraints.findings import check_outputs
from skboost._llboost.constraints.fixed import FixLabels
from skboost._llboost.constraints.labels import KeepLabels
from skboost._llboost.heads.torch.reading import LayerRows, Reader
from skboost._llboost.heads.torch.request import Request
from skboost._llboost.solvers.convex.fixing import fix_rows
from skboost._llboost.solvers.convex.projection import Infeasible
from skboost._llboost.solvers.problem import FixedRows, NewRows, PricedRows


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


def read_again(request: Request, copy: Reader) -> tuple[LayerRows, HostArray]:
    """Return a trained copy's new rows, and its features of the protected ones."""
    new = copy.gather(request.new_data, "new")
    return new, copy.store(request.protected.data, "protected")[0]


def mend(request: Request, copy: Reader, new: LayerRows, features: HostArray) -> bool:
    """Write that change into the copy, whose rows these are; False if none exists."""
    old = request.original.last.scores(request.protected.features).astype(float)
    link, promises = request.link(len(old)), request.deep_promises
    # In half precision, all the room that rounding may need would be a large step.
    half = copy.last.layer.weight.element_size() < 4
    for share in (1 / 64, 1 / 16, 1 / 4, 1) if half else (1,):
        if not _project(request, copy, new, features, old, share * request.rounding):
            return False
        outputs = Outputs(old), Outputs(copy.last.scores(features))
        if not check_outputs([outputs], link, promises).broken:
            return True
    return False


def _project(
    request: Request,
    copy: Reader,
    new: LayerRows,
    features: HostArray,
    old: HostArray,
    rounding: float,
) -> bool:
    backend, layer = cpu_backend(0), copy.last.layer
    weights, has_bias = copy.last.weights(), layer.bias is not None

    def rows_of(matrix: HostArray) -> Features:
        return Features.of(matrix, backend, intercept=has_bias)

    scores = rows_of(features).times(weights)
    constraints: list[LinearConstraint] = []
    for promise in request.deep_promises:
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
    protected = PricedRows(
        rows_of(features), np.ones(len(features)), None, tuple(constraints)
    )
    marked = request.fixed[new.samples]
    fixed = FixedRows(rows_of(new.features[:1]), ())
    if marked.any():
        rows = rows_of(new.features[marked])
        fixed = FixedRows(
            rows, (request.fix(rows.times(weights), request.y[marked], 0),)
        )
    # The new rows count in the distance too, so that what was learned stays.
    targets, ones = request.targets(request.y, len(weights)), np.ones(len(new.samples))
    learned = NewRows(rows_of(new.features), new.scores.T, targets, ones, new.samples)
    try:
        weights += fix_rows(np.zeros_like(weights), fixed, protected, learned, None)
    except Infeasible:
        return False
    copy.last.write(copy.model, weights[:, : layer.in_features], weights[:, -1])
    return True
