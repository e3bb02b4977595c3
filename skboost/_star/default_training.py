"""Train the default net, in all folds at once.

Each fold's net starts as a ridge or logistic regression. AdamW then trains it in cosine
cycles, and each cycle ends in a member, as in Huang and others' snapshot ensembles. The
folds share batched matrix products, so five cost little more than one. No global random
generator is used.

``procedure`` calls ``DefaultNetJob``. The torch module is ``torch_modules.FoldNets``.
"""

import math
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, RidgeCV
from torch import Tensor
from torch.optim.adamw import adamw

from skboost._star.features import NetFeatures, readable
from skboost._star.folds import MergedRows
from skboost._star.members import NetClassifier, NetRegressor, Scaling, check_finite
from skboost._star.plan import History, Progress, StarData, StarPlan
from skboost._star.rows import Array, numpy_only, take_rows
from skboost._star.torch_modules import WIDTH, FoldNets, combine

EPOCHS, STAR_EPOCHS, STAR_EPOCHS_BESIDE_TREES = 15, 8, 3
# With folds, members run from a few epochs, which suit noisy tables, to many.
FIRST_EPOCHS, LAST_EPOCHS = 2, 24
# With folds and more distinct rows than this, all epochs shrink as this power of them.
MANY_ROWS, SHRINK = 4000, 0.75
# The peak learning rate and the weight decay. Larger ones find sharp class borders.
FOR_VALUES, FOR_CLASSES = (0.007, 0.15), (0.015, 0.6)
DROPOUT = 0.1
STEPS_PER_EPOCH, MIN_BATCH, MAX_BATCH = 16, 32, 256
ADAMW = {
    "beta1": 0.9,
    "beta2": 0.95,
    "eps": 1e-8,
    "amsgrad": False,
    "maximize": False,
    "fused": True,
}
# The linear start is fitted on at most so many rows.
MAX_START_ROWS = 16_000
RIDGE_PENALTIES = np.logspace(-2, 4, 13)


class DefaultNetJob:
    """The training rows and the epochs of the default net, for all folds.

    It fits the features, so its ``data`` has a fuller coding than the one it was given.
    ``sample`` holds the merged training rows as features and scaled targets.
    """

    def __init__(self, plan: StarPlan, data: StarData) -> None:
        assert data.coding.columns is not None
        assert isinstance(data.X, np.ndarray)
        table = MergedRows.find(data.X, data.y, data.weight, data.folds, data.groups)
        features = NetFeatures(data.coding.columns.mask, classes=plan.mix != "values")
        scaling = Scaling.standardising(table.y)
        coding = replace(data.coding, features=features, scaling=scaling)
        self.plan, self.data = plan, replace(data, coding=coding)
        X, y = features.fit_apply(table), scaling.apply(table.y)
        self.sample = replace(table, X=X, y=y)
        self.readable = readable(features.folds, len(data.folds))
        # Before torch 2.8, get_default_device overlooks ``with torch.device(...)``.
        self.device = torch.empty(0).device
        seeds = np.random.SeedSequence(plan.seed).generate_state(1 + plan.n_nets)
        self.star_seed, *self.member_seeds = seeds

        *members, star = _default_epochs(plan, len(X), holds_out=data.holds_out)
        self.member_epochs = [plan.epochs_per_member or n for n in members]
        self.star_epochs = star if plan.star_epochs is None else plan.star_epochs

    def train_members(
        self, cycles: list[tuple[int, int]], progress: Progress
    ) -> tuple[list[Any], Any]:
        """Return a member for each (index, epochs) of one run, and its trainer."""
        first = cycles[0][0]
        seed = self.star_seed if self.plan.snapshots else self.member_seeds[first]
        trainer = DefaultNetTrainer(self, seed, progress)
        return [trainer.run(*cycle) for cycle in cycles], trainer

    def train_star(self, members: list[Any], trainer: Any, progress: Progress) -> Any:
        """Return the star net and its trainer, which is a new one for None."""
        trainer = trainer or DefaultNetTrainer(self, self.star_seed, progress)
        cached = trainer.X.new_tensor(self._train_outputs(members))
        return trainer.run(len(cached), self.star_epochs, cached), trainer

    def _train_outputs(self, members: list[Any]) -> Array:
        """Return all members' outputs: (n_members, n_folds, n_merged, n_outputs)."""
        X, folds = self.sample.X.astype(np.float32), range(len(self.data.folds))
        frozen = self.data.coding.scaling.apply(self.data.frozen[:, self.sample.rows])
        outputs = [[output for _ in folds] for output in frozen]
        outputs += [[*net.run_folds(X, slice(None))] for net in members]
        return np.array(outputs)

    def score(self, members: list[Any]) -> tuple[Array, list[Array]]:
        """Return the rows that set the weights, and each member's outputs for them."""
        data, by_fold = self.data, []
        for fold, rows in enumerate(data.scored_rows):
            X = data.coding.net_inputs(take_rows(data.X, rows))
            by_fold.append(
                [net.run_folds(X, slice(fold, fold + 1))[0] for net in members]
            )
        outputs = [
            check_finite(data.coding.scaling.undo(np.vstack(each)), index)
            for index, each in enumerate(zip(*by_fold, strict=True), len(data.frozen))
        ]
        return np.concatenate(data.scored_rows), outputs


