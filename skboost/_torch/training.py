"""Part of ``boost_model``: training."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from skboost._llboost.core.constraints import (
    Constraint,
    FixLabels,
    KeepLabels,
    LinearConstraint,
    MaxDrift,
)
from skboost._llboost.core.job import linear_constraints
from skboost._llboost.models.torch_layer import (
    assign,
)
from skboost._llboost.roles import choose_validation_rows
from skboost._torch.loaders import Samples
from skboost._torch.promises import _restore
from skboost._torch.reading import LayerRows, last_rows
from skboost._torch.request import Request
from skboost._utils.backend import HostArray, cpu_backend, to_host
from skboost.exceptions import ConflictError


@contextmanager
def training_only(model: nn.Module, weights: list[nn.Parameter]) -> Iterator[None]:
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


# The samples of each kind in one step.
N_NEW, N_FIXED, N_PROTECTED, N_BROKEN = 32, 8, 32, 256
# What a protected row's divergence weighs against a new row's loss.
DIVERGENCE = 3.0
# A row that broke its promise is pulled this far inside: in lead, or in share of drift.
EXTRA_LEAD, DRIFT_SHARE = 0.05, 0.85


class Lessons:
    """Draws each step's samples, and sends their gradients back through the copy."""

    def __init__(self, request: Request, learned: HostArray, seed: int) -> None:
        new, protected = request.new_data, request.protected.data
        assert isinstance(new, Samples)
        assert isinstance(protected, Samples)
        self.request, self.copy, self.new = request, request.copy, new
        self.rng = np.random.default_rng(seed)
        self.link, self.targets = request.link, request.targets(request.y)
        self.learn_from(learned)
        self._protected_draws = protected.draw(
            self._protected_picks(protected.n_samples)
        )
        self._pulls = np.zeros(len(request.protected.owners))
        slopes = self._new_slopes(slice(None), request.new.scores.T)
        self._unit = float(np.sqrt(np.mean(np.sum(slopes**2, axis=0))))

    def learn_from(self, samples: HostArray) -> None:
        """Draw from these new samples, and from those that have to be fixed."""
        fixed = np.flatnonzero(self.request.fixed)
        n_fixed = N_FIXED if len(samples) else N_NEW
        picks = self._epochs(samples, N_NEW), self._epochs(fixed, n_fixed)
        self._new_draws = self.new.draw(map(np.concatenate, zip(*picks, strict=True)))

    def backward(self) -> None:
        """Add the gradients of one step's losses to the copy's weights."""
        new, protected = self.request.new.samples, self.request.protected.owners
        self._backward(next(self._new_draws), new, self._new_slopes, True)
        self._backward(next(self._protected_draws), protected, self._old_slopes, False)

    def loss_of(self, samples: HostArray) -> float:
        """Return the copy's mean loss on these new samples."""
        batches = map(self.copy.unpack, self.new.read(samples))
        scores = np.vstack(
            [to_host(self.copy.run(b, labelled=True)[1]) for b in batches]
        )
        targets = self.targets[:, _rows_of(self.request.new.samples, samples)]
        return float(self.link.loss(scores.T, targets, np)[0].mean())

    def insist(self, scores: HostArray) -> None:
        """Pull harder on the protected rows that these scores fail, and draw them."""
        old = self.request.original.last.scores(self.request.protected.features)
        limits = linear_constraints(self.request.promises, old, cpu_backend(0))
        shortfalls = [limit.shortfalls(slice(None), scores - old) for limit in limits]
        broken = np.max(shortfalls, axis=0) > 0
        self._pulls[broken] = 2 * self._pulls[broken] + 1

    def _backward(
        self,
        batches: list[tuple[HostArray, Any]],
        owners: HostArray,
        slopes: Callable[[HostArray, HostArray], HostArray],
        labelled: bool,
    ) -> None:
        rows = [_rows_of(owners, samples) for samples, _ in batches]
        for some, (_, item) in zip(rows, batches, strict=True):
            scores = self.copy.run(self.copy.unpack(item), labelled=labelled)[1]
            if len(scores) != len(some):
                raise ValueError(
                    "A sample has other tokens each time that it is read. For "
                    "unfreeze, switch random masking and cropping off."
                )
            if len(some):
                gradient = slopes(some, to_host(scores).T) / sum(map(len, rows))
                scores.backward(torch.tensor(gradient.T).to(scores))

    def _new_slopes(self, rows: HostArray | slice, scores: HostArray) -> HostArray:
        return np.asarray(self.link.loss(scores, self.targets[:, rows], np)[1])

    def _old_slopes(self, rows: HostArray, scores: HostArray) -> HostArray:
        request, link, pulls = self.request, self.link, self._unit * self._pulls[rows]
        old = request.original.last.scores(request.protected.features[rows])
        slopes = DIVERGENCE * link.loss(scores, link.mean(old, np), np)[1]
        for promise in request.promises if pulls.any() else ():
            aim, change = _inside(promise, old), scores - old
            short = np.flatnonzero(aim.shortfalls(slice(None), change) > 0)
            worst = aim.inequalities(short, change[:, short])
            for outputs, sign in ((worst.up, -1), (worst.down, 1)):
                slopes[outputs, short] += sign * pulls[short] * (outputs >= 0)
        return np.asarray(slopes)

    def _protected_picks(self, n_samples: int) -> Iterator[HostArray]:
        for pick in self._epochs(np.arange(n_samples), N_PROTECTED):
            pulled = np.flatnonzero(self._pulls)
            order = np.argsort(-self._pulls[pulled] * self.rng.random(len(pulled)))
            yield np.union1d(
                pick, self.request.protected.owners[pulled[order[:N_BROKEN]]]
            )

    def _epochs(self, samples: HostArray, size: int) -> Iterator[HostArray]:
        while True:
            order = self.rng.permutation(samples)
            yield from np.array_split(order, max(1, round(len(order) / size)))


