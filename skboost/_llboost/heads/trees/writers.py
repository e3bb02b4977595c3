"""How each kind of model reads added trees, and takes them in."""

import copy
import math
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from sklearn.ensemble import GradientBoostingClassifier, GradientBoostingRegressor

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.heads import objectives, wrappers
from skboost._llboost.heads.objectives import Layout
from skboost._llboost.heads.scores import ScoredModel
from skboost._llboost.heads.table import Columns
from skboost._llboost.heads.trees import lightgbm_text, sklearn_stages, xgboost_json
from skboost._llboost.heads.trees.reading import TableReader, TreeCorrection
from skboost._llboost.solvers.trees.tree import AddedTrees, Cut, Tree


class Writer:
    """Serves any model, with one of ours that adds the trees to it."""

    #: The precision in which the added trees will compare values with thresholds.
    dtype: ClassVar[type] = np.float64

    def __init__(self, scored: ScoredModel) -> None:
        self.scored = scored

    def layout(self) -> Layout:
        """Return how the added trees will read their columns."""
        return replace(self.scored.objective.layout, float32=self.dtype is np.float32)

    def reader(self, columns: Columns, used: HostArray, is_sparse: bool) -> TableReader:
        """Return what makes a table in which the added trees see no more than that."""
        layout = columns.layout
        same = [0.0] * (is_sparse and layout.absent_is_gap) + [
            layout.missing,
            layout.gap,
        ]
        fill = next((value for value in same if not math.isnan(value)), None)
        numeric = set(used.tolist()) - set(columns.categories)
        fills = {} if fill is None else dict.fromkeys(numeric, fill)
        return TableReader(columns, used, fills, dtype=self.dtype)

    def copy_of_last(self) -> Any:
        """Return a copy of the model's last step."""
        return copy.deepcopy(self.scored.last)

    def scores(self, X: Any) -> HostArray:
        """Return what the trees will be added to: (n_outputs, n_rows)."""
        return self.scored.scores(X)

    def other_reading(self, model: Any, X: Any) -> HostArray | None:
        """Return the scores that a model's file can also give, if it has two sets."""
        return None

    def write(self, step: AddedTrees, reader: TableReader) -> Any:
        """Return a copy of the user's model, with the trees."""
        correction = TreeCorrection(reader, step, self.scored.n_outputs)
        return self.scored.corrected(correction, own=True)

    def _in_own_terms(self, step: AddedTrees, reader: TableReader) -> list[list[Tree]]:
        """Return each output's trees with the model's own columns and codes."""
        # A library's code of a category is its place in the model, or else itself.
        codes: dict[int, Any] = {
            j: range(len(values)) if reader.columns.n_own[j] else values
            for j, values in reader.columns.categories.items()
        }

        def translated(cut: Cut) -> Cut:
            column = int(reader.used[cut.column])
            listed = tuple(int(codes[column][index]) for index in cut.categories)
            if (fill := (reader.fills or {}).get(column)) is not None:
                right = cut.goes_right(np.array([fill], self.dtype)).item()
                cut = replace(cut, gap_right=right)
            return replace(cut, column=column, categories=listed)

        return step.with_cuts(translated).by_output(self.scored.n_outputs)

    def _refuse(self, mode: str, reason: str) -> ValueError:
        return ValueError(
            f"Trees cannot be added to a model with {mode}: {reason}. Give "
            "kernel='laplacian', which patches any model."
        )


