"""Counting the unseen rows that a patch changes, and holding their share to a limit.

The limit is kept by fixed-sequence testing (Angelopoulos and others, "Learn then
Test"). The patches are laid out without a look at the holdout, and tested in order
until one fails. With 95% confidence all that passed are within the limit at once, so
any of them may be returned.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np
from scipy import stats

from skboost._llboost.core import messages
from skboost._llboost.core.head import HeadRows, Sample, Step, check_same_scale
from skboost._llboost.core.job import Job, Patch, Solver
from skboost._llboost.core.links import DecisionLink
from skboost._llboost.core.loop import keep_promises, unchanged, verify
from skboost._utils.backend import HostArray
from skboost._utils.blocks import in_blocks
from skboost._utils.containers import ask
from skboost.exceptions import ConflictError

CONFIDENCE = 0.95
# The path has this many patches on the straight line from one waypoint to the next.
N_POINTS = 2**16
# The points of the whole path that ``change_path_`` keeps.
N_TRACED = 25


def moved_rows(old: HostArray, new: HostArray) -> HostArray:
    """Mark the rows in which a prediction differs by more than rounding.

    A prediction is a sum, which rounds by 1e-9 of its terms, or by 1e-5 if either model
    works in float32. The terms are taken to be as large as the prediction, but at least
    a third of its output's median size, for near 0 they cancel. A large constant in all
    predictions, as in a date, is only one term: it counts for two steps of the type,
    and the others are as large as the predictions' spread.
    """
    old, new = (np.reshape(a, (len(a), -1)) for a in (old, new))
    single = min(old.itemsize, new.itemsize) < 8
    rounding, step = (1e-5, 2.0**-23) if single else (1e-9, 2.0**-52)
    old, new = old.astype(np.float64), new.astype(np.float64)
    finite = np.nan_to_num(old, posinf=0, neginf=0)
    deviations = np.abs(finite - np.median(finite, axis=0))
    sizes = np.abs(finite)
    terms = np.minimum(
        np.maximum(sizes, _typical(sizes) / 3),
        10 * np.maximum(deviations, _typical(deviations)),
    )
    tolerance = np.maximum(rounding * terms, 2 * step * sizes)
    with np.errstate(invalid="ignore"):  # of two infinite predictions
        same = (np.abs(new - old) <= tolerance) | (new == old)
    return np.asarray(~(same | (np.isnan(old) & np.isnan(new))).all(axis=1))


def _typical(sizes: HostArray) -> HostArray:
    """Return each column's median among its sizes above 0, which huge ones leave."""
    positive = (column[column > 0] for column in sizes.T)
    return np.array(
        [np.quantile(p, 0.5, method="lower") if len(p) else 0 for p in positive]
    )


def rate_bound(n_changed: int, n_rows: int) -> float:
    """Return the exact 95% upper bound of a rate (Clopper and Pearson)."""
    if n_changed == n_rows:
        return 1.0
    return float(stats.beta.ppf(CONFIDENCE, n_changed + 1, n_rows - n_changed))


def most_changes(n_rows: int, limit: float) -> int:
    """Return how many rows may change, for the rate's bound to be within ``limit``."""
    most = int(stats.binom.ppf(1 - CONFIDENCE, n_rows, limit))
    most -= bool(stats.binom.cdf(most, n_rows, limit) > 1 - CONFIDENCE)
    if most < 0:
        needed = math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-limit))
        raise ValueError(
            f"max_change_rate={limit:g} needs a holdout of at least {needed:,} rows, "
            f"and it has {n_rows:,} unseen ones. Even then no row may change, so give "
            "several times as many, or raise the limit."
        )
    return most


def changed_rows(
    old: HostArray, new: HostArray, are_labels: bool, max_drift: float | None
) -> HostArray:
    """Mark the rows that count as changed, from predictions of shape (n_rows, n).

    A value has to move by more than ``max_drift``, or without one more than rounding.
    """
    if are_labels:
        return (old != new).any(axis=1)
    if not max_drift:
        return moved_rows(old, new)
    return ~(np.abs(new.astype(np.float64) - old).max(axis=1) <= max_drift)


