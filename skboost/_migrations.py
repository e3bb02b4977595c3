"""All that opens what earlier releases pickled.

A pickle names each object's class by its path, and holds the object's attributes, which
are its *state*. Both may change between releases, and this module makes up for it, so
that no other code has to know of earlier releases:

- ``OLD_PATHS`` says where a class has gone. ``import skboost`` registers them.
- ``CONVERSIONS`` turns an earlier state into today's. ``MigratesOnLoad`` runs them
  once, on loading, and stamps new pickles with ``FORMAT``.

So when a pickled class moves, add it to the first table. When its state changes after a
release, raise ``FORMAT`` and add a function to the second. tests/released checks both
on pickles that each release's own code writes.
"""

import copy
import inspect
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from types import ModuleType
from typing import Any, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np

FORMAT = 4
State: TypeAlias = dict[str, Any]

# For each old module, where it is now, or else where each of its classes is, all below
# ``skboost``. A module that is still there gets imported with skboost, so it must not
# need an extra such as torch.
OLD_PATHS: dict[str, str | dict[str, str]] = {
    "_changes": "_compare.report",
    "_changes.report": "_compare.report",
    "_llboost.feature_subspace": "_llboost.linear.feature_subspace",
    "_llboost.heads.corrected": "_llboost.models.corrected",
    "_llboost.heads.kernel.models": {
        "CorrectedClassifier": "_llboost.models.corrected:CorrectedClassifier",
        "CorrectedRegressor": "_llboost.models.corrected:CorrectedRegressor",
        "Correction": "_llboost.kernel.features:Correction",
    },
    "_llboost.heads.kernel.points": "_llboost.kernel.features",
    "_llboost.heads.linear": "_llboost.models.linear_models",
    "_llboost.heads.linear.models": "_llboost.models.linear_models",
    "_llboost.heads.linear.probing": "_llboost.linear.affine",
    "_llboost.heads.objectives.record": "_llboost.core.objectives",
    "_llboost.heads.probing": "_llboost.linear.affine",
    "_llboost.heads.table": {"Columns": "_llboost.models.columns:ColumnReader"},
    "_llboost.heads.trees.boosters": "_llboost.models.boosters",
    "_llboost.heads.trees.reading": "_llboost.models.writer",
    "_llboost.heads.trees.rules": "_llboost.trees.rules",
    "_llboost.linear": {
        name: f"_llboost.models.linear_models:{name}"
        for name in ("LinearClassifier", "LinearRegressor", "logistic_link")
    },
    "_llboost.probing": "_llboost.linear.affine",
    "_llboost.solvers.trees.tree": "_llboost.models.tree",
    "_plotting.change_rate": "_plotting.llboost",
    "_plotting.changes": "_plotting.llboost",
    "_star.bins": {"Bins": "_star.trees:TreeBins"},
    "_star.coding": "_star.members",
    "_star.columns": {"Columns": "_star.columns:ColumnKinds"},
    "_star.default_net": {"FoldNets": "_star.torch_modules:FoldNets"},
    "_star.features": {"Features": "_star.features:NetFeatures"},
    "_star.inputs": {"Categories": "_star.columns:ColumnKinds"},
    "_star.level_means": {"LevelMeans": "_star.features:TargetEncoding"},
    "_star.members": {
        "FoldAverage": "_star.torch_modules:FoldAverage",
        "MemberClassifier": "_star.own_net:MemberClassifier",
        "MemberRegressor": "_star.own_net:MemberRegressor",
    },
    "_star.numpy_net": "_star.members",
}


def register_old_paths() -> None:
    """Let pickle find each class under its old path, and import it only then."""
    for path, classes in OLD_PATHS.items():
        name = f"skboost.{path}"
        try:
            module = import_module(name)
        except ModuleNotFoundError:
            module = sys.modules[name] = ModuleType(name)
        vars(module)["__getattr__"] = partial(_find_moved, name, classes)


def _find_moved(module: str, classes: str | dict[str, str], name: str) -> Any:
    if isinstance(classes, str) and not name.startswith("_"):
        return _find(f"{classes}:{name}")
    if isinstance(classes, str) or name not in classes:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return _find(classes[name])


def _find(path: str) -> Any:
    """Return a class by its path. The classes import this module, so it cannot."""
    return pkgutil.resolve_name(f"skboost.{path}")


