"""What passes between the loop and a solver.

A ``Job`` is one fit before any solver has seen it. A ``Solver`` settles on a
``Guarantee`` for the protected rows, and returns a ``Patch``.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from skboost._llboost.core import constraints
from skboost._llboost.core.head import Head, HeadRows, Settings, Step
from skboost._llboost.core.held_out import Evidence
from skboost._llboost.core.links import DecisionLink, Link, Response
from skboost._llboost.core.objectives import class_weights
from skboost._llboost.core.scoring import DistinctRows, Scorer
from skboost._utils.backend import Backend, HostArray, cpu_backend
from skboost._utils.containers import stack_rows


@dataclass(frozen=True)
class TrainingSet:
    """What a solver minimises: a ``loss`` between some rows' scores and ``targets``.

    The rows are the distinct ``new`` ones, and then those of an ``extra`` matrix.

    Attributes
    ----------
    drift_weight : float
        A factor on the price for moving a protected row.
    is_noisy : bool
        Whether the targets are observations, which a patch can overfit.
    """

    new: DistinctRows
    loss: Link
    scores: HostArray
    targets: HostArray
    weights: HostArray
    extra: Any = None
    drift_weight: float = 1.0
    is_noisy: bool = True

    def matrix(self) -> Any:
        """Return a copy of all the rows, as the head has them."""
        own = self.new.given.matrix[self.new.rows]
        return own if self.extra is None else stack_rows(own, self.extra)

    def extend(self, groups: HostArray) -> HostArray:
        """Return the new rows' groups, and then one for each extra row."""
        n_extra = len(self.weights) - len(groups)
        return np.r_[groups, groups.max() + 1 + np.arange(n_extra)]


@dataclass(frozen=True)
class Job:
    """One fit, before any solver has seen it.

    Attributes
    ----------
    new : DistinctRows
        The rows to learn from, under the model's class weights. Rows of ``must_fix``
        were picked for being wrong, so they are here only if there are no others, and
        then ``has_evidence`` is false.
    training : TrainingSet
        Those rows with their labels, unless a teacher gives other targets.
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
    training: TrainingSet
    has_evidence: bool
    scorer: Scorer
    judge: Scorer
    fixed: HeadRows | None
    fix: constraints.FixLabels | constraints.FixValues | None

    @classmethod
    def of(cls, head: Head, settings: Settings, backend: Backend) -> Self:
        """Ask the head for its link, and give the new rows their roles."""
        fair = ~head.new.sample.marks("must_fix")
        new = DistinctRows.of(
            head, head.new.take(np.flatnonzero(fair)) if fair.any() else head.new
        )
        link = head.link(new.scores, new.y, new.weights)

        usual = "neg_mean_squared_error" if head.classes is None else "accuracy"
        scoring = usual if settings.scoring is None else settings.scoring
        judge = scorer = Scorer(head, new, link, scoring, backend)
        weighted = new.reweighted(
            class_weights(head.objective, head.classes, new.y, new.weights)
        )
        # Without the user's scorer, a model with its own objective is judged by that.
        if settings.scoring is None and (link.scoring != usual or weighted is not new):
            judge = Scorer(head, weighted, link, link.scoring, backend)

        marks = ~fair | head.new.sample.marks("stay_right")
        fixed = head.new.take(np.flatnonzero(marks)) if marks.any() else None
        fix = None if fixed is None else _fixing(head, fixed, link, settings, backend)
        targets = link.targets(new.y, head.n_outputs)
        training = TrainingSet(weighted, link, new.scores, targets, weighted.weights)
        roles = weighted, training, bool(fair.any()), scorer, judge, fixed, fix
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
) -> constraints.FixLabels | constraints.FixValues:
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
        tolerance = max(100 * constraints.TOLERANCE * size, allowed_rounding(head))
        return constraints.FixValues(needed, targets, tolerance, backend)
    margins = settings.margin_or(constraints.FIXED_MARGIN) * rows.sample.marks(
        "must_fix"
    )
    return constraints.FixLabels(
        link, scores, targets, margins, sum_rounding(head), backend
    )


@dataclass(frozen=True)
class Guarantee:
    """What the protected rows keep, and their singular values if those were found."""

    keeps_outputs: bool
    keeps_labels: bool
    spectrum: HostArray | None = None

    @property
    def rank(self) -> int:
        """The number of directions that a step is orthogonal to."""
        return 0

    def promises(
        self, job: Job, *, margin: bool = True
    ) -> tuple[constraints.Constraint, ...]:
        """List the constraints; without ``margin`` a kept label may come near a tie."""
        promises: list[constraints.Constraint] = []
        link, settings, rounding = job.link, job.settings, sum_rounding(job.head)
        if self.keeps_outputs:
            promises.append(constraints.KeepOutputs(allowed_rounding(job.head)))
        if self.keeps_labels:
            assert isinstance(link, DecisionLink)
            lead = settings.margin_or(constraints.KEPT_MARGIN) * margin
            promises.append(constraints.KeepLabels(link, lead, rounding))
        if (limit := settings.max_drift) is not None:
            if (response := job.head.response) is None:
                promises.append(constraints.MaxDrift(limit, rounding))
            else:
                promises.append(
                    constraints.MaxResponseDrift(limit, rounding, response.room)
                )
        return tuple(promises)


def linear_constraints(
    promises: tuple[constraints.Constraint, ...], scores: HostArray, backend: Backend
) -> tuple[constraints.LinearConstraint, ...]:
    """Return what a solver needs to keep the promises on rows with these scores."""
    each = (promise.on_rows(scores, backend) for promise in promises)
    return tuple(constraint for constraint in each if constraint is not None)


@dataclass(frozen=True)
class Patch:
    """A step, or None for the model as it was, and all that is known of it so far.

    Attributes
    ----------
    learned : step or None
        What was learned from the new rows, before any were fixed.
    reason : str
        Why there is no step, if there is none.
    gamma : float
        The limit on the step's norm that was chosen, if that is not the norm itself.
    trials : sequence of tuple
        The rows of ``search_results_``, which may stop short.
    evidence : Evidence or None
        What held-out new rows said, if they were asked.
    model, findings : estimator and Findings
        The model that the user gets and what it does, once it has been verified.
    rejected : Findings or None
        What a step did that had to be given up.
    """

    step: Step | None = None
    reason: str = "no_gain"
    gamma: float = 0.0
    trials: Sequence[tuple[float, ...]] = ()
    n_iter: int = 0
    evidence: Evidence | None = None
    model: Any = None
    findings: constraints.Findings = constraints.Findings(0.0, 0, {})  # noqa: RUF009
    rejected: constraints.Findings | None = None
    learned: Step | None = None

    @property
    def status(self) -> str:
        """The estimator's ``status_``."""
        return self.reason if self.step is None else "boosted"


