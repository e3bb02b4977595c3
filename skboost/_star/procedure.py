"""The Star procedure: train the members, then the star net, then fit the weights.

The first two steps are those of Zinchenko and Lishudi's *SnapStar* poster, and a *job*
does them for one kind of net. The default net has one job for all its folds, and a
user's net has one for each fold. Boosted trees then join the members. With folds, the
weights are fitted again on the held-out rows, as in stacking.

The estimators call ``fit_star``, and import this module only then: it needs torch.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from joblib import effective_n_jobs
from sklearn.utils import gen_batches
from sklearn.utils.parallel import Parallel, delayed
from tqdm.auto import tqdm

from skboost._star.default_training import DefaultNetJob
from skboost._star.hull import best_weights, mix_predictions, risk
from skboost._star.members import Coding
from skboost._star.own_net import average_folds, prepare
from skboost._star.own_training import OwnNetJob, risk_weights
from skboost._star.plan import History, Progress, StarData, StarPlan, TrainedMembers
from skboost._star.rows import Array
from skboost._star.trees import fit_trees
from skboost.exceptions import warn

# It differs from the current process's id in a worker that was forked.
_IMPORTED_BY = os.getpid()


@dataclass(frozen=True)
class FittedEnsemble:
    """What a fit gives. ``members`` leaves out the frozen ones, and ``weights`` do not.

    With folds, ``out_of_fold`` holds values or probabilities of the shape
    (n_rows, n_outputs), and NaN for a row that no fold held out.
    """

    coding: Coding
    members: list[Any]
    weights: Array
    history: History
    hull_gap: float
    out_of_fold: Array | None


def fit_star(net: Any, plan: StarPlan, data: StarData) -> FittedEnsemble:
    """Fit an ensemble of the user's skorch ``net``, or of the default net for None."""
    jobs: list[Any]
    if net is None:
        jobs, row_weights = [DefaultNetJob(plan, data)], data.weight
        data = jobs[0].data  # whose coding has the features
    else:
        name = plan.n_outputs_param
        sizes = {} if name is None else {name: data.coding.n_outputs}
        net = prepare(net, sizes, snapshots=plan.snapshots)
        jobs = [OwnNetJob(net, plan, data, fold) for fold in range(len(data.folds))]
        row_weights = risk_weights(net, data)
    trained = _train_members(jobs, plan, data, row_weights)

    outputs = np.array([*data.frozen[:, trained.rows], *trained.outputs])
    used = row_weights[trained.rows] > 0
    rows = trained.rows[used]
    scored = outputs[:, used], data.y[rows], row_weights[rows]
    exact = plan.weights == "exact" or (plan.weights == "learned" and data.holds_out)
    weights, hull_gap = _fit_weights(*scored, plan, None if exact else trained.weights)

    out_of_fold = None
    if data.holds_out:
        mixed = mix_predictions(outputs, weights, plan.mix)
        mixed = mixed if plan.mix == "values" else np.exp(mixed)
        out_of_fold = _mean_by_row(mixed, trained.rows, len(data.y))
    return FittedEnsemble(
        data.coding, trained.members, weights, trained.history, hull_gap, out_of_fold
    )


def _train_members(
    jobs: list[Any], plan: StarPlan, data: StarData, row_weights: Array
) -> TrainedMembers:
    """Run all jobs and then grow the trees, under one progress bar."""
    epochs = [sum(job.member_epochs) + job.star_epochs for job in jobs]
    total = sum(epochs) + plan.trees
    with tqdm(desc="Star", total=total, unit="epoch", disable=not plan.verbose) as bar:
        # With several jobs the workers take those, and not the members.
        of_job = replace(plan, n_jobs=1) if len(jobs) > 1 else plan
        tasks = [partial(_train_nets, job, of_job) for job in jobs]
        done = _run_all(tasks, epochs, plan, bar.update)
        by_fold = data.holds_out and isinstance(jobs[0], OwnNetJob)
        trained = _join_folds(done, plan.mix) if by_fold else done[0]
        if plan.trees:
            bar.set_postfix_str("trees")
            trained = _add_trees(trained, plan, data, row_weights)
            bar.update()
    return trained


def _train_nets(
    job: DefaultNetJob | OwnNetJob, plan: StarPlan, progress: Progress
) -> TrainedMembers:
    """Train a job's members, and then its star net together with the weights."""
    cycles, trainer, history = [*enumerate(job.member_epochs)], None, []
    if plan.snapshots:  # one run gives all members, and goes on as the star net
        members, trainer = job.train_members(cycles, progress)
    else:
        tasks = [partial(_train_alone, job, cycle) for cycle in cycles]
        done = _run_all(tasks, job.member_epochs, plan, progress)
        members = [member for member, _ in done]
        history = [record for _, records in done for record in records]
    n_members = plan.n_nets or len(job.data.frozen)
    weights = np.full(n_members, 1 / n_members)
    if job.star_epochs:
        star, trainer = job.train_star(members, trainer, progress)
        members, weights = [*members, star], trainer.history[-1]["weights"]
    history += trainer.history if trainer else []
    return TrainedMembers(members, *job.score(members), weights, history)


