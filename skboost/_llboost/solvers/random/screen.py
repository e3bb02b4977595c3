"""An upper bound on a random candidate's gain in accuracy, from one margin a row.

A wrong row cannot turn right until it overtakes its strongest rival, and a right row
turns wrong once its strongest rival overtakes it. Each of these margins is linear in
the candidate. In an orthonormal basis built margin by margin, the first j margins
need only the first j coordinates, so a candidate is drawn in stages, and most are
abandoned long before the last.
"""

import math
from dataclasses import dataclass

import numpy as np

from skboost._llboost.arrays.backend import Array, Backend, HostArray
from skboost._llboost.solvers.random.sphere import reveal, scale_to_sphere
from skboost._llboost.subspace.search_space import standard_rotation

MAX_MARGINS = 4096
SHORTEST_STAGE = 16
# Unit margins add no coordinate for a squared length below this...
NEGLIGIBLE_ENERGY = 1e-7
# ...so near misses, in standard deviations, are resolved in the candidate's favour.
SLACK = 6 * math.sqrt(NEGLIGIBLE_ENERGY)


@dataclass(frozen=True)
class Hopefuls:
    """Candidates that passed: bounds, revealed coordinates and remaining lengths."""

    bounds: HostArray
    coordinates: Array
    remainders: Array


@dataclass(frozen=True)
class _Stage:
    n_new: int  # coordinates to reveal
    loadings: Array  # all coordinates so far -> this stage's margins
    thresholds: Array
    stakes: Array
    gain_on_offer: float


