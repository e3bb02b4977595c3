"""Part of ``boost_model``: promises."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from skboost._llboost.core.constraints import (
    Constraint,
    Findings,
    FixLabels,
    Inequalities,
    KeepLabels,
    LinearConstraint,
    MaxDrift,
    Outputs,
    check_outputs,
    contrast,
    largest,
)
from skboost._llboost.core.links import DecisionLink
from skboost._llboost.linear.convex.projection import Infeasible
from skboost._llboost.linear.convex.search import fix_rows
from skboost._llboost.linear.head import HANDICAP
from skboost._llboost.linear.problem import ConstrainedRows, NewRows, PenalisedRows
from skboost._llboost.models.torch_layer import (
    are_close,
    assign,
    saved,
)
from skboost._torch.batches import read_targets
from skboost._torch.loaders import Samples
from skboost._torch.reading import LayerRows
from skboost._torch.request import Request, Stored
from skboost._utils.backend import Array, HostArray, cpu_backend
from skboost._utils.design_matrix import DesignMatrix
from skboost._utils.rates import most_changes, moved_rows
from skboost.exceptions import ConflictError


def verify(request: Request, promises: Sequence[Constraint]) -> Findings:
    """Run the copy on the protected samples, and on those that had to be fixed."""
    copy, link = request.copy, request.link
    pairs = (pair[1:] for pair in _compared(request, request.protected, "protected"))
    findings = check_outputs(pairs, link, promises)
    if not request.fixed.any():
        return findings
    rows = copy.gather(request.new_data, "new")  # a stream may give another order now
    last, config = request.original.last, getattr(copy.model, "config", None)
    classifies = request.kind != "values"
    _, y = read_targets(
        rows.labels, last.layer.out_features, last.link, config, classifies
    )
    marked = request.fixed[rows.samples]
    scores = rows.scores[marked].T
    fix = request.fix(scores, y[marked], slack=request.rounding)
    unfixed = check_outputs([(Outputs(scores), Outputs(scores))], link, [fix]).broken
    samples = {kind: np.unique(rows.samples[marked][i]) for kind, i in unfixed.items()}
    return replace(findings, broken=findings.broken | samples)


def check_new_rows(request: Request, fitted: Any) -> None:
    """Raise unless the copy gives the new rows the scores that the solver meant.

    Those are the fitted booster's scores on the original's features.
    """
    stored = Stored(request.new_data, request.new.features, request.new.samples)
    for old, new in _read_both(request, stored, "new"):
        meant = old.features @ fitted.coef_.T + fitted.intercept_
        # This leaves room for rounding the weights, and for a GPU's faster products.
        if not are_close(new.scores, meant, max(8 * request.copy.last.eps, 0.005)):
            raise ValueError(
                "The patched copy does not give the new samples the scores that the "
                "solver meant. Either the step is too large for the model's precision: "
                "give a smaller gamma, or use float32. Or the model uses its last "
                "layer in another way for some samples: give that its own weights."
            )


def count_changes(request: Request) -> tuple[int, int]:
    """Return how many samples of the holdout the copy changes, and their number.

    Tokens of one text are not independent, so a text changes if any of them does.
    """
    assert request.holdout is not None
    changed, owners = changed_rows(request, request.booster.max_drift)
    counted = request.holdout.counted
    return len(np.unique(owners[changed & counted])), len(np.unique(owners[counted]))


def changed_rows(request: Request, limit: float | None) -> tuple[HostArray, HostArray]:
    """Mark the holdout's rows that get another label, or a value beyond ``limit``.

    Return too the sample of each row.
    """
    assert request.holdout is not None
    link, parts = request.link, []
    for samples, *pair in _compared(request, request.holdout, "holdout"):
        if isinstance(link, DecisionLink):
            rows = (
                link.decide(o.scores) if o.labels is None else o.labels for o in pair
            )
        else:
            rows = (o.scores for o in pair)
        parts.append((samples, *(each.T for each in rows)))
    owners, old, new = map(np.concatenate, zip(*parts, strict=True))
    if isinstance(link, DecisionLink):
        return (old != new).any(axis=1), owners
    return largest((new - old).T) > limit if limit else moved_rows(old, new), owners


def _compared(
    request: Request, stored: Stored, purpose: str
) -> Iterator[tuple[HostArray, Outputs, Outputs]]:
    """Yield for each batch its rows' samples, and the old and the new outputs."""
    link, n_samples = request.link, 0
    for old, new in _read_both(request, stored, purpose):
        before, after = old.scores.T, new.scores.T
        samples, n_samples = n_samples + new.samples, n_samples + new.n_samples
        if not len(samples):
            continue
        if len(before) == len(after):
            yield samples, Outputs(before), Outputs(after)
            continue
        assert isinstance(link, DecisionLink)  # it grew: compare the old classes
        before = np.vstack([-before, before]) / 2 if len(before) == 1 else before
        was, now = link.decide(before), link.decide(after)
        yield samples, Outputs(before, was), Outputs(after[: len(before)], now)


