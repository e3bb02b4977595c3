"""The new rows of every round so far, which ``partial_fit`` solves for again."""

import copy
from typing import Any, TypeAlias

import numpy as np

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.arrays.rows import is_mapped
from skboost._llboost.data.samples import Sample, join_rows

# Plain, for it is pickled: the fields of a Sample.
Stored: TypeAlias = dict[str, Any]


def store(sample: Sample) -> Stored:
    """Return a copy that later changes to the user's arrays do not reach."""
    fields = {
        k: getattr(sample, k) for k in ("X", "y", "weights", "groups", "must_fix")
    }
    return {k: v if is_mapped(v) else copy.deepcopy(v) for k, v in fields.items()}


def extend(stored: Stored, right: HostArray | None, latest: Sample) -> Sample:
    """Add a round. The earlier rows that ``right`` marks have to stay right."""
    earlier = Sample(**stored)
    if (earlier.groups is None) != (latest.groups is None):
        raise ValueError("Give groups in every call of partial_fit, or in none.")
    both = earlier, latest

    def joined(name: str) -> Any:
        return np.concatenate([getattr(sample, name) for sample in both])

    weighted = any(sample.weights is not None for sample in both)
    return Sample(
        join_rows([earlier.X, latest.X]),
        joined("y")
        if earlier.y.ndim == latest.y.ndim
        else np.concatenate([s.y.ravel() for s in both]),
        joined("row_weights") if weighted else None,
        None if latest.groups is None else joined("groups"),
        np.concatenate([sample.marks("must_fix") for sample in both]),
        None if right is None else np.r_[right, np.zeros(len(latest), dtype=bool)],
    )
