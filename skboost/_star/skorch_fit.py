"""The two steps for a user's skorch net: each fold trains copies of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from skorch import NeuralNet

from skboost._seeding import seeded
from skboost._star import nets
from skboost._star.hull import Array
from skboost._star.joint import Mixture
from skboost._star.members import Member, average_folds
from skboost._star.parallel import run_all, train_independent
from skboost._star.plan import Data, History, Plan, Progress, Trained
from skboost._star.predictor import check_finite
from skboost._star.rows import take
from skboost._star.training import Job, Trainer


@dataclass(frozen=True)
class OwnNet:
    """A prepared net, with the epochs of each member and of the star net."""

    net: NeuralNet
    plan: Plan
    data: Data

    @property
    def member_epochs(self) -> list[int]:
        """The epochs of each member that is to be trained."""
        n_members = self.plan.n_members - len(self.data.frozen)
        return [self.plan.epochs_per_member or self.net.max_epochs] * n_members

    @property
    def star_epochs(self) -> int:
        """The epochs of the star net."""
        epochs = self.plan.star_epochs
        return self.net.max_epochs if epochs is None else epochs

    @property
    def n_epochs(self) -> int:
        """The epochs of the whole fit."""
        return len(self.data.folds) * (sum(self.member_epochs) + self.star_epochs)

    def train(self, progress: Progress | None) -> Trained:
        """Train every fold, and average each member over the folds."""
        n_folds = len(self.data.folds)
        # With several folds the workers take those, and not the members.
        alone = (
            self if n_folds == 1 else replace(self, plan=replace(self.plan, n_jobs=1))
        )
        folds = run_all(
            alone._train_fold,
            [(index,) for index in range(n_folds)],
            [self.n_epochs // n_folds] * n_folds,
            self.plan.n_jobs,
            progress,
        )
        if not self.data.holds_out:
            return folds[0]
        return Trained(
            [
                average_folds(members, self.plan.mix)
                for members in zip(*(fold.members for fold in folds), strict=True)
            ],
            np.concatenate([fold.rows for fold in folds]),
            [*map(np.concatenate, zip(*(fold.outputs for fold in folds), strict=True))],
            np.mean([fold.weights for fold in folds], axis=0),
            [
                record | {"fold": index}
                for index, fold in enumerate(folds)
                for record in fold.history
            ],
        )

    def _train_fold(self, index: int, progress: Progress | None) -> Trained:
        plan, data, fold = self.plan, self.data, self.data.folds[index]
        # The first two seeds do not depend on the number of members.
        sequence = np.random.SeedSequence(plan.seed + index)
        split_seed, star_seed, *seeds = sequence.generate_state(
            2 + plan.n_members
        ).tolist()
        job = self._make_job(fold.train, split_seed)
        members, history, trainer = self._train_members(job, seeds, progress)
        outputs = [
            self._predict(m, job.X, f"member {i}") for i, m in enumerate(members)
        ]
        weights = np.full(plan.n_members, 1 / plan.n_members)
        if self.star_epochs:
            cached = np.array([*data.frozen[:, fold.train], *outputs])
            mixture = Mixture(cached, plan.mix, learn=plan.weights != "uniform")
            with seeded(star_seed, self.net.device):
                trainer = trainer or Trainer(job, progress)
                cosine = not nets.has_scheduler(self.net)
                star = trainer.run(
                    plan.n_members, self.star_epochs, cosine=cosine, mixture=mixture
                )
            members.append(star)
            outputs.append(self._predict(star, job.X, "the star net"))
            weights = mixture.weights
        history += trainer.history if trainer else []
        if not data.holds_out:
            seen = [output[job.train] for output in outputs]
            return Trained(members, job.train, seen, weights, history)
        held = take(data.X, fold.held)
        outputs = [self._predict(m, held, f"a net of fold {index}") for m in members]
        return Trained(members, fold.held, outputs, weights, history)

    def _make_job(self, rows: Array, seed: int) -> Job:
        data = self.data
        X = take(data.X, rows) if data.holds_out else data.X
        y, weight = data.y[rows], data.weight[rows]
        with seeded(seed):
            train, valid = nets.split_rows(self.net, X, y, weight)
        return Job(self.net, data.coding, X, y, weight, train, valid)

    def _train_members(
        self, job: Job, seeds: list[int], progress: Progress | None
    ) -> tuple[list[Member], History, Trainer | None]:
        """Return the members, their history, and any trainer for the star net."""
        epochs, start = self.member_epochs, partial(_start, job)
        if self.plan.members == "snapshot":
            with start(seeds[0], progress) as trainer:
                members = [trainer.run(*run, cosine=True) for run in enumerate(epochs)]
            return members, [], trainer
        return *train_independent(
            start, epochs, seeds, self.plan.n_jobs, progress
        ), None

    def _predict(self, member: Member, X: object, name: str) -> Array:
        with seeded(0, self.net.device):  # a module may draw even in eval mode
            return check_finite(member.run(X), name).astype(np.float64)


@contextmanager
def _start(job: Job, seed: int, progress: Progress | None) -> Iterator[Trainer]:
    with seeded(seed, job.net.device):
        yield Trainer(job, progress)
