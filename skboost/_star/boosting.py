"""Fit the member that is boosted trees, for as long as it helps the ensemble."""

from typing import Any

import numpy as np

from skboost._star.distinct import Distinct
from skboost._star.grower import Grower
from skboost._star.hull import Array, best_weights, mix_predictions, risk
from skboost._star.plan import Data, Plan
from skboost._star.trees import Trees

# The rounds after which the held-out rows are asked whether to go on.
STAGES = (16, 32, 56, 96, 160, 256, 400, 640)
ROUNDS_WITHOUT_FOLDS = 56
# The share of the ensemble's loss that a stage must save, for another to follow. It
# rises in step with the work, once a fold has so many trees, or trees times rows.
LEAST_GAIN, MANY_TREES, MUCH_WORK = 0.005, 100, 2_000_000


def fit_trees(
    plan: Plan, data: Data, weight: Array, nets: list[Array]
) -> tuple[Trees, Array]:
    """Return the trees, and their outputs for the rows that ``nets`` has."""
    assert isinstance(data.X, np.ndarray)
    X = data.X.reshape(len(data.X), -1).astype(np.float64, copy=False)
    sample = Distinct.find(X, data.y, weight, data.folds, data.groups)
    n_classes = 0 if plan.mix == "values" else data.coding.n_outputs
    per_round = 1 if n_classes == 2 else data.coding.n_outputs
    settings = _settings(len(sample.X), n_classes)
    grower = Grower(sample, data.coding, plan.mix, random_state=plan.seed, **settings)
    trees, rows = grower.trees, np.concatenate(data.scored_rows)
    scored = [trees.bins.apply(X[part]) for part in data.scored_rows]
    # Under uniform weights the trees keep their share, however far behind they are.
    judge = _Judge(
        data.y[rows], weight[rows], plan.mix, [] if plan.weights == "uniform" else nets
    )
    stages = (
        STAGES[: plan.epochs_per_member] if data.holds_out else [ROUNDS_WITHOUT_FOLDS]
    )
    for n_rounds in stages:
        grower.grow(n_rounds)
        output = np.concatenate([trees.run_fold(*fold) for fold in enumerate(scored)])
        n_trees = n_rounds * per_round
        work = max(n_trees / MANY_TREES, n_trees * len(sample.X) / MUCH_WORK, 1)
        if not judge.goes_on(output, LEAST_GAIN * work, patient=n_trees <= MANY_TREES):
            break
    return trees, output


def _settings(n_rows: int, n_classes: int) -> dict[str, Any]:
    """Return the shape of the trees, which grow with the table."""
    rate = float(np.interp(n_rows, [10_000, 100_000], [0.15, 0.22]))
    if n_classes > 2:  # each class has trees of its own, so rounds are dear
        rate, n_rows = 0.25, 2 * n_rows // n_classes
    return {
        "max_leaf_nodes": int(np.clip(np.sqrt(n_rows) / 2.5, 4, 63)),
        "min_samples_leaf": int(np.clip(np.sqrt(n_rows) / 8, 3, 40)),
        "learning_rate": rate,
        "max_features": 0.4,
        "l2_regularization": 1.0 if n_classes else 3.0,
    }


class _Judge:
    """Follows the held-out loss of the trees, alone and mixed with the nets."""

    def __init__(self, y: Array, weight: Array, mix: str, nets: list[Array]) -> None:
        self.used = weight > 0
        self.y, self.weight, self.mix = y[self.used], weight[self.used], mix
        self.nets = [self._best_mix([net[self.used] for net in nets])] if nets else []
        self.of_nets = self._risk(self.nets[0]) if nets else np.inf
        self.alone, self.mixed = np.inf, self.of_nets

    def goes_on(self, output: Array, least_gain: float, *, patient: bool) -> bool:
        """Tell whether the last stage helped enough for another.

        While ``patient``, it will also do that two more like it would near the nets.
        """
        output = output[self.used]
        alone = self._risk(output)
        mixed = self._risk(self._best_mix([*self.nets, output]))
        helped = mixed < (1 - least_gain) * self.mixed
        catching_up = alone < 0.95 * self.alone and (
            alone * (alone / self.alone) ** 2 < 1.1 * self.of_nets
        )
        self.alone, self.mixed = alone, mixed
        return helped or (patient and catching_up)

    def _best_mix(self, outputs: list[Array]) -> Array:
        stacked = np.array(outputs)
        weights = best_weights(stacked, self.y, self.mix, self.weight)
        return mix_predictions(stacked, weights, self.mix)

    def _risk(self, output: Array) -> float:
        return risk(output, self.y, self.mix, self.weight)
