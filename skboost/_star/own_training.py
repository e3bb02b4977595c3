"""Train a user's skorch net, one fold and one member at a time.

The net's own steps, optimiser, criterion and callbacks are used. But its loop is
replaced, because it swallows Ctrl-C, collates row by row, and cannot say which rows a
batch holds. The star net is trained through a forward hook, which hands the criterion
the whole ensemble's output in place of the module's.

``procedure`` makes one ``OwnNetJob`` for each fold.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from skorch import NeuralNet
from skorch.callbacks import EarlyStopping
from skorch.dataset import Dataset
from torch import Tensor, nn

from skboost._star.members import check_finite
from skboost._star.own_net import (
    MemberClassifier,
    MemberRegressor,
    ModuleMember,
    find_interface,
    has_scheduler,
    split_rows,
)
from skboost._star.plan import History, Progress, StarData, StarPlan
from skboost._star.rows import Array, RowArrays, map_parts, parts, take_rows
from skboost._star.torch_modules import as_input, first_output, from_common, to_common
from skboost._utils.backend import seeded

# A net's rate may suit LBFGS or SGD, and be far too much for Adam on a softmax.
MAX_WEIGHTS_RATE = 0.05


class OwnNetJob:
    """The rows, seeds and epochs of a prepared net in one fold.

    ``y`` and ``weight`` belong to the fold's training rows, and ``train`` and ``valid``
    are the positions among those that the net's own ``train_split`` chose.
    """

    def __init__(self, net: Any, plan: StarPlan, data: StarData, fold: int) -> None:
        if net.max_epochs < 1 and plan.epochs_per_member is None:
            raise ValueError("The net's max_epochs must be at least 1.")
        self.net, self.plan, self.data, self.fold = net, plan, data, data.folds[fold]
        self.member_epochs = [plan.epochs_per_member or net.max_epochs] * plan.n_nets
        epochs = plan.star_epochs
        self.star_epochs = net.max_epochs if epochs is None else epochs
        # The first two seeds do not depend on the number of members.
        seeds = np.random.SeedSequence(plan.seed + fold).generate_state(2 + plan.n_nets)
        split_seed, self.star_seed, *self.member_seeds = seeds.tolist()
        self.y, self.weight = data.y[self.fold.train], data.weight[self.fold.train]
        with seeded(split_seed):
            self.train, self.valid = split_rows(net, self.X, self.y, self.weight)
        self._train_outputs: list[Array] = []

    @property
    def X(self) -> Any:
        """The fold's training rows. Copied on demand, so idle folds take no memory."""
        X = self.data.X
        return take_rows(X, self.fold.train) if self.data.holds_out else X

    def train_members(
        self, cycles: list[tuple[int, int]], progress: Progress
    ) -> tuple[list[Any], Any]:
        """Return a member for each (index, epochs) of one run, and its trainer."""
        with seeded(self.member_seeds[cycles[0][0]], self.net.device):
            trainer, cosine = OwnNetTrainer(self, progress), self.plan.snapshots
            return [trainer.run(*cycle, cosine) for cycle in cycles], trainer

    def train_star(self, members: list[Any], trainer: Any, progress: Progress) -> Any:
        """Return the star net and its trainer, which is a new one for None."""
        outputs = self._outputs(members, self.X)
        if not self.data.holds_out:
            self._train_outputs = outputs  # ``score`` needs the same
        cached = np.array([*self.data.frozen[:, self.fold.train], *outputs])
        mixture = Mixture(cached, self.plan.mix, learn=self.plan.weights != "uniform")
        with seeded(self.star_seed, self.net.device):
            trainer = trainer or OwnNetTrainer(self, progress)
            cosine = not has_scheduler(self.net)
            return trainer.run(len(cached), self.star_epochs, cosine, mixture), trainer

    def score(self, members: list[Any]) -> tuple[Array, list[Array]]:
        """Return the rows that set the weights, and each member's outputs for them."""
        if self.data.holds_out:
            held = self.fold.held
            return held, self._outputs(members, take_rows(self.data.X, held))
        outputs = self._outputs(members, self.X)
        return self.train, [output[self.train] for output in outputs]

    def _outputs(self, members: list[Any], X: RowArrays) -> list[Array]:
        """Return the members' outputs, and compute only those that are not known."""
        outputs = self._train_outputs.copy()
        for member in members[len(outputs) :]:
            index = len(self.data.frozen) + len(outputs)
            with seeded(0, self.net.device):  # a module may draw even in eval mode
                outputs.append(check_finite(member.run(X), index).astype(np.float64))
        return outputs


