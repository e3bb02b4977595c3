"""Writing added trees as a CatBoost model, and joining that to the user's.

All goes through CatBoost's JSON format and ``sum_models``. The format differs from
added trees in three ways:

- A split tests ``value > border``, and a missing value is the least of all, or in some
  columns the greatest. A cut that sends it the other way takes one more split.
- A split tests one category. Several are looked up in a table of counters (a *CTR*).
- By default a model's trees are *symmetric*: k splits index a table of 2^k leaves.
  Each added leaf then takes one such table. Where those would be too large, the user's
  trees are rewritten as plain nodes, the form that other grow policies have anyway.
"""

import ast
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from skboost._llboost.core.objectives import Layout, Objective
from skboost._llboost.models.columns import ColumnReader
from skboost._llboost.models.tree import AddedTrees, Tree
from skboost._llboost.models.writer import LARGEST_VALUE, TableReader, Writer
from skboost._migrations import MigratesOnLoad
from skboost._utils.backend import HostArray

Json: TypeAlias = dict[str, Any]

# The kinds of split, in the order in which the file numbers them.
NUMBER, CATEGORY, SET = range(3)
# The border that parts missing values from all numbers, or minus that.
EDGE = float(np.finfo(np.float32).max)
# CatBoost's own limit on a symmetric tree's splits, and ours on all the added tables.
MAX_SPLITS, MAX_BYTES = 16, 32e6
BOX_BYTES = 1e5  # what one fix should add to the file
# What a row weighs inside a rule, so that importances stay as they are, and on a branch
# for missing values, of which the counts say nothing. CatBoost takes 1e-13 for 0.
RULE_WEIGHT, MISSING_WEIGHT = 1e-8, 1e-3
# CatBoost's multiplier for the key of a row in a table of counters.
HASH_FACTOR = 0x4906BA494954CB65


class Split(NamedTuple):
    """Sends a row right if it exceeds the border, or has one of the categories."""

    kind: int
    column: int
    border: float = 0.0
    categories: tuple[str, ...] = ()


#: The splits that lead to a node: for each its side, and the weight of the other side.
Way: TypeAlias = dict[Split, tuple[bool, float]]


@dataclass(frozen=True, repr=False)
class CatBoostCorrection(MigratesOnLoad):
    """Added trees beside a model, as a CatBoost model too: only that reads a Pool."""

    trees: Any
    cat_features: list[int]
    text_features: list[int]

    def __repr__(self) -> str:
        return f"CatBoostCorrection(n_trees={self.trees.tree_count_})"

    def __call__(self, inputs: Any) -> HostArray:
        """Return the correction of each row: (n_rows, n_outputs)."""
        if not isinstance(inputs, pool := import_module("catboost").Pool):
            inputs = pool(inputs, None, self.cat_features, self.text_features)
        return self.trees.predict(inputs).reshape(inputs.num_row(), -1)


