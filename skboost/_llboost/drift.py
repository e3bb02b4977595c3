"""How far a boosted head really moves the protected rows."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from skboost._llboost.device import HostArray, block_slices
from skboost._llboost.feature_subspace import FeatureSubspace
from skboost._llboost.heads import AffineHead
from skboost._llboost.probing import outputs_of, spread_rows, winners
from skboost._llboost.rows import count_entries, precision_of

# In an exact null space, the most that an output may move, relative to the largest.
DRIFT_TOLERANCE = 1e-9
# The shares of a perturbation that are tried until no label flips.
LENGTHS = (1, 0.999, 0.99, 0.9, 0.7, 0.5, 0.25, 0.1, 0.01)


@dataclass(frozen=True)
class Movement:
    """The largest change of an output, the labels changed, and the largest output."""

    drift: float
    n_flips: int
    largest: float


def measure(head: AffineHead, perturbation: HostArray, rows: Any) -> Movement:
    """Run the real model before and after, on a block of the rows at a time."""
    models = head.estimator, head.perturbed(perturbation)
    drift, n_flips, largest = 0.0, 0, 0.0
    per_row = max(len(head.coef), count_entries(rows) // rows.shape[0])
    for block in block_slices(rows.shape[0], per_row):
        before, after = (outputs_of(model, rows[block]) for model in models)
        drift = max(drift, float(np.abs(after - before).max()))
        n_flips += int(np.sum(winners(after) != winners(before)))
        largest = max(largest, float(np.abs(before).max()))
    return Movement(drift, n_flips, largest)


def pull_back(
    head: AffineHead, perturbation: HostArray, rows: Any
) -> tuple[HostArray, Movement]:
    """Shorten the perturbation until the real model flips no row, if that can be done.

    Solvers keep the labels themselves. This is for ties, and for rounding in the
    model's own precision.
    """
    for length in LENGTHS:
        if (movement := measure(head, length * perturbation, rows)).n_flips == 0:
            break
    return length * perturbation, movement


def allowed_drift(
    head: AffineHead, rows: Any, largest_output: float, largest_target: float
) -> float:
    """Return the tolerance, or the rounding of the head's own sums if that is more."""
    terms = np.max(
        abs(spread_rows(rows)) @ np.abs(head.coef.T) + np.abs(head.intercept)
    )
    eps = max(precision_of(array.dtype) for array in (head.coef, rows))
    # A head of zeros has no scale of its own, but its targets do.
    rounding = 64 * eps * max(terms, 16 * largest_target)
    return max(DRIFT_TOLERANCE * largest_output, rounding)


def bound_drift(
    head: AffineHead, perturbation: HostArray, subspace: FeatureSubspace
) -> float:
    """Bound the change of any output of the rows that ``subspace`` summarises.

    One row moves no more than all of them together, in the root of the sum of squares.
    Nor does it move more than its length times that of the perturbation.
    """
    summary, width = subspace._summary, subspace.n_features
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
    eps = max(summary.precision, precision_of(head.coef.dtype))
    rounding = 16 * eps * (reach(head.weights) + reach(perturbation))
    return float(np.max(np.minimum(together + lost, reach(perturbation)) + rounding))
