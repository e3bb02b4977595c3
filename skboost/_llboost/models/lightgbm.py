"""LightGBM: reading its text model, and appending trees to it.

The text has each objective under one name, and is all that a loaded model has.
"""

import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from skboost._llboost.core import objectives
from skboost._llboost.core.objectives import Layout, Objective
from skboost._llboost.models.columns import ColumnReader
from skboost._llboost.models.tree import AddedTrees, Cut, Tree
from skboost._llboost.models.writer import TableReader, Writer

_OBJECTIVES: dict[str, dict[str, Any]] = {
    "regression": {},
    "regression_l1": objectives.MEDIAN,
    "quantile": {"loss": "quantile"},
    "huber": objectives.HUBER,
    "fair": objectives.HUBER,
    "mape": objectives.MAPE,
    "custom": objectives.OTHER_LOSS,
    "poisson": objectives.POISSON,
    "gamma": objectives.GAMMA,
    "tweedie": objectives.TWEEDIE,
    "binary": objectives.SIGMOID,
    "cross_entropy": objectives.SIGMOID,
    "cross_entropy_lambda": {
        "refusal": "it predicts an intensity, which is not on its targets' scale"
    },
    "multiclass": objectives.SOFTMAX,
    "multiclassova": objectives.ONE_VS_REST,
    **dict.fromkeys(["lambdarank", "rank_xendcg"], objectives.RANKING),
}

# The bits of a node's decision_type. The next two say which values are missing.
CATEGORICAL, DEFAULT_LEFT = 1, 2
NAN = 2  # NaN is the missing value, and 0 is not
END = "end of trees\n"


def read(model: Any) -> Objective:
    """Read one of the scikit-learn wrappers, or a ``Booster``."""
    booster = getattr(model, "booster_", model)
    text = booster.model_to_string(num_iteration=1)
    header = dict(re.findall(r"^(\w+)=(.*)$", text.partition("\nTree=")[0], re.M))
    settings = dict(re.findall(r"^\[(\w+): (.*)\]$", text, re.M))
    name, *options = header.get("objective", "custom").split()
    held: dict[str, Any] = {"class_weights": getattr(model, "class_weight", None)}
    for option in options:
        if option == "sqrt":
            held["response"] = "square"
        elif option.startswith("sigmoid:"):
            held["scale"] = float(option.removeprefix("sigmoid:"))
    if name in ("quantile", "tweedie") and not settings:
        held["refusal"] = "its file has lost the section of parameters"
    elif name == "quantile":
        held["levels"] = (float(settings["alpha"]),)
    elif name == "tweedie":
        held["power"] = float(settings["tweedie_variance_power"])
    elif name in ("binary", "multiclassova") and settings.get("is_unbalance") == "1":
        held["class_weights"] = "balanced"
    elif name == "binary":
        held["positive_weight"] = float(settings.get("scale_pos_weight", 1))
    held["has_offset"] = _has_offset(text, name, settings)
    fields = held | _OBJECTIVES.get(name, objectives.UNKNOWN)
    return Objective(
        "lightgbm", name, layout=_layout(booster, header, settings), **fields
    )


def raw_scores(model: Any, X: Any) -> Any:
    """Return the raw scores, up to the best iteration if training stopped early."""
    # The library's own wrapper makes booster_ a property, and is asked itself.
    return vars(model).get("booster_", model).predict(X, raw_score=True)


def check_table(model: Any, names: tuple[str, ...] | None) -> int:
    """Raise for other column names, which LightGBM itself would take by position.

    Return the number of columns whose categories the model has stored.
    """
    booster = getattr(model, "booster_", model)
    own = booster.feature_name()
    given = [name.replace(" ", "_") for name in names or own]
    if given != own and own[0] != "Column_0":
        raise ValueError(
            f"The rows have the columns {given}, but LightGBM was trained on {own}, "
            "and goes by position. Select its column names, in that order."
        )
    return len(booster.pandas_categorical or ())


def _has_offset(text: str, name: str, settings: dict[str, str]) -> bool:
    """Tell from the first tree whether training had an ``init_score``.

    Without one, that tree takes in the targets' average, and records no shrinkage.
    Neither happens if that average is exactly 0, but then the root's value is 0 too.
    """
    first = dict(re.findall(r"^(shrinkage|internal_value)=(\S+)", text, re.M)[1::-1])
    plain = settings.get("boosting") == "gbdt" and settings["boost_from_average"] == "1"
    if not plain or float(first.get("shrinkage", 1)) == 1:
        return False
    if name in ("poisson", "gamma", "tweedie", "multiclass"):
        return True
    every_row = settings["bagging_freq"] == "0" and "goss" not in settings.values()
    moved = abs(float(first.get("internal_value", 0))) > 1e-6
    return name in ("regression", "binary", "cross_entropy") and every_row and moved


