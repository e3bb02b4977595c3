"""The screen's bound for many classes, with a basis for each class.

Each row's decisive margin involves two classes, and so each class meets few of the
rows. Its weights matter only along those, and are independent of all other classes',
but for the length of the whole. A candidate then costs two draws a row.
"""

import math
from dataclasses import dataclass

import numpy as np

from skboost._llboost.arrays.backend import BLOCK_ENTRIES, Array, Backend, HostArray
from skboost._llboost.solvers.random.screen import SLACK, Hopefuls
from skboost._llboost.solvers.random.sphere import scale_to_sphere

# Classes share a batched product while padding adds at most this share of its rows.
PADDING = 0.15


@dataclass(frozen=True)
class _Bucket:
    """Classes that meet about as many rows, each with the QR factors of its rows."""

    classes: slice
    coordinates: slice
    bases: Array  # (classes, directions, coordinates)
    loadings: Array  # (classes, rows, coordinates)


class ClassScreen:
    """Takes the arguments of a ``Screen``, and gives its bound on all of the rows."""

    def __init__(
        self,
        features: Array,
        ends: HostArray,
        n_classes: int,
        thresholds: HostArray,
        stakes: HostArray,
        n_dimensions: int,
        backend: Backend,
    ) -> None:
        self.backend, self.n_dimensions, xp = backend, n_dimensions, backend.xp
        # Entry i is the class that would flip row i, and entry n_rows + i its rival.
        owners, n_rows = ends.ravel(), ends.shape[1]
        counts = np.bincount(owners, minlength=n_classes)
        by_count = np.argsort(-counts, kind="stable")
        turn, counts = np.argsort(by_count), counts[by_count]
        entries, starts = np.argsort(turn[owners], kind="stable"), np.cumsum(counts)
        starts -= counts

        # Rows of other classes pad a bucket. ``places`` finds each entry in the result.
        self.buckets: list[_Bucket] = []
        places, first, n_places, self.n_revealed = np.zeros(2 * n_rows), 0, 0, 0
        while first < n_classes:
            width = max(1, counts[first])
            similar = np.sum(np.maximum(counts[first:], 1) >= (1 - PADDING) * width)
            room = max(1, BLOCK_ENTRIES // (width * features.shape[1]))
            classes = slice(first, first + int(min(similar, room)))
            slots = starts[classes, None] + np.arange(width)
            real = (np.arange(width) < counts[classes, None]).ravel()
            chosen = entries[np.minimum(slots.ravel(), 2 * n_rows - 1)]
            places[chosen[real]] = n_places + np.flatnonzero(real)
            rows = xp.take(features, backend.asarray(chosen % n_rows, "int64"), axis=0)
            columns = xp.matrix_transpose(xp.reshape(rows, (*slots.shape, -1)))
            bases, triangles = xp.linalg.qr(columns)
            start = self.n_revealed
            self.n_revealed += bases.shape[0] * bases.shape[2]
            factors = (
                xp.astype(part, xp.float32)
                for part in (bases, xp.matrix_transpose(triangles))
            )
            self.buckets.append(
                _Bucket(classes, slice(start, self.n_revealed), *factors)
            )
            first, n_places = classes.stop, n_places + slots.size

        self.turn = backend.asarray(turn, "int64")
        self.places = backend.asarray(places.reshape(2, -1), "int64")
        thresholds = thresholds - np.sign(stakes) * SLACK / math.sqrt(n_dimensions)
        self.thresholds = backend.asarray(thresholds[:, None], "float32")
        self.stakes = backend.asarray(stakes, "float32")
        self.block_size = max(32, BLOCK_ENTRIES // n_places)

    def draw(self, size: int, floor: float) -> Hopefuls:
        """Draw ``size`` candidates; return in order those bounded above ``floor``."""
        backend, xp = self.backend, self.backend.xp
        normal = backend.normal(self.n_revealed, size)
        scale, remainders = scale_to_sphere(
            backend.zeros(size, dtype="float32") + 1,
            xp.sum(normal * normal, axis=0),
            self.n_dimensions - self.n_revealed,
            backend,
        )
        changes = xp.concat(
            [
                xp.reshape(b.loadings @ self._by_class(normal, b), (-1, size))
                for b in self.buckets
            ]
        )
        margins = xp.take(changes, self.places[0, :], axis=0)
        margins -= xp.take(changes, self.places[1, :], axis=0)
        margins *= scale
        bounds = self.stakes @ xp.astype(margins > self.thresholds, xp.float32)
        keep = xp.nonzero(bounds > floor)[0]
        return Hopefuls(
            backend.to_host(xp.take(bounds, keep)),
            (xp.take(normal, keep, axis=1) * xp.take(scale, keep)).T,
            xp.take(remainders, keep),
        )

    def complete(self, hopefuls: Hopefuls, which: HostArray) -> tuple[Array, Array]:
        """Draw the other search-space coordinates of hopefuls, and what is left."""
        backend, xp = self.backend, self.backend.xp
        index = backend.asarray(which, "int64")
        known = xp.take(hopefuls.coordinates, index, axis=0).T
        shape = self.turn.shape[0], self.buckets[0].bases.shape[1], len(which)
        # A fresh normal point, its part along the rows replaced by the known one.
        normal, seen, unseen = backend.normal(*shape), [], []
        for bucket in self.buckets:
            part = normal[bucket.classes, ...]
            along = xp.matrix_transpose(bucket.bases) @ part
            unseen.append(part - bucket.bases @ along)
            seen.append(bucket.bases @ self._by_class(known, bucket))
        rest = xp.concat(unseen)
        scale, remainders = scale_to_sphere(
            xp.take(hopefuls.remainders, index),
            xp.astype(xp.sum(rest**2, axis=(0, 1), dtype=xp.float64), xp.float32),
            self.n_dimensions - shape[0] * shape[1],
            backend,
        )
        points = xp.take(xp.concat(seen) + scale * rest, self.turn, axis=0)
        return xp.permute_dims(points, (2, 0, 1)), remainders

    def _by_class(self, coordinates: Array, bucket: _Bucket) -> Array:
        """Cut a bucket's part out of (coordinates, candidates), as a matrix a class."""
        part, n_classes = coordinates[bucket.coordinates, :], bucket.bases.shape[0]
        return self.backend.xp.reshape(part, (n_classes, -1, part.shape[1]))
