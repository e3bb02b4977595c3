"""What the copy really does, as the booster's attributes or as an error."""

from typing import Any

import numpy as np

from skboost._llboost.core.constraints import Findings, FixLabels, FixValues, KeepLabels
from skboost._torch.checking import count_changes
from skboost._torch.reading import LayerRows
from skboost._torch.request import Request
from skboost._utils.backend import HostArray
from skboost._utils.rates import most_changes, rate_bound
from skboost.exceptions import ConflictError, HeadKeptWarning, warn


def origin_of(fitted: Any) -> HostArray:
    """Return the weights that a booster's step starts from, with any added classes."""
    step = fitted.perturbation_
    weights = np.column_stack([fitted.coef_, fitted.intercept_ + np.zeros(len(step))])
    return np.asarray(weights[:, : step.shape[1]] - step)


def describe(request: Request, fitted: Any, new: LayerRows) -> None:
    """Make the booster's head the copy's last layer; ``new`` has the copy's rows."""
    origin, copy = origin_of(fitted), request.copy
    head, fair = copy.last.head(request.kind), ~request.fixed[new.samples]
    rows = fair if fair.any() else ~fair
    weights, width = copy.last.weights(), new.features.shape[1]
    fitted.estimator_, fitted.perturbation_ = head.estimator, weights - origin
    fitted.coef_, fitted.intercept_ = weights[:, :width], weights[:, width:].sum(axis=1)
    fitted.change_path_ = None  # that of its own fit does not lead here
    fitted.gamma_ = float(np.linalg.norm(fitted.perturbation_))
    fitted.best_score_ = request.score(head, new.features[rows], request.y[rows])
    old = request.original.last.head(request.kind), request.new.features[rows]
    fitted.baseline_score_ = request.score(*old, request.y[rows])
    if fitted.status_ == "change_rate":
        warn(
            "The model is unchanged: even the shortest step changes too many samples "
            "of holdout. Raise max_change_rate, or give a larger holdout.",
            HeadKeptWarning,
        )


def report(
    request: Request,
    fitted: Any,
    findings: Findings,
    counts: tuple[int, int] | None = None,
) -> None:
    """Raise if the copy breaks a promise. Otherwise record what it does."""
    broken, limit = findings.broken, request.booster.max_change_rate

    def blame(fault: str, remedy: str) -> str:
        return (
            f"In {request.copy.last.dtype}, the patched copy {fault}. {remedy}, run "
            "the model in a higher precision, or switch off any random augmentation."
        )

    if (unfixed := broken.get(FixLabels, broken.get(FixValues))) is not None:
        fault = f"leaves {len(unfixed)} sample(s) of must_fix wrong"
        raise ConflictError(blame(fault, "Raise the margin"), unfixed)
    if broken:
        n_rows = len(np.unique(np.concatenate(list(broken.values()))))
        fault = (
            f"breaks its promise to {n_rows:,} protected row(s), and moves an output "
            f"by {findings.drift:.3g}"
        )
        remedy = (
            "Raise the margin" if KeepLabels in broken else "Allow it with max_drift"
        )
        raise ValueError(blame(fault, remedy))
    if request.holdout is not None:
        n_changed, n_samples = counts or count_changes(request)
        if limit is not None and n_changed > most_changes(n_samples, limit):
            raise ValueError(blame("changes too much of holdout", "Raise the limit"))
        fitted.change_rate_ = n_changed / n_samples
        fitted.change_rate_bound_ = limit or rate_bound(n_changed, n_samples)
    fitted.train_drift_ = findings.drift
    if request.kind != "values":
        fitted.n_flips_ = findings.n_flips