def _inside(promise: Constraint, old: HostArray) -> LinearConstraint:
    """Return a stricter promise to aim for, lest noise break the real one."""
    if isinstance(promise, MaxDrift):
        return MaxDrift(DRIFT_SHARE * promise.limit, 0.0)
    assert isinstance(promise, KeepLabels)
    link, labels = promise.link, promise.link.decide(old)
    leads = np.minimum(link.leads(old, labels, np), promise.margin) + EXTRA_LEAD
    return FixLabels(link, old, labels, leads, 0.0, cpu_backend(0))


def _rows_of(owners: HostArray, samples: HostArray) -> HostArray:
    """Return the rows of these samples, in their order; ``owners`` is sorted."""
    starts, stops = (
        np.searchsorted(owners, samples, side) for side in ("left", "right")
    )
    return np.concatenate(list(map(np.arange, starts, stops)))


STEPS_A_CHECK, PATIENCE, MOST_CHECKS = 10, 3, 100
# A check counts as progress if the loss falls by this share, and as the end below that.
PROGRESS, ENOUGH = 0.005, 0.02


class Trainer:
    """Adam on some weights. ``backward`` adds one step's gradients to them.

    A step moves each weight by about ``rate`` times the size of its matrix's weights.
    """

    def __init__(
        self,
        weights: Sequence[nn.Parameter],
        rate: float,
        backward: Callable[[], None],
        bar: Any,
    ) -> None:
        self.weights, self.backward, self.bar, self.n_steps = weights, backward, bar, 0
        # Small steps would be lost in half precision. Otherwise these share the memory.
        self._precise = [
            w.detach().to(torch.promote_types(w.dtype, torch.float)) for w in weights
        ]
        self._rates = [rate * size for size in _sizes(self._precise)]
        groups = [{"params": [p]} for p in self._precise]
        self._adam = torch.optim.Adam(groups, fused=True)

    def learn(self, watched_loss: Callable[[], float], n_watched: int) -> None:
        """Train while that loss falls, and then let the rate die down."""
        first = lowest = watched_loss()
        waited = 0
        for _ in range(MOST_CHECKS):
            for _ in range(max(STEPS_A_CHECK, n_watched // 20)):
                self._step(min(1, (self.n_steps + 1) / STEPS_A_CHECK))
            self.bar.set_postfix(loss=(loss := watched_loss()))
            waited = 0 if loss < (1 - PROGRESS) * lowest else waited + 1
            lowest = min(lowest, loss)
            if loss < ENOUGH * first or waited == PATIENCE:
                break
        self.settle(2 * STEPS_A_CHECK, 1.0)

    def settle(self, n_steps: int, share: float) -> None:
        """Take steps at a rate that falls from this share of the usual one to 0."""
        for step in range(n_steps):
            self._step(share * (1 - step / n_steps))

    def _step(self, share: float) -> None:
        with torch.enable_grad():
            self.backward()
        groups = self._adam.param_groups
        for group, w, rate in zip(groups, self.weights, self._rates, strict=True):
            group["lr"], (p,) = share * rate, group["params"]
            p.grad, w.grad = None if w.grad is None else w.grad.to(p.dtype), None
        self._adam.step()
        assign(self.weights, self._precise)
        self.n_steps += 1
        self.bar.update()


def _sizes(weights: Sequence[Tensor]) -> list[float]:
    """Give biases, scales and an adapter's zeros the size of the usual matrix."""
    sizes = [w.square().mean().sqrt().item() * (w.ndim > 1) for w in weights]
    usual = median([size for size in sizes if size] or [0.1])
    return [size if size > usual / 10 else usual for size in sizes]


FEWEST_HELD_OUT, MOST_HELD_OUT = 5, 1000
# Larger steps learn more, but can go too far to be brought back within max_drift.
RATE, RATE_UNDER_MAX_DRIFT = 0.03, 0.01
# The deeper patch must add this share to the last layer's gain.
LEAST_GAIN = 0.01
# While the last layer cannot mend it, training goes on in rounds, at a falling rate.
MOST_ROUNDS, STEPS_A_ROUND, DECAY = 15, 50, 0.85


class NoDeeperPatch(Exception):
    """Training gave no patch, and the copy is as it was. The message says why."""


def _split(request: Request, seed: int) -> tuple[HostArray, HostArray]:
    """Return the new samples to learn from and to hold out; none is a fix."""
    new, share = request.new, request.booster.validation_fraction
    rows = last_rows(new.samples)
    rows = rows[~request.fixed[new.samples[rows]]]
    samples, features = new.samples[rows], new.features[rows]
    n_distinct = len(np.unique(features, axis=0))
    if round(share * n_distinct) < FEWEST_HELD_OUT:
        if request.fixed.any():
            return samples, samples[:0]
        raise NoDeeperPatch(
            f"{n_distinct} distinct new samples are too few to hold some out. Give "
            "more, or pass must_fix=True"
        )
    share, strata = min(share, MOST_HELD_OUT / n_distinct), np.zeros(len(samples))
    held = choose_validation_rows(
        features, strata, None, share, np.random.RandomState(seed)
    )
    return samples[~held], samples[held]


def _trained(request: Request, weights: list[Any], seed: int) -> tuple[LayerRows, int]:
    """Leave the copy trained and mended. Return its new rows, and the steps taken."""
    learned, held_out = _split(request, seed)
    lessons = Lessons(request, learned, seed)
    rate = RATE if request.booster.max_drift is None else RATE_UNDER_MAX_DRIFT
    bar = tqdm(desc="LLBoost, training", unit=" steps", leave=False)
    with training_only(request.copy.model, weights), bar:
        trainer = Trainer(weights, rate, lessons.backward, bar)
        return _train(trainer, lessons, learned, held_out), trainer.n_steps


def _train(
    trainer: Trainer, lessons: Lessons, learned: HostArray, held_out: HostArray
) -> LayerRows:
    """Train until the held-out loss stops falling, then on all samples, and mend."""
    request, copy = lessons.request, lessons.copy
    if not len(held_out):
        fixed = np.flatnonzero(request.fixed)
        trainer.learn(lambda: lessons.loss_of(fixed), len(fixed))
        return _mended(trainer, lessons)

    trainer.learn(lambda: lessons.loss_of(held_out), len(held_out))
    held = np.isin(request.new.samples, held_out)
    to_beat, least_gain = _last_layers_score(request, held)

    def check_is_better(features: HostArray, when: str) -> None:
        score = _score(request, copy.last.head(request.kind), features, held)
        if not score > to_beat + least_gain:
            name = request.booster.scoring or "negative squared error"
            raise NoDeeperPatch(
                f"on {len(held_out):,} held-out new samples the deeper patch scores "
                f"{score:.3g}{when}, against {to_beat:.3g} without it ({name})"
            )

    check_is_better(copy.gather(lessons.new.read(held_out), "new").features, "")
    lessons.learn_from(np.union1d(learned, held_out))
    trainer.settle(2 * trainer.n_steps // 3, 1.0)
    new = _mended(trainer, lessons)
    check_is_better(new.features[held], " once mended")
    return new


def _mended(trainer: Trainer, lessons: Lessons) -> LayerRows:
    """Train on the rows that break a promise, until the last layer can do the rest."""
    for n_rounds in range(MOST_ROUNDS):
        holds, new, features = _restore(lessons.request)
        if holds:
            return new
        lessons.insist(lessons.copy.last.scores(features))
        trainer.settle(STEPS_A_ROUND, DECAY**n_rounds)
    raise NoDeeperPatch(
        "no last layer keeps every promise on the new features. New samples may "
        "contradict protected ones, or the network may be too small for so many"
    )


def _last_layers_score(request: Request, held: HostArray) -> tuple[float, float]:
    """Score a last layer that has learned from the other rows; say what a gain is.

    If no solver can patch that layer, the model as it is has to be beaten.
    """
    features = request.new.features[held]
    old = _score(request, request.original.last.head(request.kind), features, held)
    if not request.copy.last.is_plain:
        return old, 0.0
    try:
        fitted = _quiet_fit(request, rows=~held)
    except ConflictError:
        return -np.inf, 0.0
    score = _score(request, fitted, features, held)
    return score, LEAST_GAIN * abs(score - old)


def _score(request: Request, head: Any, features: HostArray, held: HostArray) -> float:
    """Return the user's score, or else the squared error of values or probabilities.

    Accuracy on so few rows is noisy, and the loss punishes a better model's confidence.
    """
    if request.booster.scoring is not None:
        return request.score(head, features, request.y[held])
    scores = (features @ head.coef_.T + head.intercept_).T
    errors = request.link.loss(scores, request.targets(request.y[held]), np)[1]
    return -float(np.mean(np.sum(errors**2, axis=0)))


def _quiet_fit(request: Request, **settings: Any) -> Any:
    with warnings.catch_warnings():  # they would be about a patch that nobody gets
        warnings.simplefilter("ignore")
        return request.fit(max_change_rate=None, **settings)
