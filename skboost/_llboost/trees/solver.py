"""Added trees, as a solver of the loop.

It boosts on the new rows for a cross-validated number of rounds, and then gives each
row that has to be fixed a box.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import zip_longest

import numpy as np
from scipy.optimize import brentq
from tqdm.auto import tqdm

from skboost._llboost.core import messages
from skboost._llboost.core.constraints import (
    Findings,
    KeepOutputs,
    Outputs,
    check_outputs,
)
from skboost._llboost.core.job import Guarantee, Job, Patch, Solver, linear_constraints
from skboost._llboost.core.links import DecisionLink, Quantile
from skboost._llboost.models.tree import AddedTrees, Round
from skboost._llboost.trees.boosting import (
    Boosting,
    NewTable,
    ProtectedTable,
    TreeProblem,
    choose_rounds,
    until_converged,
)
from skboost._llboost.trees.boxes import NARROWINGS, Fixer, Inseparable
from skboost._llboost.trees.head import TreesHead
from skboost._llboost.trees.rules import title
from skboost._utils.backend import HostArray
from skboost._utils.groups import group_rows

# The lead, in log-odds, that a fixed row gets beyond the automatic margin. The model's
# own score jumps between a row and its neighbours, which the fix should hold for too.
SPARE_LEAD = 1.0
N_WAYPOINTS = 12


class TreesSolver(Solver):
    """Boosts on the new rows, and then gives each fixed row a box."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        assert isinstance(job.head, TreesHead)
        self.head, settings = job.head, job.settings
        self.guarantee = Guarantee(
            settings.holds_directions, settings.preserve == "labels"
        )
        self.promises = self.guarantee.promises(job)
        if self.guarantee.keeps_outputs:  # a leaf of 0 leaves nothing to round
            self.promises = (KeepOutputs(0.0),)
        rows, table = job.training, self.head.table(matrix := job.training.matrix())
        # No tree can move a row that a rule in force covers.
        free = matrix[:, table.shape[1]] < 0
        weights = rows.weights * np.where(free, 1, 1e-9)
        learned = NewTable(table, rows.scores, rows.targets, weights)
        copies = group_rows(np.vstack([table, self.head.protected.matrix]))
        own, old = np.split(copies, [len(table)])
        self.has_room = not (self.guarantee.keeps_outputs and np.isin(own, old).all())
        kinds = (
            self.head.reader.categorical,
            self.head.wording.encoded(self.head.reader.used),
        )
        reserved = [each.box for each in self.head.in_force.rounds]
        self.problem = TreeProblem(
            rows.loss,
            learned,
            self._protected(old),
            *kinds,
            reserved,
            self.head.max_cuts,
            isinstance(job.link, Quantile),
        )
        self._rounds: list[Round] = []
        if reserved:
            self._check_rules()

    def learn(self) -> Patch:
        job, evidence, held_out = self.job, None, list[tuple[float, float]]()
        n_rounds, squares = job.settings.max_trees, 0.0
        with tqdm(
            desc="LLBoost", unit=" rounds", disable=not job.settings.verbose
        ) as bar:

            def record(scores: HostArray, loss: float) -> None:
                held_out.append((job.scorer.of_scores(scores), loss))
                bar.update()

            if job.training.is_noisy:
                groups = job.new.groups(self.head, job.backend, points=self._points)
                n_rounds, evidence = choose_rounds(
                    self.problem, groups, n_rounds, job.settings.seed, record
                )
            boosted, fitted = self._boost(n_rounds), [(0.0, job.scorer.baseline)]
            if not job.training.is_noisy:
                boosted = until_converged(self.problem, boosted)
            for scores in boosted:
                squares += _norm(AddedTrees((self._rounds[-1],))) ** 2
                fitted.append((squares**0.5, job.scorer.of_scores(scores)))
                bar.update()
        fitted += [(np.nan, np.nan)] * (len(held_out) - len(fitted))
        trials = [(*a, *b) for a, b in zip_longest(fitted, held_out, fillvalue=())]
        patch = Patch(trials=trials, n_iter=len(trials) - 1, evidence=evidence)
        return self._finished(patch, fixes=False)

    def fix(self, patch: Patch) -> Patch:
        if patch.step is None:  # whatever was learned was turned down
            self._rounds = []
        return self._finished(patch, fixes=True)

    def add(self, patch: Patch, findings: Findings) -> Patch | None:
        """Leave alone the protected rows that the model's rounding pushed too far."""
        old = self.problem.protected
        broken = (
            rows
            for kind, rows in findings.broken.items()
            if kind is not type(self.job.fix)
        )
        pinned = old.pinned | np.isin(self._order, np.hstack([[], *broken]))
        if pinned.sum() == old.pinned.sum():
            return None
        self.problem = replace(self.problem, protected=replace(old, pinned=pinned))
        vars(self).pop("_fixer", None)
        list(self._boost(len(self._rounds)))
        return self._finished(patch, fixes=self.job.fix is not None)

    def waypoints(self, patch: Patch) -> Iterator[Patch]:
        """Yield the least step. Shrinking all rounds gains more than dropping some.

        But where any move of a row counts as a change, only fewer rounds change fewer.
        """
        path = self._path(fixes=self.job.fix is not None)
        steps = [next(path)]
        if self.job.fix is not None:  # a spare lead is worth more than a wide box
            steps = [next(path)]
        if self.head.classes is None and self.job.settings.max_drift is None:
            steps += list(path)[:-1]
        return (self._with_step(patch, step) for step in steps)

    def narrower(self, patch: Patch) -> Iterator[Patch]:
        if (step := patch.step) is not None:
            for level in range(len(NARROWINGS)):
                yield replace(patch, step=self._fixer.narrowed(step, level))

    def _check_rules(self) -> None:
        """Raise if a rule in force breaks a promise, which no new tree could mend."""
        head, job = self.head, self.job
        for rows, promises in (head.protected, self.promises), (job.fixed, (job.fix,)):
            if rows is None or not len(
                inside := np.flatnonzero((covering := head.covering(rows)) >= 0)
            ):
                continue
            some = rows.take(inside)
            old, new = (
                Outputs(head.predictions(f(some)))
                for f in (head.original_scores, head.scores)
            )
            # Fixed rows' promises know them by their place among all.
            if rows is job.fixed:
                old = new = Outputs(head.predictions(head.scores(rows)))
            broken = check_outputs([(old, new)], job.link, promises).broken.values()  # type: ignore[arg-type]
            bad = np.unique(np.concatenate([inside[:0], *broken]))
            bad = np.intersect1d(bad, inside) if rows is job.fixed else inside[bad]
            if len(bad):
                k = covering[bad[0]]
                places = rows.sample.places(bad[covering[bad] == k])
                raise messages.rule_in_the_way(
                    title(head.rules[k], k), places, fixed=rows is job.fixed
                )

    def _boost(self, n_rounds: int) -> Iterator[HostArray]:
        """Learn from all the new rows, and yield their scores after each round."""
        self._rounds = []
        if n_rounds:
            everyone = np.ones(len(self.problem.new.weights), dtype=bool)
            boosting = Boosting(self.problem, everyone, self.job.settings.seed)
            for _ in range(n_rounds):
                self._rounds.append(boosting.as_round(boosting.add_trees()))
                yield boosting.scores

    def _finished(self, patch: Patch, *, fixes: bool) -> Patch:
        if self.job.gamma is None:
            step = self._after(len(self._rounds), fixes=fixes)
        else:
            *_, step = self._path(fixes=fixes)
        return self._with_step(patch, step)

    def _with_step(self, patch: Patch, step: AddedTrees) -> Patch:
        return replace(patch, step=step if step.rounds else None)

    def _path(self, *, fixes: bool) -> Iterator[AddedTrees]:
        """Yield steps from the least one on, and end where their norm reaches gamma."""
        gamma = np.inf if self.job.gamma is None else self.job.gamma
        step = self._after(0, fixes=fixes, spare=False)
        if _norm(step) > gamma:
            rows = np.array([each.row for each in step.rounds])
            raise messages.too_far(self.job, rows, rows[:0], _norm(step))
        yield step
        counts = np.geomspace(1, len(self._rounds) + 1, N_WAYPOINTS).round() - 1
        for n_rounds in np.unique(counts).astype(int)[0 if fixes else 1 :]:
            last, step = step, self._after(n_rounds, fixes=fixes)
            if _norm(step) > gamma:
                yield _at_norm(last, step, gamma)
                return
            yield step

    def _after(self, n_rounds: int, *, fixes: bool, spare: bool = True) -> AddedTrees:
        """Return so many rounds, and if it ``fixes``, the boxes that they need."""
        job, link = self.job, self.job.link
        step = AddedTrees(tuple(each for each in self._rounds[:n_rounds] if each.trees))
        if not fixes or job.fixed is None:
            return step
        lead = 0.0
        if spare and isinstance(link, DecisionLink) and job.settings.margin == "auto":
            lead = SPARE_LEAD * link.temperature
        try:
            must_fix = job.fixed.sample.marks("must_fix")
            alone, covered = (
                must_fix & (self.head.classes is not None),
                self.head.covering(job.fixed) >= 0,
            )
            return self._fixer.added_to(step, lead * must_fix, alone, covered)
        except Inseparable as error:
            twins = np.sort(self._order[error.protected])
            raise messages.inseparable(job, error.fixed, twins) from None

    @cached_property
    def _fixer(self) -> Fixer:
        job, head = self.job, self.head
        assert job.fixed is not None
        assert job.fix is not None
        slack = 4 * max(head.precision, 1e-13) * np.abs(head.scores(job.fixed)).max()
        return Fixer(self.problem, head.table(job.fixed.matrix), job.fix, slack)

    def _protected(self, copies: HostArray) -> ProtectedTable:
        """Order the rows by their content, and give one of equal rows their weight."""
        rows, keeps = self.head.protected, self.guarantee.keeps_outputs
        groups = np.unique(copies, return_inverse=True)[1]
        self._order = order = np.argsort(groups, kind="stable")
        totals, weights = (
            np.bincount(groups, rows.sample.row_weights),
            np.zeros(len(order)),
        )
        weights[np.diff(groups[order], prepend=-1) > 0] = totals / totals.mean()
        weights *= self.job.training.drift_weight
        shape = self.head.n_outputs, len(order)
        return ProtectedTable(
            np.asfortranarray(rows.matrix[order]),
            np.zeros(shape) if keeps else self.head.scores(rows)[:, order],
            weights,
            np.full(len(order), keeps),
            partial(linear_constraints, self.promises, backend=self.job.backend),
        )

    def _points(self, matrix: HostArray) -> HostArray:
        """Return rows between which distances mean something, to find near copies."""
        new = np.ma.masked_invalid(self.head.table(self.head.new.matrix).astype(float))
        centre, spread = new.mean(axis=0).filled(0), new.std(axis=0).filled(0)
        points = (self.head.table(matrix) - centre) / np.where(
            spread > 0, spread, np.inf
        )
        return np.nan_to_num(points)


def _norm(step: AddedTrees) -> float:
    return float(np.linalg.norm(step.leaf_values()))


def _at_norm(start: AddedTrees, end: AddedTrees, norm: float) -> AddedTrees:
    """Return the step on the line between two whose norm is just below that one."""

    def between(share: float) -> AddedTrees:
        return (1 - share) * start + share * end

    share = brentq(
        lambda share: _norm(between(share)) - norm, 0, 1, xtol=1e-300, rtol=1e-10
    )
    return between(share * (1 - 1e-9))
