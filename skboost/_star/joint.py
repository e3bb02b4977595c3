"""The star net's output, mixed with frozen predictions under weights that learn."""

import numpy as np
import torch
from torch import Tensor

from skboost._star.hull import Array

# A net's rate may suit LBFGS or SGD, and be far too much for Adam on a softmax.
MAX_RATE = 0.05


class Mixture:
    """Convex weights over cached predictions and one live net, which comes last.

    ``frozen`` has the shape (n_members, n_rows, n_outputs). If ``learn``, the weights
    are a softmax that Adam trains beside the net, whatever the net's own optimiser.
    """

    def __init__(self, frozen: Array, mix: str, *, learn: bool) -> None:
        self.frozen = torch.tensor(np.moveaxis(frozen, 0, 2)).contiguous()
        self.mix, self.learn = mix, learn
        self.weights = np.full(len(frozen) + 1, 1 / (len(frozen) + 1))
        # So few numbers are updated faster in NumPy than by a torch optimiser.
        self._logits, self._mean, self._square = np.zeros((3, len(self.weights)))
        self._n_steps = 0
        self._leaf = torch.empty(0)

    def __call__(self, own: Tensor, rows: Tensor) -> Tensor:
        """Mix the net's values or log-probabilities with the members' for ``rows``."""
        self.frozen = self.frozen.to(own)
        self._leaf = own.new_tensor(self.weights, requires_grad=self.learn)
        if own.requires_grad:
            # The mixture scales the net's gradient by its weight, which would all but
            # stop plain SGD.
            share = max(float(self.weights[-1]), 1e-6)
            own.register_hook(lambda gradient: gradient / share)
        both = torch.cat(
            [self.frozen.index_select(0, rows.to(own.device)), own[:, :, None]], dim=2
        )
        if self.mix == "probabilities":
            return torch.logsumexp(both + self._leaf.log(), dim=2)
        mean = both @ self._leaf
        return mean.log_softmax(dim=1) if self.mix == "logits" else mean

    def step(self, rate: float) -> None:
        """Move the weights by the gradient of the last batch."""
        if self._leaf.grad is None:
            return
        gradient = self._leaf.grad.cpu().numpy().astype(np.float64)
        if not np.isfinite(gradient).all():
            return  # the trainer reports the divergence
        gradient = self.weights * (gradient - gradient @ self.weights)
        self._n_steps += 1
        self._mean += 0.1 * (gradient - self._mean)
        self._square += 0.001 * (gradient**2 - self._square)
        mean = self._mean / (1 - 0.9**self._n_steps)
        spread = np.sqrt(self._square / (1 - 0.999**self._n_steps))
        self._logits -= min(rate, MAX_RATE) * mean / (spread + 1e-8)
        odds = np.exp(np.maximum(self._logits - self._logits.max(), -50))
        self.weights = odds / odds.sum()
