"""Fine-tuning the copy until it has learned the new samples and keeps every promise.

The loss is that of the new rows, plus distillation from the original model on the
protected ones (as in Li and Hoiem, "Learning without Forgetting"). Adam minimises it,
with early stopping on held-out new samples. Then ``promises.repair`` projects the last
layer onto the promises. Where that is infeasible, a penalty method trains on: rows that
break a promise get a hinge loss, whose weight doubles in each round.

``patching`` calls ``train`` for ``unfreeze``, and for a last layer that is tied or not
affine, which no linear solver can patch.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import median
from typing import Any

import numpy as np
import torch
from sklearn.metrics import get_scorer
from torch import Tensor, nn
from tqdm.auto import tqdm

from skboost._llboost.core.constraints import LinearConstraint, MaxDrift
from skboost._llboost.core.job import linear_constraints
from skboost._llboost.models.torch_layer import assign
from skboost._llboost.roles import choose_validation_rows
from skboost._torch.promises import old_labels_lead, repair, verify
from skboost._torch.reading import LayerRows
from skboost._torch.request import Request
from skboost._utils.backend import HostArray, cpu_backend, to_host
from skboost.exceptions import ConflictError

FEWEST_HELD_OUT, MOST_HELD_OUT = 5, 1000
# The samples of each kind in one step.
N_NEW, N_FIXED, N_PROTECTED, N_PENALISED = 32, 8, 32, 256
# What a protected row's divergence weighs against a new row's loss.
DISTILLATION_WEIGHT = 3.0
# The hinge of a penalty lies inside the promise, lest noise break that. It asks for so
# much more lead, or for this share of max_drift.
EXTRA_LEAD, DRIFT_SHARE = 0.05, 0.85
# Larger steps learn more, but can go too far to be brought back within max_drift.
RATE, RATE_UNDER_MAX_DRIFT = 0.03, 0.01
STEPS_A_CHECK, PATIENCE, MOST_CHECKS = 10, 3, 100
# A check is progress if the loss falls by this share, and the end below that share.
PROGRESS, ENOUGH = 0.005, 0.02
# Training has to add this share to what the last layer alone gains.
LEAST_GAIN = 0.01
# The rounds of the penalty method, whose learning rate falls from each to the next.
MOST_ROUNDS, STEPS_A_ROUND, DECAY = 15, 50, 0.85


class TrainingFailed(Exception):
    """Training gave no patch. The message says why, as a part of a sentence."""


def train(request: Request, weights: list[Any], seed: int) -> tuple[LayerRows, int]:
    """Train these weights of the copy. Return its new rows, and the steps taken."""
    learned, held_out = _split(request, seed)
    loss = DistillationLoss(request, learned, seed)
    rate = RATE if request.booster.max_drift is None else RATE_UNDER_MAX_DRIFT
    bar = tqdm(desc="LLBoost, training", unit=" steps", leave=False)
    with _training_only(request.copy.model, weights), bar:
        trainer = AdamTrainer(weights, rate, loss.backward, bar)
        watched = held_out if len(held_out) else np.flatnonzero(request.fixed)
        trainer.train_to_plateau(lambda: loss.mean_on(watched), len(watched))
        if not len(held_out):
            return _enforce_promises(request, trainer, loss), trainer.n_steps

        rival = LastLayerRival(request, held_out)
        rival.check_is_beaten(request.copy.gather(rival.rows.data).features, "")
        loss.learn_from(np.union1d(learned, held_out))
        trainer.anneal(2 * trainer.n_steps // 3, 1.0)
        new = _enforce_promises(request, trainer, loss)
        rival.check_is_beaten(new.features[rival.held], " once repaired")
        return new, trainer.n_steps


def _split(request: Request, seed: int) -> tuple[HostArray, HostArray]:
    """Return the new samples to learn from and to hold out. None of them is a fix."""
    new, share = request.new, request.booster.validation_fraction
    rows = new.last_rows()
    rows = rows[~request.fixed[new.samples[rows]]]
    samples, features = new.samples[rows], new.features[rows]
    n_distinct = len(np.unique(features, axis=0))
    if round(share * n_distinct) < FEWEST_HELD_OUT:
        if request.fixed.any():
            return samples, samples[:0]
        raise TrainingFailed(
            f"{n_distinct} distinct new samples are too few to hold some out. Give "
            "more, or pass must_fix=True"
        )
    share, rng = min(share, MOST_HELD_OUT / n_distinct), np.random.RandomState(seed)
    held = choose_validation_rows(features, np.zeros(len(samples)), None, share, rng)
    return samples[~held], samples[held]


class DistillationLoss:
    """Draws each step's samples, and sends their gradients back through the copy.

    The links of ``core`` give the gradients in the scores, so torch has only the rest
    to do. Scores, targets and gradients have the shape (n_outputs, n_rows).
    """

    def __init__(self, request: Request, learned: HostArray, seed: int) -> None:
        self.request, self.rng = request, np.random.default_rng(seed)
        self.link, self.targets = request.link, request.targets(request.y)
        self.learn_from(learned)
        self._protected_steps = request.protected.data.draw(self._protected_samples())
        # Each protected row's penalty weight, in units of a new row's first gradient.
        self._penalties = np.zeros(len(request.protected.samples))
        gradients = self._new_gradients(slice(None), request.new.scores.T)
        self._unit = float(np.sqrt(np.mean(np.sum(gradients**2, axis=0))))

    def learn_from(self, samples: HostArray) -> None:
        """Draw from these new samples, and from those that have to be fixed."""
        fixed = np.flatnonzero(self.request.fixed)
        n_fixed = N_FIXED if len(samples) else N_NEW
        both = self._minibatches(samples, N_NEW), self._minibatches(fixed, n_fixed)
        steps = map(np.concatenate, zip(*both, strict=True))
        self._new_steps = self.request.new.data.draw(steps)

    def backward(self) -> None:
        """Add the gradients of one step's losses to the copy's weights."""
        self._backward(next(self._new_steps), "new", self._new_gradients)
        self._backward(next(self._protected_steps), "protected", self._old_gradients)

    def mean_on(self, samples: HostArray) -> float:
        """Return the copy's mean loss on these new samples."""
        new, copy = self.request.new, self.request.copy
        batches = (copy.unpack(item, "new") for item in new.data.take(samples))
        scores = np.vstack([to_host(copy.run(batch).scores) for batch in batches])
        targets = self.targets[:, new.rows_of(samples)]
        return float(self.link.loss(scores.T, targets, np)[0].mean())

    def raise_penalties(self, scores: HostArray) -> None:
        """Double the weights of the protected rows whose ``scores`` break a promise."""
        old = self.request.original.last.scores(self.request.protected.features)
        limits = linear_constraints(self.request.promises, old, cpu_backend(0))
        shortfalls = [limit.shortfalls(slice(None), scores - old) for limit in limits]
        broken = np.max(shortfalls, axis=0) > 0
        self._penalties[broken] = 2 * self._penalties[broken] + 1

    def _backward(self, batches: list[Any], role: str, gradients_of: Any) -> None:
        """Backpropagate the mean over the rows of one step's batches."""
        copy, stored = self.request.copy, getattr(self.request, role)
        each_rows = [stored.rows_of(samples) for samples, _ in batches]
        n_rows = sum(map(len, each_rows))
        for rows, (_, item) in zip(each_rows, batches, strict=True):
            scores = copy.run(copy.unpack(item, role)).scores
            if len(scores) != len(rows):
                raise ValueError(
                    "A sample has other tokens each time that it is read. For "
                    "unfreeze, switch random masking and cropping off."
                )
            if len(rows):
                gradients = gradients_of(rows, to_host(scores).T) / n_rows
                scores.backward(torch.tensor(gradients.T).to(scores))

    def _new_gradients(self, rows: HostArray | slice, scores: HostArray) -> HostArray:
        return self.link.loss(scores, self.targets[:, rows], np)[1]

    def _old_gradients(self, rows: HostArray, scores: HostArray) -> HostArray:
        """Return the gradients of protected rows' divergence, and of any penalty."""
        request, link = self.request, self.link
        old = request.original.last.scores(request.protected.features[rows])
        gradients = DISTILLATION_WEIGHT * link.loss(scores, link.mean(old, np), np)[1]
        penalties, change = self._unit * self._penalties[rows], scores - old
        for promise in request.promises if penalties.any() else ():
            if isinstance(promise, MaxDrift):
                hinge: LinearConstraint = MaxDrift(DRIFT_SHARE * promise.limit, 0.0)
            else:
                hinge = old_labels_lead(promise, old, old, 0.0, EXTRA_LEAD)
            active = np.flatnonzero(hinge.shortfalls(slice(None), change) > 0)
            worst = hinge.inequalities(active, change[:, active])
            for outputs, sign in ((worst.up, -1), (worst.down, 1)):
                gradients[outputs, active] += sign * penalties[active] * (outputs >= 0)
        return gradients

    def _protected_samples(self) -> Iterator[HostArray]:
        """Yield minibatches, each joined by penalised rows, the heavier ones first."""
        protected = self.request.protected
        for samples in self._minibatches(np.arange(protected.n_samples), N_PROTECTED):
            rows = np.flatnonzero(self._penalties)
            order = np.argsort(-self._penalties[rows] * self.rng.random(len(rows)))
            yield np.union1d(samples, protected.samples[rows[order[:N_PENALISED]]])

    def _minibatches(self, samples: HostArray, size: int) -> Iterator[HostArray]:
        """Yield about ``size`` samples at a time, in endless shuffled epochs."""
        while True:
            order = self.rng.permutation(samples)
            yield from np.array_split(order, max(1, round(len(order) / size)))


