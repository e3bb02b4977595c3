"""Appending trees to scikit-learn's ``HistGradientBoostingRegressor`` and classifier.

They have no file format and no public way to add a tree. So this module, alone in the
package, uses scikit-learn's private state, as SHAP and skl2onnx do:

- ``_predictors`` has a list of trees for each iteration, each with an array of nodes.
- ``_preprocessor`` moves the categorical columns to the front, and replaces a category
  by its place in a sorted list. Any other value becomes a missing value.
- ``_bin_mapper`` has the codes that the model's own trees know. They read any other
  code as a missing value too, so a category can be added without changing them.
"""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from skboost._llboost.core.objectives import Layout, Objective
from skboost._llboost.models.columns import ColumnReader, is_missing
from skboost._llboost.models.tree import AddedTrees, Cut, Tree
from skboost._llboost.models.writer import LARGEST_VALUE, TableReader, Writer
from skboost._utils.backend import HostArray

N_CODES = 256  # the bits of a node's set of categories


class HistBoostingWriter(Writer):
    """Adds an iteration for each round, and a code for each new category that is cut.

    Attributes
    ----------
    known : dict
        The model's own values of each categorical column, in the order of their codes.
    """

    is_native = True

    def __init__(self, last: Any, objective: Objective) -> None:
        super().__init__(last, objective)
        self.n_outputs = last.n_trees_per_iteration_
        columns = objective.layout.categorical or ()
        lists = _encoder(last).categories_ if columns else []
        self.known = {
            j: tuple(value for value in values.tolist() if not is_missing(value))
            for j, values in zip(columns, lists, strict=True)
        }

    def layout(self) -> Layout:
        return replace(super().layout(), unknown_is_missing=True)

    def reader(self, columns: ColumnReader, is_sparse: bool) -> TableReader:
        categories = {
            j: tuple(dict.fromkeys((*own, *columns.categories[j])))
            for j, own in self.known.items()
        }
        n_own = {j: len(own) for j, own in self.known.items()}
        columns = replace(columns, categories=categories, n_own=n_own)
        return super().reader(columns, is_sparse)

    def add_categories(
        self, reader: TableReader, j: int, values: Sequence[Any]
    ) -> None:
        if _are_numbers(self.known.get(j, ())):  # which leave no place for a word
            values = [value for value in values if isinstance(value, Real)]
        super().add_categories(reader, j, values)

    def write(self, step: AddedTrees, reader: TableReader) -> Any:
        last, categories = self.copy_of_last(), reader.columns.categories
        codes = {}
        for place, (j, own) in enumerate(self.known.items()):
            listed = _encoder(last).categories_[place]
            # Dates would have to be compared in the encoder's own unit.
            if listed.dtype.kind in "mM":
                return None
            if new := categories[j][len(own) :]:
                if len(listed) + len(new) > N_CODES:
                    return None
                listed = _add_categories(last, place, new)
            codes[j] = {value: code for code, value in enumerate(listed.tolist())}
        order = [*codes, *(j for j in range(last.n_features_in_) if j not in codes)]

        def translated(cut: Cut) -> Cut:
            j = int(reader.used[cut.column])
            listed = tuple(codes[j][categories[j][k]] for k in cut.categories)
            return replace(cut, column=order.index(j), categories=listed)

        outputs = step.with_cuts(translated).by_output(self.n_outputs)
        for trees in zip(*outputs, strict=True):
            last._predictors.append([_as_predictor(tree, last) for tree in trees])
        last.max_iter = max(last.max_iter, last.n_iter_)  # as a warm start requires
        return last


def _encoder(model: Any) -> Any:
    return model._preprocessor.named_transformers_["encoder"]


def _are_numbers(values: Sequence[Any]) -> bool:
    return all(isinstance(value, Real) for value in values)


def _add_categories(model: Any, place: int, new: Sequence[Any]) -> HostArray:
    """Give the encoder's column at ``place`` new categories, and return all of them."""
    encoder = _encoder(model)
    old = encoder.categories_[place]
    # NaN has to stay the last one.
    n_present = len(old) - (place in encoder._missing_indices)
    values = [*old[:n_present].tolist(), *new]
    if _are_numbers(values):  # the encoder finds numbers by bisection
        values.sort()
        _recode(model, place, np.searchsorted(values, old[:n_present]))
    values += old[n_present:].tolist()
    listed = np.array(values) if old.dtype != object else np.fromiter(values, object)
    encoder.categories_[place] = listed
    if n_present < len(old):
        encoder._missing_indices[place] = len(listed) - 1
    return listed


def _recode(model: Any, place: int, codes: HostArray) -> None:
    """Replace each code k of a column by ``codes[k]`` in the model's own trees."""
    if np.array_equal(codes, np.arange(len(codes))):
        return
    known = model._bin_mapper.bin_thresholds_
    known[place] = codes[known[place].astype(int)].astype(float)
    for tree in (tree for trees in model._predictors for tree in trees):
        nodes, bitsets = tree.nodes, tree.raw_left_cat_bitsets
        on_column = (nodes["feature_idx"] == place) & (nodes["is_categorical"] == 1)
        for k in nodes["bitset_idx"][on_column]:
            bits = np.unpackbits(bitsets[k].view(np.uint8), bitorder="little")
            bitsets[k] = _bitset(codes[bits[: len(codes)] == 1])
    # A warm start would give the old rows their old codes again.
    model.warm_start = False


def _bitset(codes: Sequence[int] | HostArray) -> HostArray:
    bits = np.isin(np.arange(N_CODES), codes)
    return np.packbits(bits, bitorder="little").view(np.uint32)


def _as_predictor(tree: Tree, model: Any) -> Any:
    """Return a tree of the same private class as the model's own."""
    sample, bitsets = model._predictors[0][0], list[HostArray]()
    nodes = np.zeros(len(tree.cuts), sample.nodes.dtype)
    nodes["count"], means, nodes["gain"] = tree.statistics()
    nodes["is_leaf"] = [cut is None for cut in tree.cuts]
    nodes["value"] = np.where(nodes["is_leaf"], tree.values, means)
    for index, pair in tree.children().items():
        node, cut = nodes[index], tree.cuts[index]
        assert cut is not None
        node["feature_idx"] = cut.column
        nodes["depth"][list(pair)] = node["depth"] + 1
        if cut.categories:  # the listed ones go left here, and missing values right
            node["right"], node["left"] = pair
            node["is_categorical"], node["bitset_idx"] = True, len(bitsets)
            bitsets.append(_bitset(cut.categories))
            continue
        node["left"], node["right"] = pair
        node["missing_go_to_left"] = not cut.missing_right
        node["num_threshold"] = cut.threshold
        # The trees were grown with a finite value in place of infinity. No value is
        # at most NaN, so that threshold sends minus infinity right.
        if not -LARGEST_VALUE <= cut.threshold < LARGEST_VALUE:
            node["num_threshold"] = np.inf if cut.threshold > 0 else np.nan
        # Only a warm start reads this. It rounds the threshold up to the end of a bin.
        edges = model._bin_mapper.bin_thresholds_[cut.column]
        node["bin_threshold"] = np.searchsorted(edges, cut.threshold)
    sets = np.array(bitsets, np.uint32).reshape(-1, N_CODES // 32)
    return type(sample)(nodes, sets, sets.copy())
