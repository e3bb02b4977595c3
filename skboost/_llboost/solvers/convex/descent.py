"""L-BFGS, with every step projected onto the constraints in its own metric."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from skboost._llboost.arrays.backend import Array
from skboost._llboost.solvers.convex.hessian import InverseHessian

Objective: TypeAlias = Callable[[Array], tuple[float, Array]]

MAX_STEPS = 1000
MAX_SHORTENINGS = 40


@dataclass
class Descent:
    """Minimises ``objective`` plus a ridge, from where the last call ended.

    ``point`` must be allowed already. Then so is every later one, even if the steps
    run out, which sets ``converged`` to False.
    """

    objective: Objective
    point: Array
    hessian: InverseHessian
    project: Callable[[Array, InverseHessian], Array] = lambda point, _: point
    n_steps: int = 0
    converged: bool = True

    def __post_init__(self) -> None:
        self._loss = self.objective(self.point)
        # A gain below this is lost in the rounding of the rows' losses.
        eps = float(self.hessian.backend.xp.finfo(self.point.dtype).eps)
        self._rounding = eps / 100 * abs(self._loss[0])

    def minimise(self, penalty: float, tolerance: float) -> Array:
        """Return the minimiser, to about that relative error in the Hessian's norm."""
        hessian, xp = self.hessian, self.hessian.backend.xp
        hessian.set_penalty(penalty)
        value, gradient = self._penalised(self.point, self._loss, penalty)
        self.converged = True
        for _ in range(MAX_STEPS):
            free = -hessian.times(gradient)
            step = self.project(self.point + free, hessian) - self.point
            slope = float(xp.sum(step * gradient))
            size = float(xp.sum(self.point**2 @ (1 / hessian.diagonal)))
            # Where constraints cancel the gradient, its rounding is what remains.
            noise = self._rounding - 1e-11 * float(xp.sum(free * gradient))
            if -slope <= tolerance**2 * size + noise:
                return self.point
            length = 1.0
            for _ in range(MAX_SHORTENINGS):
                trial = self.point + length * step
                loss = self.objective(trial)
                new_value, new_gradient = self._penalised(trial, loss, penalty)
                rise = new_value - value
                # Near the end values drown in rounding, and only slopes can be read.
                flat = abs(rise) <= 1e-6 * abs(value)
                new_slope = float(xp.sum(step * new_gradient))
                if rise <= 1e-4 * length * slope or (flat and new_slope < -0.8 * slope):
                    break
                length *= min(0.5, max(0.1, slope / (slope - new_slope or slope)))
            else:
                return self.point  # no step along it is better, in this precision
            hessian.learn(length * step, new_gradient - gradient)
            self.point, self._loss = trial, loss
            value, gradient = new_value, new_gradient
            self.n_steps += 1
        self.converged = False
        return self.point

    def guess(self, penalty: float) -> Array:
        """Return where the first step for this penalty would lead, unconstrained."""
        self.hessian.set_penalty(penalty)
        return self.point - self.hessian.times(self._loss[1] + penalty * self.point)

    def _penalised(
        self, point: Array, loss: tuple[float, Array], penalty: float
    ) -> tuple[float, Array]:
        squares = float(self.hessian.backend.xp.sum(point**2))
        return loss[0] + penalty / 2 * squares, loss[1] + penalty * point