class AdamTrainer:
    """Adam on some weights. ``backward`` adds one step's gradients to them.

    A step moves each weight by about ``rate`` times the root mean square of its matrix,
    so one rate suits every layer of every model.
    """

    def __init__(
        self, weights: list[Any], rate: float, backward: Callable[[], None], bar: Any
    ) -> None:
        self.weights, self.backward, self.bar, self.n_steps = weights, backward, bar, 0
        # Small steps would be lost in half precision, so Adam gets master weights in
        # float32. In any other precision these share the weights' memory.
        self._masters = [
            w.detach().to(torch.promote_types(w.dtype, torch.float)) for w in weights
        ]
        self._rates = [rate * scale for scale in _scales(self._masters)]
        groups = [{"params": [master]} for master in self._masters]
        self._adam = torch.optim.Adam(groups, fused=True)

    def train_to_plateau(self, loss_now: Callable[[], float], n_samples: int) -> None:
        """Warm up, train while a loss over ``n_samples`` falls, and then anneal."""
        first = lowest = loss_now()
        waited = 0
        for _ in range(MOST_CHECKS):
            for _ in range(max(STEPS_A_CHECK, n_samples // 20)):
                self._step(min(1, (self.n_steps + 1) / STEPS_A_CHECK))
            self.bar.set_postfix(loss=(loss := loss_now()))
            waited = 0 if loss < (1 - PROGRESS) * lowest else waited + 1
            lowest = min(lowest, loss)
            if loss < ENOUGH * first or waited == PATIENCE:
                break
        self.anneal(2 * STEPS_A_CHECK, 1.0)

    def anneal(self, n_steps: int, share: float) -> None:
        """Take steps at a rate that falls from this share of the usual one to 0."""
        for step in range(n_steps):
            self._step(share * (1 - step / n_steps))

    def _step(self, share: float) -> None:
        """Take one step of Adam, at this share of the usual rate."""
        with torch.enable_grad():
            self.backward()
        groups = self._adam.param_groups
        for group, w, rate in zip(groups, self.weights, self._rates, strict=True):
            group["lr"], (master,) = share * rate, group["params"]
            master.grad = None if w.grad is None else w.grad.to(master.dtype)
            w.grad = None
        self._adam.step()
        assign(self.weights, self._masters)
        self.n_steps += 1
        self.bar.update()


def _scales(weights: Sequence[Tensor]) -> list[float]:
    """Return each matrix's root mean square.

    Biases, the scales of norms and an adapter's zeros get the median of the others.
    """
    scales = [w.square().mean().sqrt().item() * (w.ndim > 1) for w in weights]
    usual = median([scale for scale in scales if scale] or [0.1])
    return [scale if scale > usual / 10 else usual for scale in scales]


@contextmanager
def _training_only(model: nn.Module, weights: list[nn.Parameter]) -> Iterator[None]:
    """Let gradients reach only these weights, and then restore the flags."""
    flags, chosen = {w: w.requires_grad for w in model.parameters()}, set(weights)
    for weight in flags:
        weight.requires_grad_(weight in chosen)
    # cuDNN takes a recurrent layer's gradients only in training mode.
    recurrent = {m: m.dropout for m in model.modules() if isinstance(m, nn.RNNBase)}
    for module in recurrent:
        module.training, module.dropout = True, 0.0
    try:
        yield
    finally:
        for module, dropout in recurrent.items():
            module.training, module.dropout = False, dropout
        for weight, flag in flags.items():
            weight.requires_grad_(flag)


def _enforce_promises(
    request: Request, trainer: AdamTrainer, loss: DistillationLoss
) -> LayerRows:
    """Penalise broken promises until a repair does the rest. Return the new rows."""
    for n_rounds in range(MOST_ROUNDS):
        holds, new, features = repair_trained(request)
        if holds:
            return new
        loss.raise_penalties(request.copy.last.scores(features))
        trainer.anneal(STEPS_A_ROUND, DECAY**n_rounds)
    raise TrainingFailed(
        "no last layer keeps every promise on the new features. New samples may "
        "contradict protected ones, or the network may be too small for so many"
    )


def repair_trained(request: Request) -> tuple[bool, LayerRows, HostArray]:
    """Repair a trained copy's last layer, if that is affine.

    Return whether the promises hold, the copy's new rows, and its protected features.
    """
    copy, old, gamma = request.copy, request.original.last, request.booster.gamma

    def read() -> tuple[LayerRows, HostArray]:
        new = copy.gather(request.new.data)
        return new, copy.store(request.protected.data).features

    if copy.last.is_affine:
        rows = read()
        holds = repair(request, *rows, old.weights())
        if not (holds and copy.last.is_shared):
            return holds, *rows
    elif gamma != "auto":  # a repair would have kept this bound on the step
        own = list(copy.last.layer.parameters())
        pairs = list(zip(old.layer.parameters(), own, strict=True))
        norm = sum((b - a).float().square().sum().item() for a, b in pairs) ** 0.5
        assign(own, [a.lerp(b, gamma / max(norm, gamma)) for a, b in pairs])
    # Only a real run can tell now, for the repair of a tied layer moves its features.
    return not verify(request, request.promises).broken, *read()


class LastLayerRival:
    """What training has to beat on the held-out samples: a patch of the last layer.

    That is fitted on the other new samples. If no solver can patch the layer, the
    rival is the model as it is.
    """

    def __init__(self, request: Request, held_out: HostArray) -> None:
        self.request, self.rows = request, request.new.take(held_out)
        self.held = np.isin(request.new.samples, held_out)
        head = request.original.last.head(request.kind)
        self.score = self.to_beat = unpatched = self._score(head, self.rows.features)
        if request.copy.last.is_plain:
            try:
                head = quiet_fit(request, rows=~self.held)
            except ConflictError:
                self.score = self.to_beat = -np.inf
                return
            self.score = self._score(head, self.rows.features)
            self.to_beat = self.score + LEAST_GAIN * abs(self.score - unpatched)

    def check_is_beaten(self, features: HostArray, when: str) -> None:
        """Raise unless the copy does better, with these features of the held rows."""
        score = self._score(self.request.copy.last.head(self.request.kind), features)
        if not score > self.to_beat:
            name = self.request.booster.scoring or "negative squared error"
            raise TrainingFailed(
                f"on {self.rows.n_samples:,} held-out new samples the deeper patch "
                f"scores {score:.3g}{when}, against {self.score:.3g} without it "
                f"({name})"
            )

    def _score(self, head: Any, features: HostArray) -> float:
        """Return the user's score, or else the negative squared error.

        For a classifier that is the Brier score. Accuracy on so few rows is noisy, and
        the log loss punishes a better model's confidence.
        """
        request, y = self.request, self.request.y[self.held]
        if request.booster.scoring is not None:
            return float(get_scorer(request.booster.scoring)(head, features, y))
        scores = (features @ head.coef_.T + head.intercept_).T
        errors = request.link.loss(scores, request.targets(y), np)[1]
        return -float(np.mean(np.sum(errors**2, axis=0)))


def quiet_fit(request: Request, **settings: Any) -> Any:
    """Fit the booster without warnings, for nobody gets this patch."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return request.fit(**settings)
