"""scikit-learn: reading its models' parameters, and adding stages to its boosting.

Any model of no boosting library is read here too, such as a skorch net.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import ensemble, linear_model, multioutput, tree
from sklearn.base import is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.isotonic import IsotonicRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.tree import BaseDecisionTree, DecisionTreeRegressor

from skboost._llboost.core import objectives
from skboost._llboost.core.objectives import Layout, Objective
from skboost._llboost.models.tree import AddedTrees, Tree
from skboost._llboost.models.wrappers import unwrap
from skboost._llboost.models.writer import TableReader, Writer

_LOSSES: dict[str, dict[str, Any]] = {
    "absolute_error": objectives.MEDIAN,
    "huber": objectives.HUBER,
    "epsilon_insensitive": objectives.HUBER,
    "poisson": objectives.POISSON,
    "gamma": objectives.GAMMA,
}
_CRITERIA: dict[str, dict[str, Any]] = {
    "MSELoss": {},
    "L1Loss": objectives.MEDIAN,
    "HuberLoss": objectives.HUBER,
    "SmoothL1Loss": objectives.HUBER,
}
BINNED = (
    ensemble.HistGradientBoostingRegressor,
    ensemble.HistGradientBoostingClassifier,
)
_FLOAT32_TREES = (
    tree.DecisionTreeRegressor,
    tree.DecisionTreeClassifier,
    ensemble.RandomForestRegressor,
    ensemble.RandomForestClassifier,
    ensemble.ExtraTreesRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.GradientBoostingRegressor,
    ensemble.GradientBoostingClassifier,
)
# Their fitted members each take all the columns.
_COMMITTEES = (
    ensemble.VotingRegressor,
    ensemble.VotingClassifier,
    ensemble.StackingRegressor,
    ensemble.StackingClassifier,
    ensemble.AdaBoostRegressor,
    ensemble.AdaBoostClassifier,
    multioutput.MultiOutputRegressor,
    OneVsRestClassifier,
)

TREES = (
    BaseDecisionTree,
    ensemble.RandomForestRegressor,
    ensemble.RandomForestClassifier,
    ensemble.ExtraTreesRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.GradientBoostingRegressor,
    ensemble.GradientBoostingClassifier,
    ensemble.HistGradientBoostingRegressor,
    ensemble.HistGradientBoostingClassifier,
)
TREES_BY_DEFAULT = (
    ensemble.AdaBoostRegressor,
    ensemble.AdaBoostClassifier,
    ensemble.BaggingRegressor,
    ensemble.BaggingClassifier,
)

# What scikit-learn's trees hold for the feature and the threshold of a leaf.
UNDEFINED = -2


def read(model: Any, read_any: Callable[[Any], Objective]) -> Objective:
    """Read a model of no boosting library. ``read_any`` reads an ensemble's members."""
    members = [(m, read_any(unwrap(m).last)) for m in _members(model)]
    layout = _shared_layout(model, members) if members else _layout(model)
    if is_classifier(model):
        return _classifier(model, layout)
    if members and not isinstance(model, ensemble.StackingRegressor):
        return replace(_shared_loss(model, members), layout=layout)
    name, fields = _regressor(model)
    return Objective(name=name, layout=layout, **fields)


