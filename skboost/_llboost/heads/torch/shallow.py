"""A patch of the last layer alone: the booster's fit, written into a copy."""

from typing import Any

from torch import Tensor

from skboost._change_rate import most_changes
from skboost._llboost.heads.torch.checking import count_changes, verify
from skboost._llboost.heads.torch.mending import mend
from skboost._llboost.heads.torch.path import limit_changes
from skboost._llboost.heads.torch.reading import Reader
from skboost._llboost.heads.torch.reporting import describe, origin_of, report
from skboost._llboost.heads.torch.request import Request
from skboost._llboost.heads.torch.writing import copy_of


def patch_last_layer(request: Request) -> tuple[Reader, Any]:
    """Return a copy in which only the last layer has changed, and its booster."""
    holdout, limit = request.holdout, request.booster.max_change_rate
    # The booster would count tokens, which are not independent.
    by_booster = limit is not None and request.original.last.layout != "tokens"
    if holdout is not None and by_booster:
        fitted = request.fit(holdout=holdout.features)
    else:
        fitted = request.fit(max_change_rate=None)
    copy = copy_of(request, getattr(fitted, "classes_", None))
    copy.last.write(copy.model, fitted.coef_, fitted.intercept_)

    exact = fitted.spectrum_ is not None and fitted.rank_ == len(fitted.spectrum_)
    labels = getattr(fitted, "preserve_", None) == "labels"
    promises = request.promises(outputs=exact, labels=labels)

    counts = count_changes(request, copy) if by_booster else None
    passes = counts is not None and counts[0] <= most_changes(counts[1], limit)
    findings = verify(request, copy, promises)
    rounded = bool(findings.broken) and not exact and _may_mend(request, fitted)

    def restore() -> bool:
        return not rounded or mend(
            request, copy, request.new, request.protected.features
        )

    if rounded or (limit is not None and fitted.status_ == "boosted" and not passes):
        if limit is None:
            restore()
        elif not limit_changes(request, copy, *_line(request, fitted, copy), restore):
            fitted.status_ = "change_rate"
        describe(request, fitted, copy, request.new)
        findings, counts = verify(request, copy, promises), None
    report(request, fitted, copy, findings, counts)
    fitted.unfrozen_ = ()
    return copy, fitted


def _may_mend(request: Request, fitted: Any) -> bool:
    """Tell whether nothing but the promises restricts a step that rounding spoilt."""
    booster, old = request.booster, request.original.last.layer
    free = booster.rank is None and booster.gamma == "auto"
    return bool(
        free
        and fitted.status_ == "boosted"
        and len(fitted.perturbation_) == old.out_features
    )


def _line(
    request: Request, fitted: Any, copy: Reader
) -> tuple[list[Any], list[Tensor]]:
    """Return the layer's weights, and their values after the least step.

    The promises are convex, so they hold on the way from there.
    """
    layer, start = copy.last.layer, origin_of(fitted)
    if request.fixed.any():
        kept = {"preserve": fitted.preserve_} if request.kind != "values" else {}
        rows = request.fixed[request.new.samples]
        least = request.fit(rows, max_change_rate=None, **kept).perturbation_
        start[: len(least)] += least
    weights = list(layer.parameters())
    pairs = zip(weights, (start[:, : layer.in_features], start[:, -1]), strict=False)
    return weights, [weight.new_tensor(part) for weight, part in pairs]
