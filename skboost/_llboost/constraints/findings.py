"""What a model does to some rows, compared with the old one a block at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from array_api_compat import array_namespace

from skboost._llboost.arrays.backend import HostArray, off_host, to_host
from skboost._llboost.constraints.base import Constraint, Outputs
from skboost._llboost.links.base import DecisionLink, Link

# Mending one row moves others, so with it come this many that nearly break a promise.
NEAR_FACTOR, NEAR_EXTRA = 3, 256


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
