"""The convex search, as a solver of the loop.

Where the protected rows are too many, a working set holds those that a check found
broken, as in constraint generation. Where the classes are very many,
``FewClassesSolver`` leaves most of them out. ``methods`` chooses between the two.
"""

import copy
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from tqdm.auto import tqdm

from skboost._llboost.core import messages
from skboost._llboost.core.constraints import (
    Findings,
    LinearConstraint,
    Outputs,
    check_outputs,
)
from skboost._llboost.core.head import Head, HeadRows, Sample, Settings
from skboost._llboost.core.job import Job, Patch, Solver, linear_constraints
from skboost._llboost.core.links import DecisionLink
from skboost._llboost.linear.convex.projection import Infeasible
from skboost._llboost.linear.convex.quadratic import PathPoint
from skboost._llboost.linear.convex.search import ConvexSearch, TooFar, fix_rows
from skboost._llboost.linear.head import LinearHead
from skboost._llboost.linear.problem import (
    ConstrainedRows,
    Coordinates,
    PenalisedRows,
    Reduction,
    WeightsHead,
)
from skboost._llboost.linear.solver import (
    HeldDirections,
    WeightsSolver,
    describe_harm,
    share_changed,
    within,
)
from skboost._llboost.models.linear_models import make_head
from skboost._utils.backend import Array, Backend, HostArray
from skboost._utils.blocks import affine_scores, block_slices
from skboost._utils.containers import every_nth, stack_rows
from skboost._utils.design_matrix import MAX_ROWS, MIN_ROWS, DesignMatrix, choose_units
from skboost.exceptions import ConflictError, warn

# With more, scoring every step for the table would take a quarter of the search.
MAX_SCORES = 2**24
# preserve="auto" looks no further if fixes that keep outputs change so few unseen rows.
HARMLESS_SHARE = 0.03
# The protected rows' weights on the way to the final step, which gives them 1.
WAYPOINT_WEIGHTS = 1024, 32

MAX_SETS = 30
MIN_ADDED_ROWS = 2000

# The leading classes that join for each protected row, and for each that is fixed.
PER_PROTECTED, PER_FIXED = 2, 64