class Solver(ABC):
    """A way to search for a step. The loop calls its methods in the order below.

    Attributes
    ----------
    guarantee, promises : Guarantee and tuple of Constraint
        What it has settled on for the protected rows, and what verifies that.
    has_room : bool
        Whether any step could move a new row.
    """

    #: Whether it can keep promises to rows that it sees only once they break them.
    reads_in_passes: ClassVar[bool] = False
    #: What a user could give instead, where it finds no gain.
    ways_to_gain: ClassVar[tuple[str, ...]] = ()

    guarantee: Guarantee
    promises: tuple[constraints.Constraint, ...]
    has_room = True

    def __init__(self, job: Job) -> None:
        self.job = job

    @classmethod
    @contextmanager
    def backend(cls, head: Head, settings: Settings) -> Iterator[Backend]:
        """Open the device to compute on, unless the fit is too large for it."""
        yield cpu_backend(settings.seed)

    @abstractmethod
    def learn(self) -> Patch:
        """Return the best step for the new rows that keeps the promises, if any."""

    def fix(self, patch: Patch) -> Patch:
        """Move on until the job's fixed rows are right, or raise ``ConflictError``."""
        raise NotImplementedError

    def add(self, patch: Patch, findings: constraints.Findings) -> Patch | None:
        """Solve again with the rows that broke a promise; None if that cannot help."""
        return None

    def harm_of_fixes(self, patch: Patch) -> str | None:
        """Say what the fixes are likely to do to unseen rows, if that is ruinous."""
        return None

    def fallback(self) -> "Solver | None":
        """Return another solver to try, if this one has met a conflict."""
        return None

    def waypoints(self, patch: Patch) -> Iterator[Patch]:
        """Yield ever bolder patches that keep the promises, short of the final one.

        The first is the least that fixes the job's fixed rows. ``add`` applies to the
        latest.
        """
        yield Patch()

    def narrower(self, patch: Patch) -> Iterator[Patch]:
        """Yield the first waypoint's fixes again, each within less than the last."""
        yield from ()
