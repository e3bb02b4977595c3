"""Upper bounds on a random candidate's gain in accuracy, from one margin a row.

Given some coordinates of a uniform point on a sphere, the others are uniform on a
smaller sphere. So a search can draw only what it needs to reject a candidate, without
changing the law of those that survive.

A wrong row cannot turn right until it overtakes its strongest rival, and a right row
turns wrong once that rival overtakes it. Each of these margins is linear in the
candidate. ``Screen`` builds an orthonormal basis margin by margin, so that a candidate
is drawn in stages, and most are abandoned early. With many classes each class meets few
rows, and ``ClassScreen`` gives each class a basis of its own.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from skboost._llboost.core.links import DecisionLink
from skboost._llboost.core.scoring import Scoring, predicted_labels
from skboost._llboost.linear.problem import NewRows, Problem
from skboost._llboost.linear.subspace import SearchSpace, standard_rotation
from skboost._utils.backend import Array, Backend, HostArray
from skboost._utils.blocks import BLOCK_ENTRIES, block_slices

MAX_MARGINS = 4096
SHORTEST_STAGE = 16
# Unit margins add no coordinate for a squared length below this...
NEGLIGIBLE_ENERGY = 1e-7
# ...so near misses, in standard deviations, are resolved in the candidate's favour.
SLACK = 6 * math.sqrt(NEGLIGIBLE_ENERGY)

# Classes share a batched product while padding adds at most this share of its rows.
PADDING = 0.15

# A row is dropped if a candidate moves its decisive margin past 0 less often than this.
NEGLIGIBLE_FLIP_PROBABILITY = 1e-6
ROWS_PER_BLOCK = 512
# From this many classes and such rows on, a basis for each class is the cheaper screen.
MANY_CLASSES, MANY_ROWS = 32, 512


@dataclass(frozen=True)
class RandomSearch:
    """A problem whose features are formed in ``space``, and how to score a candidate.

    The only constraint that the search serves is that protected rows keep their labels.
    The new rows' groups must be their exact copies. ``progress`` takes the number of
    candidates drawn since its last call.
    """

    problem: Problem
    space: SearchSpace
    scoring: Scoring
    progress: Callable[[int], object] = lambda count: None

    @property
    def new(self) -> NewRows:
        """The rows that score a candidate."""
        return self.problem.new

    @property
    def backend(self) -> Backend:
        """Where to compute."""
        return self.problem.backend

    @property
    def kept_scores(self) -> HostArray | None:
        """The old scores of the rows that must keep their labels, if any must."""
        return None if self.problem.protected is None else self.problem.protected.scores

    @cached_property
    def features(self) -> Array:
        """The new rows' features, and then those of the rows that keep their labels."""
        new, protected = self.new.features.matrix, self.problem.protected
        if protected is None:
            return new
        return self.backend.xp.concat([new, protected.features.matrix])


@dataclass(frozen=True)
class Candidate:
    """A score, coordinates in the search space, and the length of all the others."""

    score: float
    coordinates: Array
    remainder: float


def reveal(
    radii: Array, n_revealed: int, n_dimensions: int, backend: Backend
) -> tuple[Array, Array]:
    """Draw ``n_revealed`` coordinates of a point per radius, and the length left."""
    normal = backend.normal(radii.shape[0], n_revealed)
    squares = backend.xp.vecdot(normal, normal)
    scale, remainders = scale_to_sphere(
        radii, squares, n_dimensions - n_revealed, backend
    )
    normal *= scale[:, None]
    return normal, remainders


def scale_to_sphere(
    radii: Array, squares: Array, n_hidden: int, backend: Backend
) -> tuple[Array, Array]:
    """Return the factor that puts normal vectors on spheres, and the hidden length.

    Each vector has the squared length ``squares``, and ``n_hidden`` more coordinates
    that matter only through their own squared length: one chi-square draw.
    """
    xp, hidden = backend.xp, backend.chi_square(n_hidden, radii.shape[0])
    scale = radii / xp.sqrt(xp.abs(squares) + hidden + 1e-30)
    return scale, scale * xp.sqrt(hidden)


