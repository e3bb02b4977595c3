"""Append trees to scikit-learn's gradient boosting, as more stages."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.tree import DecisionTreeRegressor

from skboost._llboost.solvers.trees.tree import Tree

# What scikit-learn's trees hold for the feature and the threshold of a leaf.
UNDEFINED = -2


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
