"""The dual of a projection onto some inequalities: a small problem, on the host.

It minimises ``x @ kernel @ x / 2 - gaps @ x`` over multipliers ``x >= 0``. The kernel
has a unit diagonal, and may be singular.
"""

from typing import Any

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import Bounds, minimize, nnls

from skboost._llboost.arrays.backend import HostArray

# Makes the kernel definite. An inequality then gives way by this times its multiplier.
RIDGE = 1e-11
MAX_GUESSES = 12
MAX_INTERIOR_STEPS = 100
ITERATION_TOLERANCE, MAX_ITERATIONS = 1e-4, 5000


def solve_dual(kernel: HostArray, gaps: HostArray, guess: HostArray) -> HostArray:
    """Return the multipliers; ``guess`` marks those that are likely to be positive."""
    scale = float(gaps.max())
    if scale <= 0:
        return np.zeros(len(gaps))
    gaps = gaps / scale
    multipliers = _correct_guess(kernel, gaps, guess)
    if multipliers is None:
        inside, slack = _interior_point(kernel, gaps)
        # It ends near the boundary, and shows which inequalities are tight on it.
        multipliers = _correct_guess(kernel, gaps, inside > slack)
    if multipliers is None:
        multipliers = np.where(inside > 1e-5 * slack, inside, 0.0)
    return scale * multipliers


def iterate_dual(kernel: Any, gaps: HostArray, start: HostArray) -> HostArray:
    """Return the multipliers for a large, sparse kernel.

    They are only near the optimum, so they aim beyond the gaps by more than they miss.
    """
    scale = float(gaps.max())
    if scale <= 0:
        return np.zeros(len(gaps))
    aims = gaps / scale + 2 * ITERATION_TOLERANCE

    def objective(x: HostArray) -> tuple[float, HostArray]:
        gradient = kernel @ x - aims
        return float(x @ (gradient - aims)) / 2, gradient

    result = minimize(
        objective,
        start / scale,
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(0),
        options={"gtol": ITERATION_TOLERANCE, "ftol": 0, "maxiter": MAX_ITERATIONS},
    )
    return scale * result.x


def _correct_guess(
    kernel: HostArray, gaps: HostArray, active: HostArray
) -> HostArray | None:
    """Hold some inequalities tight, and swap all that are wrong. This may cycle."""
    for _ in range(MAX_GUESSES):
        multipliers = np.zeros(len(gaps))
        if active.any():
            factor = _factorise(kernel[np.ix_(active, active)], 0.0)
            multipliers[active] = cho_solve(factor, gaps[active], check_finite=False)
            if multipliers.max() > 10:  # take back what the ridge gave way
                left = (gaps - kernel @ multipliers)[active]
                multipliers[active] += cho_solve(factor, left, check_finite=False)
        violated = (gaps - kernel @ multipliers > 1e-10) & ~active
        if not violated.any() and multipliers.min() >= 0:
            return multipliers
        if np.abs(multipliers).max() > 1e7:  # more inequalities than dimensions
            break
        active = (multipliers > 0) | violated
    return None


def _interior_point(kernel: HostArray, gaps: HostArray) -> tuple[HostArray, HostArray]:
    """Return multipliers and slacks, by Mehrotra's predictor and corrector."""
    n = len(gaps)
    x, slack = np.ones(n), np.maximum(np.abs(gaps), 1.0)
    for _ in range(MAX_INTERIOR_STEPS):
        residual = gaps + slack - kernel @ x - RIDGE * x
        gap, size = x @ slack / n, max(1.0, x.max())
        if gap < 1e-14 * size and np.abs(residual).max() < 1e-11 * size:
            break
        factor, aim = _factorise(kernel, slack / x), -x * slack
        for corrector in (False, True):
            dx = cho_solve(factor, residual + aim / x, check_finite=False)
            dslack = (aim - slack * dx) / x
            steepest = max(1.0, -(dx / x).min(), -(dslack / slack).min())
            if not corrector:
                left = (x + dx / steepest) @ (slack + dslack / steepest) / n
                aim = aim - dx * dslack + gap * (left / gap) ** 3
        x, slack = x + 0.995 * dx / steepest, slack + 0.995 * dslack / steepest
    return x, slack


def _factorise(kernel: HostArray, extra: HostArray | float) -> tuple[HostArray, bool]:
    ridge = RIDGE
    while True:
        matrix = kernel.copy()
        matrix.flat[:: len(kernel) + 1] += extra + ridge
        try:
            return cho_factor(matrix.T, overwrite_a=True, check_finite=False)
        except np.linalg.LinAlgError:  # the kernel's rounding exceeds the ridge
            if ridge > 1:
                raise
            ridge *= 100


def smallest_clash(kernel: HostArray, gaps: HostArray) -> HostArray:
    """Weigh a few of some inequalities that clash, so that their sum says 0 >= 1.

    Non-negative least squares finds weights of which none can be dropped.
    """
    energy, vectors = np.linalg.eigh(kernel)
    normals = (vectors * np.sqrt(np.maximum(energy, 0)))[:, energy > 1e-9].T
    system = np.vstack([normals, gaps / gaps.max()])
    # Before 1.15, SciPy cycles on rounding above its fixed tolerance, so aim low.
    goal = np.r_[np.zeros(len(normals)), 2.0**-12]
    return nnls(system, goal, maxiter=30 * len(gaps))[0] / goal[-1]
