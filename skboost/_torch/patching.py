"""Part of ``boost_model``: patching."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from skboost._llboost.core.constraints import (
    Findings,
    FixLabels,
    FixValues,
    KeepLabels,
    KeepOutputs,
)
from skboost._llboost.models.torch_layer import LastLayer, assign, saved
from skboost._torch.promises import (
    _restore,
    changed_rows,
    check_new_rows,
    count_changes,
    limit_changes,
    mend,
    verify,
)
from skboost._torch.reading import LayerRows
from skboost._torch.request import Request, Stored, named_weights
from skboost._torch.training import NoDeeperPatch, _quiet_fit, _trained
from skboost._utils.backend import HostArray
from skboost._utils.rates import most_changes, rate_bound
from skboost.exceptions import ConflictError, HeadKeptWarning, warn


def grow(model: nn.Module, last: LastLayer, classes: HostArray) -> None:
    """Give the copy's layer, and its config if it has one, an output for each class."""
    n_classes = len(classes)
    if classes.tolist() != list(range(n_classes)) or last.link == "sigmoid":
        raise ValueError(
            f"The layer cannot grow to the classes {classes.tolist()}. New labels must "
            "go on counting from its last output, and the model must not end in a "
            "sigmoid."
        )
    layer = last.layer
    n_old, layer.out_features = layer.out_features, n_classes
    for name, old in list(layer.named_parameters()):
        grown = old.new_zeros(n_classes, *old.shape[1:])
        setattr(layer, name, nn.Parameter(grown, old.requires_grad))
    for module in model.modules():
        if vars(module).get("num_labels") == n_old:
            module.num_labels = n_classes  # type: ignore[assignment]
        config = vars(module).get("config")
        if len(names := getattr(config, "id2label", None) or {}) == n_old:
            assert config is not None
            names = names if n_old > 1 else {}
            config.id2label = {i: names.get(i, f"LABEL_{i}") for i in range(n_classes)}
            config.label2id = {name: i for i, name in config.id2label.items()}


# To judge the harm of fixes, half of the protected samples are left out, or so many.
MOST_LEFT_OUT = 500
# The fixes are refused if they may change this share of those.
RUINOUS_SHARE = 0.15


def patch_deeper(request: Request, names: tuple[str, ...], seed: int) -> Any:
    """Train those modules of the copy and its last layer, and return its booster."""
    copy, booster, limit = (
        request.copy,
        request.booster,
        request.booster.max_change_rate,
    )
    labels = {"preserve": "labels"} if getattr(booster, "preserve", 0) == "auto" else {}
    fitted = _quiet_fit(request, gamma=0.0, fixes=False, **labels)  # checks the targets
    weights = list(dict.fromkeys(named_weights(copy.model, (*names, copy.last.name))))
    start = saved(weights)
    try:
        new, fitted.n_iter_ = _trained(request, weights, seed)
        if (findings := verify(request, request.promises)).broken:
            raise NoDeeperPatch("the mended copy breaks a promise in its own precision")
        if request.fixed.any() and booster.gamma == "auto" and not limit:
            end = saved(weights)
            assign(weights, start)
            _check_harm(request, weights, seed)
            assign(weights, end)
    except NoDeeperPatch:
        assign(weights, start)
        raise

    fitted.status_ = "boosted"
    if limit is not None:
        if not limit_changes(request, weights, start, lambda: _restore(request)[0]):
            fitted.status_ = "change_rate"
        new = copy.gather(request.new_data, "new")
        findings = verify(request, request.promises)
    describe(request, fitted, new)
    report(request, fitted, findings)
    moved = {w for w, old in zip(weights, start, strict=True) if not w.equal(old)}
    fitted.unfrozen_ = tuple(
        n for n in names if moved & {*named_weights(copy.model, [n])}
    )
    return fitted


def _check_harm(request: Request, weights: list[Any], seed: int) -> None:
    """Raise if the fixes are likely to ruin other samples like the protected ones.

    No held-out new samples vouch for a fix. So a second training run, from the old
    weights, leaves some protected samples out, and they stand for those that nobody
    listed. A single protected sample cannot be split, and gives no estimate.
    """
    protected: Any = request.protected
    if (n_samples := protected.data.n_samples) < 2:
        return
    order = np.random.default_rng(seed).permutation(n_samples)
    parts = []
    for samples in map(np.sort, np.split(order, [min(n_samples // 2, MOST_LEFT_OUT)])):
        rows = np.isin(protected.owners, samples)
        owners = np.searchsorted(samples, protected.owners[rows])
        parts.append(
            Stored(protected.data.take(samples), protected.features[rows], owners)
        )
    trial = replace(request, holdout=parts[0], protected=parts[1])
    _trained(trial, weights, seed)
    # A value counts as ruined beyond max_drift, and half the spread of the outputs.
    spread = request.original.last.scores(parts[0].features).std(axis=1).mean()
    changed, _ = changed_rows(trial, max(spread / 2, request.booster.max_drift or 0))
    # The model has often learned these rows, so they change less readily than unseen
    # ones. For that, and for chance, add 1.5 standard errors to the count.
    n_changed = changed.sum()
    if n_changed + 1.5 * n_changed**0.5 >= RUINOUS_SHARE * len(changed):
        raise ConflictError(
            "The fixes are likely to ruin other rows like the protected: training on "
            f"them changed {n_changed:,} of {len(changed):,} that it left out. Check "
            "their labels, fix fewer, protect more, or leave out any unfreeze. To "
            "accept the step, give a numeric gamma, or max_change_rate and a holdout.",
            np.flatnonzero(request.fixed),
        )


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