def _layout(booster: Any, header: dict[str, str], settings: dict[str, str]) -> Layout:
    signs = header.get("monotone_constraints", "").split()
    # A column of numbers has a range, and one that was constant has "none".
    ranges = header["feature_infos"].split()
    declared = settings.get("categorical_feature", "").split(",")
    categorical = [
        j
        for j, values in enumerate(ranges)
        if (str(j) in declared if values == "none" else values[0] != "[")
    ]
    weights = json.loads(f"[{settings.get('feature_contri', '')}]")
    groups = json.loads(f"[{settings.get('interaction_constraints', '')}]")
    # A column that no constraint lists is never used.
    listed = {j for group in groups for j in group} or range(len(ranges))
    unused = (
        j for j in range(len(ranges)) if j not in listed or weights[j : j + 1] == [0]
    )
    return Layout(
        ignored=tuple(unused),
        interactions=tuple(map(tuple, groups)),
        **objectives.directions(dict(enumerate(map(int, signs)))),
        categorical=tuple(categorical),
        categories=tuple(map(tuple, booster.pandas_categorical or ())),
        takes_codes=True,
        missing=0.0 if settings.get("zero_as_missing") == "1" else math.nan,
        missing_as=0.0 if settings.get("use_missing") == "0" else math.nan,
    )


class LightGBMWriter(Writer):
    """Serves LightGBM's boosted trees and DART, and lets them learn new categories."""

    is_native = True

    def __init__(self, last: Any, objective: Objective) -> None:
        super().__init__(last, objective)
        self.n_outputs = last.booster_.num_model_per_iteration()
        # The text ends at the best iteration, as predictions do.
        self._text = last.booster_.model_to_string()
        if "\naverage_output\n" in self._text:
            raise self._refuse(
                "boosting_type='rf'",
                "it averages its trees, so one more would move every output",
            )
        if str(getattr(last, "pred_early_stop", "")).lower() in ("true", "1"):
            raise self._refuse("pred_early_stop", "predict would stop before them")

    def names(self) -> tuple[str, ...] | None:
        names = tuple(self.last.booster_.feature_name())
        return None if names[0] == "Column_0" else names

    def add_categories(
        self, reader: TableReader, j: int, values: Sequence[Any]
    ) -> None:
        """Also find a column's list, if no table has shown which columns have one."""
        columns, lists = reader.columns, self.objective.layout.categories
        if sum(map(bool, columns.n_own.values())) < sum(map(bool, lists)):
            fitting = {own for own in lists if set(values) <= set(own)}
            if len(fitting) == 1:
                columns.categories[j] = own = fitting.pop()
                columns.n_own[j] = len(own)
                if j not in (columns.layout.categorical or ()):
                    vars(reader)["ordered"] = (*reader.ordered, j)
                return
            if j in columns.categories:
                raise ValueError(
                    "The model does not record which column has these categories. Give "
                    "the rules to an LLBoost estimator, which has your rows."
                )
        super().add_categories(reader, j, values)

    def reader(self, columns: ColumnReader, is_sparse: bool) -> TableReader:
        reader, categories = super().reader(columns, is_sparse), columns.categories
        # The model compares ordered categories' codes, so a new one can get none.
        ordered = {
            j: categories[j][:n]
            for j, n in columns.n_own.items()
            if n and j not in (columns.layout.categorical or ())
        }
        return replace(
            reader,
            columns=replace(columns, categories=categories | ordered),
            ordered=tuple(ordered),
        )

    def copy_of_last(self) -> Any:
        last = super().copy_of_last()
        # A copy forgets the best iteration, and would go on beyond it.
        last.booster_.model_from_string(self._text)
        return last

    def write(self, step: AddedTrees, reader: TableReader) -> Any:
        last, columns = self.copy_of_last(), reader.columns
        booster, levels = last.booster_, last.booster_.pandas_categorical
        # A new category needs a code of its own, or it would be read as missing.
        longer = iter([columns.categories[j] for j, n in columns.n_own.items() if n])
        if sum(map(bool, columns.n_own.values())) == sum(map(bool, levels or ())) > 0:
            levels = [own and next(longer) for own in levels]
        outputs = self._in_own_terms(step, reader)
        booster.model_from_string(_with_trees(self._text, outputs, levels))
        # Programs pass this on as num_iteration. It has no public setter.
        if getattr(last, "_best_iteration", None):
            last._best_iteration = booster.current_iteration()
        if self.last.booster_.best_iteration > 0:
            booster.best_iteration = booster.current_iteration()
        return last