class Screen:
    """Draws points on the unit sphere, and keeps those that might gain enough.

    Row i flips if ``point @ features[i]`` at the output ``ends[0, i]``, less that at
    ``ends[1, i]``, exceeds ``thresholds[i]``. An end of -1 is left out. That linear
    form has unit length, and the score then changes by ``stakes[i]``.
    Rows with a positive stake come first, or after one short stage of others.
    """

    block_size = 2048  # candidates to draw at a time

    def __init__(
        self,
        features: Array,
        ends: HostArray,
        n_outputs: int,
        thresholds: HostArray,
        stakes: HostArray,
        n_dimensions: int,
        backend: Backend,
    ) -> None:
        self.backend, self.n_dimensions = backend, n_dimensions
        self.total_gain = float(stakes[stakes > 0].sum())
        # No bound is any use unless some rows that can be lost are among the margins.
        self.last_gain = int(np.flatnonzero(stakes > 0)[-1]) + 1
        usable = self.last_gain < MAX_MARGINS * 2 / 3
        self.n_margins = min(len(stakes), MAX_MARGINS) if usable else 0
        self.features = features[: self.n_margins, :]
        up, down = ends[:, None, : self.n_margins] == np.arange(n_outputs)[:, None]
        self.contrasts = backend.asarray(1.0 * up - down)
        self.thresholds = thresholds - np.sign(stakes) * SLACK / math.sqrt(n_dimensions)
        self.stakes = stakes
        self.stages: list[_Stage] = []
        # Column j combines the margins' linear forms into basis vector j.
        self.mixing = backend.zeros(0, 0)

    def draw(self, size: int, floor: float) -> Hopefuls:
        """Draw ``size`` candidates; return in order those bounded above ``floor``."""
        backend, xp = self.backend, self.backend.xp
        remainders = backend.zeros(size, dtype="float32") + 1
        bounds = backend.zeros(size) + self.total_gain
        known, index = backend.zeros(size, 0, dtype="float32"), 0
        while bounds.shape[0] and (stage := self._stage(index)):
            n_hidden = self.n_dimensions - known.shape[1]
            new, remainders = reveal(remainders, stage.n_new, n_hidden, backend)
            known = xp.concat([known, new], axis=1) if index else new
            flips = xp.astype(known @ stage.loadings > stage.thresholds, xp.float32)
            bounds += xp.astype(flips @ stage.stakes, xp.float64) - stage.gain_on_offer
            keep = xp.nonzero(bounds > floor)[0]
            if keep.shape[0] < bounds.shape[0]:
                bounds, known, remainders = (
                    xp.take(array, keep, axis=0)
                    for array in (bounds, known, remainders)
                )
            index += 1
        return Hopefuls(backend.to_host(bounds), known, remainders)

    def complete(self, hopefuls: Hopefuls, which: HostArray) -> tuple[Array, Array]:
        """Draw the other search-space coordinates of hopefuls, and what is left."""
        backend, xp = self.backend, self.backend.xp
        index = backend.asarray(which, "int64")
        known = xp.astype(xp.take(hopefuls.coordinates, index, axis=0), xp.float64)
        shape = (len(which), self.contrasts.shape[0], self.features.shape[1])
        # A fresh normal point, its part along the margins replaced by the known one.
        normal = xp.astype(backend.normal(shape[0] * shape[1], shape[2]), xp.float64)
        images = xp.reshape(normal @ self.features.T, (*shape[:2], self.n_margins))
        along = xp.sum(images * self.contrasts, axis=1) @ self.mixing
        normal = xp.reshape(normal, shape)
        squares = xp.sum(normal**2, axis=(1, 2)) - xp.sum(along**2, axis=1)
        scale, remainders = scale_to_sphere(
            xp.take(hopefuls.remainders, index),
            squares,
            self.n_dimensions - shape[1] * shape[2],
            backend,
        )
        loads = (known - scale[:, None] * along) @ self.mixing.T
        loads = loads[:, None, :] * self.contrasts
        loads = xp.reshape(loads, (shape[0] * shape[1], self.n_margins))
        points = scale[:, None, None] * normal + xp.reshape(
            loads @ self.features, shape
        )
        return xp.astype(points, xp.float32), remainders

    def _stage(self, index: int) -> _Stage | None:
        """Return a stage, built when a candidate first gets that far."""
        if index == len(self.stages):
            start = self.mixing.shape[0]
            if start == self.n_margins:
                return None
            # Few candidates fail before the wrong rows end, and many soon after.
            ahead = self.last_gain - start
            size = (
                min(ahead, 256)
                if ahead > 0
                else max(SHORTEST_STAGE, start // 6, -ahead // 2)
            )
            if start == 0 and self.stakes[0] < 0:
                size = SHORTEST_STAGE
            self._add_stage(slice(start, min(start + size, self.n_margins)))
        return self.stages[index]

    def _add_stage(self, new: slice) -> None:
        """Extend the basis by block Gram-Schmidt, using inner products alone."""
        backend, xp = self.backend, self.backend.xp
        features, contrasts = (
            self.features[: new.stop, :],
            self.contrasts[:, : new.stop],
        )
        gram = (features @ features[new, :].T) * (contrasts.T @ contrasts[:, new])
        on_old = self.mixing.T @ gram[: new.start, :]
        energy, vectors = xp.linalg.eigh(gram[new, :] - on_old.T @ on_old)
        first = int(np.sum(backend.to_host(energy) <= NEGLIGIBLE_ENERGY))
        vectors, lengths = vectors[:, first:], xp.sqrt(energy[first:])
        rotation = standard_rotation(vectors, backend)
        on_new = ((vectors * lengths) @ rotation).T
        mixing = (vectors / lengths) @ rotation
        below = backend.zeros(new.stop - new.start, self.mixing.shape[1])
        self.mixing = xp.concat(
            [
                xp.concat([self.mixing, -self.mixing @ (on_old @ mixing)], axis=1),
                xp.concat([below, mixing], axis=1),
            ]
        )
        stakes = self.stakes[new]
        self.stages.append(
            _Stage(
                on_new.shape[0],
                xp.astype(xp.concat([on_old, on_new]), xp.float32),
                backend.asarray(self.thresholds[new], "float32"),
                backend.asarray(stakes, "float32"),
                float(stakes[stakes > 0].sum()),
            )
        )
