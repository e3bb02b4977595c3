"""Part of ``boost_model``: request."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property, partial
from importlib import import_module
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.metrics import get_scorer
from torch import nn
from torch.utils.data import IterableDataset

from skboost._llboost.core.constraints import (
    FIXED_MARGIN,
    KEPT_MARGIN,
    Constraint,
    FixLabels,
    FixValues,
    KeepLabels,
    MaxDrift,
)
from skboost._llboost.core.links import DecisionLink, Identity, Link, Sigmoid, Softmax
from skboost._llboost.estimators import LLBoostClassifier, LLBoostRegressor
from skboost._llboost.linear.feature_subspace import FeatureSubspace
from skboost._llboost.models.torch_layer import (
    LastLayer,
    are_close,
    drop_shared_forwards,
)
from skboost._llboost.roles import Classification, Regression, unseen_rows
from skboost._llboost.validation import check_must_fix
from skboost._torch.batches import Batch, Kind, read_targets
from skboost._torch.loaders import Samples, as_loader
from skboost._torch.reading import LayerRows, Reader, last_rows
from skboost._utils.backend import HostArray, cpu_backend
from skboost._utils.rates import most_changes
from skboost.exceptions import ConflictError


@dataclass(frozen=True)
class Stored:
    """Data, the original's features of it or their summary, and each row's sample.

    Of a holdout, only the ``counted`` rows are neither protected nor new.
    """

    data: Iterable[Any]
    features: Any
    owners: HostArray
    counted: Any = None


@dataclass(frozen=True)
class Request:
    """What was asked for.

    ``copy`` reads the model that takes the patch, which is all that changes.
    ``booster`` is unfitted. ``new`` has the rows of ``new_data``, with the targets
    ``y``, and ``fixed`` marks its samples that have to come out right.
    """

    original: Reader
    copy: Reader
    booster: Any
    kind: Kind
    new_data: Iterable[Any]
    new: LayerRows
    y: HostArray
    fixed: HostArray
    protected: Stored
    holdout: Stored | None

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
    def is_half(self) -> bool:
        """Whether the model computes in 16 bits, by its weights or by autocast."""
        return self.original.last.eps > 1e-4

    @property
    def link(self) -> Link:
        """The link of the copy's last layer, which may have gained classes."""
        if self.kind == "values":
            return Identity()
        several = self.copy.last.layer.out_features > 1
        return Softmax() if self.kind == "classes" and several else Sigmoid()

    def targets(self, y: HostArray) -> HostArray:
        """Lay targets out as the link takes them."""
        encoded = y.astype(int) if self.kind == "classes" else y.reshape(len(y), -1)
        return self.link.targets(encoded, self.copy.last.layer.out_features)

    def margin_or(self, default: float) -> float:
        """Return the booster's margin, or else ``default``."""
        margin = getattr(self.booster, "margin", "auto")
        return default if isinstance(margin, str) else float(margin)

    @property
    def promises(self) -> tuple[Constraint, ...]:
        """What protected rows are promised, short of keeping their very outputs."""
        link, promises = self.link, list[Constraint]()
        if isinstance(link, DecisionLink) and self.booster.preserve != "outputs":
            margin = self.margin_or(KEPT_MARGIN) * (self.booster.solver == "convex")
            promises.append(
                KeepLabels(link, margin, max(self.tolerance, self.rounding))
            )
        if self.booster.max_drift:
            promises.append(MaxDrift(self.booster.max_drift, self.rounding))
        return tuple(promises)

    def score(self, head: Any, features: HostArray, y: HostArray) -> float:
        """Return the booster's score of a head."""
        task = Regression if self.kind == "values" else Classification
        scorer = get_scorer(self.booster.scoring or task.scoring)
        return float(scorer(head, features, y))

    def fix(
        self, scores: HostArray, y: HostArray, slack: float
    ) -> FixLabels | FixValues:
        """Return the promise that rows with these scores come out right."""
        link, targets = self.link, self.targets(y)
        if not isinstance(link, DecisionLink):
            return FixValues(targets - scores, targets, self.tolerance, cpu_backend(0))
        margins = np.full(len(y), max(self.margin_or(FIXED_MARGIN) - slack, 0))
        return FixLabels(link, scores, targets, margins, self.rounding, cpu_backend(0))

    def fit(
        self, rows: HostArray | None = None, *, fixes: bool = True, **settings: Any
    ) -> Any:
        """Fit a clone of the booster to some new rows, with these settings for once."""
        new, last = self.new, self.original.last
        take = slice(None) if rows is None else rows
        given = {"estimator": last.head(self.kind), "protect": self.protected.features}
        fitted = clone(self.booster).set_params(**given | settings)
        fitted._is_limited_later = self.booster.max_change_rate is not None
        samples = new.samples[take]
        try:
            fitted.fit(
                new.features[take],
                self.y[take],
                # The tokens of one text are held out together.
                groups=samples if last.layout == "tokens" else None,
                must_fix=self.fixed[samples] if fixes and self.fixed.any() else None,
            )
        except ConflictError as error:  # it names rows, which may be tokens
            error.rows = np.unique(samples[error.rows])
            error.protected_rows = np.unique(
                self.protected.owners[error.protected_rows]
            )
            raise
        del fitted._is_limited_later
        fitted._rounds = None  # it keeps no data
        own = {name: getattr(self.booster, name) for name in ("protect", *settings)}
        return fitted.set_params(**own)


