"""One boost of a fitted head, from top to bottom."""

import math
from dataclasses import dataclass, replace

import numpy as np

from skboost._llboost import conflicts
from skboost._llboost.arrays.backend import (
    Backend,
    choose_device,
    open_backend,
)
from skboost._llboost.arrays.units import choose_units
from skboost._llboost.check import Checked, check_step
from skboost._llboost.guarantee import Guarantee, choose_guarantee
from skboost._llboost.heads.base import Head
from skboost._llboost.links.base import Link
from skboost._llboost.memory import Job
from skboost._llboost.posing import Posed, pose
from skboost._llboost.scoring import DistinctRows, Scorer
from skboost._llboost.searching import Found, search
from skboost._llboost.settings import Settings
from skboost._llboost.solvers.convex.fixing import TooFar, fix_rows
from skboost._llboost.solvers.convex.projection import Infeasible
from skboost._llboost.tasks import Classification, Regression


@dataclass(frozen=True)
class Outcome:
    """What a boost did. Unless ``status`` is "boosted", it says why the head stays."""

    status: str
    checked: Checked
    found: Found
    guarantee: Guarantee
    link: Link
    device: str
    baseline_score: float
    best_score: float


def boost(head: Head, settings: Settings) -> Outcome:
    """Search for a better head that keeps the promises to the protected rows."""
    job = Job.foresee(head, settings)
    device = choose_device(settings.device, settings.data_gpu, job.flops)
    with open_backend(device, settings.seed) as backend:
        _refuse_if_too_large(job, head, backend)

        # Rows are picked for must_fix because they are wrong, so they are no evidence.
        fair = ~head.new.sample.marks("must_fix")
        new = DistinctRows.of(head, head.new.where(fair) if fair.any() else head.new)
        link = head.link(new.scores, new.y, new.weights)
        _check_solver_serves(head, link, settings)
        new, scorer, judge = _scorers(head, new, link, settings, backend)

        guarantee = _guarantee(head, new, settings, backend)
        posed = pose(head, new, link, guarantee, settings, backend)
        if (
            posed.coordinates.size == 0
            and settings.preserve == "auto"
            and settings.rank is None
        ):
            guarantee = guarantee.labels_instead(head, backend)
            posed = pose(head, new, link, guarantee, settings, backend)

        status, found = _learn(head, posed, scorer, judge, settings, bool(fair.any()))
        if posed.fixed is not None:
            status, found = _fix(head, posed, guarantee, settings, status, found)
        if fair.any() and not fair.all():
            whole = DistinctRows.of(head, head.new)
            scorer = _scorers(head, whole, link, settings, backend)[1]

        checked = check_step(head, posed, guarantee, found.perturbation, judge)
        if found.perturbation is not None and checked.perturbation is None:
            status = "rounding"
        step = checked.perturbation
        scores = (
            scorer.baseline,
            scorer.baseline if step is None else scorer.of_model(step),
        )
        return Outcome(status, checked, found, guarantee, link, backend.name, *scores)


def starting_gamma(head: Head, gamma: float | str) -> float:
    """Return the radius that ``gamma`` stands for, or that "auto" starts from."""
    if not isinstance(gamma, str):
        return float(gamma)
    if gamma == "auto" and head.scale == 0:
        return 1 / math.sqrt(head.weights.shape[1])
    return head.scale


def _scorers(
    head: Head, new: DistinctRows, link: Link, settings: Settings, backend: Backend
) -> tuple[DistinctRows, Scorer, Scorer]:
    """Return the rows under any class weights, the scorer to report, and the judge.

    Unless the user gives a scorer, a head with an objective of its own is judged by it.
    """
    usual = (Regression if head.classes is None else Classification).scoring
    scoring = usual if settings.scoring is None else settings.scoring
    judge = scorer = Scorer(head, new, link, scoring, backend)
    weighted = new.reweighted(head.class_weights(new.y, new.weights))
    if settings.scoring is None and (link.scoring != usual or weighted is not new):
        judge = Scorer(head, weighted, link, link.scoring, backend)
    return weighted, scorer, judge


