"""Append trees to an XGBoost booster, through its JSON model."""

import json
from typing import Any

import numpy as np

from skboost._llboost.solvers.trees.tree import Tree

NO_PARENT = 2**31 - 1


def booster_of(model: Any) -> Any:
    """Return the booster of one of XGBoost's estimators, or of ``wrap_booster``'s."""
    return model.get_booster() if hasattr(model, "get_booster") else model.booster_


def is_linear(model: Any) -> bool:
    """Tell whether a model, fitted or not, has weights in the place of trees."""
    if hasattr(model, "get_booster"):
        return model.booster == "gblinear"
    config = json.loads(model.booster_.save_config())
    return config["learner"]["gradient_booster"]["name"] == "gblinear"


def document_of(booster: Any) -> dict[str, Any]:
    """Return the booster's model."""
    return json.loads(booster.save_raw("json"))


def forest_of(document: dict[str, Any]) -> dict[str, Any]:
    """Return the part that holds the trees, which DART keeps one level down."""
    booster = document["learner"]["gradient_booster"]
    return booster.get("gbtree", booster)["model"]


def with_trees(booster: Any, best: int | None, outputs: list[list[Tree]]) -> bytearray:
    """Return the model of the rounds up to ``best``, and then each output's trees."""
    document = document_of(booster if best is None else booster[: best + 1])
    learner, forest = document["learner"], forest_of(document)
    # Whoever loads the file would stop at the best iteration, before the new trees.
    for name in "best_iteration", "best_score":
        learner["attributes"].pop(name, None)
    n_columns = learner["learner_model_param"]["num_feature"]
    # A random forest has many trees in each round, and SHAP wants all rounds alike.
    width = int(forest["gbtree_model_param"]["num_parallel_tree"])
    nodes, scores = forest["trees"], booster.get_score(importance_type="gain")
    names = booster.feature_names or [f"f{j}" for j in range(int(n_columns))]
    usual_gains = [scores.get(name, 0.0) for name in names]
    for start in range(0, len(outputs[0]), width):
        for output, trees in enumerate(outputs):
            part = trees[start : start + width]
            for tree in part + [Tree.leaf(output)] * (width - len(part)):
                nodes.append(_as_json(tree, usual_gains) | {"id": len(nodes)})
                forest["tree_info"].append(output)
        forest["iteration_indptr"].append(len(nodes))
    forest["gbtree_model_param"]["num_trees"] = str(len(nodes))
    if (weights := learner["gradient_booster"].get("weight_drop")) is not None:
        weights += [1.0] * (len(nodes) - len(weights))
    return bytearray(json.dumps(document), "ascii")


def _as_json(tree: Tree, usual_gains: list[float]) -> dict[str, Any]:
    size, (counts, means, gains) = len(tree.cuts), tree.statistics()
    if tree.is_rule:  # a column's importance is its mean gain, which zeros would lower
        gains = np.array([usual_gains[cut.column] if cut else 0 for cut in tree.cuts])
    left, right, parents = [-1] * size, [-1] * size, [NO_PARENT] * size
    for node, pair in tree.children().items():
        left[node], right[node] = pair
        parents[pair[0]] = parents[pair[1]] = node
    # XGBoost goes left below its threshold, and we do at ours too.
    ours = np.array([cut.threshold if cut else 0 for cut in tree.cuts], np.float32)
    theirs = np.minimum(np.nextafter(ours, np.inf), np.finfo(np.float32).max)
    sets = {
        i: cut.categories for i, cut in enumerate(tree.cuts) if cut and cut.categories
    }
    sizes = [len(codes) for codes in sets.values()]
    return {
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(len(usual_gains)),
            "num_nodes": str(size),
            "size_leaf_vector": "1",
        },
        "left_children": left,
        "right_children": right,
        "parents": parents,
        "split_indices": [cut.column if cut else 0 for cut in tree.cuts],
        "split_conditions": _floats(np.where(np.less(left, 0), tree.values, theirs)),
        "split_type": [int(node in sets) for node in range(size)],
        "default_left": [int(bool(cut and not cut.gap_right)) for cut in tree.cuts],
        "categories": [code for codes in sets.values() for code in sorted(codes)],
        "categories_nodes": list(sets),
        "categories_segments": np.cumsum([0, *sizes])[:-1].tolist(),
        "categories_sizes": sizes,
        "base_weights": _floats(means),
        "loss_changes": _floats(gains),
        "sum_hessian": _floats(counts),
    }


def _floats(values: Any) -> list[float]:
    return np.asarray(values, np.float32).tolist()