class Mixture:
    """Convex weights over cached predictions and one live net, which comes last.

    ``frozen`` has the shape (n_members, n_rows, n_outputs). If ``learn``, the weights
    are a softmax that Adam trains beside the net, whatever the net's own optimiser.
    """

    def __init__(self, frozen: Array, mix: str, *, learn: bool) -> None:
        self.frozen = torch.tensor(np.moveaxis(frozen, 0, 2)).contiguous()
        self.mix, self.learn = mix, learn
        self.weights = np.full(len(frozen) + 1, 1 / (len(frozen) + 1))
        # So few numbers are updated faster in NumPy than by a torch optimiser.
        self._logits, self._mean, self._square = np.zeros((3, len(self.weights)))
        self._n_steps = 0
        self._leaf = torch.empty(0)

    def __call__(self, own: Tensor, rows: Tensor) -> Tensor:
        """Mix the net's (n_rows, n_outputs) outputs with the members' for ``rows``."""
        self.frozen = self.frozen.to(own)
        self._leaf = own.new_tensor(self.weights, requires_grad=self.learn)
        if own.requires_grad:
            # The mixture scales the net's gradient by its weight, which would all but
            # stop plain SGD.
            share = max(float(self.weights[-1]), 1e-6)
            own.register_hook(lambda gradient: gradient / share)
        others = self.frozen.index_select(0, rows.to(own.device))
        both = torch.cat([others, own[:, :, None]], dim=2)
        if self.mix == "probabilities":
            return torch.logsumexp(both + self._leaf.log(), dim=2)
        mean = both @ self._leaf
        return mean.log_softmax(dim=1) if self.mix == "logits" else mean

    def step(self, rate: float) -> None:
        """Take a step of Adam on the weights, by the gradient of the last batch."""
        if self._leaf.grad is None:
            return
        gradient = self._leaf.grad.cpu().numpy().astype(np.float64)
        if not np.isfinite(gradient).all():
            return  # the trainer reports the divergence
        gradient = self.weights * (gradient - gradient @ self.weights)
        self._n_steps += 1
        self._mean += 0.1 * (gradient - self._mean)
        self._square += 0.001 * (gradient**2 - self._square)
        mean = self._mean / (1 - 0.9**self._n_steps)
        spread = np.sqrt(self._square / (1 - 0.999**self._n_steps))
        self._logits -= min(rate, MAX_WEIGHTS_RATE) * mean / (spread + 1e-8)
        odds = np.exp(np.maximum(self._logits - self._logits.max(), -50))
        self.weights = odds / odds.sum()


