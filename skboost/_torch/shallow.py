"""A patch of the last layer alone: the booster's fit, written into a copy."""

from contextlib import suppress
from typing import Any

from torch import Tensor

from skboost._llboost.core.constraints import KeepOutputs
from skboost._torch.checking import check_new_rows, count_changes, verify
from skboost._torch.mending import mend
from skboost._torch.path import limit_changes
from skboost._torch.reporting import describe, origin_of, report
from skboost._torch.request import Request
from skboost._torch.writing import grow
from skboost._utils.rates import most_changes


def patch_last_layer(request: Request) -> Any:
    """Patch the copy's last layer, which is plain, and return its booster.

    ``preserve="auto"`` keeps outputs if the features leave room, but that can take a
    step too large for the model's precision. Then it keeps labels, and in half
    precision it always does.
    """
    if getattr(request.booster, "preserve", None) != "auto":
        return _patch(request)
    if not request.is_half:
        with suppress(ValueError):  # one with another cause is raised again below
            return _patch(request)
    return _patch(request, preserve="labels")


def _patch(request: Request, **settings: Any) -> Any:
    """Fit the booster, write it into the copy, check that, and mend it or raise."""
    copy, holdout, limit = (
        request.copy,
        request.holdout,
        request.booster.max_change_rate,
    )
    # The booster would count tokens, which are not independent.
    by_booster = limit is not None and copy.last.layout != "tokens"
    if holdout is not None and by_booster:
        fitted = request.fit(holdout=holdout.features[holdout.counted], **settings)
    else:
        fitted = request.fit(max_change_rate=None, **settings)
    if len(fitted.perturbation_) > copy.last.layer.out_features:
        grow(copy.model, copy.last, fitted.classes_)
    copy.last.write(copy.model, fitted.coef_, fitted.intercept_)
    check_new_rows(request, fitted)

    exact = fitted.spectrum_ is not None and fitted.rank_ == len(fitted.spectrum_)
    promises = (KeepOutputs(request.tolerance),) * exact + request.promises
    counts = count_changes(request) if by_booster else None
    passes = counts is not None and counts[0] <= most_changes(counts[1], limit)
    findings, boosted = verify(request, promises), fitted.status_ == "boosted"
    rounded = boosted and bool(findings.broken) and not exact

    def restore() -> bool:
        rows = request.new, request.protected.features
        return not rounded or mend(request, *rows, origin_of(fitted))

    if rounded or (limit is not None and boosted and not passes):
        if limit is None:
            restore()
        elif not limit_changes(request, *_line(request, fitted), restore):
            fitted.status_ = "change_rate"
        describe(request, fitted, request.new)
        findings, counts = verify(request, promises), None
    report(request, fitted, findings, counts)
    fitted.unfrozen_ = ()
    return fitted


def _line(request: Request, fitted: Any) -> tuple[list[Any], list[Tensor]]:
    """Return the layer's weights, and their values after the least step.

    The promises are convex, so they hold on the way from there.
    """
    layer, start = request.copy.last.layer, origin_of(fitted)
    if request.fixed.any():
        kept = {"preserve": fitted.preserve_} if request.kind != "values" else {}
        rows = request.fixed[request.new.samples]
        least = request.fit(rows, max_change_rate=None, **kept).perturbation_
        start[: len(least)] += least
    weights = list(layer.parameters())
    pairs = zip(weights, (start[:, : layer.in_features], start[:, -1]), strict=False)
    return weights, [weight.new_tensor(part) for weight, part in pairs]
