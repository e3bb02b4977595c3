"""The two steps for the default net, whose folds train together."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from skboost._star.coding import Coding
from skboost._star.default_training import FoldTrainer
from skboost._star.hull import Array
from skboost._star.numpy_net import Net
from skboost._star.parallel import train_independent
from skboost._star.plan import Data, History, Plan, Progress, Sample, Trained
from skboost._star.predictor import check_finite
from skboost._star.rows import take

EPOCHS, STAR_EPOCHS, STAR_EPOCHS_BESIDE_TREES = 15, 8, 3
# With folds, members run from a few epochs, which suit noisy tables, to many.
FIRST_EPOCHS, LAST_EPOCHS = 2, 24
# With folds and more distinct rows than this, all epochs shrink as this power of them.
MANY_ROWS, SHRINK = 4000, 0.75


@dataclass(frozen=True)
class DefaultNet:
    """The default net, with the epochs of each member and of the star net."""

    plan: Plan
    data: Data
    sample: Sample

    @property
    def member_epochs(self) -> list[int]:
        """The epochs of each member that is to be trained."""
        plan, n_members = self.plan, self.plan.n_members - len(self.data.frozen)
        grow = self.data.holds_out and plan.weights != "uniform" and n_members > 1
        if plan.epochs_per_member or not grow:
            return [plan.epochs_per_member or self._scaled(EPOCHS)] * n_members
        return [*map(self._scaled, np.geomspace(FIRST_EPOCHS, LAST_EPOCHS, n_members))]

    @property
    def star_epochs(self) -> int:
        """The epochs of the star net."""
        if self.plan.star_epochs is not None:
            return self.plan.star_epochs
        return self._scaled(
            STAR_EPOCHS_BESIDE_TREES if self.plan.trees else STAR_EPOCHS
        )

    @property
    def n_epochs(self) -> int:
        """The epochs of the whole fit."""
        return sum(self.member_epochs) + self.star_epochs

    def train(self, progress: Progress | None) -> Trained:
        """Train the members and the star net on torch's default device."""
        plan, data, epochs = self.plan, self.data, self.member_epochs
        # Before torch 2.8, get_default_device overlooks ``with torch.device(...)``.
        device = torch.empty(0).device
        star_seed, *seeds = np.random.SeedSequence(plan.seed).generate_state(
            1 + plan.n_members
        )
        setup = self.sample, data.coding, plan.mix, device
        trainer = FoldTrainer(*setup, star_seed, progress)
        history: History = []
        if plan.members == "snapshot":
            nets = [trainer.run(*run) for run in enumerate(epochs)]
        else:
            start = partial(_start, setup)
            nets, history = train_independent(
                start, epochs, seeds, plan.n_jobs, progress
            )
        weights = np.full(plan.n_members, 1 / plan.n_members)
        if self.star_epochs:
            members = trainer.X.new_tensor(self._cache(nets))
            learn = plan.weights != "uniform"
            nets.append(trainer.run_star(members, self.star_epochs, learn=learn))
            weights = trainer.history[-1]["weights"]
        return Trained(nets, *self._score(nets), weights, history + trainer.history)

    def _scaled(self, epochs: float) -> int:
        n_rows = len(self.sample.X) if self.data.holds_out else 1
        return max(round(epochs * min(MANY_ROWS / n_rows, 1) ** SHRINK), 1)

    def _cache(self, nets: list[Net]) -> Array:
        """Return the members' outputs in every fold, for the star net's loss."""
        data, folds = self.data, range(len(self.data.folds))
        X = self.sample.X.astype(np.float32)
        frozen = data.coding.outputs.apply(data.frozen[:, self.sample.rows])
        outputs = [[output for _ in folds] for output in frozen]
        return np.array(outputs + [[net.run_fold(k, X) for k in folds] for net in nets])

    def _score(self, nets: list[Net]) -> tuple[Array, list[Array]]:
        """Return the rows that set the weights, and each net's outputs for them."""
        data, parts = self.data, []
        for fold, rows in enumerate(data.scored_rows):
            X = data.coding.inputs.apply(take(data.X, rows))
            parts.append([net.run_fold(fold, X) for net in nets])
        outputs = [
            check_finite(data.coding.outputs.undo(np.vstack(each)), f"member {index}")
            for index, each in enumerate(zip(*parts, strict=True), len(data.frozen))
        ]
        return np.concatenate(data.scored_rows), outputs


@contextmanager
def _start(
    setup: tuple[Sample, Coding, str, torch.device],
    seed: int,
    progress: Progress | None,
) -> Iterator[FoldTrainer]:
    yield FoldTrainer(*setup, seed, progress)  # it draws from no global generator
