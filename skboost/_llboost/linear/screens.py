"""Upper bounds on a random candidate's gain in accuracy, from one margin a row.

Given some coordinates of a uniform point on a sphere, the others are uniform on a
smaller sphere. So a search can draw only what it needs to reject a candidate, without
changing the law of those that survive.

A wrong row cannot turn right until it overtakes its strongest rival, and a right row
turns wrong once that rival overtakes it. Each of these margins is linear in the
candidate. ``Screen`` builds an orthonormal basis margin by margin, so that a candidate
is drawn in stages, and most are abandoned early. With many classes each class meets few
rows, and ``ClassScreen`` gives each class a basis of its own. ``random_search`` gets
either from ``FlippableRows``, which also scores the survivors exactly.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from skboost._llboost.core.links import DecisionLink
from skboost._llboost.core.scoring import predicted_labels
from skboost._llboost.linear.problem import Problem
from skboost._llboost.linear.subspace import standard_rotation
from skboost._utils.backend import Array, Backend, HostArray, to_host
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


def unit_radii(size: int, backend: Backend) -> Array:
    """Return the radius of the unit sphere for each of so many candidates."""
    return backend.zeros(size, dtype="float32") + 1


def reveal(
    radii: Array, n_revealed: int, n_dimensions: int, backend: Backend
) -> tuple[Array, Array]:
    """Draw some coordinates of a uniform point on a sphere, for each of the radii.

    Return them, of shape (n_points, n_revealed), and the length of each point's others.
    """
    normal = backend.normal(radii.shape[0], n_revealed)
    squares, n_hidden = backend.xp.vecdot(normal, normal), n_dimensions - n_revealed
    scale, remainders = scale_to_sphere(radii, squares, n_hidden, backend)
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
    """Some of the margins, which take ``n_new`` more coordinates of a candidate."""

    margins: slice
    n_new: int
    loadings: Array  # (all coordinates so far, these margins)


@dataclass(frozen=True)
class Margins:
    """When each row flips, and what that is worth. A screen is built from these.

    Row i flips if ``point @ features[i]`` at the output ``ends[0, i]``, less that at
    ``ends[1, i]``, exceeds ``thresholds[i]``. An end of -1 is left out. That linear
    form has unit length, and the score then changes by ``stakes[i]``. Rows with a
    positive stake come first, or after one short stage of others.

    ``features`` has the shape (n_rows, size), and a point (n_outputs, size). It is a
    part of a point on the unit sphere in ``n_dimensions``.
    """

    features: Array
    ends: HostArray
    thresholds: HostArray
    stakes: HostArray
    n_outputs: int
    n_dimensions: int

    def generous_thresholds(self) -> HostArray:
        """Return the thresholds, moved so that a near miss favours the candidate."""
        signs = np.sign(self.stakes)
        return self.thresholds - signs * SLACK / math.sqrt(self.n_dimensions)


class Screen:
    """Draws points on the unit sphere, and keeps those that might gain enough."""

    block_size = 2048  # candidates to draw at a time

    def __init__(self, margins: Margins, backend: Backend) -> None:
        self.backend, self.n_dimensions = backend, margins.n_dimensions
        self.stakes = stakes = margins.stakes
        self.total_gain = float(stakes[stakes > 0].sum())
        # No bound is any use unless some rows that can be lost are among the margins.
        self.last_gain = int(np.flatnonzero(stakes > 0)[-1]) + 1
        usable = self.last_gain < MAX_MARGINS * 2 / 3
        self.n_margins = min(len(stakes), MAX_MARGINS) if usable else 0
        self.features = margins.features[: self.n_margins, :]
        outputs = np.arange(margins.n_outputs)[:, None]
        up, down = margins.ends[:, None, : self.n_margins] == outputs
        self.contrasts = backend.asarray(1.0 * up - down)
        self._thresholds = backend.asarray(margins.generous_thresholds(), "float32")
        self._stakes = backend.asarray(stakes, "float32")
        self.stages: list[_Stage] = []
        # Column j combines the margins' linear forms into basis vector j.
        self.mixing = backend.zeros(0, 0)

    def draw(self, size: int, floor: float) -> Survivors:
        """Draw ``size`` candidates; return in order those bounded above ``floor``."""
        backend, xp = self.backend, self.backend.xp
        remainders = unit_radii(size, backend)
        bounds = backend.zeros(size) + self.total_gain
        known, index = backend.zeros(size, 0, dtype="float32"), 0
        while bounds.shape[0] and (stage := self._stage(index)):
            n_hidden = self.n_dimensions - known.shape[1]
            new, remainders = reveal(remainders, stage.n_new, n_hidden, backend)
            known = xp.concat([known, new], axis=1) if index else new
            flips = known @ stage.loadings > self._thresholds[stage.margins]
            gains = xp.astype(flips, xp.float32) @ self._stakes[stage.margins]
            stakes = self.stakes[stage.margins]  # the bound had counted on all gains
            bounds += xp.astype(gains, xp.float64) - float(stakes[stakes > 0].sum())
            keep = xp.nonzero(bounds > floor)[0]
            if keep.shape[0] < bounds.shape[0]:
                bounds, remainders = xp.take(bounds, keep), xp.take(remainders, keep)
                known = xp.take(known, keep, axis=0)
            index += 1
        return Survivors(backend.to_host(bounds), known, remainders)

    def complete(self, survivors: Survivors, which: HostArray) -> tuple[Array, Array]:
        """Draw the other search-space coordinates of survivors, and what is left."""
        backend, xp = self.backend, self.backend.xp
        known = xp.astype(backend.take(survivors.coordinates, which), xp.float64)
        shape = (len(which), self.contrasts.shape[0], self.features.shape[1])
        # A fresh normal point, its part along the margins replaced by the known one.
        normal = xp.astype(backend.normal(shape[0] * shape[1], shape[2]), xp.float64)
        images = xp.reshape(normal @ self.features.T, (*shape[:2], self.n_margins))
        along = xp.sum(images * self.contrasts, axis=1) @ self.mixing
        normal = xp.reshape(normal, shape)
        squares = xp.sum(normal**2, axis=(1, 2)) - xp.sum(along**2, axis=1)
        radii = backend.take(survivors.remainders, which)
        n_hidden = self.n_dimensions - shape[1] * shape[2]
        scale, remainders = scale_to_sphere(radii, squares, n_hidden, backend)
        loads = (known - scale[:, None] * along) @ self.mixing.T
        loads = loads[:, None, :] * self.contrasts
        loads = xp.reshape(loads, (shape[0] * shape[1], self.n_margins))
        replaced = xp.reshape(loads @ self.features, shape)
        points = scale[:, None, None] * normal + replaced
        return xp.astype(points, xp.float32), remainders

    def _stage(self, index: int) -> _Stage | None:
        """Return a stage, built when a candidate first gets that far."""
        if index == len(self.stages):
            start = self.mixing.shape[0]
            if start == self.n_margins:
                return None
            # Few candidates fail before the wrong rows end, and many soon after.
            if start == 0 and self.stakes[0] < 0:
                size = SHORTEST_STAGE
            elif (ahead := self.last_gain - start) > 0:
                size = min(ahead, 256)
            else:
                size = max(SHORTEST_STAGE, start // 6, -ahead // 2)
            self._add_stage(slice(start, min(start + size, self.n_margins)))
        return self.stages[index]

    def _add_stage(self, new: slice) -> None:
        """Extend the basis by block Gram-Schmidt, using inner products alone."""
        backend, xp = self.backend, self.backend.xp
        features = self.features[: new.stop, :]
        contrasts = self.contrasts[:, : new.stop]
        gram = (features @ features[new, :].T) * (contrasts.T @ contrasts[:, new])
        on_old = self.mixing.T @ gram[: new.start, :]
        energy, vectors = xp.linalg.eigh(gram[new, :] - on_old.T @ on_old)
        first = int(np.sum(backend.to_host(energy) <= NEGLIGIBLE_ENERGY))
        vectors, lengths = vectors[:, first:], xp.sqrt(energy[first:])
        rotation = standard_rotation(vectors, backend)
        on_new = ((vectors * lengths) @ rotation).T
        mixing = (vectors / lengths) @ rotation
        below = backend.zeros(new.stop - new.start, self.mixing.shape[1])
        above = xp.concat([self.mixing, -self.mixing @ (on_old @ mixing)], axis=1)
        self.mixing = xp.concat([above, xp.concat([below, mixing], axis=1)])
        loadings = xp.astype(xp.concat([on_old, on_new]), xp.float32)
        self.stages.append(_Stage(new, on_new.shape[0], loadings))


@dataclass(frozen=True)
class _Bucket:
    """Classes that meet about as many rows, each with the QR factors of its rows."""

    classes: slice
    coordinates: slice
    bases: Array  # (classes, directions, coordinates)
    loadings: Array  # (classes, rows, coordinates)


class ClassScreen:
    """Does the job of a ``Screen`` in one stage, with a QR basis for each class."""

    def __init__(self, margins: Margins, backend: Backend) -> None:
        self.backend, self.n_dimensions, xp = backend, margins.n_dimensions, backend.xp
        features, ends, n_classes = margins.features, margins.ends, margins.n_outputs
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
            rows = backend.take(features, chosen % n_rows)
            bases, triangles = xp.linalg.qr(xp.reshape(rows, (*slots.shape, -1)).mT)
            start = self.n_revealed
            self.n_revealed += bases.shape[0] * bases.shape[2]
            factors = (xp.astype(part, xp.float32) for part in (bases, triangles.mT))
            coordinates = slice(start, self.n_revealed)
            self.buckets.append(_Bucket(classes, coordinates, *factors))
            first, n_places = classes.stop, n_places + slots.size

        self.class_order = backend.asarray(place, "int64")
        self.places = backend.asarray(places.reshape(2, -1), "int64")
        self.thresholds = backend.asarray(margins.generous_thresholds(), "float32")
        self.stakes = backend.asarray(margins.stakes, "float32")
        self.block_size = max(32, BLOCK_ENTRIES // n_places)

    def draw(self, size: int, floor: float) -> Survivors:
        """Draw ``size`` candidates; return in order those bounded above ``floor``."""
        backend, xp = self.backend, self.backend.xp
        normal = backend.normal(self.n_revealed, size)
        radii, n_hidden = unit_radii(size, backend), self.n_dimensions - self.n_revealed
        squares = xp.sum(normal * normal, axis=0)
        scale, remainders = scale_to_sphere(radii, squares, n_hidden, backend)
        parts = (b.loadings @ self._by_class(normal, b) for b in self.buckets)
        changes = xp.concat([xp.reshape(part, (-1, size)) for part in parts])
        margins = xp.take(changes, self.places[0, :], axis=0)
        margins -= xp.take(changes, self.places[1, :], axis=0)
        margins *= scale
        bounds = self.stakes @ xp.astype(margins > self.thresholds[:, None], xp.float32)
        keep = xp.nonzero(bounds > floor)[0]
        return Survivors(
            backend.to_host(xp.take(bounds, keep)),
            (xp.take(normal, keep, axis=1) * xp.take(scale, keep)).T,
            xp.take(remainders, keep),
        )

    def complete(self, survivors: Survivors, which: HostArray) -> tuple[Array, Array]:
        """Draw the other search-space coordinates of survivors, and what is left."""
        backend, xp = self.backend, self.backend.xp
        known = backend.take(survivors.coordinates, which).T
        shape = self.class_order.shape[0], self.buckets[0].bases.shape[1], len(which)
        # A fresh normal point, its part along the rows replaced by the known one.
        normal, seen, unseen = backend.normal(*shape), [], []
        for bucket in self.buckets:
            part = normal[bucket.classes, ...]
            along = bucket.bases.mT @ part
            unseen.append(part - bucket.bases @ along)
            seen.append(bucket.bases @ self._by_class(known, bucket))
        rest = xp.concat(unseen)
        scale, remainders = scale_to_sphere(
            backend.take(survivors.remainders, which),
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
    ``features`` has the new rows and then those, of shape (n_rows, size). The sphere
    has ``n_dimensions``.
    """

    def __init__(
        self,
        problem: Problem,
        features: Array,
        n_dimensions: int,
        gamma: float,
        labels: HostArray,
        credit: HostArray,
    ) -> None:
        self.backend = backend = problem.backend
        xp, link, outputs = backend.xp, problem.link, problem.new.scores
        n_validation, n_outputs = len(labels), len(outputs)
        assert isinstance(link, DecisionLink)
        if problem.protected and (protected := problem.protected.scores) is not None:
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
        self._n_dimensions = n_dimensions
        lengths = np.sqrt(backend.to_host(xp.vecdot(features, features)))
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
        self._features = gamma * backend.take(features, near)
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
        features = self._features / self.backend.asarray(self._reach[:, None])
        rows = features, self._ends, self._margins / self._reach, self._stakes
        margins = Margins(*rows, n_classes, self._n_dimensions)
        return (ClassScreen if by_class else Screen)(margins, self.backend)

    def gains(self, points: Array, floor: float) -> Array:
        """Return each candidate's gain, or -inf once it cannot pass ``floor``.

        ``points`` has the shape (n_candidates, n_outputs, size).
        """
        backend, xp = self.backend, self.backend.xp
        size = points.shape[0]
        # Start from every row being right, and pay for each one that is not.
        bounds, alive = np.full(size, self.on_offer), np.arange(size)
        for rows in block_slices(len(self._stakes), BLOCK_ENTRIES // ROWS_PER_BLOCK):
            outputs = backend.times(points, self._rough[rows, :].T)
            outputs += self._outputs[:, rows]
            wrong = predicted_labels(outputs, backend) != self._labels[rows]
            bounds[alive] -= to_host(xp.astype(wrong, xp.float64) @ self._credit[rows])
            keep = np.flatnonzero(bounds[alive] > floor)
            alive = alive[keep]
            if not len(alive):
                break
            points = backend.take(points, keep)
        return np.where(bounds > floor, bounds, -np.inf)
