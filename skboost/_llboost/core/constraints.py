"""The promises of a fit, and the check of a real model's outputs against them.

Each promise has two forms. As a ``LinearConstraint`` it gives a solver inequalities on
the change of some rows' scores. As a ``Constraint`` it compares the outputs of the old
and the returned model, which ``check_outputs`` does for the loop and for
``boost_model``. Scores have the shape (n_outputs, n_rows).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from array_api_compat import array_namespace

from skboost._llboost.core.links import DecisionLink, Link
from skboost._utils.backend import Array, Backend, HostArray, off_host, to_host

TOLERANCE = 1e-9
# A probability may be float32, whatever the scores are.
PROBABILITY_TOLERANCE = 1e-6

# Far above float32's rounding of a logit, and too little to cost any accuracy.
KEPT_MARGIN = 2e-3
# The share of the largest score to which a solver keeps a lead.
ACCURACY = 1e-8

FIXED_MARGIN = 0.1

# Mending one row moves others, so with it come this many that nearly break a promise.
NEAR_FACTOR, NEAR_EXTRA = 3, 256


@dataclass(frozen=True)
class Outputs:
    """What a real model gives some rows. A regressor has no ``labels``.

    ``probabilities`` calls its ``predict_proba``, which only some promises need.
    """

    scores: Array
    labels: Array | None = None
    probabilities: Callable[[], HostArray] | None = None


@dataclass(frozen=True)
class Inequalities:
    """For each of some rows, ``change[up] - change[down] >= bounds + headroom``.

    ``up`` and ``down`` are outputs, or -1 for none. The headroom leaves room for the
    real model's rounding. It is given up in a conflict.
    """

    up: HostArray
    down: HostArray
    bounds: HostArray
    headroom: HostArray


def contrast(values: HostArray, up: HostArray, down: HostArray) -> HostArray:
    """Return each row's value at the output ``up``, less that at ``down``."""
    rows = range(len(up))
    return values[up, rows] * (up >= 0) - values[down, rows] * (down >= 0)


class LinearConstraint(ABC):
    """A promise about certain rows, in the form that a solver can keep."""

    #: Whether it pins scores from both sides, and so leaves no room to spare.
    is_equality = False

    @abstractmethod
    def shortfalls(self, rows: slice, change: Array) -> Array:
        """Return by how much each row misses its worst inequality; above 0 is bad."""

    @abstractmethod
    def inequalities(self, rows: HostArray, change: HostArray) -> Inequalities:
        """Return that worst inequality of each of these rows."""


class Constraint(ABC):
    """A promise that the real model can be held to."""

    #: A row whose excess is within this of 0 may be decided by rounding.
    rounding = 0.0

    @abstractmethod
    def excess(self, rows: slice, before: Outputs, after: Outputs) -> Array:
        """Return by how much each row breaks the promise. It holds at 0 or below."""

    def on_rows(self, scores: HostArray, backend: Backend) -> LinearConstraint | None:
        """Return what a solver needs to keep it on rows with these old scores."""
        return None


class KeepOutputs(Constraint):
    """No score moves by more than ``TOLERANCE`` of the largest, or ``allowance``.

    Nor does a probability.
    """

    def __init__(self, allowance: float) -> None:
        self.allowance = allowance

    def excess(self, rows: slice, before: Outputs, after: Outputs) -> Array:
        xp = array_namespace(before.scores)
        allowed = xp.maximum(TOLERANCE * xp.max(xp.abs(before.scores)), self.allowance)
        excess = largest(after.scores - before.scores) - allowed
        if before.probabilities is None or after.probabilities is None:
            return excess
        moved = largest((after.probabilities() - before.probabilities()).T)
        return xp.where(moved <= max(allowed, PROBABILITY_TOLERANCE), excess, moved)


