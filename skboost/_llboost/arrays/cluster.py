"""A Dask array, reduced where its chunks are."""

from collections.abc import Callable
from typing import Any, TypeVar

from skboost._llboost.arrays.backend import Backend
from skboost._llboost.arrays.devices import (
    check_device,
    choose_device,
    gpu_holding,
    open_backend,
)

Part = TypeVar("Part")

# Parts that one task merges. Each may be as large as d x d.
FAN_IN = 8


def reduce_chunks(
    X: Any,
    read: Callable[[Any, int, Backend], Part],
    merge: Callable[[list[Part]], Part],
    device: str,
) -> Part | None:
    """Call ``read(chunk, index, backend)`` on the workers, and merge in a tree.

    None means no rows. The tasks are pure, so Dask can run them again if it loses a
    worker.
    """
    from dask.delayed import delayed

    if X.ndim != 2:
        raise ValueError(f"X must have 2 dimensions, rows and features, not {X.ndim}.")
    chunks = X.rechunk({1: -1}).to_delayed().ravel()
    shared = delayed(read, traverse=False)  # it may hold a model, so send it once
    level = [
        delayed(_read)(shared, chunk, index, device)
        for index, chunk in enumerate(chunks)
    ]
    while len(level) > 1:
        groups = (level[i : i + FAN_IN] for i in range(0, len(level), FAN_IN))
        level = [delayed(_merge)(merge, *group) for group in groups]
    return level[0].compute()


def _read(
    read: Callable[..., Part], chunk: Any, index: int, device: str
) -> Part | None:
    if chunk.shape[0] == 0:  # as a filter may leave
        return None
    check_device(device)
    with open_backend(choose_device(device, gpu_holding(chunk), 0), 0) as backend:
        return read(chunk, index, backend)


def _merge(merge: Callable[[list[Part]], Part], *parts: Part | None) -> Part | None:
    present = [part for part in parts if part is not None]
    return merge(present) if present else None