@dataclass(frozen=True)
class Survivors:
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

    def draw(self, size: int, floor: float) -> Survivors:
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
        return Survivors(backend.to_host(bounds), known, remainders)

    def complete(self, survivors: Survivors, which: HostArray) -> tuple[Array, Array]:
        """Draw the other search-space coordinates of survivors, and what is left."""
        backend, xp = self.backend, self.backend.xp
        index = backend.asarray(which, "int64")
        known = xp.astype(xp.take(survivors.coordinates, index, axis=0), xp.float64)
        shape = (len(which), self.contrasts.shape[0], self.features.shape[1])
        # A fresh normal point, its part along the margins replaced by the known one.
        normal = xp.astype(backend.normal(shape[0] * shape[1], shape[2]), xp.float64)
        images = xp.reshape(normal @ self.features.T, (*shape[:2], self.n_margins))
        along = xp.sum(images * self.contrasts, axis=1) @ self.mixing
        normal = xp.reshape(normal, shape)
        squares = xp.sum(normal**2, axis=(1, 2)) - xp.sum(along**2, axis=1)
        scale, remainders = scale_to_sphere(
            xp.take(survivors.remainders, index),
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
        place, counts = np.argsort(by_count), counts[by_count]
        entries, starts = np.argsort(place[owners], kind="stable"), np.cumsum(counts)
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

        self.class_order = backend.asarray(place, "int64")
        self.places = backend.asarray(places.reshape(2, -1), "int64")
        thresholds = thresholds - np.sign(stakes) * SLACK / math.sqrt(n_dimensions)
        self.thresholds = backend.asarray(thresholds[:, None], "float32")
        self.stakes = backend.asarray(stakes, "float32")
        self.block_size = max(32, BLOCK_ENTRIES // n_places)

    def draw(self, size: int, floor: float) -> Survivors:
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
        return Survivors(
            backend.to_host(xp.take(bounds, keep)),
            (xp.take(normal, keep, axis=1) * xp.take(scale, keep)).T,
            xp.take(remainders, keep),
        )

    def complete(self, survivors: Survivors, which: HostArray) -> tuple[Array, Array]:
        """Draw the other search-space coordinates of survivors, and what is left."""
        backend, xp = self.backend, self.backend.xp
        index = backend.asarray(which, "int64")
        known = xp.take(survivors.coordinates, index, axis=0).T
        shape = self.class_order.shape[0], self.buckets[0].bases.shape[1], len(which)
        # A fresh normal point, its part along the rows replaced by the known one.
        normal, seen, unseen = backend.normal(*shape), [], []
        for bucket in self.buckets:
            part = normal[bucket.classes, ...]
            along = xp.matrix_transpose(bucket.bases) @ part
            unseen.append(part - bucket.bases @ along)
            seen.append(bucket.bases @ self._by_class(known, bucket))
        rest = xp.concat(unseen)
        scale, remainders = scale_to_sphere(
            xp.take(survivors.remainders, index),
            xp.astype(xp.sum(rest**2, axis=(0, 1), dtype=xp.float64), xp.float32),
            self.n_dimensions - shape[0] * shape[1],
            backend,
        )
        points = xp.take(xp.concat(seen) + scale * rest, self.class_order, axis=0)
        return xp.permute_dims(points, (2, 0, 1)), remainders

    def _by_class(self, coordinates: Array, bucket: _Bucket) -> Array:
        """Cut a bucket's part out of (coordinates, candidates), as a matrix a class."""
        part, n_classes = coordinates[bucket.coordinates, :], bucket.bases.shape[0]
        return self.backend.xp.reshape(part, (n_classes, -1, part.shape[1]))


class FlippableRows:
    """Scores points of the unit sphere, scaled by ``gamma``, on the rows they can flip.

    New row i earns ``credit[i]`` if its class is ``labels[i]``. A protected row
    that has to keep its label costs more, if it flips, than all of them can earn.
    """

    def __init__(
        self, search: RandomSearch, gamma: float, labels: HostArray, credit: HostArray
    ) -> None:
        self.backend = backend = search.backend
        xp, space, outputs = backend.xp, search.space, search.new.scores
        n_validation, n_outputs = len(labels), len(outputs)
        link = search.problem.link
        assert isinstance(link, DecisionLink)
        if (protected := search.kept_scores) is not None:
            outputs = np.hstack([outputs, protected])
            labels = np.r_[labels, link.decide(protected)[0]]
            credit = np.r_[credit, np.full(protected.shape[1], 2 * credit.sum() or 1.0)]
        targets = link.targets(labels, n_outputs)
        margins = link.leads(outputs, targets, np)[0]
        right = (link.decide(outputs) == targets)[0]
        ends = np.array(link.contrasts(outputs, targets, np.zeros_like(labels)))
        self.baseline = float(credit[:n_validation] @ right[:n_validation])

        # A margin moves by reach * (a coordinate on the unit sphere), and that
        # coordinate has lighter tails than a Gaussian of variance 1 / n_dimensions.
        self._n_dimensions = n_outputs * space.n_features
        lengths = np.sqrt(backend.to_host(xp.vecdot(search.features, search.features)))
        reach = gamma * lengths * math.sqrt(min(2, n_outputs))
        limit = -ndtri(NEGLIGIBLE_FLIP_PROBABILITY) / math.sqrt(self._n_dimensions)
        near = np.flatnonzero((np.abs(margins) < min(1, limit) * reach) & (credit > 0))
        near = near[np.argsort(np.abs(margins[near]) / reach[near], kind="stable")]
        # The most fragile protected rows come first, since one flip rejects. Then the
        # wrong rows, since they bound the gain, and then the most fragile of the rest.
        stage = right[near] * 1
        stage[np.flatnonzero(near >= n_validation)[:SHORTEST_STAGE]] = -1
        near = near[np.argsort(stage, kind="stable")]

        self._stakes = np.where(right, -credit, credit)[near]
        self.on_offer = float(self._stakes[self._stakes > 0].sum())
        self._reach, self._margins = reach[near], np.abs(margins[near])
        self._ends = np.where(right, ends[::-1], ends)[:, near]
        self._features = gamma * xp.take(
            search.features, backend.asarray(near, "int64"), axis=0
        )
        self._rough = xp.astype(self._features, xp.float32)
        outputs = outputs[:, near]
        if n_outputs > 1:
            outputs = outputs - outputs.max(axis=0)  # keeps margins exact in float32
        self._outputs = backend.asarray(outputs, "float32")
        self._labels = backend.asarray(labels[near], "int64")
        self._credit = backend.asarray(credit[near])

    def screen(self) -> Screen | ClassScreen:
        """Return the screen that bounds the gains on these rows."""
        n_classes, n_rows = self._outputs.shape
        by_class = n_classes >= MANY_CLASSES and n_rows >= MANY_ROWS
        return (ClassScreen if by_class else Screen)(
            self._features / self.backend.asarray(self._reach[:, None]),
            self._ends,
            n_classes,
            self._margins / self._reach,
            self._stakes,
            self._n_dimensions,
            self.backend,
        )

    def gains(self, points: Array, floor: float) -> Array:
        """Return each candidate's gain, or -inf once it cannot pass ``floor``."""
        backend, xp = self.backend, self.backend.xp
        size = points.shape[0]
        # Start from every row being right, and pay for each one that is not.
        bounds, alive = np.full(size, self.on_offer), np.arange(size)
        for rows in block_slices(
            self._labels.shape[0], BLOCK_ENTRIES // ROWS_PER_BLOCK
        ):
            outputs = backend.times(points, self._rough[rows, :].T)
            outputs += self._outputs[:, rows]
            wrong = predicted_labels(outputs, backend) != self._labels[rows]
            bounds[alive] -= backend.to_host(
                xp.astype(wrong, xp.float64) @ self._credit[rows]
            )
            keep = np.flatnonzero(bounds[alive] > floor)
            alive = alive[keep]
            if not len(alive):
                break
            points = xp.take(points, backend.asarray(keep, "int64"), axis=0)
        return np.where(bounds > floor, bounds, -np.inf)