class ConvexSolver(WeightsSolver):
    """Minimises the loss under the promises, and then fixes rows by the least step."""

    is_convex = reads_in_passes = True

    def __init__(self, job: Job, *, rescale: bool = True) -> None:
        head, units = job.head, None
        assert isinstance(head, WeightsHead)
        # A given gamma is a norm in the head's own units.
        if rescale and job.gamma is None and head.keeps_outputs is None:
            old, rows = head.protected, job.training.matrix()
            enough = job.has_evidence and rows.shape[0] >= MIN_ROWS
            if job.fix is not None and not enough:
                some = every_nth(len(old.sample), MAX_ROWS)
                rows = stack_rows(rows, old.matrix[some])
            weights = old.sample.row_weights
            units = choose_units(rows, old.matrix, weights, head.has_intercept)
        self._learned: Array | None = None
        super().__init__(job, units)
        if job.fix is not None and self._may_keep_labels():
            self._choose_for_fixes()
        if job.gamma is None and job.has_evidence and self.has_room:
            self._prepare_folds()

    def learn(self) -> Patch:
        job, trials = self.job, list[tuple[float, ...]]()
        self._search = search = ConvexSearch(self.problem, job.gamma)
        silent = not job.settings.verbose
        with tqdm(desc="LLBoost", unit=" gammas", disable=silent) as bar:

            def record(step: PathPoint, loss: float) -> None:
                trials.append((*self._describe(step), loss))
                bar.update()

            self._learned = point = search.solve(record)
            bar.update(point is not None)
        if not search.converged:
            warn(
                f"The convex solver stopped after {search.n_steps} steps, short of the "
                "optimum. The guarantee holds, but the gain may be less than it could "
                "be. Give a smaller gamma, or put the features on equal scales.",
                ConvergenceWarning,
            )
        evidence = None if search.choice is None else search.choice.evidence
        patch = Patch(trials=trials, n_iter=search.n_steps, evidence=evidence)
        if point is None:
            return patch
        step = self.coordinates.lift(point)
        gamma = job.gamma or float(np.linalg.norm(step))
        chosen = gamma, self._score(point, step)
        if search.choice is None:
            trials.append(chosen)
        else:
            trials[search.choice.index] = (*chosen, *trials[search.choice.index][2:])
        patch = replace(patch, step=within(step, gamma))
        if job.fix is not None:  # which moves the step again
            return patch
        suspects = self.head.protected.screen(step, self.promises, job.backend)
        return self.add(patch, suspects) or patch

    def fix(self, patch: Patch) -> Patch:
        if patch.step is None:  # whatever was learned was turned down
            self._learned = None
        return self._moved(patch, self._fixed())

    def add(self, patch: Patch, findings: Findings) -> Patch | None:
        again = None
        while self._working.grow(findings):
            if self._learned is not None:
                self._learned = self._search.constrain(self._working.sets[-1])
            point = self._learned if self.job.fix is None else self._fixed()
            again = self._moved(again or patch, point)
            findings = self._working.check_next(again.step)
        return again

    def fallback(self) -> Solver | None:
        """Try the columns as they are, if they were rescaled.

        Rescaling makes a nearly constant column, such as a saturated unit of a network,
        look as cheap as any other. Its weight can then be too large for float32.
        """
        rescaled = self.guarantee.units is not None
        return ConvexSolver(self.job, rescale=False) if rescaled else None

    def waypoints(self, patch: Patch) -> Iterator[Patch]:
        """Weigh the protected rows more, which costs less gain than shrinking does."""
        learned, self._learned = self._learned, None
        timid = replace(patch, step=None)
        yield timid if self.job.fix is None else self.fix(timid)
        if learned is None or self.problem.protected is None:
            return
        final = self._search
        for weight in WAYPOINT_WEIGHTS:
            self._search, self._learned = final.weighted(weight)
            for rows in self._working.sets:
                self._learned = self._search.constrain(rows)
            point = self._learned if self.job.fix is None else self._fixed()
            yield self._moved(timid, point)

    def _pose(self, guarantee: HeldDirections) -> None:
        super()._pose(guarantee)
        self._working = WorkingSet(self)

    def _choose_for_fixes(self) -> None:
        """Keep only labels, if the null space has no fix or a much more harmful one."""
        outputs, harm = self.guarantee, self._harm_of_fixes()
        if harm > HARMLESS_SHARE:
            self._keep_labels()
            if harm < math.inf and self._harm_of_fixes() > harm / 2:
                self._pose(outputs)

    def _harm_of_fixes(self) -> float:
        """Estimate the share of labels that the fixes change; inf in a conflict."""
        try:
            step = self._moved(Patch(), self._fixed()).step
        except ConflictError:
            return math.inf
        return 0.0 if step is None else share_changed(self.job, step)

    def _moved(self, patch: Patch, point: Array) -> Patch:
        """Return the patch with this point as its step, unless that is zero."""
        if not (point.size and (step := self.coordinates.lift(point)).any()):
            return patch
        return replace(patch, step=step)

    def _fixed(self) -> Array:
        """Move on from what was learned, by the least step that fixes the rows."""
        job, problem, start = self.job, self.problem, self._learned
        assert job.fix is not None
        learned, others = None if start is None else problem.new, self._working.sets
        if start is None:
            start = job.backend.zeros(self.head.n_outputs, self.coordinates.size)
        fixed = ConstrainedRows(self.coordinates.features["fixed"], (job.fix,))
        try:
            return fix_rows(start, fixed, problem.protected, learned, job.gamma, others)
        except Infeasible as error:
            own, *rest = error.rows
            old = np.hstack([own[:0], *rest])
            old = self._working.places(rest[1:]) if others else old
            if isinstance(error, TooFar):
                raise messages.too_far(job, own, old, error.norm) from None
            raise messages.clash(job, self.guarantee, own, old, error.excess) from None

    def _protected(self) -> PenalisedRows:
        job, rows, summary = self.job, self.head.protected, self.guarantee.summary
        by_row = job.training.loss.needs_rows and rows.has_rows
        if summary is not None and not (self.promises or by_row):
            features = DesignMatrix(summary.rows, job.backend)
            return PenalisedRows(features, summary.weights)
        matrix, weights = rows.gram_factor(job.training.loss, job.backend)
        penalised = PenalisedRows(DesignMatrix(matrix, job.backend), weights)
        if rows.is_sample:  # their constraints join as the checks find them broken
            return penalised
        # Then the promises do not depend on the old scores either.
        if not (job.link.needs_rows and rows.has_rows) and self.head.response is None:
            limits = (p for p in self.promises if isinstance(p, LinearConstraint))
            return replace(penalised, constraints=tuple(limits))
        scores = self.head.scores(rows)
        constraints = linear_constraints(self.promises, scores, job.backend)
        penalised = replace(penalised, scores=scores if by_row else None)
        return replace(penalised, constraints=constraints)

    def _reduce(self, reduction: Reduction, protected: PenalisedRows) -> Coordinates:
        if self.head.protected.is_sample:  # rows that come later need coordinates too
            return reduction.whole_complement()
        classifies = isinstance(self.job.training.loss, DecisionLink)
        return reduction.cheapest(iterative=classifies and protected.scores is not None)

    def _prepare_folds(self) -> None:
        """Group the rows that are held out together, and count shares as whole rows."""
        job, head, problem = self.job, self.head, self.problem
        units = self.guarantee.units
        groups = job.new.groups(head, job.backend, head.has_intercept, units)
        new = replace(problem.new, groups=job.training.extend(groups))
        protected = problem.protected
        if (factor := _to_counts(job.new.given)) > 1:
            new = replace(new, weights=factor * new.weights)
            if protected is not None and head.protected.has_rows:
                weights = _to_counts(head.protected) * protected.weights
                protected = replace(protected, weights=weights)
        self.problem = replace(problem, new=new, protected=protected)

    def _describe(self, step: PathPoint) -> tuple[float, float, float]:
        """Return a tried step's norm, and its score in sample and out of fold."""
        scorer, scores = self.job.scorer, self.problem.new.scores
        point = step.coordinates
        plain = self.coordinates.keeps_norm and scorer.metric is not None
        lifted = (self.job.backend.to_host if plain else self.coordinates.lift)(point)
        norm = float(np.linalg.norm(lifted))
        skip = norm > 0 and scores.size > MAX_SCORES
        in_sample = math.nan if skip else self._score(point, lifted)
        whole = step.held_out.shape == scores.shape
        return norm, in_sample, scorer.of_scores(step.held_out) if whole else math.nan

    def _score(self, point: Array, lifted: Array) -> float:
        """Score a point on the new rows. ``lifted`` is the same as a step."""
        scorer, new = self.job.scorer, self.problem.new
        if scorer.metric is None:
            return scorer.of_perturbation(lifted)
        old = self.job.backend.asarray(new.scores)
        return scorer.of_scores(new.features.times(point) + old)


