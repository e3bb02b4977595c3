"""A teacher: another model, whose outputs are the targets of a patch.

This is knowledge distillation (Hinton and others, 2015) into the old model's own kind.
``methods`` calls ``taught``, which gives a job another training set. The solvers and
the promises stay as they are. Scores have the shape (n_outputs, n_rows).
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import logit
from sklearn.base import is_classifier

from skboost._llboost.core.head import Head, Sample
from skboost._llboost.core.job import Job, TrainingSet, allowed_rounding
from skboost._llboost.core.links import (
    DecisionLink,
    Identity,
    Link,
    Response,
    Sigmoid,
    Softmax,
)
from skboost._llboost.core.scoring import Scorer
from skboost._llboost.linear.feature_subspace import FeatureSubspace
from skboost._llboost.models import wrappers
from skboost._llboost.models.boosters import check_wrapped
from skboost._llboost.models.corrected import per_class
from skboost._llboost.models.libraries import as_booster_takes, read_objective
from skboost._llboost.models.scores import (
    find_threshold,
    without_correction,
)
from skboost._llboost.models.wrappers import unwrap
from skboost._llboost.trees.head import N_TESTED
from skboost._utils.backend import HostArray
from skboost._utils.blocks import fetch_rows, is_unread
from skboost._utils.containers import ask, count_rows, evenly_spaced, take_rows

# The most protected rows on which the teacher is asked.
MAX_PROTECTED = 10_000
# What is left of the price for moving a protected row, now that it has a target.
DRIFT_WEIGHT = 0.01
# In least squares a row keeps this share of its weight, however sure the teacher is.
LEAST_WEIGHT = 0.02
# The targets have this multiple of the teacher's log-odds, which outweighs the old
# model's noise. At 3 they gain a little more, and the log loss ends above the old one.
SHARPNESS = 2.0
# A label changes only if the teacher prefers another by more than so much in log-odds.
HEAD_START = 0.25
# The log-odds of its label, for a teacher that gives nothing but labels.
LABEL_LEAD = 2.0


def check_teacher(teacher: Any, task: Any) -> None:
    """Raise unless it is a fitted and frozen model for the estimator's task."""
    check_wrapped(teacher)
    if not wrappers.is_frozen(teacher):
        raise ValueError(
            "The teacher is used as it is, and a search would lose its fit by cloning "
            "it. Fit it first, and wrap it in sklearn.frozen.FrozenEstimator."
        )
    wrappers.check_fitted(teacher)
    if not task.accepts(teacher):
        name = type(unwrap(teacher).last).__name__
        raise ValueError(f"The teacher must be a {task.kind}, and {name} is not one.")


def predictions_of(teacher: Any, model: Any, X: Any) -> HostArray:
    """Return the teacher's predictions for the user's rows.

    One that the model cannot give, such as a negative count, is clipped to the others.
    """
    try:
        found = ask(teacher, "predict", _as_it_takes(teacher, X))
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            "The teacher must take the same rows as the model, with the same columns. "
            f"It could not predict them: {error}"
        ) from error
    if not is_classifier(model):
        objective = read_objective((unwrapped := unwrap(model)).original)
        objective.check(classifier=False)
        response = Response(objective.response, 1.0, unwrapped.target_transformers)
        values = found.reshape(len(found), -1)
        if (possible := np.isfinite(response.scores(values.T).T)).any():
            found = values.clip(values[possible].min(), values[possible].max())
    return found[:, 0] if found.shape[1:] == (1,) else found


def check_same_classes(teacher: Any, model: Any) -> None:
    """Raise unless two fitted models have the same classes, or none."""
    theirs, own = (
        np.ravel(getattr(m, "classes_", ())).tolist() for m in (teacher, model)
    )
    if set(theirs) != set(own):
        raise ValueError(
            f"The teacher has the classes {theirs}, and the model has {own}. Train "
            "the teacher on the model's labels."
        )


