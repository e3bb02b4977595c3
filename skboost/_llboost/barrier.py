"""The constraint that protected rows keep their labels, as an augmented Lagrangian."""

import copy
from typing import Self

from skboost._llboost.device import Array, Backend
from skboost._llboost.metrics import one_hot, predicted_labels

# In logits: far above float32's rounding, and too little to cost any accuracy.
MARGIN = 2e-3
MAX_STIFFNESS = 1e5


class LabelBarrier:
    """Pushes back on logits that bring a rival within ``MARGIN`` of a row's label.

    ``logits`` of shape (n_outputs, n_rows) are the head's. The first ``n_free`` rows
    are not protected.
    """

    def __init__(self, logits: Array, n_free: int, backend: Backend) -> None:
        self.backend, self.single = backend, logits.shape[0] == 1
        own = one_hot(
            backend.to_host(predicted_labels(logits, backend)), logits.shape[0]
        )
        rivals = 0 * own + 1 if self.single else 1 - own
        rivals[:, :n_free] = 0
        self.own, self.rivals = backend.asarray(own), backend.asarray(rivals)
        # A row that starts closer than that is content if it gets no closer.
        self.least = backend.xp.clip(self.margins(logits), None, MARGIN / 2)
        self.multipliers, self.stiffness = backend.zeros(*own.shape), 3.0

    def on(self, rows: slice) -> Self:
        """Return a view of the barrier on some of its rows."""
        part = copy.copy(self)
        for name in ("own", "rivals", "least", "multipliers"):
            setattr(part, name, getattr(self, name)[:, rows])
        return part

    def margins(self, logits: Array) -> Array:
        """Map logits to each row's lead over each class."""
        if self.single:
            return (2 * self.own - 1) * logits
        return self.backend.xp.sum(self.own * logits, axis=-2, keepdims=True) - logits

    def force(self, pressure: Array) -> Array:
        """Map pressure on the margins to the logits: the transpose of ``margins``."""
        if self.single:
            return (2 * self.own - 1) * pressure
        return (
            self.own * self.backend.xp.sum(pressure, axis=-2, keepdims=True) - pressure
        )

    def pressure(self, logits: Array) -> Array:
        """Return the push on each margin; it costs ``push^2 / (2 * stiffness)``."""
        push = self.multipliers + self.stiffness * (MARGIN - self.margins(logits))
        return self.backend.xp.clip(push, 0.0, None) * self.rivals

    def tighten(self, logits: Array) -> bool:
        """Update the multipliers after a solve, and tell whether it was final."""
        xp, margins = self.backend.xp, self.margins(logits)
        self.multipliers = self.pressure(logits)[0, ...]
        violated = bool(xp.any((margins < self.least) & (self.rivals > 0)))
        overdone = bool(xp.any((margins > 5 * MARGIN) & (self.multipliers > 0)))
        if violated:
            self.stiffness = min(3 * self.stiffness, MAX_STIFFNESS)
        return not (violated or overdone)
