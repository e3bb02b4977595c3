"""The training rows of a table with their copies merged, in a fixed order.

So neither the order of X matters, nor whether a row is repeated or weighted.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from skboost._star.folds import Fold, number_distinct
from skboost._star.hull import Array


@dataclass(frozen=True)
class Distinct:
    """Distinct rows, with a position of each among the user's ``rows``.

    ``weight`` has the shape (n_folds, n_rows), and is 0 where a fold does not train.
    ``groups`` numbers the user's groups, if there are any.
    """

    X: Array
    y: Array
    weight: Array
    rows: Array
    groups: Array | None

    @classmethod
    def find(
        cls, X: Array, y: Array, weight: Array, folds: list[Fold], groups: Array | None
    ) -> Self:
        """Merge the rows that agree in ``X`` and ``y``, and add up their weights."""
        number = number_distinct(X, y)
        rows = np.unique(number, return_index=True)[1]
        total = np.array(
            [np.bincount(number[f.train], weight[f.train], len(rows)) for f in folds]
        )
        used = total.any(axis=0)
        rows = rows[used]
        if groups is not None:
            groups = np.unique(groups[rows], return_inverse=True)[1]
        return cls(X[rows], y[rows], total[:, used], rows, groups)