def _with_trees(
    text: str, outputs: list[list[Tree]], levels: Sequence[Any] | None
) -> str:
    """Return the model with each output's trees, and these pandas categories."""
    trees, _, rest = text.partition(END)
    first = len(re.findall("^Tree=", trees, re.MULTILINE))
    in_turn = (tree for each in zip(*outputs, strict=True) for tree in each)
    added = (_as_text(tree, index) for index, tree in enumerate(in_turn, first))
    # The sizes only speed up loading, and would hide the new trees.
    trees = re.sub("^tree_sizes=.*\n", "", trees, count=1, flags=re.MULTILINE)
    cuts = [cut for each in outputs for tree in each for cut in tree.cuts if cut]
    trees = re.sub(
        "^feature_infos=(.*)", partial(_declared, cuts), trees, count=1, flags=re.M
    )
    rest = rest.rpartition("\npandas_categorical:")[0]
    listed = json.dumps(levels, default=np.generic.item)
    return f"{trees}{''.join(added)}{END}{rest}\npandas_categorical:{listed}\n"


def _declared(cuts: list[Cut], line: re.Match[str]) -> str:
    """Extend each column's range or codes to what the cuts use, as JPMML requires."""
    infos = line[1].split()
    for column in {cut.column for cut in cuts}:
        own = [cut for cut in cuts if cut.column == column]
        if codes := sorted({code for cut in own for code in cut.categories}):
            known = infos[column].replace("none", "-1").split(":")
            infos[column] = ":".join(dict.fromkeys([*known, *map(str, codes)]))
        elif infos[column] == "none":
            ends = [cut.threshold for cut in own if cut.threshold < math.inf] or [0.0]
            infos[column] = f"[{min(ends) - 1}:{max(ends) + 1}]"
    return f"feature_infos={' '.join(infos)}"


def _as_text(tree: Tree, index: int) -> str:
    children, (counts, means, gains) = tree.children(), tree.statistics()
    inner = list(children)
    leaves = [node for node, cut in enumerate(tree.cuts) if cut is None]
    numbers = {node: i for i, node in enumerate(inner)}
    numbers |= {node: ~i for i, node in enumerate(leaves)}
    cuts = [cut for cut in tree.cuts if cut]
    thresholds, decisions, pairs, bitsets = [], [], [], list[list[int]]()
    for cut, pair in zip(cuts, children.values(), strict=True):
        # LightGBM sends the listed categories left, and missing values right.
        pairs.append(pair[::-1] if cut.categories else pair)
        thresholds.append(len(bitsets) if cut.categories else cut.threshold)
        kind = CATEGORICAL if cut.categories else DEFAULT_LEFT * (not cut.missing_right)
        decisions.append(kind | NAN << 2)
        if cut.categories:
            bitsets.append(_bitset(cut.categories))
    fields: dict[str, Iterable[Any]] = {
        "num_leaves": [len(leaves)],
        "num_cat": [len(bitsets)],
        "split_feature": [cut.column for cut in cuts],
        "split_gain": gains[inner],
        "threshold": thresholds,
        "decision_type": decisions,
        "left_child": [numbers[left] for left, _ in pairs],
        "right_child": [numbers[right] for _, right in pairs],
        "leaf_value": tree.values[leaves],
        "leaf_weight": counts[leaves],
        "leaf_count": counts[leaves],
        "internal_value": means[inner],
        "internal_weight": counts[inner],
        "internal_count": counts[inner],
    }
    if bitsets:
        fields["cat_boundaries"] = np.cumsum([0, *map(len, bitsets)])
        fields["cat_threshold"] = [word for words in bitsets for word in words]
    lines = (f"{key}={' '.join(map(str, values))}\n" for key, values in fields.items())
    return f"Tree={index}\n{''.join(lines)}is_linear=0\nshrinkage=1\n\n\n"


def _bitset(codes: Sequence[int]) -> list[int]:
    words = [0] * (max(codes) // 32 + 1)
    for code in codes:
        words[code // 32] |= 1 << code % 32
    return words
