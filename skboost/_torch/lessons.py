"""What training learns from: the new rows' loss, and the protected rows' divergence."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from skboost._llboost.core.constraints import (
    Constraint,
    FixLabels,
    KeepLabels,
    LinearConstraint,
    MaxDrift,
)
from skboost._llboost.core.job import linear_constraints
from skboost._torch.request import Request
from skboost._torch.samples import Samples
from skboost._utils.backend import HostArray, cpu_backend, to_host

# The samples of each kind in one step.
N_NEW, N_FIXED, N_PROTECTED, N_BROKEN = 32, 8, 32, 256
# What a protected row's divergence weighs against a new row's loss.
DIVERGENCE = 3.0
# A row that broke its promise is pulled this far inside: in lead, or in share of drift.
EXTRA_LEAD, DRIFT_SHARE = 0.05, 0.85


class Lessons:
    """Draws each step's samples, and sends their gradients back through the copy."""

    def __init__(self, request: Request, learned: HostArray, seed: int) -> None:
        new, protected = request.new_data, request.protected.data
        assert isinstance(new, Samples)
        assert isinstance(protected, Samples)
        self.request, self.copy, self.new = request, request.copy, new
        self.rng = np.random.default_rng(seed)
        self.link, self.targets = request.link, request.targets(request.y)
        self.learn_from(learned)
        self._protected_draws = protected.draw(
            self._protected_picks(protected.n_samples)
        )
        self._pulls = np.zeros(len(request.protected.owners))
        slopes = self._new_slopes(slice(None), request.new.scores.T)
        self._unit = float(np.sqrt(np.mean(np.sum(slopes**2, axis=0))))

    def learn_from(self, samples: HostArray) -> None:
        """Draw from these new samples, and from those that have to be fixed."""
        fixed = np.flatnonzero(self.request.fixed)
        n_fixed = N_FIXED if len(samples) else N_NEW
        picks = self._epochs(samples, N_NEW), self._epochs(fixed, n_fixed)
        self._new_draws = self.new.draw(map(np.concatenate, zip(*picks, strict=True)))

    def backward(self) -> None:
        """Add the gradients of one step's losses to the copy's weights."""
        new, protected = self.request.new.samples, self.request.protected.owners
        self._backward(next(self._new_draws), new, self._new_slopes, True)
        self._backward(next(self._protected_draws), protected, self._old_slopes, False)

    def loss_of(self, samples: HostArray) -> float:
        """Return the copy's mean loss on these new samples."""
        batches = map(self.copy.unpack, self.new.read(samples))
        scores = np.vstack(
            [to_host(self.copy.run(b, labelled=True)[1]) for b in batches]
        )
        targets = self.targets[:, _rows_of(self.request.new.samples, samples)]
        return float(self.link.loss(scores.T, targets, np)[0].mean())

    def insist(self, scores: HostArray) -> None:
        """Pull harder on the protected rows that these scores fail, and draw them."""
        old = self.request.original.last.scores(self.request.protected.features)
        limits = linear_constraints(self.request.promises, old, cpu_backend(0))
        shortfalls = [limit.shortfalls(slice(None), scores - old) for limit in limits]
        broken = np.max(shortfalls, axis=0) > 0
        self._pulls[broken] = 2 * self._pulls[broken] + 1

    def _backward(
        self,
        batches: list[tuple[HostArray, Any]],
        owners: HostArray,
        slopes: Callable[[HostArray, HostArray], HostArray],
        labelled: bool,
    ) -> None:
        rows = [_rows_of(owners, samples) for samples, _ in batches]
        for some, (_, item) in zip(rows, batches, strict=True):
            scores = self.copy.run(self.copy.unpack(item), labelled=labelled)[1]
            if len(scores) != len(some):
                raise ValueError(
                    "A sample has other tokens each time that it is read. For "
                    "unfreeze, switch random masking and cropping off."
                )
            if len(some):
                gradient = slopes(some, to_host(scores).T) / sum(map(len, rows))
                scores.backward(torch.tensor(gradient.T).to(scores))

    def _new_slopes(self, rows: HostArray | slice, scores: HostArray) -> HostArray:
        return np.asarray(self.link.loss(scores, self.targets[:, rows], np)[1])

    def _old_slopes(self, rows: HostArray, scores: HostArray) -> HostArray:
        request, link, pulls = self.request, self.link, self._unit * self._pulls[rows]
        old = request.original.last.scores(request.protected.features[rows])
        slopes = DIVERGENCE * link.loss(scores, link.mean(old, np), np)[1]
        for promise in request.promises if pulls.any() else ():
            aim, change = _inside(promise, old), scores - old
            short = np.flatnonzero(aim.shortfalls(slice(None), change) > 0)
            worst = aim.inequalities(short, change[:, short])
            for outputs, sign in ((worst.up, -1), (worst.down, 1)):
                slopes[outputs, short] += sign * pulls[short] * (outputs >= 0)
        return np.asarray(slopes)

    def _protected_picks(self, n_samples: int) -> Iterator[HostArray]:
        for pick in self._epochs(np.arange(n_samples), N_PROTECTED):
            pulled = np.flatnonzero(self._pulls)
            order = np.argsort(-self._pulls[pulled] * self.rng.random(len(pulled)))
            yield np.union1d(
                pick, self.request.protected.owners[pulled[order[:N_BROKEN]]]
            )

    def _epochs(self, samples: HostArray, size: int) -> Iterator[HostArray]:
        while True:
            order = self.rng.permutation(samples)
            yield from np.array_split(order, max(1, round(len(order) / size)))


def _inside(promise: Constraint, old: HostArray) -> LinearConstraint:
    """Return a stricter promise to aim for, lest noise break the real one."""
    if isinstance(promise, MaxDrift):
        return MaxDrift(DRIFT_SHARE * promise.limit, 0.0)
    assert isinstance(promise, KeepLabels)
    link, labels = promise.link, promise.link.decide(old)
    leads = np.minimum(link.leads(old, labels, np), promise.margin) + EXTRA_LEAD
    return FixLabels(link, old, labels, leads, 0.0, cpu_backend(0))


def _rows_of(owners: HostArray, samples: HostArray) -> HostArray:
    """Return the rows of these samples, in their order; ``owners`` is sorted."""
    starts, stops = (
        np.searchsorted(owners, samples, side) for side in ("left", "right")
    )
    return np.concatenate(list(map(np.arange, starts, stops)))