class MaxDrift(Constraint, LinearConstraint):
    """No score moves by more than ``limit``, even with the model's ``rounding``."""

    def __init__(self, limit: float, rounding: float) -> None:
        self.limit, self.rounding = limit, rounding
        self.headroom = min(rounding + 1e-7 * limit, limit / 2)

    def excess(self, rows: slice, before: Outputs, after: Outputs) -> Array:
        return largest(after.scores - before.scores) - self.limit

    def on_rows(self, scores: HostArray, backend: Backend) -> LinearConstraint:
        return self

    def shortfalls(self, rows: slice, change: Array) -> Array:
        return largest(change) - (self.limit - self.headroom)

    def inequalities(self, rows: HostArray, change: HostArray) -> Inequalities:
        ones = np.ones(len(rows))
        return Inequalities(
            *pull_back(change), -self.limit * ones, self.headroom * ones
        )


class MaxResponseDrift(MaxDrift):
    """The same for predictions that are some other function of the scores.

    ``room`` gives how far each score may go, for a limit and a sign.
    """

    def __init__(
        self,
        limit: float,
        rounding: float,
        room: Callable[[HostArray, float, int], HostArray],
    ) -> None:
        super().__init__(limit, rounding)
        self.room = room

    def on_rows(self, scores: HostArray, backend: Backend) -> LinearConstraint:
        down, up = (self.room(scores, self.limit - self.headroom, s) for s in (-1, 1))
        return Within(down, up, backend)


class Within(LinearConstraint):
    """Each score falls by ``down`` at most, and rises by ``up`` at most."""

    def __init__(self, down: HostArray, up: HostArray, backend: Backend) -> None:
        self.down, self.up, self.xp = down, up, backend.xp
        self._down, self._up = backend.asarray(down), backend.asarray(up)

    def shortfalls(self, rows: slice, change: Array) -> Array:
        over, under = change - self._up[:, rows], -change - self._down[:, rows]
        return self.xp.max(self.xp.maximum(over, under), axis=0)

    def inequalities(self, rows: HostArray, change: HostArray) -> Inequalities:
        room = np.where(change > 0, self.up[:, rows], self.down[:, rows])
        up, down = pull_back(change / room)
        bounds = -room[np.maximum(up, down), np.arange(len(rows))]
        return Inequalities(up, down, bounds, np.zeros(len(rows)))


def largest(errors: Array) -> Array:
    """Return each row's largest absolute error."""
    xp = array_namespace(errors)
    return xp.max(xp.abs(errors), axis=0)


def pull_back(errors: HostArray) -> tuple[HostArray, HostArray]:
    """Return for each row the output to raise, or to lower, for its largest error."""
    worst = np.abs(errors).argmax(axis=0)
    low = errors[worst, np.arange(len(worst))] < 0
    return np.where(low, worst, -1), np.where(low, -1, worst)


class Leads(LinearConstraint):
    """Each of ``labels`` leads by ``least``, where the old scores were ``scores``.

    ``least`` and ``headroom`` have the shape of the link's leads.
    """

    def __init__(
        self,
        link: DecisionLink,
        scores: HostArray,
        labels: HostArray,
        least: HostArray,
        headroom: HostArray,
        backend: Backend,
    ) -> None:
        self.link, self.scores, self.labels = link, scores, labels
        self.least, self.headroom, self.backend = least, headroom, backend
        self._scores = backend.asarray(scores)
        self._labels = backend.asarray(labels, labels.dtype.name)
        self._aims = backend.asarray(least + headroom)

    def shortfalls(self, rows: slice, change: Array) -> Array:
        xp, scores = self.backend.xp, self._scores[:, rows] + change
        leads = self.link.leads(scores, self._labels[:, rows], xp)
        return xp.max(self._aims[:, rows] - leads, axis=0)

    def inequalities(self, rows: HostArray, change: HostArray) -> Inequalities:
        scores, labels = self.scores[:, rows] + change, self.labels[:, rows]
        least, headroom = self.least[:, rows], self.headroom[:, rows]
        leads = self.link.leads(scores, labels, np)
        worst = np.argmax(least + headroom - leads, axis=0), np.arange(len(rows))
        up, down = self.link.contrasts(scores, labels, worst[0])
        old_leads = leads[worst] - contrast(change, up, down)
        return Inequalities(up, down, least[worst] - old_leads, headroom[worst])