class CatBoostWriter(Writer):
    """Serves every grow policy. With text features, the trees stay beside the model."""

    dtype = np.float32

    def __init__(self, last: Any, objective: Objective) -> None:
        super().__init__(last, objective)
        self._model = model = getattr(last, "uncorrected", last)
        self._text = model.get_text_feature_indices()
        self.is_native = model is last and not self._text
        self.n_outputs = len(model.get_leaf_values()) // sum(
            model.get_tree_leaf_counts()
        )
        self._stored = _to_json(model) if self.is_native else _columns_only(model)
        self._missing_is_high = {
            each["flat_feature_index"]
            for each in self._stored["features_info"].get("float_features", ())
            if each["nan_value_treatment"] == "AsTrue"
        }
        if "oblivious_trees" in self._stored:
            self.max_cuts = int(math.log2(BOX_BYTES / _bytes_a_leaf(self.n_outputs)))

    def layout(self) -> Layout:
        """Leave out text, which a Pool does not give back."""
        layout = super().layout()
        # No border parts a missing value from the infinity that stands for it.
        missing = math.inf if self._missing_is_high else -math.inf
        return replace(layout, ignored=(*layout.ignored, *self._text), missing=missing)

    def reader(self, columns: ColumnReader, is_sparse: bool) -> TableReader:
        return replace(super().reader(columns, is_sparse), fills={})

    def correction(self, step: AddedTrees, reader: TableReader) -> Any:
        roots = [self._nodes(tree, reader) for tree in step.trees()]
        words = self._model.get_cat_feature_indices()
        return CatBoostCorrection(self._added(roots, None), words, self._text)

    def write(self, step: AddedTrees, reader: TableReader) -> Any:
        roots = [self._nodes(tree, reader) for tree in step.trees()]
        own, tables = self.copy_of_last(), None
        if "oblivious_trees" in self._stored:
            tables = _tables(roots, self.n_outputs)
            if tables == {}:  # only rows that CatBoost refuses would change
                return own
            if tables is None and (own := _without_symmetry(own, self._stored)) is None:
                return None
        # A sum multiplies the leaves by the scale, which would round the old outputs.
        scale, bias = own.get_scale_and_bias()
        own.set_scale_and_bias(1.0, bias)
        parts = [own, self._added(roots, tables)]
        joined = import_module("catboost").sum_models(parts, [1.0, 1 / scale])
        joined.set_scale_and_bias(scale, bias)
        _copy_metadata(self.last, joined)

        last = self.copy_of_last()
        with _temporary_path() as path:
            joined.save_model(str(path))
            with path.open("rb") as stream:  # given a path, it resets its parameters
                last.load_model(stream=stream)
        if np.ndim(last.feature_importances_):  # which only this call brings up to date
            last.get_feature_importance(thread_count=1)
        return last

    def _nodes(self, tree: Tree, reader: TableReader) -> Json:
        """Return a tree as nested nodes, with a ``Split`` in place of its number."""
        children = tree.children()
        in_rule = (tree.values != 0) & tree.is_rule
        weights = tree.statistics()[0] * np.where(in_rule, RULE_WEIGHT, 1.0)
        output = np.arange(self.n_outputs) == tree.output

        def nested(node: int, sides: dict[Split, bool], share: float) -> Json:
            if (cut := tree.cuts[node]) is None:
                value = (output * tree.values[node]).tolist()
                return {"value": value, "weight": share * weights[node]}
            j, below, shares = int(reader.used[cut.column]), children[node], [share] * 2
            if cut.categories:
                listed = _spellings(
                    reader.columns.categories[j][k] for k in cut.categories
                )
                split = Split(SET if len(listed) > 1 else CATEGORY, j, 0.0, listed)
            elif j in reader.columns.categories:  # CatBoost refuses a missing category
                return nested(below[False], sides, share)
            else:
                is_high = j in self._missing_is_high
                is_real = -LARGEST_VALUE <= cut.threshold < LARGEST_VALUE
                split = Split(NUMBER, j, float(np.float32(cut.threshold)))
                if cut.missing_right != is_high or not is_real:
                    # Missing values are split off first, and the cut then comes again.
                    edge = Split(NUMBER, j, EDGE if is_high else -EDGE)
                    if (side := _settled(edge, sides)) is None:
                        split, below = edge, (node, node)
                        shares[is_high] = MISSING_WEIGHT if is_real else share
                    elif side == is_high:
                        return nested(below[cut.missing_right], sides, share)
                    elif not is_real:
                        return nested(below[cut.threshold < 0], sides, share)
            if (side := _settled(split, sides)) is not None:
                return nested(below[side], sides, share)
            left, right = (
                nested(below[side], sides | {split: side}, shares[side])
                for side in (False, True)
            )
            weight = left["weight"] + right["weight"]
            return {"split": split, "left": left, "right": right, "weight": weight}

        return nested(0, {}, 1.0)

    def _added(
        self, roots: list[Json], tables: dict[tuple[Split, ...], HostArray] | None
    ) -> Any:
        """Return a model of just the added trees: symmetric if there are ``tables``."""
        forks = [node for root in roots for node, _ in _walk(root) if "split" in node]
        splits = sorted({node["split"] for node in forks})
        stored = _declared(splits, self._stored)
        numbers = {split: {"split_index": k} for k, split in enumerate(splits)}
        if tables is None:
            for node in forks:
                node["split"] = numbers[node["split"]]
                _pair_leaves(node)
            stored["trees"] = roots
        else:
            stored["oblivious_trees"] = [
                {
                    # The last split is the highest bit of a leaf's index.
                    "splits": [numbers[split] for split in reversed(own)],
                    "leaf_values": table[..., :-1].ravel().tolist(),
                    "leaf_weights": table[..., -1].ravel().tolist(),
                }
                for own, table in tables.items()
            ]
        # A sum of several classes asks for the same classes in each part.
        stored["model_info"] = self._stored["model_info"]
        return _from_json(stored)


def _spellings(texts: Iterable[str]) -> tuple[str, ...]:
    """Add to the texts of some values what CatBoost makes of booleans and bytes."""
    found = set(texts)
    for text in list(found):
        if re.fullmatch("True|False|b('[^']*'|\"[^\"]*\")", text):
            with suppress(SyntaxError, ValueError):
                value = ast.literal_eval(text)
                found.add(value.decode() if isinstance(value, bytes) else f"{value:d}")
    return tuple(sorted(found))


