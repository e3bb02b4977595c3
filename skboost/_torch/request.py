"""Setting up one call of ``boost_model``, which is this module's only caller.

``Request`` checks the arguments, makes the copy of the model ready for a patch, and
runs the original once on all the data. From then on only the copy's weights change, and
the later steps ask the request what was promised.
"""

import copy
from collections.abc import Iterable
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property, partial
from importlib import import_module
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from torch import nn
from torch.utils.data import IterableDataset

from skboost._llboost.core import constraints
from skboost._llboost.core.change_rate import most_changes
from skboost._llboost.core.links import DecisionLink, Identity, Link, Sigmoid, Softmax
from skboost._llboost.core.refusals import refuse
from skboost._llboost.estimators import LLBoostClassifier, LLBoostRegressor
from skboost._llboost.linear.feature_subspace import FeatureSubspace
from skboost._llboost.models.torch_layer import are_close
from skboost._llboost.roles import unseen_rows
from skboost._llboost.validation import check_must_fix
from skboost._torch.loaders import IndexedSamples, as_loader
from skboost._torch.reading import LayerReader, LayerRows
from skboost._utils.backend import HostArray, cpu_backend
from skboost.exceptions import ConflictError


class Request:
    """What was asked for, and what the original model makes of the data.

    Parameters
    ----------
    original : LayerReader
        Reads the user's model.
    model_copy : torch.nn.Module
        A deep copy of that model, which takes the patch.
    data : tuple
        The protected data, the new data, and the holdout or None.
    booster, must_fix, unfreeze
        As ``boost_model`` takes them.

    Attributes
    ----------
    original, copy : LayerReader
        They read the two models.
    unfrozen : tuple of str
        The names of the modules to train.
    trains : bool
        Whether there is training: for those, or for a last layer that is not plain.
    booster : estimator
        The user's settings, unfitted.
    new, protected, holdout : LayerRows
        The original's rows. ``holdout`` may be None.
    kind, y : Kind, and ndarray of shape (n_new_rows, ...)
        The new rows' targets.
    fixed : ndarray of bool, of shape (n_new_samples,)
        The samples that have to come out right.
    unseen : ndarray of bool, of shape (n_holdout_rows,)
        The rows that count, for their samples are neither protected nor new.
    """

    def __init__(
        self,
        original: LayerReader,
        model_copy: nn.Module,
        data: tuple[Any, Any, Any],
        booster: Any,
        must_fix: Any,
        unfreeze: Any,
    ) -> None:
        self.original, self.unfrozen = original, _check_names(original.model, unfreeze)
        load: Any = IndexedSamples if self.unfrozen else as_loader
        old_data, new_data, holdout = load(data[0]), load(data[1]), data[2]
        self.new = original.gather(new_data)
        self.copy = self._prepare_copy(model_copy)
        self.trains = bool(self.unfrozen) or not self.copy.last.is_plain
        if self.trains and not self.unfrozen:
            load = IndexedSamples
            old_data, new_data = load(old_data), load(new_data)
        if not self.copy.last.is_plain:  # its features may be others than were read
            self.new = original.gather(new_data)
        self._check_is_repeatable(old_data)

        if self.new.labels is None:
            raise ValueError("val_data needs labels: last in a tuple, or as 'labels'.")
        classify = None if booster is None else is_classifier(booster)
        self.kind, self.y = original.targets(self.new.labels, classify)
        default = LLBoostRegressor if self.kind == "values" else LLBoostClassifier
        self.booster: Any = default() if booster is None else booster
        self.preserve = getattr(self.booster, "preserve", "outputs")
        fixed = check_must_fix(must_fix, self.new.n_samples)
        self.fixed = np.zeros(self.new.n_samples, bool) if fixed is None else fixed
        self._check_settings()

        self.holdout: Any = None
        if holdout is not None:
            self.holdout = original.store(load(holdout), "holdout")
        self.protected = self._read_protected(old_data)
        if holdout is not None:
            self.unseen = self._find_unseen()

    def _prepare_copy(self, model: nn.Module) -> LayerReader:
        """Return the copy's reader, which knows whether its last layer is plain."""
        original, reader = self.original, copy.copy(self.original)
        for name in sorted(self.unfrozen):
            _save_with_adapter(model, name)
        name = _save_with_adapter(model, original.last.name)
        layer: Any = model.get_submodule(name)
        run = partial(next(original.batches(self.new.data, "new")).run, model)
        reader.model = model
        reader.last = replace(original.last, name=name, layer=layer).probed(run)
        original.last = replace(original.last, is_affine=reader.last.is_affine)
        return reader

    def _check_is_repeatable(self, data: Any) -> None:
        """Refuse at once if the first protected batch gives the copy other features."""
        first, again = (next(self.copy.batches(data, "protected")) for _ in range(2))
        if isinstance(getattr(data, "dataset", None), IterableDataset):
            again = first  # a stream may shuffle
        old = self.original.read(first, "protected").features
        new = self.copy.read(again, "protected").features
        if not are_close(new, old, self.original.last.eps):
            raise ValueError(
                "A copy of the model gives the protected data other outputs than the "
                "model did, so nothing can be guaranteed. Switch off random "
                "augmentation, and whatever is random in eval mode. If the model has a "
                "forward that was set on the instance, move that code to a subclass."
            )

    def _check_settings(self) -> None:
        """Refuse the settings that do not go with training, or without it."""
        booster, max_drift = self.booster, self.booster.max_drift
        holds_out = self.trains and not self.fixed.all()
        default = type(booster)().validation_fraction
        if booster.validation_fraction != default and not holds_out:
            refuse(
                "validation_fraction", "only fixes" if self.trains else "no training"
            )
        if not self.trains:
            return
        asked = {
            "outputs": max_drift == 0 or (self.preserve == "outputs" and not max_drift),
            "rank": booster.rank is not None,
            "random": booster.solver == "random",
            "gamma=0": booster.gamma == 0,
            "new_classes='add'": getattr(booster, "new_classes", None) == "add",
        }
        refuse("training", *filter(asked.get, asked), cause=self.why_trained())

    def why_trained(self) -> str:
        """Begin a message with the reason that there is training."""
        if (last := self.copy.last).is_plain:
            return "With unfreeze,"
        how = "tied to another use" if last.is_affine else "more than an affine map"
        return f"The last layer is {how}, so it has to be trained. In training,"

    def _read_protected(self, data: Any) -> LayerRows:
        """Store the protected features, or just their summary if that will do.

        It will for a null space and for squared drift. Labels, a classifier's
        divergence, ``max_drift`` and a holdout's copies of them all need the rows.
        """
        booster = self.booster
        keeps_outputs = self.preserve == "outputs" and booster.rank is None
        needs_rows = self.kind != "values" and not keeps_outputs
        if needs_rows or self.holdout is not None or booster.max_drift is not None:
            return self.original.store(data)
        features = (rows.features for rows in self.original.stream(data, "protected"))
        summary = FeatureSubspace.from_batches(features, device=booster.device)
        return LayerRows(data, summary, np.zeros(0, dtype=int), 0)

    def _find_unseen(self) -> HostArray:
        """Mark the holdout's rows whose samples are neither protected nor new."""
        keys = map(_sample_keys, (self.holdout, self.protected, self.new))
        samples = np.unique(self.holdout.samples)[unseen_rows(*keys)]
        if self.booster.max_change_rate is not None:  # raise now if they are too few
            most_changes(len(samples), self.booster.max_change_rate)
        return np.isin(self.holdout.samples, samples)

    @cached_property
    def tolerance(self) -> float:
        """The change that does not count as one: that of sums in float32, and more."""
        targets = np.abs(self.y).max() if self.kind == "values" else 0.0
        return float(1e-4 * max(self.original.largest, targets))

    @cached_property
    def rounding(self) -> float:
        """What the model's own precision, or another batch, may move a score by."""
        return max(self.original.last.eps, 1e-5) * self.original.largest

    @property
    def link(self) -> Link:
        """The link of the copy's last layer, which may have gained classes."""
        if self.kind == "values":
            return Identity()
        several = self.copy.last.layer.out_features > 1
        return Softmax() if self.kind == "classes" and several else Sigmoid()

    def targets(self, y: HostArray) -> HostArray:
        """Lay targets out as the link takes them, with a column for each row."""
        encoded = y.astype(int) if self.kind == "classes" else y.reshape(len(y), -1)
        return self.link.targets(encoded, self.copy.last.layer.out_features)

    def _margin_or(self, default: float) -> float:
        return default if self.booster.margin == "auto" else float(self.booster.margin)

    @property
    def promises(self) -> tuple[constraints.Constraint, ...]:
        """What protected rows are promised, short of keeping their very outputs."""
        link, promises = self.link, list[constraints.Constraint]()
        if isinstance(link, DecisionLink) and self.preserve != "outputs":
            has_margin = self.booster.solver == "convex"
            margin = self._margin_or(constraints.KEPT_MARGIN) * has_margin
            rounding = max(self.tolerance, self.rounding)
            promises.append(constraints.KeepLabels(link, margin, rounding))
        if self.booster.max_drift:
            promises.append(constraints.MaxDrift(self.booster.max_drift, self.rounding))
        return tuple(promises)

    def fix(self, scores: HostArray, y: HostArray, slack: float = 0.0) -> Any:
        """Return the promise that some rows come out right, as ``y``.

        They have the ``scores`` now, of shape (n_outputs, n_rows). A label may miss its
        margin by ``slack``.
        """
        link, y, backend = self.link, self.targets(y), cpu_backend(0)
        if not isinstance(link, DecisionLink):
            return constraints.FixValues(y - scores, y, self.tolerance, backend)
        margin = max(self._margin_or(constraints.FIXED_MARGIN) - slack, 0)
        margins = np.full(scores.shape[1], margin)
        return constraints.FixLabels(link, scores, y, margins, self.rounding, backend)

    def fit(self, rows: Any = slice(None), fixes: bool = True, **settings: Any) -> Any:
        """Fit a clone of the booster to the original's last layer, on some new rows.

        ``settings`` hold for this fit alone. Without a holdout among them, the change
        rate is left to the caller, who counts it on the real copy.
        """
        booster, samples = self.booster, self.new.samples[rows]
        settings["protect"] = self.protected.features
        settings["validation_fraction"] = type(booster)().validation_fraction
        if "holdout" not in settings:
            settings["max_change_rate"] = None
        head = self.original.last.head(self.kind)
        fitted = clone(booster).set_params(estimator=head, **settings)
        fitted._is_limited_later = booster.max_change_rate is not None
        # The tokens of one text are held out together.
        groups = samples if self.original.last.layout == "tokens" else None
        must_fix = self.fixed[samples] if fixes and self.fixed.any() else None
        try:
            X, y = self.new.features[rows], self.y[rows]
            fitted.fit(X, y, groups=groups, must_fix=must_fix)
        except ConflictError as error:  # it names rows, and the user knows samples
            protected = self.protected.samples[error.protected_rows]
            error.rows = np.unique(samples[error.rows])
            error.protected_rows = np.unique(protected)
            raise
        del fitted._is_limited_later
        fitted._rounds = None  # it keeps no data
        return fitted.set_params(**{name: getattr(booster, name) for name in settings})


