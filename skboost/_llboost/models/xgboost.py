"""XGBoost: reading its configuration, and writing trees into its JSON model.

The fitted booster is asked, because a model that was loaded from a file has lost the
arguments of its constructor.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from skboost._llboost.core import objectives
from skboost._llboost.core.objectives import Layout, Objective
from skboost._llboost.models.tree import AddedTrees, Tree
from skboost._llboost.models.writer import TableReader, Writer
from skboost._utils.backend import HostArray

_OBJECTIVES: dict[str, dict[str, Any]] = {
    "reg:squarederror": {},
    "reg:squaredlogerror": objectives.OTHER_LOSS,
    "reg:absoluteerror": objectives.MEDIAN,
    "reg:quantileerror": {"loss": "quantile"},
    "reg:expectileerror": {"loss": "expectile"},
    "reg:pseudohubererror": objectives.HUBER,
    "count:poisson": objectives.POISSON,
    "reg:gamma": objectives.GAMMA,
    "reg:tweedie": objectives.TWEEDIE,
    "reg:logistic": objectives.SIGMOID,
    "binary:logistic": objectives.SIGMOID,
    "binary:hinge": {"loss": "hinge", "response": "step"},
    "binary:logitraw": {
        "refusal": "it gives log-odds for probabilities, and cuts them at 0.5. Train "
        "with 'binary:logistic', which grows the same trees"
    },
    "multi:softmax": objectives.SOFTMAX,
    "multi:softprob": objectives.SOFTMAX,
    **dict.fromkeys(["rank:ndcg", "rank:map", "rank:pairwise"], objectives.RANKING),
    **dict.fromkeys(["survival:cox", "survival:aft"], objectives.SURVIVAL),
}

# With so many splits on a column, all monotone in one direction, that was no chance.
MIN_MONOTONE_SPLITS = 20
INFERRED = (
    "XGBoost's files do not record monotone constraints, so they were read from the "
    "trees. If there were none, set the model's monotone_constraints to zeros."
)

NO_PARENT = 2**31 - 1


def read(model: Any) -> Objective:
    """Read one of the scikit-learn wrappers, or a ``Booster``."""
    booster = booster_of(model)
    learner = json.loads(booster.save_config())["learner"]
    name, settings = learner["objective"]["name"], _flat(learner["objective"])
    fields = _OBJECTIVES.get(name, objectives.UNKNOWN)
    # The configuration names the default in place of a function.
    if callable(getattr(model, "objective", None)) and not fields:
        name, fields = "custom", objectives.OTHER_LOSS
    levels = _numbers(
        settings.get("quantile_alpha", settings.get("expectile_alpha", ""))
    )
    if "expectile" in name and len(levels) > 1:
        fields = {"refusal": "its scores are the steps between its expectiles"}
    held: dict[str, Any] = {
        "levels": levels,
        "power": float(settings.get("tweedie_variance_power", 0)),
        "positive_weight": float(settings.get("scale_pos_weight", 1)),
    }
    training = _flat(learner["gradient_booster"])
    signs = _numbers(training.get("monotone_constraints", ""))
    # Training sets up a metric. A booster without one is from a file, or else unusual.
    inferred = {} if signs or learner["metrics"] else _monotone(booster)
    groups = json.loads(training.get("interaction_constraints") or "[]")
    kinds = booster.feature_types or ()
    categorical = tuple(j for j, kind in enumerate(kinds) if kind == "c")
    missing = getattr(model, "missing", None)
    layout = Layout(
        **objectives.directions(inferred or dict(enumerate(signs))),
        hint=INFERRED * bool(inferred),
        interactions=tuple(map(tuple, groups)),
        categorical=categorical,
        categories=_categories(booster, categorical) if categorical else (),
        takes_codes=True,
        missing=math.nan if missing is None else float(missing),
        absent_is_missing=True,
        float32=True,
    )
    return Objective("xgboost", name, layout=layout, **held | fields)


def raw_scores(model: Any, X: Any) -> Any:
    """Return the margins, up to the best iteration if training stopped early."""
    if hasattr(model, "get_booster"):
        return model.predict(X, output_margin=True)
    return booster_of(model).inplace_predict(X, predict_type="margin")


def check_table(model: Any, names: tuple[str, ...] | None) -> int:
    """Count the model's categorical columns. It checks their names itself."""
    return list(booster_of(model).feature_types or ()).count("c")


