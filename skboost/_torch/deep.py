"""A patch by training: train, mend the last layer, and see if that is any better.

It serves ``unfreeze``, and a last layer that is tied or not affine, which no linear
solver can patch.
"""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from skboost._llboost.models.torch_layer import assign, saved
from skboost._llboost.roles import choose_validation_rows
from skboost._torch.checking import changed_rows, verify
from skboost._torch.lessons import Lessons
from skboost._torch.mending import mend
from skboost._torch.path import limit_changes
from skboost._torch.reading import LayerRows, last_rows
from skboost._torch.reporting import describe, report
from skboost._torch.request import Request, Stored
from skboost._torch.training import Trainer
from skboost._torch.unfreezing import named_weights, training_only
from skboost._utils.backend import HostArray
from skboost.exceptions import ConflictError

FEWEST_HELD_OUT, MOST_HELD_OUT = 5, 1000
# To judge the harm of fixes, half of the protected samples are left out, or so many.
MOST_LEFT_OUT = 500
# The fixes are refused if they may change this share of those.
RUINOUS_SHARE = 0.15
# Larger steps learn more, but can go too far to be brought back within max_drift.
RATE, RATE_UNDER_MAX_DRIFT = 0.03, 0.01
# The deeper patch must add this share to the last layer's gain.
LEAST_GAIN = 0.01
# While the last layer cannot mend it, training goes on in rounds, at a falling rate.
MOST_ROUNDS, STEPS_A_ROUND, DECAY = 15, 50, 0.85


class NoDeeperPatch(Exception):
    """Training gave no patch, and the copy is as it was. The message says why."""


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


def _split(request: Request, seed: int) -> tuple[HostArray, HostArray]:
    """Return the new samples to learn from and to hold out; none is a fix."""
    new, share = request.new, request.booster.validation_fraction
    rows = last_rows(new.samples)
    rows = rows[~request.fixed[new.samples[rows]]]
    samples, features = new.samples[rows], new.features[rows]
    n_distinct = len(np.unique(features, axis=0))
    if round(share * n_distinct) < FEWEST_HELD_OUT:
        if request.fixed.any():
            return samples, samples[:0]
        raise NoDeeperPatch(
            f"{n_distinct} distinct new samples are too few to hold some out. Give "
            "more, or pass must_fix=True"
        )
    share, strata = min(share, MOST_HELD_OUT / n_distinct), np.zeros(len(samples))
    held = choose_validation_rows(
        features, strata, None, share, np.random.RandomState(seed)
    )
    return samples[~held], samples[held]


def _trained(request: Request, weights: list[Any], seed: int) -> tuple[LayerRows, int]:
    """Leave the copy trained and mended. Return its new rows, and the steps taken."""
    learned, held_out = _split(request, seed)
    lessons = Lessons(request, learned, seed)
    rate = RATE if request.booster.max_drift is None else RATE_UNDER_MAX_DRIFT
    bar = tqdm(desc="LLBoost, training", unit=" steps", leave=False)
    with training_only(request.copy.model, weights), bar:
        trainer = Trainer(weights, rate, lessons.backward, bar)
        return _train(trainer, lessons, learned, held_out), trainer.n_steps


def _train(
    trainer: Trainer, lessons: Lessons, learned: HostArray, held_out: HostArray
) -> LayerRows:
    """Train until the held-out loss stops falling, then on all samples, and mend."""
    request, copy = lessons.request, lessons.copy
    if not len(held_out):
        fixed = np.flatnonzero(request.fixed)
        trainer.learn(lambda: lessons.loss_of(fixed), len(fixed))
        return _mended(trainer, lessons)

    trainer.learn(lambda: lessons.loss_of(held_out), len(held_out))
    held = np.isin(request.new.samples, held_out)
    to_beat, least_gain = _last_layers_score(request, held)

    def check_is_better(features: HostArray, when: str) -> None:
        score = _score(request, copy.last.head(request.kind), features, held)
        if not score > to_beat + least_gain:
            name = request.booster.scoring or "negative squared error"
            raise NoDeeperPatch(
                f"on {len(held_out):,} held-out new samples the deeper patch scores "
                f"{score:.3g}{when}, against {to_beat:.3g} without it ({name})"
            )

    check_is_better(copy.gather(lessons.new.read(held_out), "new").features, "")
    lessons.learn_from(np.union1d(learned, held_out))
    trainer.settle(2 * trainer.n_steps // 3, 1.0)
    new = _mended(trainer, lessons)
    check_is_better(new.features[held], " once mended")
    return new


def _mended(trainer: Trainer, lessons: Lessons) -> LayerRows:
    """Train on the rows that break a promise, until the last layer can do the rest."""
    for n_rounds in range(MOST_ROUNDS):
        holds, new, features = _restore(lessons.request)
        if holds:
            return new
        lessons.insist(lessons.copy.last.scores(features))
        trainer.settle(STEPS_A_ROUND, DECAY**n_rounds)
    raise NoDeeperPatch(
        "no last layer keeps every promise on the new features. New samples may "
        "contradict protected ones, or the network may be too small for so many"
    )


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


def _last_layers_score(request: Request, held: HostArray) -> tuple[float, float]:
    """Score a last layer that has learned from the other rows; say what a gain is.

    If no solver can patch that layer, the model as it is has to be beaten.
    """
    features = request.new.features[held]
    old = _score(request, request.original.last.head(request.kind), features, held)
    if not request.copy.last.is_plain:
        return old, 0.0
    try:
        fitted = _quiet_fit(request, rows=~held)
    except ConflictError:
        return -np.inf, 0.0
    score = _score(request, fitted, features, held)
    return score, LEAST_GAIN * abs(score - old)


def _score(request: Request, head: Any, features: HostArray, held: HostArray) -> float:
    """Return the user's score, or else the squared error of values or probabilities.

    Accuracy on so few rows is noisy, and the loss punishes a better model's confidence.
    """
    if request.booster.scoring is not None:
        return request.score(head, features, request.y[held])
    scores = (features @ head.coef_.T + head.intercept_).T
    errors = request.link.loss(scores, request.targets(request.y[held]), np)[1]
    return -float(np.mean(np.sum(errors**2, axis=0)))


def _quiet_fit(request: Request, **settings: Any) -> Any:
    with warnings.catch_warnings():  # they would be about a patch that nobody gets
        warnings.simplefilter("ignore")
        return request.fit(max_change_rate=None, **settings)