def read_request(
    reader: Reader,
    twin: nn.Module,
    names: tuple[str, ...],
    data: tuple[Any, Any, Any],
    booster: Any,
    must_fix: Any,
) -> Request:
    """Run the original model on the protected, the new and any holdout ``data``.

    ``twin`` is the deep copy that takes the patch, and ``names`` are to be unfrozen.
    """
    hold: Any = Samples if names else as_loader
    old_data, new_data, holdout = hold(data[0]), hold(data[1]), data[2]
    new = reader.gather(new_data, "new")
    copy = prepare_copy(reader, twin, names, next(reader.batches(new_data, "new")))
    if not copy.last.is_plain:  # so there is training, and maybe other features
        hold = Samples
        if not names:
            old_data, new_data = hold(old_data), hold(new_data)
        new = reader.gather(new_data, "new")
    _check_is_repeatable(reader, copy, old_data)
    if new.labels is None:
        raise ValueError("val_data needs labels: last in a tuple, or as 'labels'.")
    last, config = reader.last, getattr(reader.model, "config", None)
    classify = None if booster is None else is_classifier(booster)
    kind, y = read_targets(
        new.labels, last.layer.out_features, last.link, config, classify
    )
    if booster is None:
        booster = LLBoostRegressor() if kind == "values" else LLBoostClassifier()
    if hold is Samples:
        check_settings(booster, copy.last)
    fixed = check_must_fix(must_fix, new.n_samples)
    fixed = np.zeros(new.n_samples, dtype=bool) if fixed is None else fixed

    unseen = None
    if holdout is not None:
        unseen = _stored(reader, hold(holdout), "holdout")
    # Labels, KL and max_drift need the rows; a span or squared drift does not.
    exact = (getattr(booster, "preserve", None), booster.rank) == ("outputs", None)
    if unseen or booster.max_drift is not None or (kind != "values" and not exact):
        protected = _stored(reader, old_data, "protected")
    else:
        protected = _summarised(reader, old_data, booster.device)
    if unseen:
        keys, *seen = (
            _keys(*rows)
            for rows in (
                (unseen.features, unseen.owners),
                (protected.features, protected.owners),
                (new.features, new.samples),
            )
        )
        samples = np.unique(unseen.owners)[unseen_rows(keys, *seen)]
        unseen = replace(unseen, counted=np.isin(unseen.owners, samples))
        if booster.max_change_rate is not None:
            most_changes(len(samples), booster.max_change_rate)
    rows = new_data, new, y, fixed, protected, unseen
    return Request(reader, copy, booster, kind, *rows)


def _check_is_repeatable(original: Reader, copy: Reader, data: Any) -> None:
    """Refuse at once if the first protected batch gives the copy other features."""
    first, again = (next(original.batches(data, "protected")) for _ in range(2))
    if isinstance(getattr(data, "dataset", None), IterableDataset):  # it may shuffle
        again = first
    old, new = original.read(first, "protected"), copy.read(again, "protected")
    if not are_close(new.features, old.features, original.last.eps):
        raise ValueError(
            "A copy of the model gives the protected data other outputs than the model "
            "did, so nothing can be guaranteed. Switch off random augmentation, and "
            "whatever is random in eval mode. If the model has a forward that was set "
            "on the instance, move that code to a subclass."
        )


