"""The training loop of ``unfreeze``, which chooses its own steps and learning rate."""

from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from skboost._llboost.models.torch_layer import assign

STEPS_A_CHECK, PATIENCE, MOST_CHECKS = 10, 3, 100
# A check counts as progress if the loss falls by this share, and as the end below that.
PROGRESS, ENOUGH = 0.005, 0.02


class Trainer:
    """Adam on some weights. ``backward`` adds one step's gradients to them.

    A step moves each weight by about ``rate`` times the size of its matrix's weights.
    """

    def __init__(
        self,
        weights: Sequence[nn.Parameter],
        rate: float,
        backward: Callable[[], None],
        bar: Any,
    ) -> None:
        self.weights, self.backward, self.bar, self.n_steps = weights, backward, bar, 0
        # Small steps would be lost in half precision. Otherwise these share the memory.
        self._precise = [
            w.detach().to(torch.promote_types(w.dtype, torch.float)) for w in weights
        ]
        self._rates = [rate * size for size in _sizes(self._precise)]
        groups = [{"params": [p]} for p in self._precise]
        self._adam = torch.optim.Adam(groups, fused=True)

    def learn(self, watched_loss: Callable[[], float], n_watched: int) -> None:
        """Train while that loss falls, and then let the rate die down."""
        first = lowest = watched_loss()
        waited = 0
        for _ in range(MOST_CHECKS):
            for _ in range(max(STEPS_A_CHECK, n_watched // 20)):
                self._step(min(1, (self.n_steps + 1) / STEPS_A_CHECK))
            self.bar.set_postfix(loss=(loss := watched_loss()))
            waited = 0 if loss < (1 - PROGRESS) * lowest else waited + 1
            lowest = min(lowest, loss)
            if loss < ENOUGH * first or waited == PATIENCE:
                break
        self.settle(2 * STEPS_A_CHECK, 1.0)

    def settle(self, n_steps: int, share: float) -> None:
        """Take steps at a rate that falls from this share of the usual one to 0."""
        for step in range(n_steps):
            self._step(share * (1 - step / n_steps))

    def _step(self, share: float) -> None:
        with torch.enable_grad():
            self.backward()
        groups = self._adam.param_groups
        for group, w, rate in zip(groups, self.weights, self._rates, strict=True):
            group["lr"], (p,) = share * rate, group["params"]
            p.grad, w.grad = None if w.grad is None else w.grad.to(p.dtype), None
        self._adam.step()
        assign(self.weights, self._precise)
        self.n_steps += 1
        self.bar.update()


def _sizes(weights: Sequence[Tensor]) -> list[float]:
    """Give biases, scales and an adapter's zeros the size of the usual matrix."""
    sizes = [w.square().mean().sqrt().item() * (w.ndim > 1) for w in weights]
    usual = median([size for size in sizes if size] or [0.1])
    return [size if size > usual / 10 else usual for size in sizes]
