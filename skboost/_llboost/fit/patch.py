"""One boost of a fitted head, from top to bottom."""

import math
from dataclasses import dataclass, replace

import numpy as np

from skboost._llboost.arrays.backend import Backend
from skboost._llboost.arrays.devices import choose_device, open_backend
from skboost._llboost.arrays.units import choose_units
from skboost._llboost.data.settings import Settings
from skboost._llboost.data.targets import Classification, Regression
from skboost._llboost.fit.guarantee import Guarantee, choose_guarantee
from skboost._llboost.fit.memory import Job
from skboost._llboost.fit.problem import Posed, pose
from skboost._llboost.fit.scoring import DistinctRows, Scorer
from skboost._llboost.fit.solve import Found, search, starting_gamma
from skboost._llboost.fit.steps import Steps
from skboost._llboost.fit.verify import Checked, check_step
from skboost._llboost.heads.base import Head
from skboost._llboost.links.base import Link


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
        job.check_fits(backend)
        return _boost_on(head, settings, backend)


def _boost_on(head: Head, settings: Settings, backend: Backend) -> Outcome:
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
    steps = Steps(head, posed, guarantee, settings, found)
    if fair.any() and not fair.all():
        whole = DistinctRows.of(head, head.new)
        scorer = _scorers(head, whole, link, settings, backend)[1]

    first = steps.found.perturbation
    checked = check_step(head, posed, guarantee, first, judge, steps.mend)
    # What is left on a GPU could not be given back.
    step, found = checked.perturbation, replace(steps.found, point=None, constrain=None)
    if step is not None:
        status = "boosted"
    elif first is not None:
        status = "rounding" if checked.rejected else "no_gain"
    scores = (
        scorer.baseline,
        scorer.baseline if step is None else scorer.of_model(step),
    )
    return Outcome(status, checked, found, guarantee, link, backend.name, *scores)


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
            "The random solver does not support a threshold, or several labels a row. "
            'Use solver="convex".'
        )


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