def taught(job: Job, teacher: Any, protected: Sample | FeatureSubspace) -> Job:
    """Return the job of moving towards the teacher, on new and on protected rows."""
    head, link, settings, new = job.head, job.link, job.settings, job.new
    if head.multilabel:
        raise ValueError("A teacher cannot teach several labels a row. Give y alone.")
    predictions = predictions_of(teacher, head.model, X := new.given.sample.X)
    scores, weights, extra = new.scores, job.scorer.new.weights, None
    aims = _scores_of(teacher, job, X)[:, new.rows]
    pinned = settings.holds_directions and settings.rank is None
    if isinstance(protected, Sample) and not pinned:
        some = evenly_spaced(len(protected), MAX_PROTECTED)
        X = (fetch_rows if is_unread(protected.X) else take_rows)(protected.X, some)
        rows, theirs = head.read(Sample(X)), _scores_of(teacher, job, X)
        old, free = head.scores(rows), np.ones(len(some), dtype=bool)
        if isinstance(link, DecisionLink) and settings.preserve == "labels":
            free = (link.decide(theirs) == link.decide(old)).all(axis=0)
        scores, aims = np.c_[scores, old[:, free]], np.c_[aims, theirs[:, free]]
        weights = np.r_[weights / weights.mean(), np.ones(free.sum())]
        extra = rows.matrix[free]

    if isinstance(link, Softmax):  # which ignores what is added to all classes
        aims = aims - (aims - scores).mean(axis=0)
    if np.allclose(aims, scores, rtol=0, atol=allowed_rounding(head)):
        return replace(job, has_evidence=False)  # or the patch would only sharpen it
    loss, targets = _loss_and_targets(head, link, scores, aims)
    if isinstance(link, DecisionLink) and isinstance(loss, Identity):
        # So that the promises are met at the cost of rows far from any boundary.
        doubt = link.curvature(aims, np) + 1e-300
        weights = weights * (LEAST_WEIGHT + doubt / doubt.mean())
    training = TrainingSet(
        new, loss, scores, targets, weights, extra, DRIFT_WEIGHT, is_noisy=False
    )
    # Labels that only repeat the teacher, as those that stand in for y do, add nothing.
    judge, y = job.judge, new.given.sample.y
    repeats = np.array_equal(y.ravel(), predictions.ravel())
    useless = repeats or head.objective.loss == "unknown"
    if not job.has_evidence or (useless and settings.scoring is None):
        own = targets[:, : len(new.rows)]
        judge = Scorer(head, job.scorer.new, loss, None, job.backend, targets=own)
    return replace(job, training=training, judge=judge, has_evidence=True)


def _loss_and_targets(
    head: Head, link: Link, scores: HostArray, aims: HostArray
) -> tuple[Link, HostArray]:
    """Return a loss that leads to the teacher's decisions, and its targets.

    Least squares recovers a teacher that is linear in the head's own features. A
    correction that is added to the model would waste itself on it, since the two differ
    the most where both are sure. It gets the cross-entropy to sharpened targets.
    """
    if not (isinstance(link, Sigmoid | Softmax) and head.always_has_room):
        return Identity(), aims
    labels, unit = link.decide(scores), link.temperature
    lost = link.leads(scores, labels, np) - link.leads(aims, labels, np)
    start = np.clip(lost, 0, HEAD_START * unit)
    if isinstance(link, Softmax):
        aims = SHARPNESS * (aims + start * (np.arange(len(aims))[:, None] == labels))
    else:
        aims = aims + np.where(labels, start, -start)
        aims = link.threshold + SHARPNESS * (aims - link.threshold)
    return replace(link, scoring=None), link.mean(aims, np)


def _scores_of(teacher: Any, job: Job, X: Any) -> HostArray:
    """Return the scores at which the head would predict what the teacher does."""
    head, link = job.head, job.link
    if isinstance(link, Sigmoid | Softmax):
        return _class_scores(teacher, head, link, X)
    values = predictions_of(teacher, head.model, X).astype(float)
    values = values.reshape(len(values), -1).T
    if len(values) != head.n_outputs or not np.isfinite(values).all():
        raise ValueError(
            f"The teacher must give each row {head.n_outputs} finite prediction(s), as "
            f"the model does. It gives {len(values)}, or some that are not finite."
        )
    return values if head.response is None else head.response.scores(values)


def _class_scores(
    teacher: Any, head: Head, link: Sigmoid | Softmax, X: Any
) -> HostArray:
    """Return the teacher's log-odds, in the head's unit and order of classes.

    If the teacher has a threshold of its own, that is moved onto the head's.
    """
    assert head.classes is not None
    unwrapped = unwrap(teacher)
    inputs = unwrapped.transform(_as_it_takes(teacher, X))
    tested = take_rows(inputs, evenly_spaced(count_rows(inputs), N_TESTED))
    objective = read_objective(unwrapped.original)
    try:
        plain = without_correction(unwrapped, objective, [tested], floored=True)
    except ValueError:  # no scores decide its labels, as under hard voting
        marks = head.classes[:, None] == predictions_of(teacher, head.model, X)
        return _as_scores(link, LABEL_LEAD * link.temperature * marks, centred=True)
    scores, slope = plain.scores(inputs), plain.slope or 1.0
    level = plain.threshold or None
    if (cutter := unwrapped.thresholded) is not None:
        level = find_threshold(cutter, lambda share: logit(share) / slope)[0]
    order = [plain.classes_.tolist().index(each) for each in head.classes.tolist()]
    logits = per_class(scores - (level or 0.0))[:, order].T
    # Scores that come without probabilities have no unit but the head's own.
    logits *= slope * link.temperature if hasattr(plain, "predict_proba") else 1.0
    return _as_scores(link, logits, centred=level is not None)


def _as_scores(
    link: Sigmoid | Softmax, logits: HostArray, *, centred: bool
) -> HostArray:
    """Give two classes one score. If ``centred``, a tie lies on the threshold."""
    if isinstance(link, Softmax):
        return logits
    return np.diff(logits, axis=0) + centred * link.threshold


def _as_it_takes(teacher: Any, X: Any) -> Any:
    unwrapped = unwrap(teacher)
    if unwrapped.steps:
        return X
    return as_booster_takes(unwrapped.original, X, thorough=True)
