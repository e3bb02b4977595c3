"""A few rows whose squared drift stands for the divergence of stored ones."""

from collections.abc import Iterator
from functools import partial, reduce
from itertools import islice, starmap

import numpy as np

from skboost._llboost.arrays.backend import Array, Backend, HostArray
from skboost._llboost.arrays.stored import Blocks, Stored
from skboost._llboost.links.base import Link
from skboost._llboost.subspace.summary import rows_with_gram

# Where the divergence is not quadratic anyway, this many rows estimate it well enough.
ROWS_PER_FEATURE, MIN_ROWS = 32, 50_000


def stand_ins(
    stored: Stored, weights: HostArray, link: Link, backend: Backend
) -> tuple[HostArray, HostArray]:
    """Return weighted rows with the Gram matrix of the stored ones, by curvature.

    ``weights`` are the head's, and give each row's old scores.
    """
    n_rows, width = stored.matrix.shape
    enough = max(MIN_ROWS, ROWS_PER_FEATURE * width)
    step = max(1, n_rows // enough) if link.needs_rows else 1
    read = partial(_gram, weights, link, stored.weights, step)
    gram = step * stored.reduce(read, partial(reduce, np.add), backend, "summary")
    if not np.isfinite(gram).all():
        raise ValueError(
            "A protected row contains NaN, infinity or a value too large to square. "
            "Drop or impute such rows."
        )
    return rows_with_gram(gram)


def _gram(
    weights: HostArray,
    link: Link,
    row_weights: HostArray | None,
    step: int,
    blocks: Blocks,
    backend: Backend,
) -> HostArray:
    """Sum over every ``step``-th row, with a last column of ones."""
    xp, width = backend.xp, weights.shape[1]
    head, gram = backend.asarray(weights), backend.zeros()
    for X, shares in _samples(blocks, row_weights, step, backend):
        with np.errstate(over="ignore", invalid="ignore"):
            if link.needs_rows:
                curvature = link.curvature(head @ X[:, :width].T, xp)
                shares = shares * curvature / link.drift_curvature
            X *= xp.sqrt(shares)[:, None]
            gram = gram + X.T @ X
    return backend.to_host(gram)


def _samples(
    blocks: Blocks, row_weights: HostArray | None, step: int, backend: Backend
) -> Iterator[tuple[Array, Array]]:
    """Yield every ``step``-th row and its weight, ``step`` blocks at a time.

    With few rows, adding to the Gram matrix would cost more than the product.
    """

    def sample(rows: slice, block: Array) -> tuple[Array, Array]:
        first = min(-rows.start % step, block.shape[0])
        X = backend.asarray(block[first::step, :])
        X = backend.xp.concat([X, 1 + backend.zeros(X.shape[0], 1)], axis=1)
        if row_weights is None:
            return X, X[:, -1]
        return X, backend.asarray(row_weights[rows][first::step])

    samples = starmap(sample, blocks)
    while some := list(islice(samples, step)):
        X, shares = map(backend.xp.concat, zip(*some, strict=True))
        yield X, shares
