"""The summary of a Dask array, reduced where its chunks are."""

from typing import Any

from skboost._llboost.arrays.backend import (
    check_device,
    choose_device,
    gpu_holding,
    open_backend,
)
from skboost._llboost.subspace.sources import read_blocks
from skboost._llboost.subspace.summary import Summary, combine

# Summaries that one task merges. Each is about d x d.
FAN_IN = 8


def reduce_on_cluster(X: Any, device: str) -> Summary | None:
    """Summarise each chunk of rows and merge in a tree; None means no rows.

    The tasks are pure, so Dask can run them again if it loses a worker.
    """
    from dask.delayed import delayed

    if X.ndim != 2:
        raise ValueError(f"X must have 2 dimensions, rows and features, not {X.ndim}.")
    chunks = X.rechunk({1: -1}).to_delayed().ravel()
    level = [
        delayed(_summarise, pure=True)(chunk, f"Chunk {index} of X", device)
        for index, chunk in enumerate(chunks)
    ]
    while len(level) > 1:
        groups = (level[i : i + FAN_IN] for i in range(0, len(level), FAN_IN))
        level = [delayed(_merge, pure=True)(*group) for group in groups]
    return level[0].compute()


def _summarise(chunk: Any, name: str, device: str) -> Summary | None:
    if chunk.shape[0] == 0:  # as a filter may leave
        return None
    check_device(device)
    with open_backend(choose_device(device, gpu_holding(chunk), 0), 0) as backend:
        return combine(read_blocks(chunk, name, backend), backend)


def _merge(*summaries: Summary | None) -> Summary | None:
    parts = [summary for summary in summaries if summary is not None]
    with open_backend("cpu", 0) as backend:
        return combine(parts, backend) if parts else None
