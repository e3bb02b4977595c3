"""Train a skorch net one member at a time, through its own steps and callbacks.

skorch's loop is replaced because it swallows Ctrl-C, collates row by row, and cannot
say which rows a batch holds.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from skorch import NeuralNet
from skorch.callbacks import EarlyStopping
from skorch.dataset import Dataset
from torch import Tensor

from skboost._star import criteria
from skboost._star.coding import Coding
from skboost._star.hull import Array
from skboost._star.joint import Mixture
from skboost._star.members import Member, make_member
from skboost._star.outputs import as_input, find_wiring, first, from_common, to_common
from skboost._star.plan import History, Progress
from skboost._star.rows import Rows, each, parts


@dataclass(frozen=True)
class Job:
    """An unfitted net, and rows with their targets and weights.

    ``train`` and ``valid`` index the rows.
    """

    net: NeuralNet
    coding: Coding
    X: Rows
    y: Array
    weight: Array
    train: Array
    valid: Array


class Trainer:
    """One net and its optimiser, which go on from one call of ``run`` to the next."""

    def __init__(self, job: Job, progress: Progress | None) -> None:
        self.job, self.progress = job, progress or int
        self.net = clone(job.net).initialize()
        if type(self.net).__module__.startswith("skorch."):
            self.net.train_step_single = self._train_step_single
        self.history: History = []
        self._mixture: Mixture | None = None
        self._batch: tuple[Any, Tensor] = None, torch.empty(0)
        self._weight: Tensor | None = None
        # Whether weights scale the rows' gradients, as any criterion allows.
        self._scales = False

    def run(
        self,
        index: int,
        epochs: int,
        *,
        cosine: bool = False,
        mixture: Mixture | None = None,
    ) -> Member:
        """Train member ``index``; with a ``mixture``, train it as the star net."""
        job, net = self.job, self.net
        net.check_data(job.X, job.y)
        net.notify("on_train_begin", X=job.X, y=job.y)
        if not self.history:  # only now, for a callback may have rebuilt the module
            self._wiring = find_wiring(net, job.X, job.coding)
            self._X = as_input(job.X, self._wiring.input_dtype)
            self._y = self._wiring.targets(job.y)
            if np.ptp(job.weight[job.weight > 0]):
                self._weight = criteria.normalised(
                    job.weight, net.criterion_, job.y, job.train
                )
                self._scales = not criteria.gives_row_losses(net.criterion_)
        self._mixture, start = mixture, len(self.history)
        groups = net.optimizer_.param_groups
        peaks = [group["lr"] for group in groups]

        def anneal(epoch: float) -> None:
            for group, peak in zip(groups, peaks if cosine else (), strict=False):
                group["lr"] = peak * (1 + math.cos(math.pi * epoch / epochs)) / 2

        with ExitStack() as hooks:
            if mixture or self._wiring.gives != self._wiring.expects or self._scales:
                hooks.enter_context(
                    net.module_.register_forward_hook(self._redirect, with_kwargs=True)
                )
            try:
                for epoch in range(epochs):
                    self._run_epoch(index, epoch, anneal)
            except KeyboardInterrupt:  # also how skorch stops early
                if not any(
                    isinstance(c, EarlyStopping) and c.misses_ == c.patience
                    for _, c in net.callbacks_
                ):
                    raise
        net.notify("on_train_end", X=job.X, y=job.y)
        anneal(0)
        self.progress(epochs - (len(self.history) - start))
        return self._snapshot()

    def _run_epoch(
        self, index: int, epoch: int, anneal: Callable[[float], None]
    ) -> None:
        job, net, mixture = self.job, self.net, self._mixture
        train, valid = torch.tensor(job.train), torch.tensor(job.valid)
        whole = Dataset(self._X, self._y)
        datasets = {
            "dataset_train": torch.utils.data.Subset(whole, job.train.tolist()),
            "dataset_valid": torch.utils.data.Subset(whole, job.valid.tolist()) or None,
        }
        anneal(epoch)
        net.notify("on_epoch_begin", **datasets)
        group = net.optimizer_.param_groups[0]
        record: dict[str, Any] = {
            "member": index,
            "star": mixture is not None,
            "lr": float(group["lr"]),
        }

        def training_batches() -> Iterator[tuple[Any, Tensor]]:
            cuts = self._cut(train)
            for step, rows in enumerate(cuts):
                anneal(epoch + step / len(cuts))
                yield self._load(rows)
                if mixture is not None:
                    mixture.step(float(group["lr"]))

        with self._weighted_loss():
            net.run_single_epoch(training_batches(), True, "train", net.train_step)
        if not all(map(math.isfinite, net.history[-1, "batches", :, "train_loss"])):
            name = "The star net" if mixture else f"Member {index}"
            raise FloatingPointError(
                f"{name} diverged in its epoch {epoch + 1}: the loss is not finite. "
                "Lower lr, or scale X and y."
            )
        if len(valid):
            batches = map(self._load, valid.split(self._batch_size("iterator_valid")))
            with self._weighted_loss():
                net.run_single_epoch(batches, False, "valid", net.validation_step)
        try:
            net.notify("on_epoch_end", **datasets)
        finally:
            record |= {k: v for k, v in net.history[-1].items() if k != "batches"}
            if mixture is not None:
                record["weights"] = mixture.weights
            self.history.append(record | {"epoch": epoch + 1})
            self.progress(1)

    def _batch_weight(self) -> Tensor:
        assert self._weight is not None
        return self._weight[self._batch[1]]

    def _weighted_loss(self) -> AbstractContextManager[None]:
        if self._weight is None or self._scales:
            return nullcontext()
        return criteria.weighted(self.net.criterion_, self._batch_weight)

    def _train_step_single(self, batch: tuple[Any, Tensor]) -> dict[str, Tensor]:
        """Do skorch's step, without resetting every layer's mode for each batch."""
        net, (X, y) = self.net, batch
        if not net.module_.training:
            for part in (net.module_, net.criterion_):
                if isinstance(part, torch.nn.Module):
                    part.train()
        prediction = net.infer(X)
        loss = net.get_loss(prediction, y, X=X, training=True)
        loss.backward()
        return {"loss": loss, "y_pred": prediction}

    def _batch_size(self, iterator: str) -> int:
        size = self.net.get_params_for(iterator).get("batch_size", self.net.batch_size)
        return len(self._y) if size == -1 else int(size)

    def _cut(self, rows: Tensor) -> list[Tensor]:
        """Cut the training rows into one epoch's batches."""
        options = self.net.get_params_for("iterator_train")
        size = min(self._batch_size("iterator_train"), len(rows))
        if options.get("shuffle", True):
            rows = rows[torch.randperm(len(rows))]
        cuts = list(rows.split(size))
        if len(cuts[-1]) < size and options.get("drop_last"):
            return cuts[:-1]
        if len(cuts[-1]) == 1 < size:  # BatchNorm cannot train on one row
            return [*cuts[:-2], torch.cat(cuts[-2:])]
        return cuts

    def _load(self, rows: Tensor) -> tuple[Any, Tensor]:
        X = each(lambda part: part.index_select(0, rows).to(self.net.device), self._X)
        self._batch = X, rows
        return X, self._y.index_select(0, rows)

    def _redirect(
        self, _: Any, inputs: tuple[Any, ...], named: dict[str, Any], output: Any
    ) -> Any:
        """Hand the criterion the ensemble's output, in the form that it expects."""
        wiring, (X, rows), prediction = self._wiring, self._batch, first(output)
        # A callback may run the module on rows of its own.
        ours = any(part is parts(X)[0] for part in (*inputs, *named.values()))
        mixture = self._mixture if ours else None
        if mixture is not None or wiring.gives != wiring.expects:
            common = to_common(prediction, wiring.gives)
            common = common if mixture is None else mixture(common, rows)
            prediction = from_common(common, wiring.expects, prediction)
        if ours and self._scales and prediction.requires_grad:
            weight = self._batch_weight().to(prediction)
            weight = weight.reshape(-1, *[1] * (prediction.ndim - 1))
            prediction.register_hook(lambda gradient: gradient * weight)
        return (prediction, *output[1:]) if isinstance(output, tuple) else prediction

    def _snapshot(self) -> Member:
        job, dtype = self.job, self._wiring.input_dtype
        module = getattr(self.net.module_, "_orig_mod", self.net.module_)  # if compiled
        module.zero_grad()
        module = copy.deepcopy(module).cpu().eval()
        batch_size = self._batch_size("iterator_valid")
        if "batch_size" not in self.net.get_params_for("iterator_valid"):
            batch_size *= 4  # without gradients, a batch needs far less memory
        return make_member(
            module,
            job.coding,
            self._wiring.gives,
            dtype,
            batch_size,
            str(self.net.device),
        )
