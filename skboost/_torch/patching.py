"""The two ways in which ``boost_model`` patches its copy of a model.

``patch_last_layer`` fits the booster on the layer's inputs, and writes the result into
the copy. ``patch_by_training`` fine-tunes it. Both end alike: the real copy is run, and
the booster that is returned reports what that run showed, or else the call raises.
"""

import copy
from contextlib import suppress
from typing import Any

import numpy as np
from sklearn.metrics import get_scorer
from torch import Tensor, nn

from skboost._llboost.core import constraints
from skboost._llboost.core.change_rate import most_changes, rate_attributes
from skboost._llboost.models.torch_layer import LastLayer, assign, snapshot
from skboost._torch import promises, training
from skboost._torch.reading import LayerRows
from skboost._torch.request import Request, trainable_weights
from skboost._utils.backend import HostArray
from skboost.exceptions import ConflictError, HeadKeptWarning, warn

# To judge the harm of fixes, half of the protected samples are left out, or so many.
MOST_LEFT_OUT = 500
# The fixes are refused if they may change this share of those.
RUINOUS_SHARE = 0.15


def patch_last_layer(request: Request) -> Any:
    """Patch the copy's last layer, which is plain, and return the fitted booster.

    ``preserve="auto"`` keeps outputs if the features leave room, but that can take a
    step too large for the model's precision. Then it keeps labels, and in half
    precision it always does.
    """
    if request.preserve != "auto":
        return _fit_and_write(request)
    if not request.copy.last.is_half:
        with suppress(ValueError):  # one with another cause is raised again below
            return _fit_and_write(request)
    return _fit_and_write(request, preserve="labels")


def _fit_and_write(request: Request, **settings: Any) -> Any:
    """Fit the booster, write it into the copy, check that, and repair it or raise."""
    model, last = request.copy.model, request.copy.last
    limit, features = request.booster.max_change_rate, request.protected.features
    # The booster's path is finer than ours. But it would count tokens, and not texts.
    if limit is not None and last.layout != "tokens":
        settings["holdout"] = request.holdout.features[request.unseen]
    fitted = request.fit(**settings)
    if len(fitted.perturbation_) > last.layer.out_features:
        _add_classes(model, last, fitted.classes_)
    last.write(model, fitted.coef_, fitted.intercept_)
    promises.check_new_rows(request, fitted)

    exact = fitted.spectrum_ is not None and fitted.rank_ == len(fitted.spectrum_)
    kept = (constraints.KeepOutputs(request.tolerance),) * exact + request.promises
    counts = promises.count_changes(request) if "holdout" in settings else None
    passes = counts is not None and counts[0] <= most_changes(counts[1], limit)
    findings, boosted = promises.verify(request, kept), fitted.status_ == "boosted"
    # Rounding the weights may break a promise. A repair would break that of outputs.
    repairs = boosted and bool(findings.broken) and not exact

    def restore() -> bool:
        origin = _origin(fitted)
        return not repairs or promises.repair(request, request.new, features, origin)

    if repairs or (limit is not None and boosted and not passes):
        if limit is None:
            restore()
        else:
            weights, start = _least_step(request, fitted)
            if not promises.limit_changes(request, weights, start, restore):
                fitted.status_ = "change_rate"
        _copy_last_layer(request, fitted, request.new)
        findings, counts = promises.verify(request, kept), None
    fitted.unfrozen_ = ()
    return _report(request, fitted, findings, counts)


def _add_classes(model: nn.Module, last: LastLayer, classes: HostArray) -> None:
    """Give the copy's layer, and its config if it has one, an output for each class."""
    layer, n_old, n_classes = last.layer, last.layer.out_features, len(classes)
    if classes.tolist() != list(range(n_classes)) or last.link == "sigmoid":
        raise ValueError(
            f"The layer cannot grow to the classes {classes.tolist()}. New labels must "
            "go on counting from its last output, and the model must not end in a "
            "sigmoid."
        )
    layer.out_features = n_classes
    for name, old in list(layer.named_parameters()):
        grown = old.new_zeros(n_classes, *old.shape[1:])
        setattr(layer, name, nn.Parameter(grown, old.requires_grad))
    for attributes in map(vars, model.modules()):
        if attributes.get("num_labels") == n_old:
            attributes["num_labels"] = n_classes
        config: Any = attributes.get("config")
        if len(names := getattr(config, "id2label", None) or {}) == n_old:
            names = names if n_old > 1 else {}
            config.id2label = {i: names.get(i, f"LABEL_{i}") for i in range(n_classes)}
            config.label2id = {name: i for i, name in config.id2label.items()}


def _origin(fitted: Any) -> HostArray:
    """Return the weights that a booster's step starts from, with any added classes."""
    step = fitted.perturbation_
    weights = np.column_stack([fitted.coef_, fitted.intercept_ + np.zeros(len(step))])
    return np.asarray(weights[:, : step.shape[1]] - step)


def _least_step(request: Request, fitted: Any) -> tuple[list[Any], list[Tensor]]:
    """Return the layer's weights, and their values after the least step.

    That step makes the fixes, if there are any, and nothing else. The promises are
    convex, so they hold on the way from there to the booster's step.
    """
    last, start = request.copy.last, _origin(fitted)
    if request.fixed.any():
        kept = {"preserve": fitted.preserve_} if request.kind != "values" else {}
        least = request.fit(request.fixed[request.new.samples], **kept).perturbation_
        start[: len(least)] += least
    weights = list(last.layer.parameters())
    pairs = zip(weights, last.split(start), strict=False)  # there may be no bias
    return weights, [weight.new_tensor(part) for weight, part in pairs]


