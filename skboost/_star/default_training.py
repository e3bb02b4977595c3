"""Train the default net's folds together, with random generators of their own."""

import math
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skboost._star.adamw import AdamW
from skboost._star.coding import Coding
from skboost._star.default_net import WIDTH, FoldNets
from skboost._star.hull import Array
from skboost._star.linear_start import fit_linear
from skboost._star.numpy_net import Net, NetClassifier, NetRegressor
from skboost._star.outputs import combine
from skboost._star.plan import History, Progress, Sample

# The peak learning rate and the weight decay. Larger ones find sharp class borders.
FOR_VALUES, FOR_CLASSES = (0.007, 0.15), (0.015, 0.6)
DROPOUT = 0.1
STEPS_PER_EPOCH, MIN_BATCH, MAX_BATCH = 16, 32, 256
MAX_START_ROWS = 16_000


class FoldTrainer:
    """The folds' nets and their optimiser, which go on from one ``run`` to the next.

    All of it lives on the ``device``, and only an epoch's loss is read back.
    """

    def __init__(
        self,
        sample: Sample,
        coding: Coding,
        mix: str,
        device: torch.device,
        seed: int,
        progress: Progress | None,
    ) -> None:
        self.rng, self.progress = np.random.default_rng(seed), progress or int
        self.coding, self.device = coding, device
        self.history: History = []
        self.net = FoldNets(len(sample.weight), coding, mix, self.rng).to(device)
        self.rows = [np.flatnonzero(weight) for weight in sample.weight]
        sizes = np.array([[len(rows)] for rows in self.rows])
        weight = sample.weight / sample.weight.sum(axis=1, keepdims=True) * sizes
        for fold, rows in enumerate(self.rows):
            rows = rows[:: math.ceil(len(rows) / MAX_START_ROWS)]
            seen = sample.readable[fold, : self.net.n_plain, None]
            plain = sample.X[rows, : self.net.n_plain] * seen.T
            coef, intercept = fit_linear(
                plain, sample.y[rows], weight[fold, rows], coding.n_outputs
            )
            self.net.start_at(fold, self._tensor(coef * seen), self._tensor(intercept))
        self.X, self.weight = self._tensor(sample.X), self._tensor(weight)
        self.y = self._tensor(sample.y)
        # What a fold must not read is zeroed, so its weights stay at their start, 0.
        hides = not sample.readable.all()
        self.readable = self._tensor(1.0 * sample.readable[:, None]) if hides else None

        size = np.clip(math.ceil(sizes.max() / STEPS_PER_EPOCH), MIN_BATCH, MAX_BATCH)
        self.n_steps = math.ceil(sizes.max() / size)
        self.batch_size = math.ceil(sizes.max() / self.n_steps)
        # A slice of one long mask is far cheaper than drawing a mask for every batch.
        n_units = len(self.rows) * self.batch_size * WIDTH
        kept = self.rng.random(n_units + 2**16) >= DROPOUT
        self.mask = self._tensor(kept / (1 - DROPOUT))

        self.rate, decay = FOR_VALUES if mix == "values" else FOR_CLASSES
        others: list[Tensor] = [*self.net.biases, self.net.scales, self.net.linear]
        self.optimizers = [AdamW([*self.net.weights], decay), AdamW(others, 0)]

    def run(self, index: int, epochs: int) -> Net:
        """Train member ``index`` for one cosine cycle, and return a copy of it."""
        for epoch in range(epochs):
            self._run_epoch(index, epoch, epochs, None, None)
        return self._snapshot()

    def run_star(self, members: Tensor, epochs: int, *, learn: bool) -> Net:
        """Train the star net, and each fold's own weights if they are to ``learn``.

        ``members`` holds outputs of the shape (n_members, n_folds, n_rows, n_outputs).
        """
        logits = members.new_zeros(len(members) + 1, len(self.rows), 1, 1)
        if learn:
            self.optimizers.append(AdamW([logits.requires_grad_()], 0))
        for epoch in range(epochs):
            self._run_epoch(len(members), epoch, epochs, members, logits)
        return self._snapshot()

    def _run_epoch(
        self,
        index: int,
        epoch: int,
        epochs: int,
        members: Tensor | None,
        logits: Tensor | None,
    ) -> None:
        start, total = time.perf_counter(), self.X.new_zeros(())
        folds = torch.arange(len(self.rows), device=self.device)[:, None]
        done = (epoch + np.arange(self.n_steps) / self.n_steps) / epochs
        rates = (self.rate * (1 + np.cos(np.pi * done)) / 2).tolist()
        for rate, rows in zip(rates, self._batches(), strict=True):
            X = torch.nn.functional.embedding(rows, self.X)
            X = X if self.readable is None else X.mul_(self.readable)
            output = self.net.each_fold(X, self._drop)
            if members is not None and logits is not None:
                both = torch.cat([members[:, folds, rows], output[None]])
                output = combine(both, logits.softmax(dim=0), self.net.mix)
            loss = torch.mean(self._losses(output, rows) * self.weight.gather(1, rows))
            loss.backward()
            for optimizer in self.optimizers:
                optimizer.step(rate)
            total += loss.detach()
        record: dict[str, Any] = {
            "member": index,
            "star": logits is not None,
            "epoch": epoch + 1,
            "lr": rates[0],
            "train_loss": float(total) / self.n_steps,
            "dur": time.perf_counter() - start,
        }
        if logits is not None:
            weights = logits.detach().cpu().double().softmax(dim=0).mean(dim=1)
            record["weights"] = weights.numpy().ravel()
        self.history.append(record)
        self.progress(1)

    def _losses(self, output: Tensor, rows: Tensor) -> Tensor:
        if self.net.mix == "values":
            return (output - self.y[rows]).square().mean(dim=2)
        return -output.gather(2, self.y[rows][:, :, None])[:, :, 0]

    def _batches(self) -> Tensor:
        """Return (n_steps, n_folds, batch_size) rows; a smaller fold starts over."""
        shape = self.n_steps, self.batch_size
        order = [np.resize(self.rng.permutation(rows), shape) for rows in self.rows]
        return self._tensor(np.stack(order, axis=1))

    def _drop(self, hidden: Tensor) -> Tensor:
        start = self.rng.integers(len(self.mask) - hidden.numel())
        return hidden * self.mask[start : start + hidden.numel()].view_as(hidden)

    def _tensor(self, values: Array) -> Tensor:
        dtype = torch.float32 if values.dtype.kind == "f" else torch.int64
        return torch.tensor(values, dtype=dtype, device=self.device)

    def _snapshot(self) -> Net:
        kind = NetRegressor if self.net.mix == "values" else NetClassifier
        return kind(*self.net.to_arrays(), self.coding, self.net.mix)