def _stored(reader: Reader, data: Iterable[Any], purpose: str) -> Stored:
    return Stored(data, *reader.store(data, purpose))


def _summarised(reader: Reader, data: Iterable[Any], device: str) -> Stored:
    batches = reader.batches(data, "protected")
    features = (reader.read(batch, "protected").features for batch in batches)
    summary = FeatureSubspace.from_batches(features, device=device)
    return Stored(data, summary, np.zeros(0, dtype=int))


def _keys(features: HostArray, owners: HostArray) -> HostArray:
    """Return some features of each sample, too coarse to depend on its batch."""
    some = features[:, :: max(1, features.shape[1] // 64)][last_rows(owners)]
    return np.round(1024 * np.arcsinh(some))


def check_names(model: nn.Module, unfreeze: Any) -> tuple[str, ...]:
    """Return the names, each of which is that of a module with weights."""
    several = isinstance(unfreeze, Iterable) and not isinstance(unfreeze, str)
    names = list(unfreeze) if several else [unfreeze]
    modules = dict(model.named_modules(remove_duplicate=False))
    known = [name for name, module in modules.items() if _weights(module)]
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


def why_trained(last: LastLayer) -> str:
    """Begin a message with the reason that there is training, and not just a solver."""
    if last.is_plain:
        return "With unfreeze,"
    cause = "is tied to another use" if last.is_affine else "is more than an affine map"
    return f"The last layer {cause}, so it has to be trained. In training,"


def check_settings(booster: Any, last: LastLayer) -> None:
    """Refuse what only a plain last layer on unchanged features can promise."""
    keeps_labels = is_classifier(booster) and booster.preserve != "outputs"
    if booster.max_drift == 0 or not (keeps_labels or booster.max_drift):
        labels = 'keep labels with preserve="labels", or ' * is_classifier(booster)
        raise ValueError(
            f"{why_trained(last)} protected outputs cannot stay as they are. You can "
            f"{labels}give booster={type(booster).__name__}(max_drift=...) above 0."
        )
    if booster.rank is not None or booster.gamma == 0 or booster.solver != "convex":
        raise ValueError(
            f"{why_trained(last)} rank, solver and gamma=0 have no meaning: they "
            "describe a step of a plain last layer alone. Leave them out."
        )
    if getattr(booster, "new_classes", "error") != "error":
        raise ValueError(
            f"{why_trained(last)} no class can be added. Add them first, with a patch "
            "of a plain last layer."
        )


def named_weights(model: nn.Module, names: Iterable[str]) -> list[nn.Parameter]:
    """Return those modules' weights; in a PEFT model, those that its adapters save."""
    saved, modules = adapter_weights(model), map(model.get_submodule, names)
    owned = map(_weights, modules)
    return [w for own in owned for w in [w for w in own if w in saved] or own]


def adapter_weights(model: nn.Module) -> set[nn.Parameter]:
    """Return the weights of PEFT adapters, which have an adapter's name in theirs."""
    adapters = {a for m in model.modules() for a in getattr(m, "peft_config", ())}
    return {w for key, w in model.named_parameters() if adapters & set(key.split("."))}


def _weights(module: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in module.parameters() if weight.is_floating_point()]


def prepare_copy(
    original: Reader, twin: nn.Module, names: Iterable[str], batch: Batch
) -> Reader:
    """Make a deep copy ready for a patch of these modules and of its last layer.

    Return its reader. Both readers then know whether that layer is plain.
    """
    drop_shared_forwards(twin, original.model)
    for name in sorted(names):
        _save_with_adapter(twin, name)
    name = _save_with_adapter(twin, original.last.name)
    layer: Any = twin.get_submodule(name)
    last = replace(original.last, name=name, layer=layer)
    reader = copy.copy(original)
    reader.model, reader.last = twin, last.probed(partial(batch.run, twin))
    original.last = replace(original.last, is_affine=reader.last.is_affine)
    return reader


def _save_with_adapter(model: nn.Module, name: str) -> str:
    """Put a module in a PEFT model's ``modules_to_save``, unless it has an adapter.

    ``save_pretrained`` writes nothing else. PEFT wraps such a module, and runs a copy
    of it while the adapter is active. Return the name of the module that runs.
    """
    module = model.get_submodule(name)
    owner: Any = next((m for m in model.modules() if hasattr(m, "peft_config")), None)
    if owner is None or adapter_weights(model) & set(module.parameters()):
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