def _monotone(booster: Any) -> dict[int, float]:
    """Find the columns that look constrained, and their signs, from the trees alone.

    Under a constraint, every leaf on one side of a split is at most every leaf on the
    other side.
    """
    directions = defaultdict(list)
    for tree in forest_of(document_of(booster))["trees"]:
        low, high = (list(tree["split_conditions"]) for _ in range(2))  # leaves' values
        children = zip(tree["left_children"], tree["right_children"], strict=True)
        for node, (left, right) in reversed(list(enumerate(children))):
            if left > 0 and int(tree["tree_param"]["size_leaf_vector"]) <= 1:
                rises, falls = high[left] <= low[right], low[left] >= high[right]
                numeric = not tree["split_type"][node]
                directions[tree["split_indices"][node]].append(
                    (rises and numeric, falls and numeric)
                )
                low[node] = min(low[left], low[right])
                high[node] = max(high[left], high[right])
    return {
        column: 1 if np.all(splits, axis=0)[0] else -1
        for column, splits in directions.items()
        if len(splits) >= MIN_MONOTONE_SPLITS and np.all(splits, axis=0).any()
    }


def booster_of(model: Any) -> Any:
    """Return the booster of one of XGBoost's estimators, or of ``wrap_booster``'s."""
    if hasattr(model, "get_booster"):
        return model.get_booster()
    return getattr(model, "booster_", model)


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    """Gather nested settings, whose sections differ between boosters and versions."""
    flat: dict[str, Any] = {}
    for name, value in config.items():
        flat |= _flat(value) if isinstance(value, dict) else {name: value}
    return flat


def _numbers(text: str) -> tuple[float, ...]:
    return tuple(map(float, re.findall(r"[^\s,()\[\]]+", text)))


def _categories(booster: Any, columns: tuple[int, ...]) -> tuple[tuple[Any, ...], ...]:
    """Return the values that XGBoost keeps, since 3.1, if it was fitted on a table."""
    stored = forest_of(document_of(booster)).get("cats", {}).get("enc")
    return tuple(_values(stored[j]) for j in columns) if stored else ()


def _values(column: dict[str, Any]) -> tuple[Any, ...]:
    if "offsets" not in column:
        return tuple(column["values"])
    text = bytes(byte % 256 for byte in column["values"])
    return tuple(
        text[a:b].decode(errors="replace") for a, b in pairwise(column["offsets"])
    )


class XGBoostWriter(Writer):
    """Serves XGBoost's boosted trees, DART and random forests."""

    is_native, learns_categories, dtype = True, False, np.float32

    def __init__(self, last: Any, objective: Objective) -> None:
        super().__init__(last, objective)
        forest = forest_of(document_of(booster_of(last)))
        trees, self.n_outputs = forest["trees"], max(forest["tree_info"], default=0) + 1
        if any(int(tree["tree_param"]["size_leaf_vector"]) > 1 for tree in trees):
            raise self._refuse(
                "multi_strategy='multi_output_tree'", "its leaves hold vectors"
            )

    def names(self) -> tuple[str, ...] | None:
        return tuple(booster_of(self.last).feature_names or ()) or None

    def other_reading(self, last: Any, rows: Callable[[], Any]) -> HostArray | None:
        """Use all trees if the model stops at the best round, and the reverse."""
        booster = booster_of(last)
        n_best = int(booster.attr("best_iteration") or -1) + 1
        if n_best in (0, booster.num_boosted_rounds()):
            return None
        margins = booster.inplace_predict(
            rows(),
            iteration_range=(0, 0 if hasattr(last, "get_booster") else n_best),
            predict_type="margin",
            missing=self.objective.layout.missing,
        )
        return margins.reshape(len(margins), -1).T.astype(np.float64)

    def write(self, step: AddedTrees, reader: TableReader) -> Any:
        last = self.copy_of_last()
        booster = booster_of(last)
        outputs = self._in_own_terms(step, reader)
        # Loading resets what only training needs, such as the monotone columns.
        config = booster.save_config()
        booster.load_model(_with_trees(booster, outputs))
        booster.load_config(config)
        return last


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


def _with_trees(booster: Any, outputs: list[list[Tree]]) -> bytearray:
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
        "default_left": [int(bool(cut and not cut.missing_right)) for cut in tree.cuts],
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