def _settled(split: Split, sides: dict[Split, bool]) -> bool | None:
    """Return the side of a split, if it follows from those of earlier ones."""
    for other, side in sides.items():
        alike = other.kind == split.kind == NUMBER and other.column == split.column
        if alike and (other.border >= split.border) == side:
            return side
    return sides.get(split)


def _walk(root: Json) -> Iterator[tuple[Json, Way]]:
    """Yield each node, and the way there without the splits that later ones imply."""
    pending: list[tuple[Json, Way]] = [(root, {})]
    while pending:
        yield (entry := pending.pop())
        node, way = entry
        if split := node.get("split"):
            for side, child in (False, node["left"]), (True, node["right"]):
                kept = {
                    s: v for s, v in way.items() if _settled(s, {split: side}) is None
                }
                weight = (
                    root["weight"] - child["weight"] - sum(w for _, w in kept.values())
                )
                pending.append((child, kept | {split: (side, max(weight, 0.0))}))


def _pair_leaves(node: Json) -> None:
    """Halve a leaf whose sibling is none, or CatBoost's SHAP values are wrong."""
    leaves = [side for side in ("left", "right") if "value" in node[side]]
    if len(leaves) == 1:
        half = (leaf := node[leaves[0]]) | {"weight": leaf["weight"] / 2}
        node[leaves[0]] = {"split": node["split"], "left": half, "right": half}


def _bytes_a_leaf(n_outputs: int) -> int:
    return 8 * (n_outputs + 1)  # its values and its weight


def _tables(
    roots: list[Json], n_outputs: int
) -> dict[tuple[Split, ...], HostArray] | None:
    """Return symmetric trees that add up to these, or None if they would be too large.

    A table has an axis of length 2 for each split, and one for the values and the
    weight. Only a leaf's own cell and those beside it get a weight, which is enough for
    SHAP values, and lets CatBoost skip the others when it computes them.
    """
    leaves = defaultdict(list)
    for node, way in (each for root in roots for each in _walk(root)):
        if any(node.get("value", ())):
            leaves[tuple(way)].append((node, list(way.values())))
    size = _bytes_a_leaf(n_outputs) * sum(2 ** len(splits) for splits in leaves)
    if size > MAX_BYTES or any(len(splits) > MAX_SPLITS for splits in leaves):
        return None
    tables = {}
    for splits, own in leaves.items():
        tables[splits] = table = np.zeros((*[2] * len(splits), n_outputs + 1))
        for node, steps in own:
            cell = [int(side) for side, _ in steps]
            table[*cell] += [*node["value"], node["weight"]]
            # With several classes it subtracts the tree's mean in each cell that it
            # visits. So all need a weight, unless that mean is next to 0, as in a rule.
            if n_outputs > 1 and node["weight"] >= MISSING_WEIGHT:
                table[..., -1] += RULE_WEIGHT
            for k, (_, weight) in enumerate(steps):
                table[*cell[:k], 1 - cell[k], *cell[k + 1 :], -1] += weight
    return tables


def _without_symmetry(model: Any, stored: Json) -> Any:
    """Return a model with the same trees as nested nodes, or None if JSON loses any."""
    if any("MeanValue" in name for name in stored.get("ctr_data") or ()):
        return None  # it reads their sums as integers

    def nested(splits: list[Json], values: HostArray, weights: HostArray) -> Json:
        if not splits:
            return {"value": values.tolist(), "weight": float(weights)}
        left, right = (nested(splits[:-1], values[k], weights[k]) for k in (0, 1))
        return {"split": splits[-1], "left": left, "right": right}

    roots, stored = [], dict(stored)
    for tree in stored.pop("oblivious_trees"):
        shape = [2] * len(splits := tree["splits"] or [])
        weights = np.resize(tree.get("leaf_weights", 1.0), shape)
        roots.append(
            nested(splits, np.reshape(tree["leaf_values"], (*shape, -1)), weights)
        )
    rewritten = _from_json(stored | {"trees": roots})
    rewritten.set_leaf_values(model.get_leaf_values())  # reading rounds the last digit
    return rewritten


