"""The last step of a fit: every promise, checked on the model that the user gets."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from skboost._llboost.arrays.backend import Backend, HostArray
from skboost._llboost.arrays.stored import Blocks, Stored, fetch_rows
from skboost._llboost.constraints.base import Constraint
from skboost._llboost.constraints.findings import NEAR_EXTRA, Findings, check_outputs
from skboost._llboost.constraints.labels import KeepLabels
from skboost._llboost.constraints.outputs import KeepOutputs
from skboost._llboost.fit.conflicts import lost_to_rounding
from skboost._llboost.fit.guarantee import Guarantee
from skboost._llboost.fit.problem import Posed
from skboost._llboost.fit.scoring import Scorer
from skboost._llboost.heads.base import Head
from skboost._llboost.heads.linear.blocks import HeadPair
from skboost._llboost.links.base import Link
from skboost._llboost.subspace.summary import Summary

# The shares of a step that are tried. The first few only round it another way.
LENGTHS = (1 - 1e-6, 1 - 1e-5, 1 - 1e-4, 0.999, 0.99, 0.9, 0.7, 0.5, 0.25, 0.1, 0.01)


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
    mend: Callable[[Findings], HostArray | None],
) -> Checked:
    """Build the user's model, and change the step until it keeps every promise.

    ``mend`` solves again if the findings hold rows that the solver has not seen. On
    those it has, it keeps the promises in exact sums. Shortening the step is for ties,
    for rounding in the model's own precision, and for what the head hid from it.
    """
    step, rejected, lengths, changed = perturbation, None, iter(LENGTHS), False
    while step is not None:
        if changed and posed.fix is None and not judge.beats_head(judge.of_model(step)):
            break
        model = head.boosted(step)
        findings = _on_protected(head, model, posed, guarantee, step)
        unfixed = _unfixed(head, model, posed)
        if not (findings.broken or len(unfixed)):
            return Checked(model, step, findings)
        changed = True
        if rejected is None and (step := mend(findings)) is not None:
            perturbation = step
            continue
        rejected, length = findings, next(lengths, None)
        if length is None or len(unfixed) or KeepOutputs in findings.broken:
            break  # a shorter step would not help
        assert perturbation is not None
        step = length * perturbation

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
    if rows.stored is not None:
        return _on_stored(head, model, rows.stored, posed)
    findings = _compare(head, model, rows.sample.X, posed.problem.link, posed.promises)
    if rows.subspace is None:
        return findings
    if step is None:
        return replace(findings, drift=0.0, n_flips=0)
    drift = bound_drift(head, step, rows.subspace._summary)
    return replace(findings, drift=drift, n_flips=0 if guarantee.held.exact else None)


def _on_stored(head: Head, model: Any, stored: Stored, posed: Posed) -> Findings:
    link, promises, backend = posed.problem.link, posed.promises, posed.problem.backend
    if (pair := head.paired_with(model)) is None:
        return _compare(head, model, stored.given, link, promises)
    read = partial(_check_blocks, pair, link, promises)
    findings = stored.reduce(read, Findings.merge, backend, "check")
    if math.isnan(findings.drift):
        raise ValueError(
            "A protected row contains NaN or infinity. Drop or impute such rows."
        )
    many_broken = sum(map(len, findings.broken.values())) > NEAR_EXTRA
    if many_broken or not (findings.on_device and promises):
        return findings
    # A device rounds otherwise than the model, which has the last word on close rows.
    close = findings.nearest.rows
    real = _compare(head, model, fetch_rows(stored.matrix, close), link, promises)
    labels_kept = any(isinstance(p, KeepLabels) for p in promises)
    return replace(
        findings,
        drift=max(findings.drift, real.drift),
        broken={kind: close[rows] for kind, rows in real.broken.items()},
        n_flips=real.n_flips if labels_kept else findings.n_flips,
    )


def _check_blocks(
    pair: HeadPair,
    link: Link,
    promises: Sequence[Constraint],
    blocks: Blocks,
    backend: Backend,
) -> Findings:
    blocks = iter(blocks)
    rows, block = next(blocks)
    pairs = pair.outputs(chain([block], (each for _, each in blocks)), backend)
    with np.errstate(invalid="ignore"):  # the caller reports NaN
        return check_outputs(pairs, link, promises, rows.start)


def _unfixed(head: Head, model: Any, posed: Posed) -> HostArray:
    """Return the places of the new rows that had to come out right, and do not."""
    if posed.fix is None or (rows := posed.fixed_rows) is None:
        return np.zeros(0, dtype=int)
    broken = _compare(
        head, model, rows.sample.X, posed.problem.link, [posed.fix]
    ).broken
    return rows.sample.places(next(iter(broken.values()), np.zeros(0, dtype=int)))


def _compare(
    head: Head, model: Any, X: Any, link: Link, promises: Sequence[Constraint]
) -> Findings:
    before, after = (head.outputs(each, X) for each in (head.model, model))
    return check_outputs(zip(before, after, strict=True), link, promises)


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
