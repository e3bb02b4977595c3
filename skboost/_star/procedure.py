"""The Star procedure: train the members and the star net, then settle the weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone
from skorch import NeuralNet
from tqdm.auto import tqdm

from skboost._seeding import seeded
from skboost._star.boosting import fit_trees
from skboost._star.criteria import class_weights
from skboost._star.default_fit import DefaultNet
from skboost._star.hull import Array, best_weights, mix_predictions, risk
from skboost._star.intervals import Intervals
from skboost._star.plan import Data, History, Plan, Trained
from skboost._star.skorch_fit import OwnNet
from skboost._warnings import warn


@dataclass(frozen=True)
class Ensemble:
    """What a fit gives. ``out_of_fold`` holds values or probabilities, with ``cv``."""

    members: list[Any]
    weights: Array
    history: History
    hull_gap: float
    out_of_fold: Array | None
    intervals: Intervals | None


def fit_star(net: NeuralNet | None, plan: Plan, data: Data) -> Ensemble:
    """Fit an ensemble of a prepared net, or of the default net."""
    method = (
        DefaultNet(plan, data, data.sample) if data.sample else OwnNet(net, plan, data)
    )
    row_weights = _row_weights(net, data)
    with tqdm(
        desc="Star",
        total=method.n_epochs + plan.trees,
        unit="epoch",
        disable=not plan.verbose,
    ) as bar:
        trained = method.train(bar.update if plan.verbose else None)
        if plan.trees:
            bar.set_postfix_str("trees")
            trained = _with_trees(trained, plan, data, row_weights)
            bar.update()
    rows = trained.rows
    outputs = np.array([*data.frozen[:, rows], *trained.outputs])
    weight = row_weights[rows]
    sample = outputs[:, weight > 0], data.y[rows][weight > 0], weight[weight > 0]
    exact = plan.weights == "exact" or (plan.weights == "learned" and data.holds_out)
    weights, gap = _settle_weights(
        *sample, plan.mix, None if exact else trained.weights
    )
    _check_members(*sample, plan, weights)
    out_of_fold = intervals = None
    if data.holds_out:
        mixed = mix_predictions(outputs, weights, plan.mix)
        mixed = mixed if plan.mix == "values" else np.exp(mixed)
        out_of_fold = _mean_by_row(mixed, rows, len(data.y))
        if plan.mix == "values":
            intervals = Intervals.fit(data, out_of_fold, plan.seed)
    return Ensemble(
        trained.members, weights, trained.history, gap, out_of_fold, intervals
    )


def _with_trees(nets: Trained, plan: Plan, data: Data, weight: Array) -> Trained:
    """Put the trees before the star net, with an equal share until weights are fitted.

    The star net trains without them, for on its training rows they are far too good.
    """
    trees, output = fit_trees(plan, data, weight, nets.outputs)
    place, share = plan.n_members, 1 / (len(nets.members) + 1)
    history = [
        record
        | {"member": place + 1, "weights": np.insert(record["weights"], place, 0)}
        if record["star"]
        else record
        for record in nets.history
    ]
    return Trained(
        [*nets.members[:place], trees, *nets.members[place:]],
        nets.rows,
        [*nets.outputs[:place], output, *nets.outputs[place:]],
        np.insert((1 - share) * nets.weights, place, share),
        history,
    )


def _row_weights(net: NeuralNet | None, data: Data) -> Array:
    """Return each row's weight in the risk, which is its weight in training."""
    if net is None or data.coding.classes is None:
        return data.weight
    with seeded(0, net.device):
        criterion = clone(net).initialize().criterion_
    return data.weight * class_weights(criterion, data.y)


def _settle_weights(
    outputs: Array, y: Array, weight: Array, mix: str, chosen: Array | None
) -> tuple[Array, float]:
    """Return the ``chosen`` weights or else the best, and their excess risk."""
    best = best_weights(outputs, y, mix, weight)
    if chosen is None:
        return best, 0.0
    reached, least = (
        risk(mix_predictions(outputs, weights, mix), y, mix, weight)
        for weights in (chosen, best)
    )
    return chosen, max(reached - least, 0.0)


def _mean_by_row(values: Array, rows: Array, n_rows: int) -> Array:
    """Average over the folds that hold out a row; it gets NaN if none does."""
    total = np.zeros((n_rows, values.shape[1]))
    np.add.at(total, rows, values)
    times = np.bincount(rows, minlength=n_rows)[:, None]
    return total / np.where(times > 0, times, np.nan)


def _check_members(
    outputs: Array, y: Array, weight: Array, plan: Plan, weights: Array
) -> None:
    """Raise if a diverged member spoils the ensemble, and warn of useless members."""
    limit = 1000 * (max(np.mean(y**2), 1) if plan.mix == "values" else 1)
    mixed = mix_predictions(outputs, weights, plan.mix)
    *losses, reached = (risk(each, y, plan.mix, weight) for each in (*outputs, mixed))
    if max(losses) > limit:
        index = np.argmax(losses)
        is_star = index == plan.n_members + plan.trees
        message = (
            f"It seems that {'the star net' if is_star else f'member {index}'} "
            f"diverged: its loss is {max(losses):.3g}. Lower lr, or scale X and y."
        )
        if reached > min(limit, 2 * min(losses)):
            raise FloatingPointError(message)
        warn(f"{message} It has next to no weight in the ensemble.")
    if (
        plan.members == "independent"
        and plan.n_members > 1
        and np.array_equal(outputs[0], outputs[1])
        and np.ptp(y) > 0
    ):
        warn(
            "The independent members are identical. They start from the weights of one "
            "module instance, and training is not random: pass the module's class."
        )
