"""Choosing a kernel's length scale from the losses of held-out new rows."""

import math
from dataclasses import replace
from typing import Any

from skboost._llboost.data.samples import Sample
from skboost._llboost.data.settings import Settings
from skboost._llboost.fit.patch import boost
from skboost._llboost.heads.kernel.head import KernelHead, Points

# Multiples of the median distance. The first wins where the rows cannot tell.
MULTIPLES = 1.0, 0.3, 3.0
# Only so many protected rows take part in the choice, most of them near the new ones.
MAX_PROTECTED_ROWS = 1500


def kernel_head(
    model: Any, protected: Sample, new: Sample, settings: Settings
) -> KernelHead:
    """Return the model as a kernel's head, at the given or the best length scale."""
    points = Points.of(model, protected, new, settings)
    if not isinstance(settings.length_scale, str):
        return KernelHead(model, points, float(settings.length_scale), settings)
    scales = [multiple * points.median_distance() for multiple in MULTIPLES]
    if not (fair := ~new.marks("must_fix")).any():
        return KernelHead(model, points, scales[0], settings)

    evidence = replace(new.where(fair), must_fix=None, stay_right=None)
    few = replace(points, new=evidence, new_points=points.new_points[fair])
    few = few.near_the_new(MAX_PROTECTED_ROWS)
    # Holding outputs shows what the protected rows allow, as folds with no constraint
    # would not.
    trial = replace(
        settings,
        solver="convex",
        gamma="auto",
        rank=None,
        preserve="outputs",
        max_drift=None,
        scoring=None,
        verbose=0,
    )

    def gain(scale: float) -> float:
        outcome = boost(KernelHead(model, few, scale, trial), trial)
        if outcome.status == "rounding":
            return -math.inf
        return 0.0 if outcome.found.evidence is None else outcome.found.evidence.gain

    return KernelHead(model, points, max(scales, key=gain), settings)
