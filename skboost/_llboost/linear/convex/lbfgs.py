"""Projected L-BFGS, with a diagonal preconditioner.

Each step is projected onto the constraints in the metric of the inverse Hessian, so
every iterate keeps the promises. ``smooth`` calls this.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from skboost._utils.backend import Array, Backend

MAX_PAIRS = 12
# Past this many numbers in all, fewer pairs are kept.
PAIR_ENTRIES = 2**22

LossFunction: TypeAlias = Callable[[Array], tuple[float, Array]]

MAX_STEPS = 1000
MAX_SHORTENINGS = 40


class InverseHessian:
    """Starts from ``1 / (energy + penalty)``, the same for every output.

    ``energy`` is the diagonal of the loss's Hessian, of shape (size,).

    The correction is the compact form of Byrd, Nocedal and Schnabel (1994), which
    takes a few matrix products where the usual two loops take many small steps.
    """

    def __init__(self, energy: Array, backend: Backend) -> None:
        self.energy, self.backend = energy, backend
        self.penalty, self._stiffness, self._n_seen, self._n_pairs = 0.0, 1.0, 0, 0

    @property
    def diagonal(self) -> Array:
        """The inverse Hessian before its correction, of shape (size,)."""
        return 1 / (self._stiffness * self.energy + self.penalty)

    @property
    def is_corrected(self) -> bool:
        """Whether it is more than its diagonal."""
        return self._n_pairs > 0

    def set_penalty(self, penalty: float) -> None:
        """Change the ridge, and keep what the steps have shown of the loss."""
        if self._n_pairs:
            self._changes += (penalty - self.penalty) * self._steps
            self._refresh(slice(self._n_pairs))
        self.penalty = penalty

    def learn(self, step: Array, change: Array) -> None:
        """Take in a step, and the change of the gradient along it."""
        xp = self.backend.xp
        curvature = float(xp.sum(step * change))
        if not curvature > 0:
            return
        ratio = float(xp.sum(change**2 @ self.diagonal)) / curvature
        self._stiffness = float(np.clip(self._stiffness * ratio, 1e-12, 1e6))
        if not self._n_seen:
            n_pairs = min(MAX_PAIRS, max(4, PAIR_ENTRIES // step.size))
            place = {"dtype": step.dtype, "device": self.backend.device}
            self._steps = xp.zeros((n_pairs, step.size), **place)
            self._changes = xp.zeros((n_pairs, step.size), **place)
            self._products = np.zeros((n_pairs, n_pairs))
        slot = self._n_seen % self._steps.shape[0]
        self._steps[slot, :] = xp.reshape(step, (-1,)) / curvature**0.5
        self._changes[slot, :] = xp.reshape(change, (-1,)) / curvature**0.5
        self._n_seen += 1
        self._n_pairs = min(self._n_seen, self._steps.shape[0])
        self._refresh(slice(slot, slot + 1))

    def times(self, gradient: Array) -> Array:
        """Return the product with a gradient of shape (n_outputs, size)."""
        if not self._n_pairs:
            return gradient * self.diagonal
        xp, (steps, changes) = self.backend.xp, self._pairs()
        flat = xp.reshape(gradient, (-1,))
        along = self._inverse @ (steps @ flat)
        rest = xp.reshape(flat - along @ changes, gradient.shape) * self.diagonal
        back = self._curvatures * along - changes @ xp.reshape(rest, (-1,))
        return rest + xp.reshape(back @ self._inverse @ steps, gradient.shape)

    def correction(self, project: Callable[[Array], Array]) -> Array:
        """Return what the pairs add to ``A @ diagonal @ A.T``.

        ``project`` maps a stack of points, (n, n_outputs, size), to ``points @ A.T``.
        """
        xp, (steps, changes) = self.backend.xp, self._pairs()
        shape = self._n_pairs, -1, self.energy.shape[0]
        scaled = xp.reshape(changes, shape) * self.diagonal
        along = self._inverse @ project(xp.reshape(steps, shape))
        inner = xp.reshape(scaled, changes.shape) @ changes.T
        half = (inner @ along + self._curvatures[:, None] * along) / 2 - project(scaled)
        return xp.concat([along, half]).T @ xp.concat([half, along])

    def _pairs(self) -> tuple[Array, Array]:
        return self._steps[: self._n_pairs, :], self._changes[: self._n_pairs, :]

    def _refresh(self, changed: slice) -> None:
        """Update the upper triangle of L-BFGS's SᵀY."""
        xp, (steps, changes) = self.backend.xp, self._pairs()
        products = self._products[: self._n_pairs, : self._n_pairs]
        products[:, changed] = self.backend.to_host(steps @ changes[changed, :].T)
        # A lower penalty can leave a pair with nothing but rounding.
        if products.diagonal().min() < 1e-5:
            self._n_pairs = self._n_seen = 0
            return
        age = (np.arange(self._n_pairs) - self._n_seen) % self._n_pairs
        inverse = np.linalg.inv(products * (age[:, None] <= age))
        place = {"dtype": steps.dtype, "device": self.backend.device}
        self._inverse = xp.asarray(inverse, **place)
        self._curvatures = xp.asarray(products.diagonal().copy(), **place)


@dataclass
class Descent:
    """Minimises ``objective`` plus a ridge, from where the last call ended.

    ``point`` must be allowed already. Then so is every later one, even if the steps
    run out, which sets ``converged`` to False.
    """

    objective: LossFunction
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
        """Add the ridge to a loss's value and gradient."""
        squares = float(self.hessian.backend.xp.sum(point**2))
        return loss[0] + penalty / 2 * squares, loss[1] + penalty * point