def patch_by_training(request: Request, seed: int) -> Any:
    """Train the copy's unfrozen modules and its last layer, and return the booster.

    After a ``TrainingFailed``, the copy is as it was.
    """
    model, limit = request.copy.model, request.booster.max_change_rate
    # A fit without a step checks the targets, and gives a booster to report with.
    labels = {"preserve": "labels"} if request.preserve == "auto" else {}
    fitted = training.quiet_fit(request, gamma=0.0, fixes=False, **labels)
    names = *request.unfrozen, request.copy.last.name
    owned = {name: trainable_weights(model, name) for name in names}
    weights = list(dict.fromkeys(weight for own in owned.values() for weight in own))
    start = snapshot(weights)
    try:
        new, fitted.n_iter_ = training.train(request, weights, seed)
        if (findings := promises.verify(request, request.promises)).broken:
            raise training.TrainingFailed(
                "the repaired copy breaks a promise in its own precision"
            )
        if request.fixed.any() and request.booster.gamma == "auto" and not limit:
            end = snapshot(weights)
            assign(weights, start)
            _check_harm(request, weights, seed)
            assign(weights, end)
    except training.TrainingFailed:
        assign(weights, start)
        raise

    def restore() -> bool:
        return training.repair_trained(request)[0]

    fitted.status_ = "boosted"
    if limit is not None:
        if not promises.limit_changes(request, weights, start, restore):
            fitted.status_ = "change_rate"
        new = request.copy.gather(request.new.data)
        findings = promises.verify(request, request.promises)
    _copy_last_layer(request, fitted, new)
    moved = {w for w, old in zip(weights, start, strict=True) if not w.equal(old)}
    fitted.unfrozen_ = tuple(n for n in request.unfrozen if moved & set(owned[n]))
    return _report(request, fitted, findings)


def _check_harm(request: Request, weights: list[Any], seed: int) -> None:
    """Raise if the fixes are likely to ruin other samples like the protected ones.

    No held-out new samples vouch for a fix. So a second training run, from the old
    weights, leaves some protected samples out, and they stand for those that nobody
    listed. A single protected sample cannot be split, and gives no estimate.
    """
    if (n_samples := request.protected.n_samples) < 2:
        return
    trial = copy.copy(request)
    order = np.random.default_rng(seed).permutation(n_samples)
    parts = map(np.sort, np.split(order, [min(n_samples // 2, MOST_LEFT_OUT)]))
    left_out, trial.protected = map(request.protected.take, parts)
    training.train(trial, weights, seed)
    # A value counts as ruined beyond max_drift, and half the spread of the outputs.
    spread = request.original.last.scores(left_out.features).std(axis=1).mean()
    limit = max(spread / 2, request.booster.max_drift or 0)
    changed, _ = promises.find_changes(trial, left_out, limit)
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


def _copy_last_layer(request: Request, fitted: Any, new: LayerRows) -> None:
    """Make the booster's head the copy's last layer. ``new`` has the copy's rows."""
    last, origin = request.copy.last, _origin(fitted)
    head, weights = last.head(request.kind), last.weights()
    width = new.features.shape[1]
    fitted.estimator_, fitted.perturbation_ = head.estimator, weights - origin
    fitted.coef_, fitted.intercept_ = weights[:, :width], weights[:, width:].sum(axis=1)
    fitted.gamma_ = float(np.linalg.norm(fitted.perturbation_))
    fitted.change_path_ = None  # that of its own fit does not lead here
    # Rows to fix were picked for being wrong, so they count only if no others do.
    fixed = request.fixed[new.samples]
    rows = fixed if fixed.all() else ~fixed
    scorer, y = get_scorer(fitted.scoring or fitted._task.scoring), request.y[rows]
    old_head = request.original.last.head(request.kind)
    fitted.best_score_ = float(scorer(head, new.features[rows], y))
    fitted.baseline_score_ = float(scorer(old_head, request.new.features[rows], y))
    if fitted.status_ == "change_rate":
        warn(
            "The model is unchanged: even the shortest step changes too many samples "
            "of holdout. Raise max_change_rate, or give a larger holdout.",
            HeadKeptWarning,
        )


def _report(
    request: Request, fitted: Any, findings: constraints.Findings, counts: Any = None
) -> Any:
    """Raise if the copy breaks a promise. Otherwise return the booster, up to date.

    ``counts`` is the result of ``count_changes`` for this copy, if that is known.
    """
    broken, limit = findings.broken, request.booster.max_change_rate

    def message(fault: str, remedy: str) -> str:
        return (
            f"In {request.copy.last.dtype}, the patched copy {fault}. {remedy}, run "
            "the model in a higher precision, or switch off any random augmentation."
        )

    for kind in broken.keys() & {constraints.FixLabels, constraints.FixValues}:
        unfixed = np.unique(broken[kind])
        fault = f"leaves {len(unfixed)} sample(s) of must_fix wrong"
        raise ConflictError(message(fault, "Raise the margin"), unfixed)
    if broken:
        n_rows = len(np.unique(np.concatenate(list(broken.values()))))
        fault = (
            f"breaks its promise to {n_rows:,} protected row(s), and moves an output "
            f"by {findings.drift:.3g}"
        )
        flips = constraints.KeepLabels in broken
        remedy = "Raise the margin" if flips else "Allow it with max_drift"
        raise ValueError(message(fault, remedy))
    if request.holdout is not None:
        n_changed, n_samples = counts or promises.count_changes(request)
        if limit is not None and n_changed > most_changes(n_samples, limit):
            raise ValueError(message("changes too much of holdout", "Raise the limit"))
        vars(fitted).update(rate_attributes(n_changed, n_samples, limit))
    fitted.train_drift_ = findings.drift
    if request.kind != "values":
        fitted.n_flips_ = findings.n_flips
    return fitted
