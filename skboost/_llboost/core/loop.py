"""The loop: solve, check the real model, add the rows that broke, and repeat.

This is constraint generation, with the returned model as the oracle. So nothing is
reported that was not measured on the model that the user gets. ``methods`` calls
``solve``, which also refuses a step that is likely to ruin rows that nobody listed.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score

from skboost._llboost.core.constraints import (
    Findings,
    KeepOutputs,
    Outputs,
    check_outputs,
)
from skboost._llboost.core.head import Step
from skboost._llboost.core.held_out import MIN_GROUPS
from skboost._llboost.core.job import Job, Patch, Solver, allowed_rounding
from skboost._llboost.core.links import DecisionLink
from skboost._llboost.core.messages import lost_to_rounding
from skboost._utils.containers import evenly_spaced, every_nth, stack_rows
from skboost.exceptions import ConflictError

# The shares of a step that are tried. The first few only round it another way.
LENGTHS = (1 - 1e-6, 1 - 1e-5, 1 - 1e-4, 0.999, 0.99, 0.9, 0.7, 0.5, 0.25, 0.1, 0.01)

MAX_CHECKED_ROWS = 200
# New rows are a segment if a forest tells them from the protected ones this well.
SEGMENT_AUC, MAX_TESTED = 0.9, 512
ACCEPT = (
    "To accept the step, give gamma a number, or limit it with holdout and "
    "max_change_rate."
)


def solve(solver: Solver, *, may_be_picked: bool) -> tuple[Solver, Patch]:
    """Return a patch that does no ruinous harm, and the solver that found it."""
    try:
        check_harm(solver, patch := find_patch(solver), may_be_picked=may_be_picked)
        return solver, patch
    except ConflictError:
        if (other := solver.fallback()) is None:
            raise
    return solve(other, may_be_picked=may_be_picked)


def find_patch(solver: Solver) -> Patch:
    """Return a better model that keeps every promise, or else a copy of the user's."""
    patch = _learn(solver)
    patch = replace(patch, learned=patch.step)
    return keep_promises(solver, patch if solver.job.fix is None else solver.fix(patch))


def keep_promises(solver: Solver, patch: Patch) -> Patch:
    """Build the user's model, and change the step until that keeps every promise.

    On the rows that it has seen, a solver keeps them in exact sums. Shortening its step
    is for ties, for rounding in the model's own precision, and for what the head hid.
    """
    job, lengths, step, rejected = solver.job, iter(LENGTHS), patch.step, None
    while step is not None:
        model = job.head.patched(step)
        findings = verify(solver, model, step)
        if not findings.broken:
            return replace(patch, step=step, model=model, findings=findings)
        if rejected is None and (again := solver.add(patch, findings)):
            patch, step = again, again.step
        else:
            rejected, length = findings, next(lengths, None)
            if length is None or {KeepOutputs, type(job.fix)} & set(findings.broken):
                break  # a shorter step would not help
            assert patch.step is not None
            step = length * patch.step
        if job.fix is None and not job.judge.gains(step):
            break
    reason = "rounding" if rejected else patch.reason
    return unchanged(solver, replace(patch, reason=reason, rejected=rejected))


def _learn(solver: Solver) -> Patch:
    """Search on the new rows, and keep the step only if the judge likes it better."""
    job = solver.job
    nothing = Patch(trials=[(0.0, job.scorer.baseline)])
    if not solver.has_room:
        return replace(nothing, reason="no_direction")
    if job.gamma == 0:
        return replace(nothing, reason="zero_gamma")
    if math.isnan(job.scorer.baseline) or not job.has_evidence:
        return nothing
    patch = solver.learn()
    if patch.step is None and patch.evidence is not None and patch.evidence.loss > 0:
        return replace(patch, reason="weak_evidence")
    return patch if job.judge.gains(patch.step) else replace(patch, step=None)


def verify(solver: Solver, model: Any, step: Step | None) -> Findings:
    """Run a patched model on the protected rows, and on those that had to be fixed."""
    job, head = solver.job, solver.job.head
    findings = head.protected.compare(
        head, model, step, job.link, solver.promises, job.backend
    )
    if step is not None and not findings.broken:
        _check_scores(job, model, step)
        X = head.protected.sample.X
        if (after := head.other_reading(model, X)) is not None:
            readings = head.other_reading(head.model, X), after
            old, new = (Outputs(head.predictions(each)) for each in readings)  # type: ignore[arg-type]
            other = check_outputs([(old, new)], job.link, solver.promises)
            findings = replace(
                findings, broken=Findings.merge([findings, other]).broken
            )
    if job.fix is None or job.fixed is None:
        return findings
    unfixed = head.compare(model, job.fixed.sample.X, job.link, [job.fix]).broken
    return replace(findings, broken=findings.broken | unfixed)


