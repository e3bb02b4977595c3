"""Append trees to a LightGBM booster, through its text model."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from skboost._llboost.solvers.trees.tree import Cut, Tree

# The bits of a node's decision_type. The next two say which values are missing.
CATEGORICAL, DEFAULT_LEFT = 1, 2
# With NONE a gap is read as 0, with ZERO a 0 is a gap too, and with NAN they differ.
NONE, ZERO, NAN = 0, 1, 2
END = "end of trees\n"


def missing_types(text: str) -> defaultdict[int, int]:
    """Return what is missing in each column that the model compares with thresholds.

    Any other column gets what the model's parameters ask for.
    """
    usual = ZERO if "[zero_as_missing: 1]" in text else NAN
    usual = NONE if "[use_missing: 0]" in text else usual
    types = defaultdict[int, int](lambda: usual)
    columns, decisions = (
        map(int, " ".join(re.findall(f"^{key}=(.*)", text, re.MULTILINE)).split())
        for key in ("split_feature", "decision_type")
    )
    for column, decision in zip(columns, decisions, strict=True):
        if not decision & CATEGORICAL:
            types[column] = max(types.get(column, NONE), decision >> 2)
    return types


def with_trees(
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
        # LightGBM sends the listed categories left, and gaps right.
        pairs.append(pair[::-1] if cut.categories else pair)
        thresholds.append(len(bitsets) if cut.categories else cut.threshold)
        kind = CATEGORICAL if cut.categories else DEFAULT_LEFT * (not cut.gap_right)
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
