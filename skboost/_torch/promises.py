"""Holding the patched copy to its promises, by running it on the user's data.

The rules are those of the estimators: ``core.constraints`` and ``core.change_rate``
judge old and new outputs, and this module supplies a network's. Where a promise is
broken, ``repair`` projects the last layer onto the constraints, which is a quadratic
program. ``limit_changes`` keeps ``max_change_rate`` by fixed-sequence testing.
``training`` and ``patching`` call these.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from skboost._llboost.core import constraints
from skboost._llboost.core.change_rate import changed_rows, most_changes
from skboost._llboost.core.constraints import Findings, Outputs, check_outputs
from skboost._llboost.core.links import DecisionLink
from skboost._llboost.linear.convex.projection import Infeasible
from skboost._llboost.linear.convex.search import fix_rows
from skboost._llboost.linear.head import HANDICAP
from skboost._llboost.linear.problem import ConstrainedRows, NewRows, PenalisedRows
from skboost._llboost.models.torch_layer import are_close, assign, snapshot
from skboost._torch.loaders import IndexedSamples
from skboost._torch.reading import LayerRows
from skboost._torch.request import Request
from skboost._utils.backend import Array, HostArray, cpu_backend
from skboost._utils.design_matrix import DesignMatrix
from skboost.exceptions import ConflictError

# The shares of a step that are tested against max_change_rate. Each costs passes over
# the data, so there are few, in a constant ratio.
STEP_SHARES = tuple(0.75**n for n in range(14, -1, -1))
# The shares of the worst rounding that a repair leaves room for. In half precision, all
# of it would take a large step, so less is tried first.
ROUNDING_SHARES = 1 / 64, 1 / 16, 1 / 4, 1


def verify(request: Request, promises: Sequence[constraints.Constraint]) -> Findings:
    """Run the copy on the protected samples, and on those that had to be fixed.

    A broken promise lists protected rows, and a broken fix the sample of each row.
    """
    pairs = _outputs(request, request.protected, "protected")
    findings = check_outputs((pair[1:] for pair in pairs), request.link, promises)
    if not request.fixed.any():
        return findings
    rows = request.copy.gather(request.new.data)  # a stream may have another order now
    _, y = request.original.targets(rows.labels, request.kind != "values")
    marked = request.fixed[rows.samples]
    outputs = Outputs(rows.scores[marked].T)
    fix = request.fix(outputs.scores, y[marked], slack=request.rounding)
    unfixed = check_outputs([(outputs, outputs)], request.link, [fix])
    broken = findings.broken | unfixed.at(rows.samples[marked]).broken
    return replace(findings, broken=broken)


def check_new_rows(request: Request, fitted: Any) -> None:
    """Raise unless the copy gives the new rows the scores that the solver meant.

    Those are the fitted booster's scores on the original's features.
    """
    for old, new in _read_both(request, request.new, "new"):
        meant = old.features @ fitted.coef_.T + fitted.intercept_
        # This leaves room for rounding the weights, and for a GPU's faster products.
        if not are_close(new.scores, meant, max(8 * request.copy.last.eps, 0.005)):
            raise ValueError(
                "The patched copy does not give the new samples the scores that the "
                "solver meant. Either the step is too large for the model's precision: "
                "give a smaller gamma, or use float32. Or the model uses its last "
                "layer in another way for some samples: give that its own weights."
            )


def find_changes(
    request: Request, rows: LayerRows, limit: float | None
) -> tuple[HostArray, HostArray]:
    """Mark the rows that get another label, or a value that moves beyond ``limit``.

    Return the marks and the rows' samples, each of shape (n_rows,).
    """
    parts = [
        (samples, *(o.scores.T if o.labels is None else o.labels.T for o in pair))
        for samples, *pair in _outputs(request, rows, "holdout")
    ]
    samples, old, new = map(np.concatenate, zip(*parts, strict=True))
    return changed_rows(old, new, request.kind != "values", limit), samples


def count_changes(request: Request) -> tuple[int, int]:
    """Return how many unseen samples of the holdout the copy changes, of how many.

    Tokens of one text are not independent, so a text changes if any of them does.
    """
    changed, samples = find_changes(request, request.holdout, request.booster.max_drift)
    unseen = request.unseen
    return len(np.unique(samples[changed & unseen])), len(np.unique(samples[unseen]))


def _outputs(
    request: Request, rows: LayerRows, role: str
) -> Iterator[tuple[HostArray, Outputs, Outputs]]:
    """Yield for each batch its rows' samples, and the old and the new outputs.

    If the layer has gained classes, those may win a label, but have no old scores.
    """
    link = request.link
    for old, new in _read_both(request, rows, role):
        if not len(new.samples):
            continue
        before, after = old.scores.T, new.scores.T
        was = now = None
        if isinstance(link, DecisionLink):
            before = _two_logits(before) if len(before) == 1 < len(after) else before
            was, now = link.decide(before), link.decide(after)
        yield new.samples, Outputs(before, was), Outputs(after[: len(before)], now)


def _two_logits(logit: HostArray) -> HostArray:
    """Turn a binary classifier's scores, of shape (1, n_rows), into one a class."""
    return np.vstack([-logit, logit]) / 2


def _read_both(
    request: Request, rows: LayerRows, role: str
) -> Iterator[tuple[LayerRows, LayerRows]]:
    """Yield each batch's rows in the original and in the copy.

    The original runs again, unless its stored features are known to be this batch's:
    they equal the copy's, or the samples are numbered. It is never taken on trust
    that the copy's features are still the original's.
    """
    original, n_rows = request.original, 0
    stored = rows.features if len(rows.samples) else np.zeros(0)  # a summary has none
    for new in request.copy.stream(rows.data, role):
        old = stored[n_rows : (n_rows := n_rows + len(new.features))]
        if isinstance(rows.data, IndexedSamples) or np.array_equal(old, new.features):
            yield replace(new, features=old, scores=original.last.scores(old).T), new
        else:
            yield original.read(new.data, role), new


