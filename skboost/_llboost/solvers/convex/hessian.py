"""An inverse Hessian: a diagonal, which L-BFGS corrects from recent steps."""

from collections.abc import Callable

import numpy as np

from skboost._llboost.arrays.backend import Array, Backend

MAX_PAIRS = 12
# Past this many numbers in all, fewer pairs are kept.
PAIR_ENTRIES = 2**22


class InverseHessian:
    """Starts from ``1 / (energy + penalty)``, the same for every output.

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
            self._turns += (penalty - self.penalty) * self._steps
            self._refresh(slice(self._n_pairs))
        self.penalty = penalty

    def learn(self, step: Array, turn: Array) -> None:
        """Take in a step, and the change of the gradient along it."""
        xp = self.backend.xp
        bend = float(xp.sum(step * turn))
        if not bend > 0:
            return
        ratio = float(xp.sum(turn**2 @ self.diagonal)) / bend
        self._stiffness = float(np.clip(self._stiffness * ratio, 1e-12, 1e6))
        if not self._n_seen:
            n_pairs = min(MAX_PAIRS, max(4, PAIR_ENTRIES // step.size))
            place = {"dtype": step.dtype, "device": self.backend.device}
            self._steps = xp.zeros((n_pairs, step.size), **place)
            self._turns = xp.zeros((n_pairs, step.size), **place)
            self._products = np.zeros((n_pairs, n_pairs))
        slot = self._n_seen % self._steps.shape[0]
        self._steps[slot, :] = xp.reshape(step, (-1,)) / bend**0.5
        self._turns[slot, :] = xp.reshape(turn, (-1,)) / bend**0.5
        self._n_seen += 1
        self._n_pairs = min(self._n_seen, self._steps.shape[0])
        self._refresh(slice(slot, slot + 1))

    def times(self, gradient: Array) -> Array:
        """Return the product with a gradient of shape (n_outputs, size)."""
        if not self._n_pairs:
            return gradient * self.diagonal
        xp, (steps, turns) = self.backend.xp, self._pairs()
        flat = xp.reshape(gradient, (-1,))
        along = self._inverse @ (steps @ flat)
        rest = xp.reshape(flat - along @ turns, gradient.shape) * self.diagonal
        back = (self._bends * along - turns @ xp.reshape(rest, (-1,))) @ self._inverse
        return rest + xp.reshape(back @ steps, gradient.shape)

    def correction(self, project: Callable[[Array], Array]) -> Array:
        """Return what the pairs add to ``A @ diagonal @ A.T``.

        ``project`` maps a stack of points, (n, n_outputs, size), to ``points @ A.T``.
        """
        xp, (steps, turns) = self.backend.xp, self._pairs()
        shape = self._n_pairs, -1, self.energy.shape[0]
        scaled = xp.reshape(turns, shape) * self.diagonal
        along = self._inverse @ project(xp.reshape(steps, shape))
        inner = xp.reshape(scaled, turns.shape) @ turns.T
        half = (inner @ along + self._bends[:, None] * along) / 2 - project(scaled)
        return xp.concat([along, half]).T @ xp.concat([half, along])

    def _pairs(self) -> tuple[Array, Array]:
        return self._steps[: self._n_pairs, :], self._turns[: self._n_pairs, :]

    def _refresh(self, changed: slice) -> None:
        """Multiply some turns with the steps, of which only their elders count."""
        xp, (steps, turns) = self.backend.xp, self._pairs()
        products = self._products[: self._n_pairs, : self._n_pairs]
        products[:, changed] = self.backend.to_host(steps @ turns[changed, :].T)
        # A lower penalty can leave a pair with nothing but rounding.
        if products.diagonal().min() < 1e-5:
            self._n_pairs = self._n_seen = 0
            return
        turn = (np.arange(self._n_pairs) - self._n_seen) % self._n_pairs
        inverse = np.linalg.inv(products * (turn[:, None] <= turn))
        place = {"dtype": steps.dtype, "device": self.backend.device}
        self._inverse = xp.asarray(inverse, **place)
        self._bends = xp.asarray(products.diagonal().copy(), **place)