def _default_epochs(plan: StarPlan, n_rows: int, *, holds_out: bool) -> list[int]:
    """Return the epochs of each member, then those of the star net."""
    star = STAR_EPOCHS_BESIDE_TREES if plan.trees else STAR_EPOCHS
    epochs = np.array([EPOCHS] * plan.n_nets + [star], dtype=float)
    if holds_out and plan.weights != "uniform" and plan.n_nets > 1:
        epochs[:-1] = np.geomspace(FIRST_EPOCHS, LAST_EPOCHS, plan.n_nets)
    if holds_out:
        epochs *= min(MANY_ROWS / n_rows, 1) ** SHRINK
    return [max(round(each), 1) for each in epochs]


class DefaultNetTrainer:
    """The folds' nets and their optimiser, which go on from one ``run`` to the next.

    All of it lives on the job's device, and only an epoch's loss is read back.
    """

    def __init__(self, job: DefaultNetJob, seed: int, progress: Progress) -> None:
        sample, coding, mix = job.sample, job.data.coding, job.plan.mix
        self.job, self.progress, self.rng = job, progress, np.random.default_rng(seed)
        self.history: History = []
        self.rows = [np.flatnonzero(weight) for weight in sample.weight]
        self.net = FoldNets(
            len(self.rows), coding.features, coding.n_outputs, mix, self.rng
        ).to(job.device)
        sizes = np.array([[len(rows)] for rows in self.rows])
        weight = sample.weight / sample.weight.sum(axis=1, keepdims=True) * sizes
        for fold, rows in enumerate(self.rows):
            rows = rows[:: math.ceil(len(rows) / MAX_START_ROWS)]
            seen = job.readable[fold, : self.net.n_plain, None]
            plain = sample.X[rows, : self.net.n_plain] * seen.T
            coef, intercept = _fit_linear(
                plain, sample.y[rows], weight[fold, rows], coding.n_outputs
            )
            self.net.start_at(fold, self._tensor(coef * seen), self._tensor(intercept))
        self.X, self.y, self.weight = map(self._tensor, (sample.X, sample.y, weight))
        # What a fold must not read is zeroed, so its weights stay at their start, 0.
        hides = not job.readable.all()
        self.readable = self._tensor(1.0 * job.readable[:, None]) if hides else None

        size = np.clip(math.ceil(sizes.max() / STEPS_PER_EPOCH), MIN_BATCH, MAX_BATCH)
        self.n_steps = math.ceil(sizes.max() / size)
        self.batch_size = math.ceil(sizes.max() / self.n_steps)
        # A slice of one long mask is far cheaper than drawing a mask for every batch.
        n_units = len(self.rows) * self.batch_size * WIDTH
        kept = self.rng.random(n_units + 2**16) >= DROPOUT
        self.dropout_mask = self._tensor(kept / (1 - DROPOUT))

        self.rate, decay = FOR_VALUES if mix == "values" else FOR_CLASSES
        others: list[Tensor] = [*self.net.biases, self.net.scales, self.net.linear]
        self.optimizers = [_AdamW([*self.net.weights], decay), _AdamW(others, 0)]

    def run(self, index: int, epochs: int, members: Tensor | None = None) -> Any:
        """Train member ``index`` for one cosine cycle, and return a copy of it.

        The star net is given the ``members``' outputs, in the shape (n_members,
        n_folds, n_merged, n_outputs). Each fold then learns its own weights over them,
        as a softmax, unless the weights are uniform.
        """
        plan = self.job.plan
        logits = self.X.new_zeros(index + 1, len(self.rows), 1, 1)
        if members is not None and plan.weights != "uniform":
            self.optimizers.append(_AdamW([logits.requires_grad_()], 0))
        for epoch in range(epochs):
            done = (epoch + np.arange(self.n_steps) / self.n_steps) / epochs
            rates = (self.rate * (1 + np.cos(np.pi * done)) / 2).tolist()
            record = {"member": index, "star": members is not None, "epoch": epoch + 1}
            self.history.append(record | self._run_epoch(rates, members, logits))
            self.progress(1)
        kind = NetRegressor if plan.mix == "values" else NetClassifier
        return kind(self.job.data.coding, *self.net.to_arrays(), plan.mix)

    def _run_epoch(
        self, rates: list[float], members: Tensor | None, logits: Tensor
    ) -> dict[str, Any]:
        """Take one step at each of the ``rates``, and return what history records."""
        start, total = time.perf_counter(), self.X.new_zeros(())
        folds = torch.arange(len(self.rows), device=self.X.device)[:, None]
        for rate, rows in zip(rates, self._batches(), strict=True):
            X = torch.nn.functional.embedding(rows, self.X)
            X = X if self.readable is None else X.mul_(self.readable)
            output = self.net.each_fold(X, self._dropout)
            if members is not None:
                both = torch.cat([members[:, folds, rows], output[None]])
                output = combine(both, logits.softmax(dim=0), self.net.mix)
            loss = torch.mean(self._losses(output, rows) * self.weight.gather(1, rows))
            loss.backward()
            for optimizer in self.optimizers:
                optimizer.step(rate)
            total += loss.detach()
        record: dict[str, Any] = {
            "lr": rates[0],
            "train_loss": float(total) / len(rates),
        }
        record["dur"] = time.perf_counter() - start
        if members is not None:
            weights = logits.detach().cpu().double().softmax(dim=0).mean(dim=1)
            record["weights"] = weights.numpy().ravel()
        return record

    def _losses(self, output: Tensor, rows: Tensor) -> Tensor:
        """Return the squared error or log loss, in the shape (n_folds, batch_size)."""
        if self.net.mix == "values":
            return (output - self.y[rows]).square().mean(dim=2)
        return -output.gather(2, self.y[rows][:, :, None])[:, :, 0]

    def _batches(self) -> Tensor:
        """Return (n_steps, n_folds, batch_size) rows. A smaller fold starts over."""
        shape = self.n_steps, self.batch_size
        order = [np.resize(self.rng.permutation(rows), shape) for rows in self.rows]
        return self._tensor(np.stack(order, axis=1))

    def _dropout(self, hidden: Tensor) -> Tensor:
        mask, size = self.dropout_mask, hidden.numel()
        start = self.rng.integers(len(mask) - size)
        return hidden * mask[start : start + size].view_as(hidden)

    def _tensor(self, values: Array) -> Tensor:
        dtype = torch.float32 if values.dtype.kind == "f" else torch.int64
        return torch.tensor(values, dtype=dtype, device=self.job.device)


