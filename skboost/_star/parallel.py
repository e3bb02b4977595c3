"""Train nets over joblib's workers, with one progress bar."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias, TypeVar

import torch
from joblib import effective_n_jobs
from sklearn.utils import gen_batches
from sklearn.utils.parallel import Parallel, delayed

from skboost._star.plan import History, Progress

Result = TypeVar("Result")
# Given a seed, it provides a fresh trainer, which has ``run`` and ``history``.
Start: TypeAlias = Callable[[int, Progress | None], AbstractContextManager[Any]]


def train_independent(
    start: Start,
    epochs: Sequence[int],
    seeds: Sequence[int],
    n_jobs: int | None,
    progress: Progress | None,
) -> tuple[list[Any], History]:
    """Train each member from its own seed, and return them with their history."""
    tasks = [(start, index, n, seeds[index]) for index, n in enumerate(epochs)]
    runs = run_all(_train_alone, tasks, epochs, n_jobs, progress)
    return [net for net, _ in runs], [record for _, part in runs for record in part]


def _train_alone(
    start: Start, index: int, epochs: int, seed: int, progress: Progress | None
) -> tuple[Any, History]:
    with start(seed, progress) as trainer:
        return trainer.run(index, epochs), trainer.history


def run_all(
    function: Callable[..., Result],
    tasks: Sequence[tuple[Any, ...]],
    epochs: Sequence[int],
    n_jobs: int | None,
    progress: Progress | None,
) -> list[Result]:
    """Return ``function(*task, progress)`` for each task, of so many ``epochs``."""
    n_workers = effective_n_jobs(n_jobs)
    if n_workers == 1 or len(tasks) == 1:
        return [function(*task, progress) for task in tasks]
    results: list[Result] = []
    threads = torch.get_num_threads()
    with Parallel(n_jobs) as parallel:
        # Not every backend yields results as they come, so the bar moves by rounds.
        for batch in gen_batches(len(tasks), n_workers if progress else len(tasks)):
            results += parallel(
                delayed(_run)(function, task, threads) for task in tasks[batch]
            )
            if progress:
                progress(sum(epochs[batch]))
    return results


def _run(
    function: Callable[..., Result], task: tuple[Any, ...], threads: int
) -> Result:
    # Sums round differently over more threads, so a worker uses as many as its parent.
    # But OpenMP's threads do not survive a fork, and torch would wait for them forever.
    own_threads = torch.get_num_threads()
    torch.set_num_threads(threads if os.getpid() == _IMPORTED_BY else 1)
    try:
        return function(*task, None)
    finally:
        torch.set_num_threads(own_threads)


_IMPORTED_BY = os.getpid()
