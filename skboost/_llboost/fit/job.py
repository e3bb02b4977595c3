"""What every solver starts from: the head, its link, and the new rows' roles."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from skboost._llboost.arrays.backend import Backend
from skboost._llboost.constraints.fixed import FIXED_MARGIN, FixLabels, FixValues
from skboost._llboost.constraints.outputs import TOLERANCE
from skboost._llboost.data.settings import Settings
from skboost._llboost.data.targets import Classification, Regression
from skboost._llboost.fit.scoring import DistinctRows, Scorer
from skboost._llboost.heads.base import Head, HeadRows
from skboost._llboost.heads.objectives.links import class_weights
from skboost._llboost.heads.responses import Response
from skboost._llboost.links.base import DecisionLink, Link


@dataclass(frozen=True)
class Job:
    """One fit, before any solver has seen it.

    Attributes
    ----------
    new : DistinctRows
        The rows to learn from, under the model's class weights. Rows of ``must_fix``
        were picked for being wrong, so they are here only if there are no others, and
        then ``has_evidence`` is false.
    scorer, judge : Scorer
        What is reported of those rows, and what a step has to improve on them.
    fixed, fix : HeadRows and Constraint, or None
        The new rows that have to come out right, and the promise that they do.
    """

    head: Head
    settings: Settings
    backend: Backend
    link: Link
    new: DistinctRows
    has_evidence: bool
    scorer: Scorer
    judge: Scorer
    fixed: HeadRows | None
    fix: FixLabels | FixValues | None

    @classmethod
    def of(cls, head: Head, settings: Settings, backend: Backend) -> Self:
        """Ask the head for its link, and give the new rows their roles."""
        fair = ~head.new.sample.marks("must_fix")
        new = DistinctRows.of(head, head.new.where(fair) if fair.any() else head.new)
        head.objective.check_rows(
            learns=bool(fair.any()),
            has_scorer=settings.scoring is not None,
            has_weights=head.new.sample.weights is not None,
        )
        link = head.link(new.scores, new.y, new.weights)

        usual = (Regression if head.classes is None else Classification).scoring
        scoring = usual if settings.scoring is None else settings.scoring
        judge = scorer = Scorer(head, new, link, scoring, backend)
        weighted = new.reweighted(
            class_weights(head.objective, head.classes, new.y, new.weights)
        )
        # Without the user's scorer, a model with its own objective is judged by that.
        if settings.scoring is None and (link.scoring != usual or weighted is not new):
            judge = Scorer(head, weighted, link, link.scoring, backend)

        marks = ~fair | head.new.sample.marks("stay_right")
        fixed = head.new.where(marks) if marks.any() else None
        fix = None if fixed is None else _fixing(head, fixed, link, settings, backend)
        roles = weighted, bool(fair.any()), scorer, judge, fixed, fix
        return cls(head, settings, backend, link, *roles)

    @property
    def gamma(self) -> float | None:
        """The limit on the step's norm, or None if the solver is to choose one."""
        gamma = self.settings.gamma
        if isinstance(gamma, str):
            return self.head.scale if gamma == "scale" else None
        return float(gamma)


def sum_rounding(head: Head) -> float:
    """Return what the rounding of the model's own sums usually moves a score by."""
    return 4 * head.precision * head.terms


def allowed_rounding(head: Head) -> float:
    """Return the most that it may move a score that is said to stay."""
    # A head of zeros has no scale of its own, but its targets do.
    target = 1.0 if head.classes is not None else np.abs(head.new.sample.y).max()
    return float(64 * head.precision * max(head.terms, 16 * target))


def _fixing(
    head: Head, rows: HeadRows, link: Link, settings: Settings, backend: Backend
) -> FixLabels | FixValues:
    """Return the promise that these new rows come out right."""
    scores = head.scores(rows)
    targets = link.targets(head.encode(rows.sample.y), head.n_outputs)
    if not isinstance(link, DecisionLink):
        response = head.response or Response("identity")
        targets = rows.sample.y.reshape(-1, head.n_outputs).T
        needed = response.scores(targets) - scores
        if len(beyond := targets[~np.isfinite(needed)]):
            raise ValueError(
                f"must_fix cannot bring this model to {beyond[0]:g}, which its link "
                "never predicts. Give a target just inside its range."
            )
        size = max(np.abs(targets).max(), np.abs(response.predict(scores)).max())
        tolerance = max(100 * TOLERANCE * size, allowed_rounding(head))
        return FixValues(needed, targets, tolerance, backend)
    margins = settings.margin_or(FIXED_MARGIN) * rows.sample.marks("must_fix")
    return FixLabels(link, scores, targets, margins, sum_rounding(head), backend)
