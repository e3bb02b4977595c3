"""Append trees to an XGBoost booster, through its JSON model."""

import json
import math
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


def with_trees(booster: Any, outputs: list[list[Tree]]) -> bytearray:
    """Return the model with each output's trees.

    After early stopping, ``Booster.predict`` uses all trees, and the scikit-learn
    classes stop at the best round. So the new trees go right after that round, and the
    best one moves past them. Slicing would lose the categories before XGBoost 3.4.1.
    """
    document = document_of(booster)
    learner, forest = document["learner"], forest_of(document)
    scores = booster.get_score(importance_type="gain")
    names = booster.feature_names or [f"f{j}" for j in range(booster.num_features())]
    usual_gains = [scores.get(name, 0.0) for name in names]
    # A random forest has many trees in each round, and SHAP wants all rounds alike.
    width, added = int(forest["gbtree_model_param"]["num_parallel_tree"]), []
    for start in range(0, len(outputs[0]), width):
        for output, trees in enumerate(outputs):
            part = trees[start : start + width]
            added += part + [Tree.leaf(output)] * (width - len(part))

    n_each, ends = width * len(outputs), forest["iteration_indptr"]
    n_rounds = int(learner["attributes"].get("best_iteration", len(ends) - 2)) + 1
    if "best_iteration" in learner["attributes"]:
        learner["attributes"]["best_iteration"] = str(
            n_rounds - 1 + len(added) // n_each
        )
    place = slice(ends[n_rounds], ends[n_rounds])
    forest["trees"][place] = [_as_json(tree, usual_gains) for tree in added]
    forest["tree_info"][place] = [tree.output for tree in added]
    for holder in forest, learner["gradient_booster"]:  # DART's moved in XGBoost 3.4
        if holder.get("weight_drop"):
            holder["weight_drop"][place] = [1.0] * len(added)
    for index, tree in enumerate(forest["trees"]):
        tree["id"] = index
    ends[n_rounds + 1 :] = [
        *range(place.start + n_each, place.start + len(added) + 1, n_each),
        *(end + len(added) for end in ends[n_rounds + 1 :]),
    ]
    forest["gbtree_model_param"]["num_trees"] = str(len(forest["trees"]))

    # Converters read a dump, which fits thresholds into these columns' own types.
    types = learner.get("feature_types")
    for cut in (cut for tree in added for cut in tree.cuts if cut and types):
        largest = {"i": 0, "int": 2**31 - 128}.get(types[cut.column], math.inf)
        if abs(cut.threshold) > largest:
            types[cut.column] = "float"
    # XGBoost's parser does not decode escapes.
    return bytearray(json.dumps(document, ensure_ascii=False), "utf-8")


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
