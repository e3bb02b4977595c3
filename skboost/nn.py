"""LLBoost for the last layer of a torch model."""

import copy
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np
from sklearn.base import clone, is_classifier
from tqdm.auto import tqdm

try:
    import torch
except ImportError as error:
    raise ImportError(
        "skboost.nn needs torch. Install the 'torch' extra: pip install \".[torch]\" "
        "in a clone of skboost."
    ) from error

from skboost._llboost.batches import as_batches, unpack
from skboost._llboost.device import HostArray, block_slices, to_host
from skboost._llboost.estimators import LLBoostClassifier, LLBoostRegressor
from skboost._llboost.feature_subspace import FeatureSubspace
from skboost._llboost.inputs import check_parameters
from skboost._llboost.last_layer import LastLayer, evaluating, find_last_layer
from skboost._llboost.probing import winners

__all__ = ["boost_model", "extract_features"]

Model = TypeVar("Model", bound=torch.nn.Module)
Booster = LLBoostClassifier | LLBoostRegressor

# Outputs count as unchanged within this share of the largest: float32's rounding.
_ROUNDING = 1e-4


def extract_features(
    model: torch.nn.Module, data: Any, *, layer: str | None = None
) -> tuple[HostArray, HostArray | None]:
    """Return the inputs of a model's last layer, and the labels.

    Parameters
    ----------
    model : torch.nn.Module
        It runs in eval mode, and is left as it was found.
    data : DataLoader, Dataset or tuple (X, y)
        Samples are tuples that end in the label, or dicts of the model's arguments
        with "labels". Loaders may shuffle.
    layer : str, default=None
        The name of the ``nn.Linear`` that gives the model's output. None is the last
        one that runs.

    Returns
    -------
    features : ndarray of shape (n_samples, n_features)
        In the order that the data gave them, and in float32 at least.
    labels : ndarray of shape (n_samples, ...) or None
        In the same order, if the data has them.

    Examples
    --------
    >>> import torch
    >>> from skboost.nn import extract_features
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
    >>> features, labels = extract_features(model, (torch.ones(3, 4), [0, 1, 1]))
    >>> features.shape, labels
    ((3, 8), array([0, 1, 1]))
    """
    with evaluating(model):
        return _gather(_Reader(model, layer).read(as_batches(data), "features"))


def boost_model(
    model: Model,
    train_data: Any,
    val_data: Any,
    *,
    booster: Booster | None = None,
    layer: str | None = None,
) -> tuple[Model, Booster]:
    """Improve a model's last layer on new data, and keep its predictions on old data.

    Parameters
    ----------
    model : torch.nn.Module
        It returns a tensor, or an object with ``logits``, and is never changed.
    train_data : DataLoader, Dataset or tuple (X, y)
        The samples to protect, as for :func:`extract_features`. Labels are optional.
    val_data : DataLoader, Dataset or tuple (X, y)
        Labelled samples that the model has not seen. Classes are indices of outputs.
    booster : LLBoostClassifier or LLBoostRegressor, default=None
        Carries the settings, and has no ``estimator`` or ``protect``. None is a
        classifier for class indices, and otherwise a regressor.
    layer : str, default=None
        As for :func:`extract_features`.

    Returns
    -------
    boosted_model : torch.nn.Module
        A copy of ``model`` in which only the last layer differs.
    fitted_booster : LLBoostClassifier or LLBoostRegressor
        A fitted clone of ``booster``, which takes extracted features. Its
        ``train_drift_`` and ``n_flips_`` are measured on the new torch layer.

    Examples
    --------
    >>> import torch
    >>> from skboost.nn import boost_model
    >>> X = torch.randn(300, 40, generator=torch.Generator().manual_seed(0))
    >>> y = X[:, :3].argmax(dim=1)
    >>> model = torch.nn.Linear(40, 3)
    >>> boosted, booster = boost_model(model, (X[:10], None), (X[10:], y[10:]))
    >>> torch.allclose(boosted(X[:10]), model(X[:10]), atol=1e-5)
    True
    >>> booster.best_score_ > booster.baseline_score_
    True
    """
    if booster is not None:
        if not isinstance(booster, Booster) or not (
            booster.estimator is None and booster.protect is None
        ):
            raise ValueError(
                "booster must be an LLBoostClassifier or LLBoostRegressor without "
                "estimator or protect: those come from model and train_data."
            )
        check_parameters(booster.get_params(deep=False))
    train_batches, reader = as_batches(train_data), _Reader(model, layer)
    with evaluating(model):
        X_val, y_val = _gather(reader.read(as_batches(val_data), "validation"))
        if y_val is None:
            raise ValueError("val_data needs labels: last in a tuple, or as 'labels'.")
        last = reader.last
        booster = _default_booster(y_val, last) if booster is None else clone(booster)
        if is_classifier(booster) and y_val.shape[1:] == (1,):
            y_val = y_val[:, 0]
        booster.set_params(estimator=last.head(classify=is_classifier(booster)))

        def train_features(purpose: str) -> Iterator[HostArray]:
            return (features for features, _ in reader.read(train_batches, purpose))

        protect: HostArray | FeatureSubspace
        rows: Iterable[HostArray]
        # Labels and KL need the rows themselves; a span or squared drift does not.
        exact = (getattr(booster, "preserve", None), booster.rank) == ("outputs", None)
        if is_classifier(booster) and not exact:
            protect = X = np.vstack(list(train_features("protected")))
            rows = (X[block] for block in block_slices(*X.shape))
        else:
            protect = FeatureSubspace.from_batches(
                train_features("protected"), device=booster.device
            )
            rows = train_features("check")
        booster.set_params(protect=protect).fit(X_val, y_val).set_params(protect=None)

    boosted = copy.deepcopy(model)
    new = last.write(boosted, booster.coef_, booster.intercept_)
    with evaluating(model):
        _verify(booster, last.layer, new, rows)
    return boosted, booster