def _regressor(model: Any) -> tuple[str, dict[str, Any]]:
    if isinstance(model, linear_model.TweedieRegressor):
        if model.link == "log" or (model.link == "auto" and model.power > 0):
            return "tweedie", objectives.TWEEDIE | {"power": float(model.power)}
        return "tweedie", objectives.OTHER_LOSS if model.power else {}
    for kind, name in [
        (linear_model.PoissonRegressor, "poisson"),
        (linear_model.GammaRegressor, "gamma"),
        (linear_model.HuberRegressor, "huber"),
    ]:
        if isinstance(model, kind):
            return name, _LOSSES[name]
    if getattr(model, "positive", False) is True:
        refusal = (
            "a patch would not keep it rising in every column. To give up the signs, "
            "patch make_head(model.coef_, model.intercept_)"
        )
        return "positive=True", {"refusal": refusal}
    if isinstance(criterion := getattr(model, "criterion", None), type):  # skorch's
        return criterion.__name__, _CRITERIA.get(
            criterion.__name__, objectives.OTHER_LOSS
        )
    names = (getattr(model, each, None) for each in ("loss", "objective", "criterion"))
    name = next((name for name in names if isinstance(name, str)), "")
    own = any(
        kind.__module__.startswith("sklearn.") and "fit" in vars(kind)
        for kind in type(model).__mro__
    )
    if not own:
        plain = name in ("", "squared_error", "mse")
        return name, {} if plain else objectives.OTHER_LOSS
    if name == "quantile" or isinstance(model, linear_model.QuantileRegressor):
        level = model.quantile if hasattr(model, "quantile") else model.alpha
        return "quantile", {"loss": "quantile", "levels": (float(level),)}
    return name, _LOSSES.get(name, {})


def _classifier(model: Any, layout: Layout) -> Objective:
    weights = getattr(model, "class_weight", None)
    # Calibration undoes the weights of the model inside.
    if weights is None and not isinstance(model, CalibratedClassifierCV):
        weights = getattr(getattr(model, "estimator", None), "class_weight", None)
    name = str(getattr(model, "loss", ""))
    return Objective(
        name=name,
        scale=2.0 if name == "exponential" else 1.0,
        class_weights=weights if isinstance(weights, str | dict) else None,
        layout=layout,
        **objectives.SOFTMAX
        if len(getattr(model, "classes_", ())) > 2
        else objectives.SIGMOID,
    )


def _layout(model: Any) -> Layout:
    names = getattr(model, "feature_names_in_", None)
    names = None if names is None else tuple(names)
    if isinstance(model, IsotonicRegression):
        return Layout(names, monotone=(0,))
    if not isinstance(model, BINNED + _FLOAT32_TREES):
        return Layout(names)
    signs = getattr(model, "monotonic_cst", None)
    if isinstance(signs, dict):
        signs = [signs.get(name, 0) for name in names or ()]
    marks = getattr(model, "is_categorical_", None)
    layout = objectives.Layout(
        names,
        categorical=() if marks is None else tuple(np.flatnonzero(marks).tolist()),
        float32=isinstance(model, _FLOAT32_TREES),
        **objectives.directions({} if signs is None else dict(enumerate(signs))),
    )
    return replace(layout, interactions=_interactions(model))


def _interactions(model: Any) -> tuple[tuple[int, ...], ...]:
    """Return the sets of columns that ``interaction_cst`` lets act together."""
    if (groups := getattr(model, "interaction_cst", None)) is None:
        return ()
    columns = range(model.n_features_in_)
    if isinstance(groups, str):
        return tuple(combinations(columns, 2 if groups == "pairwise" else 1))
    return *map(tuple, groups), tuple(set(columns).difference(*groups))


def _members(model: Any) -> list[Any]:
    if isinstance(model, CalibratedClassifierCV):
        return [each.estimator for each in model.calibrated_classifiers_]
    bagged = isinstance(model, ensemble.BaggingRegressor | ensemble.BaggingClassifier)
    if not (bagged or isinstance(model, _COMMITTEES)):
        return []
    # One against the rest stands a constant in for a class that every row had.
    return [each for each in model.estimators_ if hasattr(each, "fit")]


def _shared_loss(model: Any, members: list[tuple[Any, Objective]]) -> Objective:
    """Return the objective of members whose predictions are averaged or set abreast."""
    if any(unwrap(member).target_transformers for member, _ in members):
        return Objective(name="transformed targets", **objectives.OTHER_LOSS)
    first, *others = (replace(each, layout=Layout()) for _, each in members)
    for each in (first, *others):
        if each.refusal:
            return each
    for each in others:
        if any(
            getattr(each, name) != getattr(first, name)
            for name in ("loss", "levels", "power", "response", "scale", "relative")
        ):
            return Objective(name="mixed", **objectives.OTHER_LOSS)
    return replace(first, library="")


