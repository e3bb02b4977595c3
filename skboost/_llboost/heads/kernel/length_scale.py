"""Judging a kernel's length scale by the losses of held-out new rows."""

import math
from dataclasses import replace

from skboost._llboost.data.settings import Settings
from skboost._llboost.fit.convex import ConvexSolver
from skboost._llboost.fit.job import Job
from skboost._llboost.fit.patch import find_patch
from skboost._llboost.heads.base import Head

# Multiples of the median distance. The first wins where the rows cannot tell.
MULTIPLES = 1.0, 0.3, 3.0
# A wide, smooth kernel is all but fixed by the protected rows. It is narrowed by these
# factors until a row that has to be fixed has this share of its own variance left.
NARROWER, ROOM = (1.0, 0.3, 0.1), 1e-4
# Only so many protected rows take part in the choice, most of them near the new ones.
MAX_PROTECTED_ROWS = 1500


def trial_settings(settings: Settings) -> Settings:
    """Hold outputs, which shows what the protected rows allow, as folds would not."""
    return replace(
        settings,
        gamma="auto",
        rank=None,
        preserve="outputs",
        max_drift=None,
        scoring=None,
        verbose=0,
    )


def held_out_gain(head: Head, settings: Settings) -> float:
    """Return what the best step takes off the held-out loss of the new rows."""
    with ConvexSolver.backend(head, settings) as backend:
        patch = find_patch(ConvexSolver(Job.of(head, settings, backend)))
    if patch.status == "rounding":
        return -math.inf
    return 0.0 if patch.evidence is None else patch.evidence.gain
