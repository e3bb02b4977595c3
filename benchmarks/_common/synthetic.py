"""Synthetic features of any size, with a linear head of a given accuracy.

Each class is a Gaussian cloud. Singular values fall as a power of their index, much as
those of ResNet features do, and the classes differ most along the leading directions.
The head knows the class means only roughly. In the shifted domain they lie elsewhere.
"""

import numpy as np
from scipy.optimize import brentq
from scipy.stats import ortho_group

DECAY = 0.7
HEAD_ERROR = 0.5
# How far all means move together in the shifted domain, and how far each one does.
COMMON_SHIFT, OWN_SHIFT = 0.6, 0.4
BATCH_SIZE = 16_384


class SyntheticFeatures:
    """``xp``, NumPy or CuPy, makes the rows. ``n_features`` is a multiple of 32."""

    def __init__(self, n_features, n_classes, accuracy, xp=np):
        rng, index = np.random.default_rng(0), np.arange(1, n_features + 1)
        self.xp, self.n_classes = xp, n_classes
        means, errors = rng.normal(size=(2, n_classes, n_features)) / np.sqrt(index)
        believed = (means + HEAD_ERROR * errors) / (1 + HEAD_ERROR**2)
        priors = -np.sum(believed**2, axis=1) / 2
        labels = rng.integers(n_classes, size=10_000)
        signal = (means @ believed.T + priors)[labels]
        noise = rng.normal(size=(len(labels), n_features)) @ believed.T

        def excess(distance):
            right = (distance * signal + noise).argmax(axis=1) == labels
            return right.mean() - accuracy

        distance = brentq(excess, 0, 100, xtol=1e-3)
        scales = 4 * index**-DECAY
        # A Kronecker product mixes every column with every other, at little cost.
        factors = [ortho_group.rvs(n, random_state=0) for n in (n_features // 32, 32)]
        offset = np.full(n_features, 0.2)  # as pooled activations are not centred
        coef = _rotate(distance * believed / scales, *factors)
        intercept = distance**2 * priors - coef @ offset
        if n_classes == 2:
            coef, intercept = np.diff(coef, axis=0), np.diff(intercept)
        self.coef, self.intercept = np.float32(coef), np.float32(intercept)
        self._parts = [
            xp.asarray(part, dtype=xp.float32)
            for part in (distance * means, scales, offset, *factors)
        ]
        moves = rng.normal(size=(n_classes + 1, n_features)) / np.sqrt(index)
        moves = distance * (COMMON_SHIFT * moves[0] + OWN_SHIFT * moves[1:])
        self._moves = xp.asarray(moves, dtype=xp.float32)

    def batches(self, n_rows, seed, shifted=False):
        """Yield float32 rows, and their labels on the host."""
        means, scales, offset, *factors = self._parts
        means = means + shifted * self._moves
        rng, host_rng = (
            self.xp.random.default_rng(seed),
            np.random.default_rng([seed, 1]),
        )
        for start in range(0, n_rows, BATCH_SIZE):
            y = host_rng.integers(self.n_classes, size=min(BATCH_SIZE, n_rows - start))
            X = rng.standard_normal((len(y), len(scales)), dtype=np.float32)
            X += means[self.xp.asarray(y)]
            X *= scales
            X = _rotate(X, *factors)
            X += offset
            yield X, y

    def sample(self, n_rows, seed, shifted=False):
        """Return rows and labels at once."""
        X, y = zip(*self.batches(n_rows, seed, shifted), strict=True)
        return self.xp.concatenate(X), np.concatenate(y)


def _rotate(rows, left, right):
    mixed = rows.reshape(-1, len(right)) @ right
    return (left @ mixed.reshape(len(rows), len(left), -1)).reshape(rows.shape)
