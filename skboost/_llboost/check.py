"""The last step of a fit: every promise, checked on the model that the user gets."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.conflicts import lost_to_rounding
from skboost._llboost.constraints.base import Constraint, Outputs
from skboost._llboost.constraints.outputs import KeepOutputs
from skboost._llboost.guarantee import Guarantee
from skboost._llboost.heads.base import Head, HeadRows
from skboost._llboost.links.base import DecisionLink, Link
from skboost._llboost.posing import Posed
from skboost._llboost.scoring import Scorer
from skboost._llboost.subspace.summary import Summary

# The shares of a step that are tried. The first few only round it another way.
LENGTHS = (1, 1 - 1e-6, 1 - 1e-5, 1 - 1e-4, 0.999, 0.99, 0.9, 0.7, 0.5, 0.25, 0.1, 0.01)


@dataclass(frozen=True)
class Findings:
    """The largest change of a score, the labels changed, and the promises broken."""

    drift: float
    n_flips: int | None
    broken: dict[type[Constraint], HostArray]


@dataclass(frozen=True)
class Checked:
    """The model that the user gets, and what it does to the protected rows.

    ``rejected`` holds the findings on a step that had to be given up.
    """

    model: Any
    perturbation: HostArray | None
    findings: Findings
    rejected: Findings | None = None


def check_step(
    head: Head,
    posed: Posed,
    guarantee: Guarantee,
    perturbation: HostArray | None,
    judge: Scorer,
) -> Checked:
    """Build the user's model, and shorten the step until it keeps every promise.

    Solvers keep the promises in exact sums. This is for ties, for rounding in the
    model's own precision, and for anything that the head hid from the solver.
    """
    rejected = None
    for step in () if perturbation is None else (s * perturbation for s in LENGTHS):
        model = head.boosted(step)
        findings = _on_protected(head, model, posed, guarantee, step)
        unfixed = _unfixed(head, model, posed)
        if not (findings.broken or len(unfixed)):
            judged = rejected is None or posed.fixed is not None
            if judged or judge.beats_head(judge.of_model(step)):
                return Checked(model, step, findings)
            break
        rejected = findings
        if len(unfixed) or KeepOutputs in findings.broken:
            break  # a shorter step would not mend that

    model = head.boosted(None)
    findings = _on_protected(head, model, posed, guarantee, None)
    if findings.broken:
        raise ValueError(
            "A copy of the model gives the protected rows other outputs than the model "
            f"itself, by up to {findings.drift:.3g}, so nothing can be guaranteed. "
            "Switch off whatever is random in its transformers or layers."
        )
    if len(unfixed := _unfixed(head, model, posed)):
        others = rejected.broken.values() if rejected else ()
        raise lost_to_rounding(head, unfixed, next(iter(others), np.zeros(0, int)))
    return Checked(model, None, findings, rejected)


def _on_protected(
    head: Head, model: Any, posed: Posed, guarantee: Guarantee, step: HostArray | None
) -> Findings:
    rows = head.protected
    findings = _compare(head, model, rows, posed.problem.link, posed.promises)
    if rows.subspace is None:
        return findings
    if step is None:
        return replace(findings, drift=0.0, n_flips=0)
    drift = bound_drift(head, step, rows.subspace._summary)
    return replace(findings, drift=drift, n_flips=0 if guarantee.held.exact else None)


def _unfixed(head: Head, model: Any, posed: Posed) -> HostArray:
    """Return the places of the new rows that had to come out right, and do not."""
    if posed.fixed is None or (rows := posed.fixed_rows) is None:
        return np.zeros(0, dtype=int)
    broken = _compare(
        head, model, rows, posed.problem.link, posed.fixed.constraints
    ).broken
    return rows.sample.places(next(iter(broken.values()), np.zeros(0, dtype=int)))


def _compare(
    head: Head, model: Any, rows: HeadRows, link: Link, promises: Sequence[Constraint]
) -> Findings:
    before, after = (head.outputs(each, rows.sample.X) for each in (head.model, model))
    return check_outputs(zip(before, after, strict=True), link, promises)


def check_outputs(
    blocks: Iterable[tuple[Outputs, Outputs]],
    link: Link,
    constraints: Sequence[Constraint],
) -> Findings:
    """Compare the old and the new model's outputs, which come a block at a time."""
    drifts, n_flips, start = [], 0, 0
    broken: dict[type[Constraint], list[HostArray]] = {}
    for before, after in blocks:
        rows = slice(start, start := start + before.scores.shape[1])
        drifts.append(np.abs(after.scores - before.scores).max())
        if isinstance(link, DecisionLink):
            before, after = (_decided(outputs, link) for outputs in (before, after))
            n_flips += int(np.any(after.labels != before.labels, axis=0).sum())
        for constraint in constraints:
            if len(found := np.flatnonzero(constraint.broken(rows, before, after))):
                broken.setdefault(type(constraint), []).append(rows.start + found)
    places = {kind: np.concatenate(parts) for kind, parts in broken.items()}
    return Findings(float(np.max(drifts)), n_flips, places)


def _decided(outputs: Outputs, link: DecisionLink) -> Outputs:
    if outputs.labels is not None:
        return outputs
    return Outputs(outputs.scores, link.decide(outputs.scores))


def bound_drift(head: Head, perturbation: HostArray, summary: Summary) -> float:
    """Bound the change of any output of the rows that ``summary`` stands for.

    One row moves no more than all of them together, in the root of the sum of squares.
    Nor does it move more than its length times that of the perturbation.
    """
    width = summary.rows.shape[1]
    slopes, offsets = perturbation[:, :width], perturbation[:, width:].sum(axis=1)
    # Float32 products leave a summary's least energies uncertain by a few percent.
    together = 1.05 * np.sqrt(
        summary.weights @ (summary.rows @ slopes.T + offsets) ** 2
    )

    def reach(weights: HostArray) -> HostArray:
        lengths = np.linalg.norm(weights[:, :width], axis=1)
        return summary.radius * lengths + np.abs(weights[:, width:]).sum(axis=1)

    # The summary is only as exact as its rows, and both heads round their sums.
    lost = 4 * summary.precision * math.sqrt(summary.n_samples) * reach(perturbation)
    eps = max(summary.precision, head.precision)
    rounding = 16 * eps * (reach(head.weights) + reach(perturbation))
    return float(np.max(np.minimum(together + lost, reach(perturbation)) + rounding))