class _Reader:
    """Runs a model on batches; the first batch shows which layer is last."""

    last: LastLayer

    def __init__(self, model: torch.nn.Module, layer: str | None) -> None:
        self.model, self.name = model, layer

    def read(
        self, batches: Iterable[Any], purpose: str
    ) -> Iterator[tuple[HostArray, Any]]:
        """Yield each batch's features and labels."""
        batch = None
        for batch in tqdm(
            batches, desc=f"LLBoost, {purpose}", unit="batch", leave=False
        ):
            if not hasattr(self, "last"):
                self.last = find_last_layer(self.model, self._call(batch)[0], self.name)
            run, labels = self._call(batch)
            features = self.last.inputs(run)
            if not np.isfinite(features).all():
                raise ValueError(f"The {purpose} data gives NaN or infinite features.")
            yield features, labels
        if batch is None:
            raise ValueError(f"The {purpose} data is empty.")

    def _call(self, batch: Any) -> tuple[Any, Any]:
        args, kwargs, labels = unpack(batch, self.model)
        return partial(self.model, *args, **kwargs), labels


def _gather(
    batches: Iterable[tuple[HostArray, Any]],
) -> tuple[HostArray, HostArray | None]:
    features, labels = zip(*batches, strict=True)
    if labels[0] is None:
        return np.vstack(features), None
    return np.vstack(features), np.concatenate([to_host(part) for part in labels])


def _default_booster(y: HostArray, last: LastLayer) -> Booster:
    if last.layer.out_features == 1:
        classify = y.dtype.kind not in "fiu" or bool(np.isin(y, (0, 1)).all())
    else:
        classify = y.size == len(y)
    return LLBoostClassifier() if classify else LLBoostRegressor()


def _verify(
    booster: Booster,
    old: torch.nn.Linear,
    new: torch.nn.Linear,
    rows: Iterable[HostArray],
) -> None:
    """Measure the guarantee on the real layer, and warn if its rounding broke it."""
    drift, largest, n_flips = 0.0, 0.0, 0
    for features in rows:
        inputs = torch.tensor(features).to(old.weight)
        before, after = (to_host(layer(inputs)) for layer in (old, new))
        drift = max(drift, float(np.abs(after - before).max()))
        largest = max(largest, float(np.abs(before).max()))
        n_flips += int(np.sum(winners(after) != winners(before)))
    broken = []
    exact = booster.spectrum_ is not None and booster.rank_ == len(booster.spectrum_)
    if exact and drift > _ROUNDING * largest:
        broken.append(f"moves a protected output by {drift:.3g}")
    if isinstance(booster, LLBoostClassifier):
        if n_flips > (booster.n_flips_ or 0):
            broken.append(f"flips {n_flips} protected label(s)")
        booster.n_flips_ = n_flips
    booster.train_drift_ = drift
    if broken:
        warnings.warn(
            f"Rounding the boosted layer to {old.weight.dtype} {' and '.join(broken)}. "
            "For the guarantee, run the model in a higher precision.",
            UserWarning,
            stacklevel=3,
        )