class MigratesOnLoad:
    """Stamps a pickle with its format, and converts an earlier one on loading.

    A parameter that is newer than a pickle gets its default, or ``repr``, ``clone`` and
    ``fit`` would fail. What a ``cached_property`` has built is never pickled. List this
    class before the other bases.
    """

    def __getstate__(self) -> State:
        state: Any = super().__getstate__()
        return {"_format": FORMAT} | {
            name: value
            for name, value in state.items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }

    def __setstate__(self, state: State) -> None:
        state = dict(state)
        # Formats 1 to 3 have no stamp. Their conversions tell them apart by the state.
        stored = state.pop("_format", 1)
        if stored > FORMAT:
            raise ValueError(
                f"This {type(self).__name__} was pickled in format {stored}, and this "
                f"version of skboost reads up to {FORMAT}. Upgrade skboost."
            )
        restore = getattr(super(), "__setstate__", vars(self).update)
        for old in range(stored, FORMAT):
            for kind in type(self).__mro__:
                convert = CONVERSIONS[old].get(kind.__name__)
                if convert and issubclass(kind, MigratesOnLoad):
                    convert(self, state)
        for parameter in inspect.signature(type(self)).parameters.values():
            if parameter.default is not parameter.empty:
                state.setdefault(parameter.name, parameter.default)
        restore(state)


def _rename(_: Any, state: State, **new_names: str) -> None:
    """Rename attributes, given as ``old="new"``."""
    for old in new_names.keys() & state.keys():
        state[new_names[old]] = state.pop(old)


# An object's parts are loaded, and so converted, before the object itself.


def _llboost_3(_: Any, state: State) -> None:
    """Add what a fit of any earlier format would have set."""
    if "estimator_" in state:
        for name in "change_rate_", "change_rate_bound_", "change_path_":
            state.setdefault(name, None)
        state |= {"n_trees_": 0, "rules_": ()} | state
        state["rules_"] = _find("_llboost.trees.rules:Rules")(state["rules_"])
    if rounds := state.get("_rounds"):  # the pickle holds them, so later ones may too
        checksum = _find("_llboost.roles:checksum")(state["protect"])
        state["_rounds"] = rounds | {"checksum": checksum, "in_pickles": True}
        state["_rounds"]["rules"] = []  # their boxes could overlap, so they are redrawn


def _corrected_2(corrected: Any, state: State) -> None:
    """Turn a correction of a whole Pipeline into a Pipeline with a corrected end."""
    if state.pop("log", False):
        state["response"] = "exp"
    unwrapped = _find("_llboost.models.wrappers:unwrap")(state["model"], targets=False)
    layers = unwrapped.layers
    if unwrapped.thresholded is not None:  # which was corrected as a whole
        layers = layers[: layers.index(unwrapped.thresholded) + 1]
    if (outer := type(unwrapped)(layers)).steps:
        state.pop("_sklearn_version", None)
        last = type(corrected)(**state | {"model": outer.last})
        pipeline = outer.around(last, copier=copy.copy)
        corrected.__class__ = type(pipeline)
        state.clear()
        state |= pipeline.__getstate__()


@dataclass
class _ColumnsByType:
    """Reads rows for format 2's kernels, which did not store which columns are text."""

    names: tuple[str, ...] | None
    words: list[list[str]]

    def split(self, X: Any) -> tuple[Any, Any]:
        table = _find("_llboost.models.columns:arranged")(X, self.names)
        if not isinstance(table, nw.DataFrame):
            numbers = _find("_utils.containers:as_dense")(table).astype(float)
            return numbers, numbers[:, :0]
        numeric, codes = [], list[list[int]]()
        for column in table.iter_columns():
            if column.dtype.is_numeric() or column.dtype == nw.Boolean:
                numeric.append(column.cast(nw.Float64).to_numpy())
            else:
                index = {word: k for k, word in enumerate(self.words[len(codes)])}
                text = np.where(column.is_null(), "", np.array(column.to_list(), str))
                codes.append([index.get(word, -1) for word in text])
        shape = -1, len(table)
        return np.reshape(numeric, shape).T, np.reshape(codes, shape).T


def _standardiser_2(_: Any, state: State) -> None:
    names = state.pop("names", None)
    if state.get("columns") is None:
        words = [each.tolist() for each in state["categories"]]
        state["columns"] = _ColumnsByType(names, words)
        state["categories"] = [np.arange(len(each)) for each in words]


def _tree_correction_3(_: Any, state: State) -> None:
    """Rename the cuts' attribute. Those trees compared values in float32."""
    reader = state["reader"].__dict__
    del reader["zero_gaps"]
    reader.update(fills={}, ordered=(), dtype=np.float32)
    for each in state["trees"].rounds:
        cuts = [cut for cut, _ in each.box]
        for tree in each.trees:
            vars(tree)["is_rule"] = each.row is not None
            cuts += filter(None, tree.cuts)
        for cut in cuts:
            _rename(cut, vars(cut), gap_right="missing_right")


def _star_module_1(member: Any, state: State) -> None:
    """Move the scalings of X and y into the outer layers of format 1's default net."""
    scaling = vars(state["coding"]).get("format_1_scaling")
    if scaling is not None:
        module = copy.deepcopy(state["module"]).double()
        targets = state["coding"].scaling
        first, last = (
            [parameter.detach().numpy() for parameter in layer.parameters()]
            for layer in (module[1], module[-1])
        )
        first[0] /= scaling.scale.ravel()
        first[1] -= first[0] @ scaling.shift.ravel()
        last[0] *= np.reshape(targets.scale, (-1, 1))
        last[1][:] = targets.undo(last[1])
        state |= {"module": module, "dtype": module[1].weight.dtype}


