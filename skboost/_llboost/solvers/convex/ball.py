"""The best point within a given radius.

It minimises the objective plus a ridge, for the penalty that puts it on the surface.
"""

import math

from scipy.optimize import brentq

from skboost._llboost.arrays.backend import Array, Backend
from skboost._llboost.solvers.convex.minimiser import Minimiser

# Past this multiple of the largest curvature, a penalty only scales the minimiser.
LARGEST_PENALTY = 1e8


def minimise_in_ball(
    minimiser: Minimiser, gamma: float, least: float, backend: Backend
) -> Array:
    """Find the penalty, from ``least`` up, whose minimiser has the norm ``gamma``.

    If even the largest penalty leaves it longer, that minimiser is returned.
    """
    xp, largest = backend.xp, minimiser.eigenbasis.largest or 1.0
    points: dict[float, Array] = {}

    def excess(log_penalty: float) -> float:
        # Solving an end of the bracket again could move it across the surface.
        if log_penalty not in points:
            points[log_penalty] = minimiser.minimise(math.exp(log_penalty))
        norm = float(xp.linalg.vector_norm(points[log_penalty]))
        miss = math.log(norm) - math.log(gamma) if norm else -math.inf
        return miss if abs(miss) > minimiser.accuracy else 0.0

    # Walk in steps of ten, so that each solve starts close to its answer.
    here = math.log(max(largest, least))
    miss, lowest = excess(here), math.log(max(least, 1e-14 * largest))
    stride = math.copysign(math.log(10), miss)
    while miss * stride > 0:
        last, last_miss = here, miss
        here = max(here + stride, lowest)
        if here == last or here > math.log(LARGEST_PENALTY * largest):
            return points[last]
        points = {last: points[last]}
        miss = excess(here)
        if stride < 0 and miss < 0 and not miss > last_miss + 1e-10:
            return points[here]  # it has stopped growing, inside the ball
    if miss != 0:
        here = brentq(excess, here, last, xtol=1e-8)
        excess(here)
    return points[here]
