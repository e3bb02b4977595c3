"""A patch below the last layer: train, mend, and see if that is any better."""

import warnings
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.data.groups import choose_validation_rows
from skboost._llboost.heads.torch.checking import verify
from skboost._llboost.heads.torch.lessons import Lessons
from skboost._llboost.heads.torch.mending import mend, read_again
from skboost._llboost.heads.torch.path import limit_changes
from skboost._llboost.heads.torch.reading import LayerRows, Reader, last_rows
from skboost._llboost.heads.torch.reporting import describe, report
from skboost._llboost.heads.torch.request import Request
from skboost._llboost.heads.torch.training import Trainer
from skboost._llboost.heads.torch.unfreezing import named_weights, training_only
from skboost._llboost.heads.torch.writing import copy_of
from skboost.exceptions import ConflictError

FEWEST_HELD_OUT, MOST_HELD_OUT = 5, 1000
# Larger steps learn more, but can go too far to be brought back within max_drift.
RATE, RATE_UNDER_MAX_DRIFT = 0.03, 0.01
# The deeper patch must add this share to the last layer's gain.
LEAST_GAIN = 0.01
# While the last layer cannot mend it, training goes on in rounds, at a falling rate.
MOST_ROUNDS, STEPS_A_ROUND, DECAY = 15, 50, 0.85


class NoDeeperPatch(Exception):
    """The last layer's patch has to do. The message says why."""


def patch_deeper(
    request: Request, names: tuple[str, ...], seed: int
) -> tuple[Reader, Any]:
    """Return a copy in which those modules have changed too, and its booster."""
    labels = {"preserve": "labels"} if request.may_keep_labels else {}
    fitted = _quiet_fit(request, gamma=0.0, fixes=False, **labels)  # checks the targets
    learned, held_out = _split(request, seed)
    copy = copy_of(request)
    weights = [*named_weights(copy.model, names), *copy.last.layer.parameters()]
    weights = list(dict.fromkeys(weights))

    lessons = Lessons(request, copy, learned, seed)
    rate = RATE if request.booster.max_drift is None else RATE_UNDER_MAX_DRIFT
    bar = tqdm(desc="LLBoost, training", unit=" steps", leave=False)
    with training_only(copy.model, weights), bar:
        trainer = Trainer(weights, rate, lessons.backward, bar)
        new = _train(trainer, lessons, learned, held_out)
    fitted.n_iter_ = trainer.n_steps
    findings = verify(request, copy, request.deep_promises)
    if findings.broken:
        raise NoDeeperPatch(
            "the mended copy breaks a promise when it is run again, as it does in too "
            "low a precision or under random augmentation"
        )

    old = dict(
        zip(copy.model.parameters(), request.original.model.parameters(), strict=True)
    )
    fitted.status_ = "boosted"
    if request.booster.max_change_rate is not None:
        start = [old[weight].detach() for weight in weights]

        def restore() -> bool:
            return mend(request, copy, *read_again(request, copy))

        if not limit_changes(request, copy, weights, start, restore):
            fitted.status_ = "change_rate"
        new = copy.gather(request.new_data, "new")
        findings = verify(request, copy, request.deep_promises)
    describe(request, fitted, copy, new)
    report(request, fitted, copy, findings)
    fitted.unfrozen_ = tuple(
        name
        for name in names
        if not all(w.equal(old[w]) for w in copy.model.get_submodule(name).parameters())
    )
    return copy, fitted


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


def _train(
    trainer: Trainer, lessons: Lessons, learned: HostArray, held_out: HostArray
) -> LayerRows:
    """Leave the copy trained and mended, and return its new rows."""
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
                f"{score:.3g}{when}, and the last layer's {to_beat:.3g} ({name})"
            )

    check_is_better(copy.gather(lessons.new.read(held_out), "new").features, "")
    lessons.learn_from(np.union1d(learned, held_out))
    trainer.settle(2 * trainer.n_steps // 3, 1.0)
    new = _mended(trainer, lessons)
    check_is_better(new.features[held], " once mended")
    return new


def _mended(trainer: Trainer, lessons: Lessons) -> LayerRows:
    """Train on the rows that break a promise, until the last layer can do the rest."""
    request, copy = lessons.request, lessons.copy
    for n_rounds in range(MOST_ROUNDS):
        new, features = read_again(request, copy)
        if mend(request, copy, new, features):
            return new
        lessons.insist(copy.last.scores(features))
        trainer.settle(STEPS_A_ROUND, DECAY**n_rounds)
    raise NoDeeperPatch(
        "no last layer keeps every promise on the new features. New samples may "
        "contradict protected ones, or the network may be too small for so many"
    )


def _last_layers_score(request: Request, held: HostArray) -> tuple[float, float]:
    """Score a last layer that has learned from the other rows; say what a gain is."""
    try:
        fitted = _quiet_fit(request, rows=~held)
    except ConflictError:
        return -np.inf, 0.0
    heads = fitted, request.original.last.head(request.kind)
    score, old = (_score(request, h, request.new.features[held], held) for h in heads)
    return score, LEAST_GAIN * abs(score - old)


def _score(request: Request, head: Any, features: HostArray, held: HostArray) -> float:
    """Return the user's score, or else the squared error of values or probabilities.

    Accuracy on so few rows is noisy, and the loss punishes a better model's confidence.
    """
    if request.booster.scoring is not None:
        return request.score(head, features, request.y[held])
    scores = (features @ head.coef_.T + head.intercept_).T
    targets = request.targets(request.y[held], len(scores))
    errors = request.link(len(scores)).loss(scores, targets, np)[1]
    return -float(np.mean(np.sum(errors**2, axis=0)))


def _quiet_fit(request: Request, **settings: Any) -> Any:
    with warnings.catch_warnings():  # they would be about a patch that nobody gets
        warnings.simplefilter("ignore")
        return request.fit(max_change_rate=None, **settings)