def rate_attributes(n_changed: int, n_rows: int, limit: float | None) -> dict[str, Any]:
    """Return the change rate and its bound. A patch picked for a ``limit`` has that."""
    bound = limit or rate_bound(n_changed, n_rows)
    return {"change_rate_": n_changed / n_rows, "change_rate_bound_": bound}


class Holdout:
    """Unlabelled rows that play no part in learning. Those marked ``unseen`` count."""

    def __init__(self, job: Job, X: Any, unseen: HostArray) -> None:
        self.job, self._X, self._unseen = job, X, unseen
        self._predictions = self._predict(job.head.model)
        self.n_rows = len(self._predictions)
        if job.settings.uses_protect and not job.head.takes_raw_rows:
            first = job.head.read(Sample(next(in_blocks(X))))
            check_same_scale(first, job.head.new, "holdout")

    def count(self, model: Any) -> int:
        """Count the rows that a patched model changes, by its own ``predict``."""
        old, new = self._predictions, self._predict(model)
        return int(self._changed(old, new).sum())

    def scores(self, step: Step | None) -> HostArray:
        """Return the rows' scores after a step."""
        scores = np.hstack([self.job.head.scores(rows, step) for rows in self._rows])
        return scores[:, self._unseen]

    def changed(self, scores: HostArray) -> HostArray:
        """Mark the rows that change if they get these scores."""
        return self._changed(self._old_answers, self._answers(scores))

    def _predict(self, model: Any) -> HostArray:
        blocks = (ask(model, "predict", X) for X in in_blocks(self._X))
        columns = np.concatenate([each.reshape(len(each), -1) for each in blocks])
        return columns[self._unseen]

    def _changed(self, old: HostArray, new: HostArray) -> HostArray:
        are_labels = self.job.head.classes is not None
        return changed_rows(old, new, are_labels, self.job.settings.max_drift)

    def _answers(self, scores: HostArray) -> HostArray:
        if isinstance(link := self.job.link, DecisionLink):
            return link.decide(scores).T
        if (response := self.job.head.response) is not None:
            scores = response.predict(scores)
        return scores.T.astype(self._predictions.dtype)

    @cached_property
    def _old_answers(self) -> HostArray:
        scores = np.hstack(list(map(self.job.head.original_scores, self._rows)))
        return self._answers(scores[:, self._unseen])

    @cached_property
    def _rows(self) -> list[HeadRows]:
        return [self.job.head.read(Sample(X)) for X in in_blocks(self._X)]


def hold_back(
    solver: Solver, patch: Patch, holdout: Holdout
) -> tuple[Patch, dict[str, Any]]:
    """Return the patch, or the boldest within the limit, and the fitted attributes."""
    job, limit, path = solver.job, solver.job.settings.max_change_rate, [Patch(), patch]
    if limit is not None and patch.step is not None:
        waypoints = solver.waypoints(patch)
        if job.head.protected.is_sample:  # the solver has not seen every row
            waypoints = (keep_promises(solver, each) for each in waypoints)
        path = [*waypoints, patch]
    scores = [holdout.scores(each.step) for each in path]
    if limit is not None and patch.step is not None:
        most = most_changes(holdout.n_rows, limit)
        # Each of the narrower ones changes only rows that the one before it does. So
        # the widest that passes is the one at which tests from the narrowest would end.
        passed = chain(_passing(path, scores, holdout, most), solver.narrower(path[0]))
        patch = _boldest(solver, path, passed, holdout, most)
    n_changed = holdout.count(patch.model)
    if limit is not None and n_changed > (most := most_changes(holdout.n_rows, limit)):
        raise ConflictError(
            f"The rules in force alone change {n_changed:,} of the {holdout.n_rows:,} "
            f"rows of holdout, and max_change_rate={limit:g} allows {most:,}. Withdraw "
            "some, or raise the limit."
        )
    rates = rate_attributes(n_changed, holdout.n_rows, limit)
    return patch, rates | {"change_path_": _trace(job, path, scores, holdout)}