def _read_both(
    request: Request, stored: Stored, purpose: str
) -> Iterator[tuple[LayerRows, LayerRows]]:
    """Yield each batch's rows in the original and in the copy.

    The original runs again, unless its stored features are known to be this batch's:
    they equal the copy's, or the samples are numbered. It is never taken on trust
    that the copy's features are still the original's.
    """
    original, labelled, n_rows = request.original, purpose == "new", 0
    kept = stored.features if len(stored.owners) else np.zeros(0)  # not of a summary
    for batch in original.batches(stored.data, purpose):
        new = request.copy.read(batch, purpose, labelled=labelled)
        old = kept[n_rows : (n_rows := n_rows + len(new.features))]
        if isinstance(stored.data, Samples) or np.array_equal(old, new.features):
            yield replace(new, features=old, scores=original.last.scores(old).T), new
        else:
            yield original.read(batch, purpose, labelled=labelled), new


# Each model costs passes over the data, so there are few, in a constant ratio.
SHARES = tuple(0.75**n for n in range(14, -1, -1))


def limit_changes(
    request: Request,
    weights: Sequence[Tensor],
    start: Sequence[Tensor],
    restore: Callable[[], bool],
) -> bool:
    """Test the line from ``start`` to the copy's weights, up to the first failure.

    ``restore`` makes a model on it keep the other promises, or says that it cannot;
    it does not see the holdout. Leave the copy at the last model that passed, or else
    at ``start``, and tell whether any did.
    """
    end, passed, failed = saved(weights), None, None
    for share in (0.0, *SHARES) if request.fixed.any() else SHARES:
        assign(weights, [a.lerp(b, share) for a, b in zip(start, end, strict=True)])
        if not restore():
            continue
        n_changed, n_samples = count_changes(request)
        if n_changed > most_changes(n_samples, request.booster.max_change_rate):
            failed = f"{n_changed:,} of the {n_samples:,}"
            break
        passed = saved(weights)
    if passed is None and failed and request.fixed.any():
        raise ConflictError(
            f"The least step that fixes the samples of must_fix changes {failed} of "
            "holdout, which is too many for max_change_rate. Raise that, give a larger "
            "holdout, or fix fewer samples.",
            request.fixed.nonzero()[0],
        )
    assign(weights, passed or start)
    return passed is not None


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


def _restore(request: Request) -> tuple[bool, LayerRows, HostArray]:
    """Mend a trained copy's last layer if that is affine.

    Return whether the promises hold, the copy's new rows, and its protected features.
    """
    copy, old, gamma = request.copy, request.original.last, request.booster.gamma

    def read() -> tuple[LayerRows, HostArray]:
        new = copy.gather(request.new_data, "new")
        return new, copy.store(request.protected.data, "protected")[0]

    if copy.last.is_affine:
        rows = read()
        holds = mend(request, *rows, old.weights())
        if not (holds and copy.last.is_shared):
            return holds, *rows
    elif gamma != "auto":  # mending would have kept this bound on the step
        own = list(copy.last.layer.parameters())
        pairs = list(zip(old.layer.parameters(), own, strict=True))
        norm = sum((b - a).float().square().sum().item() for a, b in pairs) ** 0.5
        assign(own, [a.lerp(b, gamma / max(norm, gamma)) for a, b in pairs])
    # Only a real run can tell now: mending a tied layer has moved its features again.
    return not verify(request, request.promises).broken, *read()