def _shared_layout(model: Any, members: list[tuple[Any, Objective]]) -> Layout:
    """Return what members that take the ensemble's own columns agree on."""
    subsets = getattr(model, "estimators_features_", None)
    layouts = [each.layout for _, each in members]
    reshaped = [bool(unwrap(member).steps) for member, _ in members]
    barred: dict[str, set[int]] = {"monotone": set(), "ignored": set()}
    for k, layout in enumerate(layouts):
        if (layout.monotone or layout.ignored) and reshaped[k]:
            raise ValueError(
                f"A member of this {type(model).__name__} is monotone in, or ignores, "
                "columns that its own Pipeline makes, so a patch could not do the "
                "same. Put the Pipeline's transformers before the ensemble."
            )
        for name, columns in barred.items():
            own = getattr(layout, name)
            columns |= {int(j if subsets is None else subsets[k][j]) for j in own}
    alike = len(set(map(repr, layouts))) == 1 and subsets is None and not any(reshaped)
    shared = layouts[0] if alike else _layout(model)
    if not alike and any(layout.interactions for layout in layouts):
        shared = replace(shared, interactions=((),))  # no two are known to be allowed
    monotone, ignored = (tuple(sorted(columns)) for columns in barred.values())
    return replace(shared, monotone=monotone, ignored=ignored)


class StagesWriter(Writer):
    """Serves scikit-learn's ``GradientBoostingRegressor`` and its classifier."""

    is_native, dtype = True, np.float32

    def __init__(self, last: Any, objective: objectives.Objective) -> None:
        super().__init__(last, objective)
        self.n_outputs = last.estimators_.shape[1]

    def layout(self) -> Layout:
        return replace(super().layout(), categorical=())

    def write(self, step: AddedTrees, reader: TableReader) -> Any:
        last = self.copy_of_last()
        add_stages(last, self._in_own_terms(step, reader))
        return last


def add_stages(model: Any, outputs: list[list[Tree]]) -> None:
    """Give the model a stage for each round."""
    stages = np.empty((len(outputs[0]), len(outputs)), dtype=object)
    for output, trees in enumerate(outputs):
        stages[:, output] = [_as_estimator(tree, model) for tree in trees]
    model.estimators_ = np.vstack([model.estimators_, stages])
    # A warm start goes on from the number of stages, and each has its scores.
    model.n_estimators = model.n_estimators_ = len(model.estimators_)
    for name in {"train_score_", "oob_scores_", "oob_improvement_"} & set(vars(model)):
        setattr(model, name, np.r_[getattr(model, name), np.full(len(stages), np.nan)])


def _as_estimator(tree: Tree, model: Any) -> DecisionTreeRegressor:
    """Fit a tree of as many nodes, and write over them: no constructor is public."""
    size, (counts, means, gains) = len(tree.cuts), tree.statistics()
    steps = np.arange(size // 2 + 1)
    shape = len(steps), model.n_features_in_
    rows = sparse.csr_matrix((steps * 1.0, (steps, 0 * steps)), shape=shape)
    estimator = DecisionTreeRegressor(random_state=0).fit(rows, steps)

    children, depths, squares = (
        np.full((size, 2), -1),
        np.zeros(size, int),
        gains.copy(),
    )
    for node, pair in tree.children().items():
        children[node], depths[list(pair)] = pair, depths[node] + 1
    for node, (left, right) in reversed(tree.children().items()):
        squares[node] += squares[left] + squares[right]
    nodes = estimator.tree_
    nodes.children_left[:], nodes.children_right[:] = children.T
    nodes.feature[:] = [cut.column if cut else UNDEFINED for cut in tree.cuts]
    nodes.threshold[:] = np.array(
        [c.threshold if c else UNDEFINED for c in tree.cuts], np.float32
    )
    nodes.value[:, 0, 0] = means / model.learning_rate
    nodes.impurity[:] = squares / counts / model.learning_rate**2
    nodes.n_node_samples[:] = nodes.weighted_n_node_samples[:] = counts
    nodes.max_depth = depths.max()
    return estimator