def _passing(
    path: list[Patch], scores: list[HostArray], holdout: Holdout, most: int
) -> Iterator[Patch]:
    """Test the path in order, and yield some of the patches that passed, last first."""
    if holdout.changed(scores[0]).sum() > most:
        return
    for last, (start, end) in enumerate(pairwise(scores)):
        if (reached := _walk(holdout.changed, start, end, most)) < N_POINTS:
            tried = {reached, reached - 1, reached * 7 // 8, reached // 2} - {0, -1}
            for n in sorted(tried, reverse=True):
                yield _between(path[last], path[last + 1], n)
            yield from path[last::-1]
            return
    yield from path[::-1]


def _boldest(
    solver: Solver,
    path: list[Patch],
    passed: Iterator[Patch],
    holdout: Holdout,
    most: int,
) -> Patch:
    """Return the first that passes as a real model too: rounding may tip a row."""
    job, found = solver.job, path[0]
    for found in passed:
        # A short step may gain too little to show on the new rows, but must not lose.
        loses = job.judge.of_model(found.step) < job.judge.baseline
        if found.step is None or (loses and job.fix is None):
            continue
        if found is not path[-1]:
            model = job.head.patched(found.step)
            findings = verify(solver, model, found.step)
            found = replace(found, model=model, findings=findings)
        if not found.findings.broken and holdout.count(found.model) <= most:
            return found
    if job.fix is not None and found.step is not None:
        n_changed = holdout.count(job.head.patched(found.step))
        raise messages.too_many_changes(job, n_changed, holdout.n_rows, most)
    return unchanged(solver, replace(path[-1], reason="change_rate"))


def _trace(
    job: Job, path: list[Patch], scores: list[HostArray], holdout: Holdout
) -> dict[str, HostArray]:
    """Return the change rate, and the gain on the new rows, at some of the points."""
    new, scorer, points = job.scorer.new, job.scorer, []
    on_new = [job.head.scores(new.given, each.step)[:, new.rows] for each in path]
    for place in np.linspace(0, len(path) - 1, N_TRACED):
        i = min(int(place), len(path) - 2)
        unseen, learned = (
            s[i] + (place - i) * (s[i + 1] - s[i]) for s in (scores, on_new)
        )
        if np.isnan(score := scorer.of_scores(job.backend.asarray(learned))):
            n_points = round((place - i) * N_POINTS)
            score = scorer.of_model(_between(path[i], path[i + 1], n_points).step)
        points.append((holdout.changed(unseen).mean(), score - scorer.baseline))
    return dict(zip(("change_rate", "gain"), np.array(points).T.copy(), strict=True))


def _walk(
    changed: Callable[[HostArray], HostArray],
    start: HostArray,
    end: HostArray,
    most: int,
) -> int:
    """Count the points from ``start`` to ``end`` that pass before the first that fails.

    A row that is unchanged at two points is unchanged between them. So a whole stretch
    passes if few enough rows change at either of its ends.
    """
    here, stride, marks = 0, N_POINTS, changed(start)
    while here < N_POINTS and stride:
        there = min(here + stride, N_POINTS)
        ahead = changed(start + there / N_POINTS * (end - start))
        if (ahead if stride == 1 else ahead | marks).sum() <= most:
            here, stride, marks = there, 2 * stride, ahead
        else:
            stride //= 2
    return here


def _between(first: Patch, last: Patch, n_points: int) -> Patch:
    """Return a patch between two. The promises are convex, so it keeps them too."""
    share = n_points / N_POINTS
    ends = (1 - share, first.step), (share, last.step)
    steps = [weight * step for weight, step in ends if step is not None]
    return replace(last, step=sum(steps[1:], steps[0]) if steps else None)