def limit_changes(
    request: Request,
    weights: Sequence[Tensor],
    start: Sequence[Tensor],
    restore: Callable[[], bool],
) -> bool:
    """Test the line from ``start`` to the copy's ``weights``, up to the first failure.

    ``restore`` makes a model on that line keep the other promises, or says that it
    cannot. It must not see the holdout. Leave the copy at the last model that passed,
    or else at ``start``, and tell whether any did.
    """
    end, passed, failed = snapshot(weights), None, None
    for share in (0.0, *STEP_SHARES) if request.fixed.any() else STEP_SHARES:
        assign(weights, [a.lerp(b, share) for a, b in zip(start, end, strict=True)])
        if not restore():
            continue
        n_changed, n_samples = count_changes(request)
        if n_changed > most_changes(n_samples, request.booster.max_change_rate):
            failed = f"{n_changed:,} of the {n_samples:,}"
            break
        passed = snapshot(weights)
    if passed is None and failed and request.fixed.any():
        raise ConflictError(
            f"The least step that fixes the samples of must_fix changes {failed} of "
            "holdout, which is too many for max_change_rate. Raise that, give a larger "
            "holdout, or fix fewer samples.",
            np.flatnonzero(request.fixed),
        )
    assign(weights, passed or start)
    return passed is not None


def repair(
    request: Request, new: LayerRows, features: HostArray, origin: HostArray
) -> bool:
    """Change the copy's affine last layer as little as keeps every promise.

    ``new`` has the copy's new rows, and ``features`` its protected ones, of shape
    (n_rows, n_features). A numeric gamma bounds the layer's distance from the weights
    ``origin``, of shape (n_outputs, n_features + has_bias). Tell whether that worked.
    """
    last, backend = request.copy.last, cpu_backend(0)
    gamma = None if request.booster.gamma == "auto" else request.booster.gamma
    old = request.original.last.scores(request.protected.features).astype(float)
    if len(origin) > len(old):  # added classes start below the old ones
        old = _two_logits(old) if len(old) == 1 else old
        added = [old.mean(axis=0) - HANDICAP] * (len(origin) - len(old))
        old = np.vstack([old, *added])

    has_bias, marked = last.layer.bias is not None, request.fixed[new.samples]
    design = partial(DesignMatrix.of, backend=backend, intercept=has_bias)
    old_rows, fixed_rows = design(features), design(new.features[marked])
    # The distance is the drift of the new rows too, so that what was learned stays.
    targets, ones = request.targets(request.y), np.ones(len(new.samples))
    learned = NewRows(design(new.features), new.scores.T, targets, ones, new.samples)
    for share in ROUNDING_SHARES if last.is_half else (1,):
        # The solver bounds its step's own norm, so a gamma needs steps from the origin.
        base = last.weights() if gamma is None else origin
        kept = _kept(request, old, old_rows.times(base), share * request.rounding)
        protected = PenalisedRows(old_rows, np.ones(len(features)), None, kept)
        fixed = ConstrainedRows(design(new.features[:1]), ())
        if marked.any():
            fix = request.fix(fixed_rows.times(base), request.y[marked])
            fixed = ConstrainedRows(fixed_rows, (fix,))
        try:
            step = fix_rows(last.weights() - base, fixed, protected, learned, gamma)
        except Infeasible:
            return False
        last.write(request.copy.model, *last.split(base + step))
        outputs = Outputs(old), Outputs(last.scores(features))
        if not check_outputs([outputs], request.link, request.promises).broken:
            return True
    return False


def _kept(
    request: Request, old: HostArray, scores: HostArray, rounding: float
) -> tuple[constraints.LinearConstraint, ...]:
    """Return the promises as constraints on a step, with room for this ``rounding``.

    The protected rows had the scores ``old``, and have ``scores`` before the step. Both
    have the shape (n_outputs, n_rows).
    """
    kept: list[constraints.LinearConstraint] = []
    for promise in request.promises:
        if isinstance(promise, constraints.MaxDrift):
            kept.append(OffsetConstraint(promise, scores - old))
        else:  # as for a fix, even a row that was nearly tied gets room for rounding
            kept.append(old_labels_lead(promise, old, scores, rounding))
    return tuple(kept)


def old_labels_lead(
    promise: Any, old: HostArray, scores: HostArray, rounding: float, extra: float = 0.0
) -> constraints.FixLabels:
    """Turn a ``KeepLabels`` into a constraint on a step from ``scores``.

    The labels of the scores ``old`` have to lead as promised, and by ``extra`` more.
    """
    link, labels = promise.link, promise.link.decide(old)
    leads = np.minimum(link.leads(old, labels, np), promise.margin) + extra
    return constraints.FixLabels(link, scores, labels, leads, rounding, cpu_backend(0))


class OffsetConstraint(constraints.LinearConstraint):
    """A constraint on rows whose scores have already changed by ``offsets``."""

    def __init__(self, constraint: constraints.MaxDrift, offsets: HostArray) -> None:
        self.constraint, self.offsets = constraint, offsets

    def shortfalls(self, rows: slice, change: Array) -> Array:
        return self.constraint.shortfalls(rows, change + self.offsets[:, rows])

    def inequalities(self, rows: HostArray, change: HostArray) -> Any:
        worst = self.constraint.inequalities(rows, change + self.offsets[:, rows])
        used = constraints.contrast(self.offsets[:, rows], worst.up, worst.down)
        return replace(worst, bounds=worst.bounds - used)
