"""The two steps for the default net, whose folds train together."""

import copy
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from skboost._star.coding import Coding
from skboost._star.default_net import FoldNets
from skboost._star.default_training import FoldTrainer, Sample
from skboost._star.folds import number_distinct
from skboost._star.hull import Array
from skboost._star.members import check_finite, make_member
from skboost._star.parallel import run_all
from skboost._star.plan import Data, History, Plan, Progress, Trained
from skboost._star.rows import take

EPOCHS, STAR_EPOCHS = 15, 8
# With folds, members run from a few epochs, which suit noisy tables, to many.
FIRST_EPOCHS, LAST_EPOCHS = 2, 24
PREDICT_BATCH = 2048


@dataclass(frozen=True)
class DefaultNet:
    """The default net, with the epochs of each member and of the star net."""

    plan: Plan
    data: Data

    @property
    def member_epochs(self) -> list[int]:
        """The epochs of each member that is to be trained."""
        plan, n_members = self.plan, self.plan.n_members - len(self.data.frozen)
        grow = self.data.holds_out and plan.weights != "uniform" and n_members > 1
        if plan.epochs_per_member or not grow:
            return [plan.epochs_per_member or EPOCHS] * n_members
        return [round(n) for n in np.geomspace(FIRST_EPOCHS, LAST_EPOCHS, n_members)]

    @property
    def star_epochs(self) -> int:
        """The epochs of the star net."""
        return STAR_EPOCHS if self.plan.star_epochs is None else self.plan.star_epochs

    @property
    def n_epochs(self) -> int:
        """The epochs of the whole fit."""
        return sum(self.member_epochs) + self.star_epochs

    def train(self, progress: Progress | None) -> Trained:
        """Train the members and the star net on torch's default device."""
        plan, data, device = self.plan, self.data, torch.get_default_device()
        sample, originals = self._merge_copies()
        star_seed, *seeds = np.random.SeedSequence(plan.seed).generate_state(
            1 + plan.n_members
        )
        setup = sample, data.coding, plan.mix, device
        trainer, epochs = FoldTrainer(*setup, star_seed, progress), self.member_epochs
        if plan.members == "snapshot":
            nets, history = [trainer.run(*run) for run in enumerate(epochs)], []
        else:
            tasks = [(setup, i, n, seeds[i]) for i, n in enumerate(epochs)]
            runs = run_all(_train_alone, tasks, epochs, plan.n_jobs, progress)
            nets, history = [run[0] for run in runs], [*chain(*(r[1] for r in runs))]
        weights = np.full(plan.n_members, 1 / plan.n_members)
        if self.star_epochs:
            members = self._cache(nets, trainer.X, originals)
            learn = plan.weights != "uniform"
            nets.append(trainer.run_star(members, self.star_epochs, learn=learn))
            weights = trainer.history[-1]["weights"]
        rows, outputs = self._score(nets, device)
        form = "values" if plan.mix == "values" else "logits"
        settings = data.coding, form, torch.float32, PREDICT_BATCH, str(device)
        return Trained(
            [make_member(net, *settings) for net in nets],
            rows,
            outputs,
            weights,
            history + trainer.history,
        )

    def _merge_copies(self) -> tuple[Sample, Array]:
        """Return the distinct training rows, sorted, and a position in X of each.

        So neither the order of X matters, nor whether a row is repeated or weighted.
        """
        data = self.data
        assert isinstance(data.X, np.ndarray)
        number = number_distinct(data.X, data.y)
        originals = np.unique(number, return_index=True)[1]
        weight = np.array(
            [
                np.bincount(number[f.train], data.weight[f.train], len(originals))
                for f in data.folds
            ]
        )
        used = weight.any(axis=0)
        originals, coding = originals[used], data.coding
        X = coding.inputs.apply(data.X[originals])
        y = coding.outputs.apply(data.y[originals])
        return Sample(X, y, weight[:, used]), originals

    def _cache(self, nets: list[FoldNets], X: Tensor, originals: Array) -> Tensor:
        """Return the members' outputs in every fold, for the star net's loss."""
        frozen = self.data.coding.outputs.apply(self.data.frozen[:, originals])
        outputs = X.new_tensor(frozen)[:, None].expand(-1, len(self.data.folds), -1, -1)
        return torch.cat([outputs, *(_each_fold(net, X)[None] for net in nets)])

    def _score(
        self, nets: list[FoldNets], device: torch.device
    ) -> tuple[Array, list[Array]]:
        """Return the rows that set the weights, and each net's outputs for them."""
        data = self.data
        rows = [fold.held if data.holds_out else fold.train for fold in data.folds]
        longest = max(map(len, rows))
        padded = np.concatenate([np.resize(part, longest) for part in rows])
        X = torch.tensor(data.coding.inputs.apply(take(data.X, padded)), device=device)
        real = np.arange(longest) < np.array([[len(part)] for part in rows])
        outputs = []
        for index, net in enumerate(nets, start=len(data.frozen)):
            output = _each_fold(net, X.view(len(rows), longest, -1)).cpu().numpy()[real]
            output = check_finite(data.coding.outputs.undo(output), f"member {index}")
            outputs.append(output)
        return np.concatenate(rows), outputs


@torch.no_grad()
def _each_fold(net: FoldNets, X: Tensor) -> Tensor:
    """Run the folds on the same rows or each on its own, where and as ``X`` is held."""
    net, X = copy.deepcopy(net).to(X), X.expand(len(net.linear), -1, -1)
    return torch.cat([net.each_fold(part) for part in X.split(PREDICT_BATCH, 1)], 1)


def _train_alone(
    setup: tuple[Sample, Coding, str, torch.device],
    index: int,
    epochs: int,
    seed: int,
    progress: Progress | None,
) -> tuple[FoldNets, History]:
    trainer = FoldTrainer(*setup, seed, progress)
    return trainer.run(index, epochs), trainer.history