def _sample_keys(rows: LayerRows) -> HostArray:
    """Return some features of each sample, too coarse to depend on its batch."""
    stride = max(1, rows.features.shape[1] // 64)
    return np.round(1024 * np.arcsinh(rows.features[:, ::stride][rows.last_rows()]))


def _check_names(model: nn.Module, unfreeze: Any) -> tuple[str, ...]:
    """Return the names in ``unfreeze``, which have to be modules with weights."""
    if unfreeze is None:
        return ()
    several = isinstance(unfreeze, Iterable) and not isinstance(unfreeze, str)
    names = list(unfreeze) if several else [unfreeze]
    modules = dict(model.named_modules(remove_duplicate=False))
    known = [name for name, module in modules.items() if _float_weights(module)]
    for name in names:
        if not isinstance(name, str):
            raise ValueError(
                f"unfreeze takes names from model.named_modules(), not {name!r:.40}."
            )
        if name in modules and name not in known:
            raise ValueError(f"The module {name!r} has no weights to train.")
        if name not in known:
            endings = [each for each in known if each.endswith(f".{name}")]
            near = endings[-5:] or get_close_matches(name, known, 5, 0.4) or known[-5:]
            raise ValueError(
                f"The model has no module {name!r} to unfreeze. The nearest names in "
                f"model.named_modules() are {near}."
            )
    return tuple(dict.fromkeys(names))


def trainable_weights(model: nn.Module, name: str) -> list[nn.Parameter]:
    """Return a module's weights, or only those of its PEFT adapters if it has any."""
    weights = _float_weights(model.get_submodule(name))
    in_adapters = _adapter_weights(model)
    return [weight for weight in weights if weight in in_adapters] or weights


def _float_weights(module: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in module.parameters() if weight.is_floating_point()]


def _adapter_weights(model: nn.Module) -> set[nn.Parameter]:
    """Return the weights of PEFT adapters, which have an adapter's name in theirs."""
    adapters = {a for m in model.modules() for a in getattr(m, "peft_config", ())}
    return {w for key, w in model.named_parameters() if adapters & set(key.split("."))}


def _save_with_adapter(model: nn.Module, name: str) -> str:
    """Put a module in a PEFT model's ``modules_to_save``, unless it has an adapter.

    ``save_pretrained`` writes nothing else. PEFT wraps such a module, and runs a copy
    of it while the adapter is active. Return the name of the module that runs.
    """
    module = model.get_submodule(name)
    owner: Any = next((m for m in model.modules() if hasattr(m, "peft_config")), None)
    if owner is None or _adapter_weights(model) & set(module.parameters()):
        return name
    base = getattr(owner, "get_base_model", lambda: owner)()
    keys = {each: key for key, each in base.named_modules()}
    if (key := keys.get(module)) is None:  # it is no part of what PEFT saves
        return name
    # On loading, PEFT takes every module that has this name somewhere in its own.
    if any(f".{key}." in f".{other}."[1:] for other in keys.values()):
        raise ValueError(
            f"PEFT could not save a patch of the module {key!r}, for other modules "
            "have that name too. Call merge_and_unload() first."
        )
    wrapper = import_module("peft.utils").ModulesToSaveWrapper
    active = getattr(owner, "active_adapters", list(owner.peft_config))
    adapter = (active() if callable(active) else active)[0]
    parent, _, child = key.rpartition(".")
    setattr(base.get_submodule(parent), child, wrapper(module, adapter).eval())
    config = owner.peft_config[adapter]
    config.modules_to_save = [*(config.modules_to_save or ()), key]
    return f"{name}.modules_to_save.{adapter}"