def _check_solver_serves(head: Head, link: Link, settings: Settings) -> None:
    if (
        settings.solver == "random"
        and head.classes is not None
        and link.scoring is None
    ):
        raise ValueError(
            "The random solver cannot serve a threshold, or several labels a row. Use "
            'solver="convex".'
        )


def _refuse_if_too_large(job: Job, head: Head, backend: Backend) -> None:
    """Raise before the protected rows are read, unless a sample shows a cheaper job."""
    settings, n_rows = job.settings, job.n_protected
    if job.n_bytes > backend.memory and (settings.preserve, settings.rank) == (
        "auto",
        None,
    ):
        step = n_rows // (4 * job.n_features)
        if step > 1 and not job.is_sparse:
            sample = head.protected.where(np.arange(n_rows) % step == 0)
            if not choose_guarantee(head, sample, settings, None, backend).keeps_labels:
                job = replace(job, n_constrained=0)
    job.check_fits(backend)


def _guarantee(
    head: Head, new: DistinctRows, settings: Settings, backend: Backend
) -> Guarantee:
    units, protected = None, head.protected
    # A given gamma is a norm in the head's own units.
    if settings.chooses_gamma and head.held is None:
        rows, weights = new.given.matrix[new.rows], protected.sample.row_weights
        units = choose_units(rows, protected.matrix, weights, head.has_intercept)
    return choose_guarantee(head, protected, settings, units, backend)


def _learn(
    head: Head,
    posed: Posed,
    scorer: Scorer,
    judge: Scorer,
    settings: Settings,
    has_evidence: bool,
) -> tuple[str, Found]:
    """Search on the new rows, and keep the step only if the judge likes it better."""
    gamma = starting_gamma(head, settings.gamma)
    nothing = Found(0.0, [(0.0, scorer.baseline)])
    if posed.coordinates.size == 0:
        return "no_direction", nothing
    if gamma == 0:
        return "zero_gamma", nothing
    if math.isnan(scorer.baseline) or not has_evidence:
        return "no_gain", nothing
    found = search(
        posed, judge if settings.solver == "random" else scorer, gamma, settings
    )
    if (step := found.perturbation) is None:
        weak = found.evidence is not None and found.evidence.loss > 0
        return "weak_evidence" if weak else "no_gain", found
    if (norm := np.linalg.norm(step)) > found.gamma:  # by rounding
        step = step * (found.gamma / norm)
    if not judge.beats_head(judge.of_model(step)):
        return "no_gain", replace(found, perturbation=None, point=None)
    return "boosted", replace(found, perturbation=step)


def _fix(
    head: Head,
    posed: Posed,
    guarantee: Guarantee,
    settings: Settings,
    status: str,
    found: Found,
) -> tuple[str, Found]:
    """Move on from what was learned, by the least step that fixes the given rows."""
    assert posed.fixed is not None
    assert posed.fixed_rows is not None
    backend, start = posed.problem.backend, found.point
    learned = None if start is None else posed.problem.new
    if start is None:
        start = backend.zeros(len(head.weights), posed.coordinates.size)
    gamma = None if settings.gamma == "auto" else starting_gamma(head, settings.gamma)
    try:
        point = fix_rows(start, posed.fixed, posed.problem.protected, learned, gamma)
    except TooFar as error:
        raise conflicts.too_far(
            head, posed.fixed_rows, error.rows, gamma or 0.0, error.norm
        ) from None
    except Infeasible as error:
        raise conflicts.clash(
            head, posed.fixed_rows, error.rows, guarantee, settings
        ) from None
    if not (point.size and (step := posed.coordinates.lift(point)).any()):
        return status, found
    radius = float(np.linalg.norm(step)) if gamma is None else gamma
    return "boosted", replace(found, gamma=radius, perturbation=step, point=point)