def _train_alone(job: Any, cycle: tuple[int, int], progress: Progress) -> Any:
    """Return one independent member and its history, without the large trainer."""
    (member,), trainer = job.train_members([cycle], progress)
    return member, trainer.history


def _run_all(
    tasks: list[Any], epochs: list[int], plan: StarPlan, progress: Progress
) -> list[Any]:
    """Return ``task(progress)`` for tasks of so many ``epochs``, through joblib."""
    n_workers = effective_n_jobs(plan.n_jobs)
    if n_workers == 1 or len(tasks) < 2:
        return [task(progress) for task in tasks]
    results, run = [], delayed(_run_in_worker)
    with Parallel(plan.n_jobs) as parallel:
        # Not every backend yields results as they come, so the bar moves by rounds.
        for batch in gen_batches(len(tasks), n_workers if plan.verbose else len(tasks)):
            results += parallel([run(t, torch.get_num_threads()) for t in tasks[batch]])
            progress(sum(epochs[batch]))
    return results


def _run_in_worker(task: Callable[[Progress], Any], threads: int) -> Any:
    # Sums round differently over more threads, so a worker uses as many as its parent.
    # But OpenMP's threads do not survive a fork, and torch would wait for them forever.
    own_threads = torch.get_num_threads()
    torch.set_num_threads(threads if os.getpid() == _IMPORTED_BY else 1)
    try:
        return task(lambda n_epochs: None)
    finally:
        torch.set_num_threads(own_threads)


def _join_folds(folds: list[TrainedMembers], mix: str) -> TrainedMembers:
    """Average each of the user's nets over the folds."""
    members = zip(*(fold.members for fold in folds), strict=True)
    outputs = zip(*(fold.outputs for fold in folds), strict=True)
    return TrainedMembers(
        [average_folds(each, mix) for each in members],
        np.concatenate([fold.rows for fold in folds]),
        [np.concatenate(each) for each in outputs],
        np.mean([fold.weights for fold in folds], axis=0),
        [r | {"fold": k} for k, fold in enumerate(folds) for r in fold.history],
    )


def _add_trees(
    nets: TrainedMembers, plan: StarPlan, data: StarData, row_weights: Array
) -> TrainedMembers:
    """Put the trees before the star net, with an equal share until weights are fitted.

    The star net trains without them, for on its training rows they are far too good.
    """
    trees, output = fit_trees(plan, data, row_weights, nets.outputs)
    place, share = plan.n_nets, 1 / (len(nets.members) + 1)
    nets.members.insert(place, trees)
    nets.outputs.insert(place, output)
    for record in nets.history:
        if record["star"]:
            record["member"] += 1
            record["weights"] = np.insert(record["weights"], place, 0)
    return replace(nets, weights=np.insert((1 - share) * nets.weights, place, share))


def _fit_weights(
    outputs: Array, y: Array, row_weights: Array, plan: StarPlan, chosen: Array | None
) -> tuple[Array, float]:
    """Return the ``chosen`` weights or else the best, and their risk above the best.

    ``outputs`` has the shape (n_members, n_rows, n_outputs). This is also where useless
    members come to light: those that diverged but stayed finite, and identical ones.
    """
    best = best_weights(outputs, y, plan.mix, row_weights)
    chosen = best if chosen is None else chosen
    mixtures = [mix_predictions(outputs, each, plan.mix) for each in (chosen, best)]
    *losses, reached, least = (
        risk(output, y, plan.mix, row_weights) for output in (*outputs, *mixtures)
    )
    _check_divergence(losses, reached, y, plan.mix)
    independent = not plan.snapshots and plan.n_nets > 1
    if independent and np.array_equal(outputs[0], outputs[1]) and np.ptp(y) > 0:
        warn(
            "The independent members are identical. They start from the weights of one "
            "module instance, and training is not random: pass the module's class."
        )
    return chosen, max(reached - least, 0.0)


def _check_divergence(losses: list[float], reached: float, y: Array, mix: str) -> None:
    """Raise if a member with a huge loss spoils the mixture's, and otherwise warn."""
    limit = 1000 * (max(np.mean(y**2), 1) if mix == "values" else 1)
    if max(losses) > limit:
        message = (
            f"It seems that member {np.argmax(losses)} diverged: its loss is "
            f"{max(losses):.3g}. Lower lr, or scale X and y."
        )
        if reached > min(limit, 2 * min(losses)):
            raise FloatingPointError(message)
        warn(f"{message} It has next to no weight in the ensemble.")


def _mean_by_row(values: Array, rows: Array, n_rows: int) -> Array:
    """Average (len(rows), n_outputs) values by row. A row without any gets NaN."""
    total = np.zeros((n_rows, values.shape[1]))
    np.add.at(total, rows, values)
    times = np.bincount(rows, minlength=n_rows)[:, None]
    return total / np.where(times > 0, times, np.nan)
