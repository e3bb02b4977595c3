"""What becomes of each setting of the user's skorch net. docs/star.md has the table."""

from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from skorch import NeuralNet, callbacks
from skorch.callbacks.scoring import ScoringBase
from skorch.dataset import Dataset, ValidSplit
from torch.utils.data import DataLoader, Subset

from skboost._star.hull import Array
from skboost._star.rows import Rows
from skboost._warnings import warn

# The last three only make a DataLoader faster, and batches here are slices in memory.
LOADER_OPTIONS = {
    *("batch_size", "shuffle", "drop_last"),
    *("num_workers", "pin_memory", "persistent_workers"),
}
CHECKPOINTS = callbacks.Checkpoint, callbacks.TrainEndCheckpoint


def prepare(net: Any, sizes: dict[str, int], *, snapshots: bool) -> NeuralNet:
    """Return a quiet, unfitted copy with these ``sizes``, or say what is amiss."""
    _refuse_unsupported(net)
    if net.initialized_ and not isinstance(net.module, torch.nn.Module):
        warn(
            "The net is already fitted, but its members will start afresh. To start "
            "from its weights, pass module=net.module_; to keep it as a member, pass "
            "members=[FrozenEstimator(net)]."
        )
    net = clone(net)
    if net.get_params_for("iterator_valid").get("shuffle"):
        warn("iterator_valid__shuffle is left out: predictions keep the rows' order.")
        net.iterator_valid__shuffle = False
    net.verbose = 0
    net.callbacks__print_log = None
    for name, callback in _callbacks(net):
        if isinstance(callback, CHECKPOINTS):
            reason = "members would overwrite each other's files. Pickle the ensemble"
        elif snapshots and isinstance(callback, callbacks.LRScheduler):
            reason = (
                "snapshots follow cosine cycles. Use members='independent' to keep it"
            )
        else:
            continue
        warn(f"The net's {type(callback).__name__} is left out: {reason}.")
        for key in net.get_params_for(f"callbacks__{name}"):
            delattr(net, f"callbacks__{name}__{key}")
        setattr(net, f"callbacks__{name}", None)
    if _is_default_split(net.train_split) and not _watches_validation(net):
        warn(
            "skorch's default train_split would hold out 20% of the rows, which no "
            "callback watches, so all rows are used. Pass train_split=None to silence "
            "this, or ValidSplit(0.2) to hold them out."
        )
        net.train_split = None
    net.device = net.device or "cpu"
    return net.set_params(**sizes)


def has_scheduler(net: NeuralNet) -> bool:
    """Tell whether a callback sets the learning rate."""
    return any(isinstance(c, callbacks.LRScheduler) for _, c in _callbacks(net))


def split_rows(net: NeuralNet, X: Rows, y: Array, weight: Array) -> tuple[Array, Array]:
    """Return the training and validation rows of ``train_split`` that have weight."""
    if not net.train_split:
        return np.flatnonzero(weight), np.arange(0)
    parts = net.train_split(Dataset(X, y), y)
    if not all(isinstance(part, Subset) for part in parts):
        raise ValueError(
            "train_split must choose among the rows of X. Add your validation rows to "
            "X, and use ValidSplit(sklearn.model_selection.PredefinedSplit(...))."
        )
    train, valid = (np.asarray(part.indices) for part in parts)
    if max(train.max(), valid.max()) >= len(y):
        raise ValueError(
            "train_split names more rows than there are. With cv it splits each fold's "
            "training rows: use a share, such as ValidSplit(0.2)."
        )
    train, valid = train[weight[train] > 0], valid[weight[valid] > 0]
    if not len(train) or not len(valid):
        raise ValueError(
            "One side of train_split has no row with a sample_weight above zero."
        )
    return train, valid


def _refuse_unsupported(net: Any) -> None:
    if not isinstance(net, NeuralNet):
        raise ValueError(
            f"estimator must be a skorch net or None, got {type(net).__name__}. Wrap a "
            "torch module in skorch's NeuralNetRegressor or NeuralNetClassifier."
        )
    rows = "transform X beforehand, or inside the module"
    options = {
        *net.get_params_for("iterator_train"),
        *net.get_params_for("iterator_valid"),
    }
    overridden = [
        name
        for name in (
            "infer",
            "fit_loop",
            "get_dataset",
            "get_iterator",
            "predict_proba",
        )
        if not getattr(type(net), name).__module__.startswith("skorch.")
    ]
    own = [callback for _, callback in _callbacks(net)]
    for found, what, remedy in (
        (
            any(isinstance(c, callbacks.LoadInitState) for c in own),
            "LoadInitState",
            "load the weights into a module, and pass that instance as module",
        ),
        (
            any(isinstance(c, callbacks.Checkpoint) and c.load_best for c in own),
            "Checkpoint(load_best=True)",
            "use EarlyStopping(load_best=True)",
        ),
        (net.dataset is not Dataset, "a custom dataset", rows),
        (
            {net.iterator_train, net.iterator_valid} != {DataLoader},
            "a custom iterator",
            rows,
        ),
        (
            options - LOADER_OPTIONS,
            f"the loader options {sorted(options - LOADER_OPTIONS)}",
            rows,
        ),
        (overridden, f"a net that overrides {overridden}", "move that into the module"),
        (
            callable(net.predict_nonlinearity),
            "predict_nonlinearity",
            "move it into the module",
        ),
        (
            getattr(net, "threshold", 0.5) != 0.5,
            "a threshold",
            "wrap the ensemble in FixedThresholdClassifier",
        ),
    ):
        if found:
            raise ValueError(f"Star ensembles do not support {what}: {remedy}.")


def _callbacks(net: NeuralNet) -> list[tuple[str, Any]]:
    """Return the user's own callbacks, by skorch's names for them."""
    if not net.callbacks or net.callbacks == "disable":
        return []
    defaults = dict(net.get_default_callbacks())
    named = clone(net).initialize_callbacks().callbacks_
    return [(name, callback) for name, callback in named if name not in defaults]


def _is_default_split(split: Any) -> bool:
    return isinstance(split, ValidSplit) and isinstance(split.cv, int) and split.cv == 5


def _watches_validation(net: NeuralNet) -> bool:
    return any(
        "valid" in str(getattr(callback, "monitor", ""))
        or (isinstance(callback, ScoringBase) and not callback.on_train)
        for _, callback in _callbacks(net)
    )