def _declared(splits: list[Split], own: Json) -> Json:
    """Return the columns of a stored model, with these splits in place of its own."""
    listed = sorted({value for split in splits for value in split.categories})
    hashes, by_column = _hashes(listed), defaultdict(list)
    for split in splits:
        by_column[split.kind, split.column].append(split)
    info: Json = {"float_features": [], "categorical_features": [], "ctrs": []}
    counters: Json = {}
    for column in own["features_info"].get("float_features", ()):
        borders = [s.border for s in by_column[NUMBER, column["flat_feature_index"]]]
        info["float_features"].append(column | {"borders": borders})
    for column in own["features_info"].get("categorical_features", ()):
        j = column["flat_feature_index"]
        column = {key: column[key] for key in column if "feature" in key}
        if values := [hashes[s.categories[0]] for s in by_column[CATEGORY, j]]:
            column["values"] = values
        info["categorical_features"].append(column)
        if sets := [split.categories for split in by_column[SET, j]]:
            ctrs, counted = _counters(column["feature_index"], sets, hashes, own)
            info["ctrs"] += ctrs
            counters |= counted
    return {"features_info": info} | ({"ctr_data": counters} if counters else {})


def _counters(
    index: int, sets: list[tuple[str, ...]], hashes: dict[str, int], own: Json
) -> tuple[list[Json], Json]:
    """Return a CTR for each set of a column's categories, and the table that they read.

    A CTR of the type "Buckets" is the share that one class has of a category's counts.
    Here each set is a class, in which its members count 1. So just they are above 0.
    """
    # A table is known by its columns, and a sum would average two alike. Naming the
    # column once more makes it another table.
    elements = [
        {"cat_feature_index": index, "combination_element": "cat_feature_value"}
    ]
    taken = [json.loads(name) for name in own.get("ctr_data") or ()]
    while (name := {"identifier": elements, "type": "Buckets"}) in taken:
        elements = [*elements, elements[0]]
    members, rows = list(map(set, sets)), list[Any]()
    for value in sorted(set().union(*members)):
        key = 0
        for _ in elements:
            key = HASH_FACTOR * (key + HASH_FACTOR * hashes[value]) % 2**64
        rows += str(key), *(int(value in each) for each in members)
    table = {"hash_map": rows, "hash_stride": len(sets) + 1, "counter_denominator": 0}
    shared: Json = {
        "elements": elements,
        "ctr_type": "Buckets",
        "borders": [0.5 / len(sets)],
    }
    shared |= {"prior_numerator": 0, "prior_denomerator": 0.5, "shift": 0, "scale": 1}
    ctrs = [shared | {"target_border_idx": k} for k in range(len(sets))]
    return ctrs, {json.dumps(name): table}


def _hashes(values: Sequence[str]) -> dict[str, int]:
    """Return CatBoost's signed hash of each value, which it lists only in an export."""
    if not values:
        return {}
    column = {"feature_id": "", "feature_index": 0, "flat_feature_index": 0}
    reader = {
        "features_info": {"categorical_features": [column | {"values": [0]}]},
        "oblivious_trees": [{"splits": [{"split_index": 0}], "leaf_values": [0, 0]}],
    }
    stored = _to_json(_from_json(reader), pool=[[value] for value in values])
    pairs = stored["features_info"]["cat_features_hash"]
    return {each["value"]: (each["hash"] + 2**31) % 2**32 - 2**31 for each in pairs}


def _columns_only(model: Any) -> Json:
    """Describe the columns of a model that may have no JSON form, but for its text."""
    info: Json = {"float_features": [], "categorical_features": []}
    words, text = model.get_cat_feature_indices(), model.get_text_feature_indices()
    for j, name in enumerate(model.feature_names_):
        if j not in text:
            alike = info["categorical_features" if j in words else "float_features"]
            column = {"feature_index": len(alike), "flat_feature_index": j}
            named = {"feature_id": "" if name == str(j) else name, "has_nans": False}
            alike.append(column | named | {"nan_value_treatment": "AsIs"})
    return {"features_info": info, "model_info": {}}


def _copy_metadata(old: Any, joined: Any) -> None:
    """Give a sum the parameters, the classes and the threshold of the user's model."""
    metadata, guid = joined.get_metadata(), joined.get_metadata()["model_guid"]
    for key in list(metadata):
        del metadata[key]
    for key, text in (dict(old.get_metadata()) | {"model_guid": guid}).items():
        metadata[key] = text
    # Programs pass the best iteration on as ntree_end.
    if old.get_best_iteration() == old.tree_count_ - 1 and "training" in metadata:
        history = json.loads(metadata["training"])
        history["metrics"]["best_iteration"] = joined.tree_count_ - 1
        metadata["training"] = json.dumps(history)


@contextmanager
def _temporary_path() -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        yield Path(folder, "model")


def _to_json(model: Any, pool: Any = None) -> Json:
    with _temporary_path() as path:
        model.save_model(str(path), format="json", pool=pool)
        return json.loads(path.read_bytes())


def _from_json(stored: Json) -> Any:
    with _temporary_path() as path:
        path.write_text(json.dumps(stored, ensure_ascii=False), encoding="utf-8")
        return import_module("catboost").CatBoost().load_model(str(path), format="json")