class XGBoostWriter(Writer):
    """Serves XGBoost's boosted trees, DART and random forests."""

    dtype = np.float32

    def __init__(self, scored: ScoredModel) -> None:
        super().__init__(scored)
        document = xgboost_json.document_of(xgboost_json.booster_of(scored.last))
        trees = xgboost_json.forest_of(document)["trees"]
        if any(int(tree["tree_param"]["size_leaf_vector"]) > 1 for tree in trees):
            raise self._refuse(
                "multi_strategy='multi_output_tree'", "its leaves hold vectors"
            )

    def scores(self, X: Any) -> HostArray:
        if self.scored.classes is not None:
            return super().scores(X)
        # Since 3.4, predict sorts each row's quantiles, after the trees are summed.
        return objectives.raw_scores(self.scored.last, self.scored.inputs(X)).T

    def other_reading(self, model: Any, X: Any) -> HostArray | None:
        """Use all trees if the model stops at the best round, and the reverse."""
        last = wrappers.all_layers(model)[-1]
        booster = xgboost_json.booster_of(last)
        n_best = int(booster.attr("best_iteration") or -1) + 1
        if n_best in (0, booster.num_boosted_rounds()):
            return None
        margins = booster.inplace_predict(
            self.scored.inputs(X),
            iteration_range=(0, 0 if hasattr(last, "get_booster") else n_best),
            predict_type="margin",
            missing=self.scored.objective.layout.missing,
        )
        return margins.reshape(len(margins), -1).T.astype(np.float64)

    def write(self, step: AddedTrees, reader: TableReader) -> Any:
        last = self.copy_of_last()
        booster = xgboost_json.booster_of(last)
        outputs = self._in_own_terms(step, reader)
        # Loading resets what only training needs, such as the monotone columns.
        config = booster.save_config()
        booster.load_model(xgboost_json.with_trees(booster, outputs))
        booster.load_config(config)
        return self.scored.around(last)


class LightGBMWriter(Writer):
    """Serves LightGBM's boosted trees and DART, and lets them learn new categories."""

    def __init__(self, scored: ScoredModel) -> None:
        super().__init__(scored)
        # The text ends at the best iteration, as predictions do.
        self._text = scored.last.booster_.model_to_string()
        if "\naverage_output\n" in self._text:
            raise self._refuse(
                "boosting_type='rf'",
                "it averages its trees, so one more would move every output",
            )
        if str(getattr(scored.last, "pred_early_stop", "")).lower() in ("true", "1"):
            raise self._refuse("pred_early_stop", "predict would stop before them")

    def reader(self, columns: Columns, used: HostArray, is_sparse: bool) -> TableReader:
        reader, categories = (
            super().reader(columns, used, is_sparse),
            columns.categories,
        )
        types = lightgbm_text.missing_types(self._text)
        zeros = {
            j: 0.0 for j in types.keys() - categories if types[j] == lightgbm_text.NONE
        }
        # The model compares ordered categories' codes, so a new one can get none.
        ordered = {
            j: categories[j][:n]
            for j, n in columns.n_own.items()
            if n and j not in (columns.layout.categorical or ())
        }
        return replace(
            reader,
            columns=replace(columns, categories=categories | ordered),
            fills=zeros | (reader.fills or {}),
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
        if any(columns.n_own.values()):
            levels = [own and next(longer) for own in levels]
        outputs = self._in_own_terms(step, reader)
        booster.model_from_string(lightgbm_text.with_trees(self._text, outputs, levels))
        # Programs pass this on as num_iteration. It has no public setter.
        if getattr(last, "_best_iteration", None):
            last._best_iteration = booster.current_iteration()
        if self.scored.last.booster_.best_iteration > 0:
            booster.best_iteration = booster.current_iteration()
        return self.scored.around(last)


class StagesWriter(Writer):
    """Serves scikit-learn's ``GradientBoostingRegressor`` and its classifier."""

    dtype = np.float32

    def layout(self) -> Layout:
        return replace(super().layout(), categorical=())

    def write(self, step: AddedTrees, reader: TableReader) -> Any:
        last = self.copy_of_last()
        sklearn_stages.add_stages(last, self._in_own_terms(step, reader))
        return self.scored.around(last)


def writer_for(scored: ScoredModel) -> Writer:
    """Return the writer that keeps the model's kind, if there is one."""
    library = objectives.library_of(last := scored.last)
    if library == "xgboost" and not xgboost_json.is_linear(last):
        return XGBoostWriter(scored)
    if library == "lightgbm":
        return LightGBMWriter(scored)
    if isinstance(last, GradientBoostingRegressor | GradientBoostingClassifier):
        return StagesWriter(scored)
    return Writer(scored)