class KeepLabels(Constraint):
    """Each row keeps its label, and its lead up to ``margin``.

    ``rounding`` is what the real model's sums may be off by.
    """

    def __init__(self, link: DecisionLink, margin: float, rounding: float) -> None:
        self.link, self.margin, self.rounding = link, margin, rounding

    def excess(self, rows: slice, before: Outputs, after: Outputs) -> Array:
        xp = array_namespace(before.scores)
        old, new = (
            self.link.leads(o.scores, before.labels, xp) for o in (before, after)
        )
        size = xp.maximum(xp.max(before.scores), -xp.min(before.scores))
        least = xp.minimum(old, self.margin) - (self.rounding + ACCURACY * size)
        return with_wrong(xp.max(least - new, axis=0), after.labels, before.labels)

    def on_rows(self, scores: HostArray, backend: Backend) -> LinearConstraint:
        labels = self.link.decide(scores)
        leads = self.link.leads(scores, labels, np)
        least = np.minimum(leads, self.margin)
        # No row is asked for more than it had, so that no change at all is allowed.
        # Only a tie is: rounding alone would decide it otherwise.
        headroom = np.minimum(leads - least, self.rounding + 1e-5 * self.margin)
        tied = leads <= 1e-12 * np.abs(scores).max()
        headroom[tied] = max(KEPT_MARGIN, self.rounding)
        return Leads(self.link, scores, labels, least, headroom, backend)


def with_wrong(excess: Array, labels: Array, wanted: Array) -> Array:
    """Make the excess positive wherever a label is not the one wanted."""
    xp = array_namespace(excess)
    wrong = xp.any(labels != wanted, axis=0)
    return xp.where(wrong, xp.maximum(excess, 1e-30), excess)


class FixLabels(Leads, Constraint):
    """Each row's true label wins, by that row's entry of ``margins``."""

    def __init__(
        self,
        link: DecisionLink,
        scores: HostArray,
        labels: HostArray,
        margins: HostArray,
        rounding: float,
        backend: Backend,
    ) -> None:
        least = np.broadcast_to(margins, link.leads(scores, labels, np).shape)
        headroom = np.where(least > 0, 1e-3 * least, KEPT_MARGIN) + 4 * rounding
        super().__init__(link, scores, labels, least, headroom, backend)

    def excess(self, rows: slice, before: Outputs, after: Outputs) -> Array:
        labels = self.labels[:, rows]
        misses = self.least[:, rows] - self.link.leads(after.scores, labels, np)
        return with_wrong(misses.max(axis=0), after.labels, labels)


class FixValues(LinearConstraint, Constraint):
    """Each row's outputs become ``targets``, which its scores do by ``needed``."""

    is_equality = True

    def __init__(
        self, needed: HostArray, targets: HostArray, tolerance: float, backend: Backend
    ) -> None:
        self.targets, self.needed = targets, needed
        self.tolerance, self.backend = tolerance, backend

    def shortfalls(self, rows: slice, change: Array) -> Array:
        return largest(change - self.backend.asarray(self.needed[:, rows]))

    def inequalities(self, rows: HostArray, change: HostArray) -> Inequalities:
        needed = self.needed[:, rows]
        up, down = pull_back(change - needed)
        return Inequalities(up, down, contrast(needed, up, down), np.zeros(len(rows)))

    def excess(self, rows: slice, before: Outputs, after: Outputs) -> Array:
        return largest(after.scores - self.targets[:, rows]) - self.tolerance