class OwnNetTrainer:
    """One net and its optimiser, which go on from one call of ``run`` to the next."""

    def __init__(self, job: OwnNetJob, progress: Progress) -> None:
        self.job, self.X, self.progress = job, job.X, progress
        self.net = clone(job.net).initialize()
        if type(self.net).__module__.startswith("skorch."):
            self.net.train_step_single = self._train_step_single
        self.history: History = []
        self._mixture: Mixture | None = None
        self._batch: tuple[Any, Tensor] = None, torch.empty(0)
        self._weight: Any = None  # a tensor, if the rows' weights differ
        # Whether weights scale the rows' gradients, as any criterion allows.
        self._scales = False

    def run(
        self, index: int, epochs: int, cosine: bool, mixture: Mixture | None = None
    ) -> ModuleMember:
        """Train member ``index``, and return a copy of it.

        With ``cosine`` the learning rate anneals to 0, and is then put back. With a
        ``mixture`` the member is trained as the star net.
        """
        job, net = self.job, self.net
        net.check_data(self.X, job.y)
        net.notify("on_train_begin", X=self.X, y=job.y)
        if not self.history:  # only now, for a callback may have rebuilt the module
            self._load_rows()
        self._mixture, start = mixture, len(self.history)
        groups = net.optimizer_.param_groups
        peaks = [group["lr"] for group in groups]

        def anneal(epoch: float) -> None:
            for group, peak in zip(groups, peaks if cosine else (), strict=False):
                group["lr"] = peak * (1 + math.cos(math.pi * epoch / epochs)) / 2

        converts = self._interface.gives != self._interface.expects
        with ExitStack() as hooks:
            if mixture or converts or self._scales:
                register = net.module_.register_forward_hook
                hooks.enter_context(register(self._redirect, with_kwargs=True))
            try:
                for epoch in range(epochs):
                    self._run_epoch(index, epoch, anneal)
            except KeyboardInterrupt:  # also how skorch stops early
                if not any(
                    isinstance(c, EarlyStopping) and c.misses_ == c.patience
                    for _, c in net.callbacks_
                ):
                    raise
        net.notify("on_train_end", X=self.X, y=job.y)
        anneal(0)
        self.progress(epochs - (len(self.history) - start))
        return self._snapshot()

    def _load_rows(self) -> None:
        """Make tensors of the rows, targets and weights, as the module takes them."""
        job, criterion = self.job, self.net.criterion_
        self._interface = find_interface(self.net, self.X, job.data.coding)
        self._X = as_input(self.X, self._interface.input_dtype)
        self._y = self._interface.targets(job.y)
        if np.ptp(job.weight[job.weight > 0]):
            # Only for torch's own criteria is reduction="none" sure to give row losses.
            of_torch = type(criterion).__module__.startswith("torch.nn")
            self._scales = not (of_torch and criterion.reduction in ("mean", "sum"))
            # The loss keeps its usual size. The mean of these two criteria divides by
            # the class weights, so ours does too.
            total, kinds = job.weight, nn.CrossEntropyLoss | nn.NLLLoss
            if (
                of_torch
                and isinstance(criterion, kinds)
                and criterion.reduction == "mean"
            ):
                total = total * _class_weights(criterion, job.y)
            self._weight = torch.tensor(job.weight / total[job.train].mean())

    def _run_epoch(
        self, index: int, epoch: int, anneal: Callable[[float], None]
    ) -> None:
        """Train and validate once, between the net's callbacks, and record it."""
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
        record: dict[str, Any] = {"member": index, "star": mixture is not None}
        record["lr"] = float(group["lr"])

        def training_batches() -> Iterator[tuple[Any, Tensor]]:
            batches = self._split(train)
            for step, rows in enumerate(batches):
                anneal(epoch + step / len(batches))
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

    @contextmanager
    def _weighted_loss(self) -> Iterator[None]:
        """Make one of torch's criteria multiply each row's loss by its weight."""
        if (weight := self._weight) is None or self._scales:
            yield
            return
        criterion, reduction = self.net.criterion_, self.net.criterion_.reduction

        def reduce(_: Any, __: Any, losses: Tensor) -> Tensor:
            of_batch = weight[self._batch[1]].to(losses)
            losses = losses.reshape(len(of_batch), -1) * of_batch[:, None]
            return losses.mean() if reduction == "mean" else losses.sum()

        criterion.reduction = "none"
        try:
            with criterion.register_forward_hook(reduce):
                yield
        finally:
            criterion.reduction = reduction

    def _train_step_single(self, batch: tuple[Any, Tensor]) -> dict[str, Tensor]:
        """Do skorch's step, without resetting every layer's mode for each batch."""
        net, (X, y) = self.net, batch
        if not net.module_.training:
            for part in (net.module_, net.criterion_):
                if isinstance(part, nn.Module):
                    part.train()
        prediction = net.infer(X)
        loss = net.get_loss(prediction, y, X=X, training=True)
        loss.backward()
        return {"loss": loss, "y_pred": prediction}

    def _batch_size(self, iterator: str) -> int:
        size = self.net.get_params_for(iterator).get("batch_size", self.net.batch_size)
        return len(self._y) if size == -1 else int(size)

    def _split(self, rows: Tensor) -> list[Tensor]:
        """Split the training rows into one epoch's batches."""
        options = self.net.get_params_for("iterator_train")
        size = min(self._batch_size("iterator_train"), len(rows))
        if options.get("shuffle", True):
            rows = rows[torch.randperm(len(rows))]
        batches = list(rows.split(size))
        if len(batches[-1]) < size and options.get("drop_last"):
            return batches[:-1]
        if len(batches[-1]) == 1 < size:  # BatchNorm cannot train on one row
            return [*batches[:-2], torch.cat(batches[-2:])]
        return batches

    def _load(self, rows: Tensor) -> tuple[Any, Tensor]:
        """Return the batch of these rows, and remember it for the hooks."""
        device = self.net.device
        X = map_parts(lambda part: part.index_select(0, rows).to(device), self._X)
        self._batch = X, rows
        return X, self._y.index_select(0, rows)

    def _redirect(
        self, _: Any, inputs: tuple[Any, ...], named: dict[str, Any], output: Any
    ) -> Any:
        """Hand the criterion the ensemble's output, in the form that it expects."""
        gives, expects = self._interface.gives, self._interface.expects
        (X, rows), prediction = self._batch, first_output(output)
        # A callback may run the module on rows of its own.
        ours = any(part is parts(X)[0] for part in (*inputs, *named.values()))
        mixture = self._mixture if ours else None
        if mixture is not None or gives != expects:
            common = to_common(prediction, gives)
            common = common if mixture is None else mixture(common, rows)
            prediction = from_common(common, expects, prediction)
        if ours and self._scales and prediction.requires_grad:
            weight = self._weight[rows].to(prediction)
            weight = weight.reshape(-1, *[1] * (prediction.ndim - 1))
            prediction.register_hook(lambda gradient: gradient * weight)
        return (prediction, *output[1:]) if isinstance(output, tuple) else prediction

    def _snapshot(self) -> ModuleMember:
        """Return a copy of the module as it is now, as a member."""
        module = getattr(self.net.module_, "_orig_mod", self.net.module_)  # if compiled
        module.zero_grad()
        module = copy.deepcopy(module).cpu().eval()
        batch_size = self._batch_size("iterator_valid")
        if "batch_size" not in self.net.get_params_for("iterator_valid"):
            batch_size *= 4  # without gradients, a batch needs far less memory
        form, dtype = self._interface.gives, self._interface.input_dtype
        kind = MemberRegressor if form == "values" else MemberClassifier
        coding, device = self.job.data.coding, str(self.net.device)
        return kind(coding, module, form, dtype, batch_size, device)


def risk_weights(net: NeuralNet, data: StarData) -> Array:
    """Return each row's weight in training, times the weight of its class."""
    if data.coding.classes is None:
        return data.weight
    with seeded(0, net.device):
        criterion = clone(net).initialize().criterion_
    return data.weight * _class_weights(criterion, data.y)


def _class_weights(criterion: Any, y: Array) -> Array:
    """Return the criterion's weight for each class index in ``y``, in its shape."""
    if isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss):
        weight = criterion.weight
        of_rows = 1.0 if weight is None else weight.numpy(force=True)[y]
        return np.where(y == criterion.ignore_index, 0.0, of_rows)
    if getattr(criterion, "pos_weight", None) is not None:
        return np.where(y == 1, float(criterion.pos_weight), 1.0)
    return np.ones(len(y))