def _to_counts(rows: HeadRows) -> float:
    """Return the factor that makes weights which are shares count as whole rows."""
    return max(1.0, 1 / float(rows.sample.row_weights.mean()))


class WorkingSet:
    """The protected rows that some check found to break a promise, or nearly.

    ``sets`` gains an entry each time that it grows, in the coordinates of
    ``penalised``, and ``rows`` has their places.
    """

    def __init__(self, solver: WeightsSolver) -> None:
        self.job, self.head, self.promises = solver.job, solver.head, solver.promises
        self.penalised = solver.problem.protected
        self.sets: list[ConstrainedRows] = []
        self.rows: list[HostArray] = []
        self._next = np.zeros(0, dtype=int)

    def grow(self, findings: Findings) -> bool:
        """Fetch a check's nearest rows; False if a solver can do no more about them."""
        head, backend, nearest = self.job.head, self.job.backend, findings.nearest
        seen_all = not head.protected.is_sample
        if seen_all or self.penalised is None or len(self.sets) == MAX_SETS:
            return False
        unseen = ~np.isin(nearest.rows, np.concatenate([[-1], *self.rows]))
        if not (nearest.excess[unseen] > 0).any():
            return False
        # No more rows can bind than there are weights, and memory sets a limit too.
        layout = self.penalised.features
        width = layout.matrix.shape[1] + layout.intercept
        most = max(MIN_ADDED_ROWS, min(head.n_outputs * width // 2, 32 * width))
        worst = nearest.rows[unseen]
        rows, self._next = np.sort(worst[:most]), np.sort(worst[most : 2 * most])
        fetched = self._fetch(rows)
        matrix = DesignMatrix.of(fetched.matrix, backend).matrix
        constraints = linear_constraints(self.promises, head.scores(fetched), backend)
        self.sets.append(ConstrainedRows(replace(layout, matrix=matrix), constraints))
        self.rows.append(rows)
        return True

    def check_next(self, step: HostArray | None) -> Findings:
        """Check the near rows that ``grow`` had no room for, which may spare a pass."""
        head, rows = self.job.head, self._next
        if not len(rows):
            return Findings(0.0, 0, {})
        width = max(head.n_outputs, head.protected.matrix.shape[1])
        pairs = (
            (Outputs(head.scores(some)), Outputs(head.scores(some, step)))
            for some in (self._fetch(rows[b]) for b in block_slices(len(rows), width))
        )
        return check_outputs(pairs, self.job.link, self.promises).at(rows)

    def places(self, rows: list[HostArray]) -> HostArray:
        """Map some rows of each set to their places among all rows."""
        return np.hstack([own[some] for own, some in zip(self.rows, rows, strict=True)])

    def _fetch(self, rows: HostArray) -> HeadRows:
        matrix = self.head.protected.fetch(rows)
        return HeadRows(Sample(matrix), matrix, matrix)


class FewClassesSolver(Solver):
    """Solves for a head of those classes that lead some row, and moves no other.

    That leaves constraints out. So a conflict is a real one, and a step that passes
    the check on the whole model is the least one there too.
    """

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        head = job.head
        self._classes = np.union1d(self._leading(None), head.encode(head.new.sample.y))
        self._narrow()

    @staticmethod
    def suits(head: Head) -> bool:
        """Tell whether there are only rows to fix, and most classes can be left out."""
        if not isinstance(head, LinearHead) or head.classes is None or head.multilabel:
            return False
        old, only_fixes = head.protected, head.new.sample.marks("must_fix").all()
        at_hand = old.has_rows and not old.is_sample
        return bool(at_hand and only_fixes) and 2 * _most_classes(head) < head.n_outputs

    @classmethod
    def backend(cls, head: Head, settings: Settings) -> AbstractContextManager[Backend]:  # type: ignore[override]
        smaller = copy.copy(head)
        smaller.n_outputs = _most_classes(head)
        return ConvexSolver.backend(smaller, settings)

    def learn(self) -> Patch:
        return Patch()

    def fix(self, patch: Patch) -> Patch:
        patch = self._solver.fix(replace(patch, step=None))
        if patch.step is None:
            return patch
        step = np.zeros((self.job.head.n_outputs, patch.step.shape[1]))
        step[self._classes] = patch.step
        return replace(patch, step=step)

    def add(self, patch: Patch, findings: Findings) -> Patch | None:
        classes = np.union1d(self._classes, self._leading(patch.step))
        if len(classes) == len(self._classes):
            return None
        self._classes = classes
        self._narrow()
        return self.fix(patch)

    def harm_of_fixes(self, patch: Patch) -> str | None:
        assert patch.step is not None
        return describe_harm(self.job, patch.step)

    def fallback(self) -> Solver | None:
        rescaled = self._solver.guarantee.units is not None
        return ConvexSolver(self.job, rescale=False) if rescaled else None

    def waypoints(self, patch: Patch) -> Iterator[Patch]:
        yield patch  # which is the least that fixes the rows already

    def _leading(self, step: HostArray | None) -> HostArray:
        """Return the classes that score highest on some row, after that step."""
        head, found = self.job.head, []
        for rows, n in ((head.protected, PER_PROTECTED), (head.new, PER_FIXED)):
            for block in block_slices(rows.matrix.shape[0], head.n_outputs):
                part = rows.matrix[block]
                scores = head.scores(HeadRows(Sample(part), part, part)).T
                if step is not None:
                    scores[:, self._classes] += affine_scores(part, step[self._classes])
                found.append(np.argpartition(scores, -n)[:, -n:].flatten())
                found.append(scores.argmax(axis=1))  # the label, however many tie
        return np.concatenate(found)

    def _narrow(self) -> None:
        """Pose the problem on the classes so far."""
        job, head = self.job, self.job.head
        assert isinstance(head, LinearHead)
        weights = head.weights[self._classes]
        coef = weights[:, : head.new.matrix.shape[1]]
        intercept = weights[:, -1] if head.has_intercept else None
        model = make_head(coef, intercept, self._classes)
        old = replace(head.protected.sample, X=head.protected.matrix)
        y = head.encode(head.new.sample.y)
        new = replace(head.new.sample, X=head.new.matrix, y=y)
        gamma = "auto" if job.gamma is None else job.gamma
        settings = replace(
            job.settings, gamma=gamma, scoring=None, in_passes=False, uses_protect=False
        )
        narrow = LinearHead(model, old, new, settings)
        # The solver has to leave room for the whole model's rounding.
        narrow.precision, narrow.terms = head.precision, head.terms
        self._solver = solver = ConvexSolver(Job.of(narrow, settings, job.backend))
        self.guarantee, self.promises = solver.guarantee, solver.guarantee.promises(job)


def _most_classes(head: Head) -> int:
    return PER_PROTECTED * head.protected.n_rows + PER_FIXED * len(head.new.sample)
