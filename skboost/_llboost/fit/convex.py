"""The convex solver, as a solver of the loop."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from tqdm.auto import tqdm

from skboost._llboost.arrays.backend import Array
from skboost._llboost.arrays.features import Features
from skboost._llboost.arrays.rows import stack_rows
from skboost._llboost.arrays.units import MAX_ROWS, MIN_ROWS, choose_units
from skboost._llboost.constraints.base import LinearConstraint
from skboost._llboost.constraints.findings import Findings
from skboost._llboost.fit import conflicts
from skboost._llboost.fit.coordinates import Coordinates, Reduction
from skboost._llboost.fit.guarantee import Guarantee, linear_constraints
from skboost._llboost.fit.harm import share_changed
from skboost._llboost.fit.job import Job
from skboost._llboost.fit.problem import WeightsSolver, within
from skboost._llboost.fit.solve import Patch
from skboost._llboost.fit.working_set import WorkingSet
from skboost._llboost.heads.base import HeadRows, WeightsHead
from skboost._llboost.links.base import DecisionLink
from skboost._llboost.solvers.convex.fixing import TooFar, fix_rows
from skboost._llboost.solvers.convex.minimiser import Step
from skboost._llboost.solvers.convex.projection import Infeasible
from skboost._llboost.solvers.convex.solver import ConvexSearch
from skboost._llboost.solvers.problem import FixedRows, PricedRows
from skboost._warnings import warn
from skboost.exceptions import ConflictError

# With more, scoring every step for the table would take a quarter of the search.
MAX_SCORES = 2**24
# preserve="auto" looks no further if fixes that keep outputs change so few unseen rows.
HARMLESS_SHARE = 0.03
# The protected rows' weights on the way to the final step, which gives them 1.
WAYPOINT_WEIGHTS = 1024, 32


class ConvexSolver(WeightsSolver):
    """Minimises the loss under the promises, and then fixes rows by the least step."""

    is_convex = reads_in_passes = True

    def __init__(self, job: Job, *, rescale: bool = True) -> None:
        head, new, units = job.head, job.new, None
        assert isinstance(head, WeightsHead)
        # A given gamma is a norm in the head's own units.
        if rescale and job.gamma is None and head.keeps_outputs is None:
            old, rows = head.protected, new.given.matrix[new.rows]
            if job.fix is not None and not (
                job.has_evidence and rows.shape[0] >= MIN_ROWS
            ):
                stride = -(-len(old.sample) // MAX_ROWS)
                rows = stack_rows(rows, old.matrix[::stride])
            units = choose_units(
                rows, old.matrix, old.sample.row_weights, head.has_intercept
            )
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

            def record(step: Step, loss: float) -> None:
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

    def _pose(self, guarantee: Guarantee) -> None:
        super()._pose(guarantee)
        self._working = WorkingSet(self.job, self.promises, self.problem.protected)

    def _choose_for_fixes(self) -> None:
        """Keep only labels, if the null space has no fix or a much more harmful one."""
        outputs, harm = self.guarantee, self._harm_of_fixes()
        if harm > HARMLESS_SHARE:
            self._keep_labels()
            if harm < math.inf and self._harm_of_fixes() > harm / 2:
                self._pose(outputs)

    def _harm_of_fixes(self) -> float:
        try:
            step = self._moved(Patch(), self._fixed()).step
        except ConflictError:
            return math.inf
        return 0.0 if step is None else share_changed(self.job, step)

    def _moved(self, patch: Patch, point: Array) -> Patch:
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
        fixed = FixedRows(self.coordinates.features["fixed"], (job.fix,))
        try:
            return fix_rows(start, fixed, problem.protected, learned, job.gamma, others)
        except Infeasible as error:
            own, *rest = error.rows
            old = (
                self._working.places(rest[1:])
                if others
                else np.hstack([own[:0], *rest])
            )
            if isinstance(error, TooFar):
                raise conflicts.too_far(job, own, old, error.norm) from None
            raise conflicts.clash(job, self.guarantee, own, old, error.excess) from None

    def _protected(self) -> PricedRows:
        job, rows, summary = self.job, self.head.protected, self.guarantee.summary
        by_row = job.link.needs_rows and rows.has_rows
        if summary is not None and not (self.promises or by_row):
            return PricedRows(Features(summary.rows, job.backend), summary.weights)
        matrix, weights = rows.stand_ins(job.link, job.backend)
        priced = PricedRows(Features(matrix, job.backend), weights)
        if rows.is_sample:  # their constraints join as the checks find them broken
            return priced
        # Then the promises do not depend on the old scores either.
        if not by_row and self.head.response is None:
            limits = (p for p in self.promises if isinstance(p, LinearConstraint))
            return replace(priced, constraints=tuple(limits))
        scores = self.head.scores(rows)
        constraints = linear_constraints(self.promises, scores, job.backend)
        return replace(
            priced, scores=scores if by_row else None, constraints=constraints
        )

    def _reduce(self, reduction: Reduction, protected: PricedRows) -> Coordinates:
        if self.head.protected.is_sample:  # rows that come later need coordinates too
            return reduction.whole_complement()
        classifies = isinstance(self.job.link, DecisionLink)
        return reduction.cheapest(iterative=classifies and protected.scores is not None)

    def _prepare_folds(self) -> None:
        """Group the rows that are held out together, and count shares as whole rows."""
        job, head, problem = self.job, self.head, self.problem
        groups = job.new.groups(
            head, job.backend, head.has_intercept, self.guarantee.units
        )
        new, protected = replace(problem.new, groups=groups), problem.protected
        if (factor := _to_counts(job.new.given)) > 1:
            new = replace(new, weights=factor * new.weights)
            if protected is not None and head.protected.has_rows:
                weights = _to_counts(head.protected) * protected.weights
                protected = replace(protected, weights=weights)
        self.problem = replace(problem, new=new, protected=protected)

    def _describe(self, step: Step) -> tuple[float, float, float]:
        """Return a tried step's norm, and its score in sample and out of fold."""
        scorer, scores, point = (
            self.job.scorer,
            self.problem.new.scores,
            step.coordinates,
        )
        plain = self.coordinates.keeps_norm and scorer.metric is not None
        lifted = (self.job.backend.to_host if plain else self.coordinates.lift)(point)
        norm = float(np.linalg.norm(lifted))
        skip, whole = (
            norm > 0 and scores.size > MAX_SCORES,
            step.held_out.shape == scores.shape,
        )
        return (
            norm,
            math.nan if skip else self._score(point, lifted),
            scorer.of_scores(step.held_out) if whole else math.nan,
        )

    def _score(self, point: Array, lifted: Array) -> float:
        scorer, new = self.job.scorer, self.problem.new
        if scorer.metric is None:
            return scorer.of_perturbation(lifted)
        old = self.job.backend.asarray(new.scores)
        return scorer.of_scores(new.features.times(point) + old)


def _to_counts(rows: HeadRows) -> float:
    """Return the factor that makes weights which are shares count as whole rows."""
    return max(1.0, 1 / float(rows.sample.row_weights.mean()))
