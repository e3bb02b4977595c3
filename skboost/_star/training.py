"""Train a skorch net one member at a time, through its own steps and callbacks.

skorch's loop is replaced because it swallows Ctrl-C, collates row by row, and cannot
say which rows a batch holds.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from sklearn.base import clone
from skorch import NeuralNet
from skorch.callbacks import EarlyStopping
from skorch.dataset import Dataset
from torch import Tensor

from skboost._star.coding import Coding
from skboost._star.hull import Array
from skboost._star.joint import Mixture
from skboost._star.members import Member, MemberClassifier, MemberRegressor
from skboost._star.outputs import as_input, find_wiring, first, from_common, to_common


@dataclass(frozen=True)
class Job:
    """An unfitted net, and rows and targets in its own scale.

    ``train`` and ``valid`` index the rows.
    """

    net: NeuralNet
    coding: Coding
    X: Array
    y: Array
    train: Array
    valid: Array


class Trainer:
    """One net and its optimiser, which go on from one call of ``run`` to the next."""

    def __init__(self, job: Job, progress: Callable[[int], object]) -> None:
        self.job, self.progress = job, progress
        self.net = clone(job.net).initialize()
        if type(self.net).__module__.startswith("skorch."):
            self.net.train_step_single = self._train_step_single
        self.history: list[dict[str, Any]] = []
        self._mixture: Mixture | None = None
        self._batch: tuple[Tensor | None, Tensor] = None, torch.empty(0)

    def run(
        self, index: int, epochs: int, *, cosine: bool, mixture: Mixture | None = None
    ) -> Member:
        """Train member ``index``; with a ``mixture``, train it as the star net."""
        job, net = self.job, self.net
        net.check_data(job.X, job.y)
        net.notify("on_train_begin", X=job.X, y=job.y)
        if not self.history:  # only now, for a callback may have rebuilt the module
            self._wiring = find_wiring(net, job.X, job.coding)
            self._X = as_input(job.X, self._wiring.input_dtype)
            self._y = self._wiring.targets(job.y)
        self._mixture, start = mixture, len(self.history)
        groups = net.optimizer_.param_groups
        peaks = [group["lr"] for group in groups]

        def anneal(epoch: float) -> None:
            for group, peak in zip(groups, peaks if cosine else (), strict=False):
                group["lr"] = peak * (1 + math.cos(math.pi * epoch / epochs)) / 2

        with ExitStack() as hooks:
            if mixture or self._wiring.gives != self._wiring.expects:
                hooks.enter_context(net.module_.register_forward_hook(self._redirect))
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

        def training_batches() -> Iterator[tuple[Tensor, Tensor]]:
            parts = self._cut(train)
            for step, rows in enumerate(parts):
                anneal(epoch + step / len(parts))
                yield self._load(rows)
                if mixture is not None:
                    mixture.step(float(group["lr"]))

        net.run_single_epoch(training_batches(), True, "train", net.train_step)
        if not all(map(math.isfinite, net.history[-1, "batches", :, "train_loss"])):
            name = "The star net" if mixture else f"Member {index}"
            raise FloatingPointError(
                f"{name} diverged in its epoch {epoch + 1}: the loss is not finite. "
                "Lower lr, or scale X and y."
            )
        if len(valid):
            batches = map(self._load, valid.split(self._batch_size("iterator_valid")))
            net.run_single_epoch(batches, False, "valid", net.validation_step)
        try:
            net.notify("on_epoch_end", **datasets)
        finally:
            record |= {k: v for k, v in net.history[-1].items() if k != "batches"}
            if mixture is not None:
                record["weights"] = mixture.weights
            self.history.append(record | {"epoch": epoch + 1})
            self.progress(1)

    def _train_step_single(self, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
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
        return len(self._X) if size == -1 else int(size)

    def _cut(self, rows: Tensor) -> list[Tensor]:
        """Cut the training rows into one epoch's batches."""
        options = self.net.get_params_for("iterator_train")
        size = min(self._batch_size("iterator_train"), len(rows))
        if options.get("shuffle", True):
            rows = rows[torch.randperm(len(rows))]
        parts = list(rows.split(size))
        if len(parts[-1]) < size and options.get("drop_last"):
            return parts[:-1]
        if len(parts[-1]) == 1 < size:  # BatchNorm cannot train on one row
            return [*parts[:-2], torch.cat(parts[-2:])]
        return parts

    def _load(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        X = self._X.index_select(0, rows).to(self.net.device)
        self._batch = X, rows
        return X, self._y.index_select(0, rows)

    def _redirect(self, _: Any, inputs: tuple[Any, ...], output: Any) -> Any:
        """Hand the criterion the ensemble's output, in the form that it expects."""
        wiring, (X, rows) = self._wiring, self._batch
        # A callback may run the module on rows of its own.
        mixture = self._mixture if inputs and inputs[0] is X else None
        if mixture is None and wiring.gives == wiring.expects:
            return output
        common = to_common(first(output), wiring.gives)
        common = common if mixture is None else mixture(common, rows)
        prediction = from_common(common, wiring.expects, first(output))
        return (prediction, *output[1:]) if isinstance(output, tuple) else prediction

    def _snapshot(self) -> Member:
        job, dtype = self.job, self._wiring.input_dtype
        module = getattr(self.net.module_, "_orig_mod", self.net.module_)  # if compiled
        module.zero_grad()
        module = copy.deepcopy(module).cpu().eval()
        kind = MemberRegressor if job.coding.classes is None else MemberClassifier
        batch_size = self._batch_size("iterator_valid")
        if "batch_size" not in self.net.get_params_for("iterator_valid"):
            batch_size *= 4  # without gradients, a batch needs far less memory
        return kind(
            module,
            job.coding,
            self._wiring.gives,
            dtype,
            batch_size,
            str(self.net.device),
        )
