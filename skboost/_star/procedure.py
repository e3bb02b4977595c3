"""The Star procedure: make the members, then train the star net with the weights."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from joblib import effective_n_jobs
from sklearn.utils.parallel import Parallel, delayed
from tqdm.auto import tqdm

from skboost._star import nets
from skboost._star.coding import Coding
from skboost._star.default_net import default_net
from skboost._star.hull import Array, best_weights, mix_predictions, risk
from skboost._star.joint import Mixture
from skboost._star.members import Member, outputs_of
from skboost._star.seeding import seeded
from skboost._star.training import Job, Trainer


@dataclass(frozen=True)
class Plan:
    """The parameters that steer a fit; ``mix`` is "values" in regression."""

    estimator: Any
    members: Any
    n_members: int
    weights: str
    mix: str
    epochs_per_member: int | None
    star_epochs: int | None
    n_outputs_param: str | None
    n_jobs: int | None
    verbose: int
    seed: int


@dataclass(frozen=True)
class Ensemble:
    """What a fit gives."""

    estimators: list[Any]
    weights: Array
    history: list[dict[str, Any]]
    hull_gap: float


def fit_star(plan: Plan, coding: Coding, given: Any, X: Array, y: Array) -> Ensemble:
    """Fit on ``X``, which the user holds as ``given``, and on 2-D values or indices."""
    # The first two seeds do not depend on the number of members.
    split_seed, star_seed, *seeds = map(
        int, np.random.SeedSequence(plan.seed).generate_state(2 + plan.n_members)
    )
    job = _make_job(plan, coding, X, y, split_seed)
    net, frozen = job.net, not isinstance(plan.members, str)
    epochs = 0 if frozen else plan.epochs_per_member or net.max_epochs
    star_epochs = net.max_epochs if plan.star_epochs is None else plan.star_epochs
    members, outputs, history, trainer = [], [], [], None

    def add(member: Any, name: str) -> None:
        members.append(member)
        outputs.append(outputs_of(member, given, X, coding, name).astype(np.float64))
        _warn_if_useless(outputs, y, plan, name)

    total = plan.n_members * epochs + star_epochs
    with tqdm(desc="Star", total=total, unit="epoch", disable=not plan.verbose) as bar:
        if frozen:
            for index, member in enumerate(plan.members):
                add(member, f"member {index}")
        elif plan.members == "snapshot":
            with seeded(seeds[0], net.device):
                trainer = Trainer(job, bar.update)
                for index in range(plan.n_members):
                    add(trainer.run(index, epochs, cosine=True), f"member {index}")
        else:
            serial = effective_n_jobs(plan.n_jobs) == 1
            progress, threads = bar.update if serial else int, torch.get_num_threads()
            for member, records in Parallel(plan.n_jobs, return_as="generator")(
                delayed(_train_alone)(job, index, epochs, seed, threads, progress)
                for index, seed in enumerate(seeds)
            ):
                add(member, f"member {len(members)}")
                history += records
                bar.update(0 if serial else epochs)

        weights = np.full(len(members), 1 / len(members))
        if star_epochs:
            cached = coding.outputs.apply(np.array(outputs))
            mixture = Mixture(cached, plan.mix, learn=plan.weights != "uniform")
            with seeded(star_seed, net.device):
                trainer = trainer or Trainer(job, bar.update)
                cosine = not nets.has_scheduler(net)
                star = trainer.run(
                    len(members), star_epochs, cosine=cosine, mixture=mixture
                )
            add(star, "the star net")
            weights = mixture.weights

    seen, targets = np.array(outputs)[:, job.train], y[job.train]
    best = best_weights(seen, targets, plan.mix)
    weights = best if plan.weights == "exact" else weights
    reached, least = (
        risk(mix_predictions(seen, w, plan.mix), targets, plan.mix)
        for w in (weights, best)
    )
    history += trainer.history if trainer else []
    return Ensemble(members, weights, history, max(reached - least, 0.0))


def _make_job(plan: Plan, coding: Coding, X: Array, y: Array, seed: int) -> Job:
    net = default_net(coding, len(X)) if plan.estimator is None else plan.estimator
    net = nets.prepare(net, snapshots=plan.members == "snapshot")
    if plan.n_outputs_param is not None:
        net.set_params(**{plan.n_outputs_param: coding.n_outputs})
    if net.max_epochs < 1 and plan.epochs_per_member is None:
        raise ValueError("The net's max_epochs must be at least 1.")
    net.device = net.device or "cpu"
    X, y = coding.inputs.apply(X), coding.outputs.apply(y)
    with seeded(seed):
        train, valid = nets.split_rows(net, X, y)
    return Job(net, coding, X, y, train, valid)


def _train_alone(
    job: Job,
    index: int,
    epochs: int,
    seed: int,
    threads: int,
    progress: Callable[[int], object],
) -> tuple[Member, list[dict[str, Any]]]:
    # Sums round differently over more threads, so a worker uses as many as its parent.
    own_threads = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with seeded(seed, job.net.device):
            trainer = Trainer(job, progress)
            return trainer.run(index, epochs, cosine=False), trainer.history
    finally:
        torch.set_num_threads(own_threads)


def _warn_if_useless(outputs: list[Array], y: Array, plan: Plan, name: str) -> None:
    """Warn if the newest member is wild, though finite, or a twin of the first."""
    loss = risk(outputs[-1], y, plan.mix)
    if loss > 1000 * (max(np.mean(y**2), 1) if plan.mix == "values" else 1):
        message = (
            f"It seems that {name} diverged: its training loss is {loss:.3g}. Lower "
            "lr, or scale X and y."
        )
    elif (
        plan.members == "independent"
        and len(outputs) == 2
        and np.array_equal(outputs[0], outputs[1])
    ):
        message = (
            "The independent members are identical. They start from the weights of one "
            "module instance, and training is not random: pass the module's class."
        )
    else:
        return
    warnings.warn(message, UserWarning, stacklevel=2)