class _AdamW:
    """AdamW without torch's class, whose bookkeeping outweighs a small net's step."""

    def __init__(self, parameters: list[Tensor], decay: float) -> None:
        self.parameters, self.decay = parameters, decay
        means, squares = ([*map(torch.zeros_like, parameters)] for _ in range(2))
        # The two moments, the maxima that only AMSGrad has, and the counts of steps.
        self.state: Any = means, squares, [], [p.new_zeros(()) for p in parameters]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Move the parameters by their gradients, and clear those."""
        grads = [p.grad for p in self.parameters if p.grad is not None]
        settings: dict[str, Any] = ADAMW | {"lr": rate, "weight_decay": self.decay}
        adamw(self.parameters, grads, *self.state, **settings)
        for parameter in self.parameters:
            parameter.grad = None


@numpy_only
def _fit_linear(
    X: Array, y: Array, weight: Array, n_outputs: int
) -> tuple[Array, Array]:
    """Return the linear model that a net starts as, since nets are slow to match one.

    Its coefficients have the shape (n_features, n_outputs), and its intercepts the
    shape (n_outputs,).
    """
    coef = np.zeros((n_outputs, X.shape[1]))
    if y.ndim == 2:
        if len(y) == 1:  # ridge chooses its penalty by leaving one row out
            return coef.T, y[0]
        ridge = RidgeCV(RIDGE_PENALTIES, alpha_per_target=True).fit(X, y, weight)
        return ridge.coef_.reshape(coef.shape).T, np.asarray(ridge.intercept_)
    # A class that these rows lack keeps this small share.
    intercept = np.log((np.bincount(y, weight, n_outputs) + 1) / len(y))
    if len(seen := np.unique(y)) > 1:
        model = LogisticRegression(tol=1e-3, max_iter=1000).fit(X, y, weight)
        # Two classes share one logit.
        sides = np.array([-0.5, 0.5]) if len(seen) == 2 else np.ones(len(seen))
        coef[seen] = sides[:, None] * model.coef_
        intercept[seen] = sides * model.intercept_
    return coef.T, intercept