@dataclass(frozen=True)
class Nearest:
    """The rows that break a promise or come nearest to it, the worst first.

    ``n_wanted`` of them are worth a solver's attention.
    """

    rows: HostArray = field(default_factory=lambda: np.zeros(0, dtype=int))
    excess: HostArray = field(default_factory=lambda: np.zeros(0))
    n_wanted: int = 0

    @classmethod
    def of(cls, rows: HostArray, excess: HostArray, n_wanted: int) -> Self:
        """Keep those that are wanted, and a few more."""
        order = np.argsort(-excess, kind="stable")[: n_wanted + NEAR_EXTRA]
        return cls(rows[order], excess[order], n_wanted)


@dataclass(frozen=True)
class Findings:
    """The largest change of a score, the labels changed, and the promises broken."""

    drift: float
    n_flips: int | None
    broken: dict[type[Constraint], HostArray]
    nearest: Nearest = field(default_factory=Nearest)
    on_device: bool = False

    def at(self, places: HostArray) -> Self:
        """Return the same findings, for rows that stand at these places among all."""
        broken = {kind: places[rows] for kind, rows in self.broken.items()}
        nearest = replace(self.nearest, rows=places[self.nearest.rows])
        return replace(self, broken=broken, nearest=nearest)

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        """Join the findings on separate rows."""
        kinds = dict.fromkeys(kind for part in parts for kind in part.broken)
        nearest = [part.nearest for part in parts]
        return cls(
            float(np.max([part.drift for part in parts])),
            sum(part.n_flips or 0 for part in parts),
            {
                kind: np.concatenate(
                    [p.broken[kind] for p in parts if kind in p.broken]
                )
                for kind in kinds
            },
            Nearest.of(
                np.concatenate([each.rows for each in nearest]),
                np.concatenate([each.excess for each in nearest]),
                sum(each.n_wanted for each in nearest),
            ),
            any(part.on_device for part in parts),
        )


def check_outputs(
    blocks: Iterable[tuple[Outputs, Outputs]],
    link: Link,
    constraints: Sequence[Constraint],
    first: int = 0,
) -> Findings:
    """Compare the old and the new model's outputs, on the rows from ``first`` on.

    They may be on a device, which then is waited for only at the end.
    """
    drifts, flips, excesses, stop = [], [], [], 0
    for before, after in blocks:
        xp = array_namespace(before.scores)
        rows = slice(stop, stop := stop + before.scores.shape[1])
        change = after.scores - before.scores
        drifts.append(xp.maximum(xp.max(change), -xp.min(change)))
        if isinstance(link, DecisionLink):
            before, after = (_decided(outputs, link) for outputs in (before, after))
            flips.append(
                xp.count_nonzero(xp.any(after.labels != before.labels, axis=0))
            )
        if constraints:
            excesses.append(
                xp.stack([c.excess(rows, before, after) for c in constraints])
            )
    drift = abs(float(xp.max(xp.stack([xp.asarray(each) for each in drifts]))))
    n_flips = int(sum(flips))
    if not constraints:
        return Findings(drift, n_flips, {})

    excess = np.nan_to_num(to_host(xp.concat(excesses, axis=1)), nan=np.inf)
    broken = {
        type(constraint): first + np.flatnonzero(each > 0)
        for constraint, each in zip(constraints, excess, strict=True)
        if each.max() > 0
    }
    worst, rounding = excess.max(axis=0), max(c.rounding for c in constraints)
    n_wanted = NEAR_FACTOR * np.sum(worst > 0) + np.sum(worst > -4 * rounding)
    nearest = Nearest.of(first + np.arange(stop), worst, int(n_wanted))
    return Findings(drift, n_flips, broken, nearest, off_host(before.scores))


def _decided(outputs: Outputs, link: DecisionLink) -> Outputs:
    if outputs.labels is not None:
        return outputs
    return Outputs(outputs.scores, link.decide(outputs.scores))