def _check_scores(job: Job, model: Any, step: Step) -> None:
    """Raise unless the model gives new rows the scores that the solver meant.

    That catches any setting of a library under which a patch is read in another way.
    """
    head = job.head
    rows = head.new.take(evenly_spaced(len(head.new.sample), MAX_CHECKED_ROWS))
    old, meant = (head.predictions(head.scores(rows, each)) for each in (None, step))
    real = np.hstack([each.scores for each in head.outputs(model, rows.sample.X)])
    if len(head.objective.levels) > 1:  # the model may put quantiles in order
        real, meant = np.sort(real, axis=0), np.sort(meant, axis=0)
    allowed = allowed_rounding(head) + 1e-3 * np.abs(meant - old).max()
    if not (error := np.abs(real - meant).max()) <= allowed:
        raise ValueError(
            "The patched model's outputs for the new rows are off by up to "
            f"{error:.3g} from those that were fitted, so it reads the patch in "
            "another way. Switch off any setting that changes how it predicts, or give "
            "kernel='laplacian', which leaves the model as it is."
        )


def unchanged(solver: Solver, patch: Patch) -> Patch:
    """Give the step up for a copy of the user's model, which is verified too."""
    job, model = solver.job, solver.job.head.patched(None)
    findings = verify(solver, model, None)
    if set(findings.broken) - {type(job.fix)}:
        raise ValueError(
            "A copy of the model gives the protected rows other outputs than the model "
            f"itself, by up to {findings.drift:.3g}, so nothing can be guaranteed. "
            "Switch off whatever is random in its transformers or layers."
        )
    if findings.broken:
        raise lost_to_rounding(job, findings, patch.rejected)
    return replace(patch, step=None, model=model, findings=findings)


def check_harm(solver: Solver, patch: Patch, *, may_be_picked: bool) -> None:
    """Raise for a ruinous step, unless the user has set a limit of their own.

    The new rows ``may_be_picked`` for being wrong, unless a split has chosen them, or
    they bring a new class.
    """
    job = solver.job
    limited = job.settings.max_change_rate is not None or job.settings.is_limited_later
    if limited or job.gamma is not None or patch.step is None:
        return
    if patch.learned is not None and may_be_picked:
        _check_fair_sample(job)
    must_fix = job.head.new.sample.marks("must_fix")
    if must_fix.any() and (harm := solver.harm_of_fixes(patch)):
        raise ConflictError(
            f"The fixes take a step that is likely to {harm}. Fix fewer rows, protect "
            f"more, or give trees=True (to boost_model, unfreeze instead). {ACCEPT}",
            job.head.new.sample.places(np.flatnonzero(must_fix)),
        )


def _check_fair_sample(job: Job) -> None:
    """Raise if the new rows are nearly all mistakes, and lie among the protected ones.

    The patch has learned to overturn the labels of rows like the new ones. Unless those
    are a segment of their own, it does that to rows like the protected ones too.
    """
    link, new = job.link, job.new
    if not isinstance(link, DecisionLink):
        return
    labels, decided = link.targets(new.y, len(new.scores)), link.decide(new.scores)
    right = float(np.mean(decided == labels))
    chance = 1 / 2 if len(labels) == len(new.scores) else 1 / len(new.scores)
    if right < chance / 2 and len(new.y) >= MIN_GROUPS and not _is_segment(job):
        raise ValueError(
            f"The model is right on only {right:.0%} of the new rows, and they do not "
            "stand apart from the protected ones, so learning from them would overturn "
            "many right labels. Rows that were picked for being wrong are no fair "
            "sample: give the rows that it gets right too, or correct just these with "
            f"must_fix=True. {ACCEPT}"
        )


def _is_segment(job: Job) -> bool:
    """Run a two-sample test: the out-of-bag AUC of a forest that tells rows apart."""
    head, parts = job.head, []
    if not head.protected.has_rows:
        return False
    for rows in head.protected, job.new.given:
        points = head.points(rows)
        parts.append(points[every_nth(points.shape[0], MAX_TESTED)])
    is_new = np.repeat([False, True], [part.shape[0] for part in parts])
    forest = RandomForestClassifier(
        50, max_features=0.3, oob_score=True, random_state=0
    )
    votes = forest.fit(stack_rows(*parts), is_new).oob_decision_function_
    return roc_auc_score(is_new, votes[:, 1]) >= SEGMENT_AUC
