"""A few weighted rows that stand for any number of streamed ones."""

from collections.abc import Iterable

import numpy as np

from skboost._llboost.device import HostArray


def condense(batches: Iterable[HostArray]) -> tuple[HostArray, HostArray | None]:
    """Return rows and weights with the count, sum and Gram matrix of the batches' rows.

    So they have the same span, singular vectors and squared drift, with or without an
    intercept. Rows that are no more than about twice the features come back as they
    are, without weights.
    """
    waiting: list[HostArray] = []
    triangle = None

    def absorb() -> HostArray:
        # With the ones first, R's first row is the mean and the rest are centred.
        blocks = [np.column_stack([np.ones(len(rows)), rows]) for rows in waiting]
        stack = np.vstack(blocks if triangle is None else [triangle, *blocks])
        return np.asarray(np.linalg.qr(stack, mode="r"))

    for batch in batches:
        waiting.append(batch)
        if sum(map(len, waiting)) > 2 * batch.shape[1]:
            triangle, waiting = absorb(), []
    if triangle is None:
        return np.vstack(waiting), None
    triangle = absorb()
    count, mean, centred = (
        triangle[0, 0] ** 2,
        triangle[0, 1:] / triangle[0, 0],
        triangle[1:, 1:],
    )
    spread = centred * np.sqrt(len(centred) / count)
    rows = np.vstack([mean + spread, mean - spread])
    return rows.astype(batch.dtype), np.full(len(rows), count / len(rows))