def _star_module_2(member: Any, state: State) -> None:
    """Turn format 2's default net, a torch module, into a member of NumPy arrays."""
    if (coding := state["coding"]).features is not None:
        module = copy.deepcopy(state["module"]).double()  # it predicted in float64
        weights, biases, linear = module.to_arrays()
        state.clear()
        state.update(weights=weights, biases=biases, linear=linear)
        state.update(coding=coding, mix=module.mix)
        kind = "NetRegressor" if coding.classes is None else "NetClassifier"
        member.__class__ = _find(f"_star.members:{kind}")


def _star_fold_nets_2(_: Any, state: State) -> None:
    """Turn the positions of the ramps' columns into indicators."""
    if (owners := state["_buffers"].pop("owners", None)) is not None:
        one_hot = import_module("torch.nn.functional").one_hot(owners, state["n_plain"])
        state["_buffers"]["ramp_owners"] = one_hot[state["n_plain"] :].float()


def _star_columns_2(_: Any, state: State) -> None:
    """Read the levels from scikit-learn's ``OrdinalEncoder``."""
    if "encoder" in state:
        mask, encoder = state.pop("mask"), state.pop("encoder")
        found = iter(encoder.categories_ if encoder else ())
        levels = [[v for v in next(found) if v == v] if m else None for m in mask]
        state.update(levels=levels, empty=np.zeros_like(mask), names=None)


def _star_features_2(_: Any, state: State) -> None:
    """Read the scales and the levels from scikit-learn's transformers."""
    if "scaler" not in state:
        return
    scaler, one_hot = state.pop("scaler"), state.pop("one_hot")
    del state["owners"]
    state["median"] = scaler[0].statistics_ if scaler else np.empty(0)
    state["mean"] = scaler[1].mean_ if scaler else np.empty(0)
    state["scale"] = scaler[1].scale_ if scaler else np.empty(0)
    state["level_means"] = _find("_star.features:TargetEncoding")(np.arange(0), [])
    state["levels"], assign = [], _find("_star.features:assign_indicators")
    for index, codes in enumerate(one_hot.categories_ if one_hot else ()):
        rare = one_hot.infrequent_categories_[index]
        state["levels"].append(assign(codes, codes[:0] if rare is None else rare))


def _star_coding_3(coding: Any, state: State) -> None:
    """Rename the parts. ``inputs`` was the features, or else a ``Scaling`` of X."""
    _rename(coding, state, categories="columns", outputs="scaling")
    inputs = state.pop("inputs")
    if hasattr(inputs, "centre"):
        state["features"] = inputs
    elif np.ndim(inputs.scale):
        state["format_1_scaling"] = inputs  # for _star_module_1


def _star_intervals_3(_: Any, state: State) -> None:
    """Count the distinct rows, as that release did. It did not store their groups."""
    state["n_effective"] = len(state["scores"])


def _star_bins_3(bins: Any, state: State) -> None:
    """Replace the levels' mean targets by their bins."""
    state |= vars(bins.from_means(means=state.pop("level_means"), **state))


def _star_trees_3(_: Any, state: State) -> None:
    """Turn scikit-learn's boosted trees into arrays."""
    read = _find("_star.tree_arrays:TreeArrays").read
    columns, n_outputs = state["bins"].columns, state["coding"].n_outputs
    state["arrays"] = read(state.pop("models"), columns, n_outputs)


def _star_ensemble_2(_: Any, state: State) -> None:
    if "estimators_" in state:
        state.setdefault("_intervals", None)


# For each format, the functions that turn its state into the next one's, by today's
# name of the class or of a base. Each is given the empty object, and changes the state.
CONVERSIONS: dict[int, dict[str, Callable[[Any, State], None]]] = {
    1: {"ModuleMember": _star_module_1},
    2: {
        "BaseStarEnsemble": _star_ensemble_2,
        "ColumnKinds": _star_columns_2,
        "Corrected": _corrected_2,
        "FoldNets": _star_fold_nets_2,
        "ModuleMember": _star_module_2,
        "NetFeatures": _star_features_2,
        "Standardiser": _standardiser_2,
    },
    3: {
        "BaseLLBoost": _llboost_3,
        "Coding": _star_coding_3,
        "Layout": partial(_rename, gap="missing_as", absent_is_gap="absent_is_missing"),
        "Intervals": _star_intervals_3,
        "NetFeatures": partial(
            _rename, has_gaps="has_missing", level_means="target_encoding"
        ),
        "Rule": lambda _, state: state.update(name=state["position"]),
        "TreeBins": _star_bins_3,
        "TreeCorrection": _tree_correction_3,
        "TreesMember": _star_trees_3,
    },
}
