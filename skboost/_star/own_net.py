"""A user's skorch net: its settings, what its module gives, and the fitted member.

``prepare`` keeps, leaves out or refuses each setting of the net, and docs/star.md has
the table. ``find_interface`` learns the forms of the module's output and of the
criterion's input by running the module. ``ModuleMember`` predicts with the trained
module. ``procedure`` and ``own_training`` call them.
"""

import contextlib
import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from sklearn.utils import gen_batches
from skorch import NeuralNet, NeuralNetClassifier, callbacks
from skorch.callbacks.scoring import ScoringBase
from skorch.dataset import Dataset, ValidSplit
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

from skboost._star.members import Coding, Member, PredictsClasses, PredictsValues
from skboost._star.rows import Array, RowArrays, map_parts, parts, take_rows
from skboost._star.torch_modules import (
    FoldAverage,
    as_input,
    first_output,
    probe,
    to_common,
)
from skboost.exceptions import warn

# The last three only make a DataLoader faster, and batches here are slices in memory.
LOADER_OPTIONS = {
    *("batch_size", "shuffle", "drop_last"),
    *("num_workers", "pin_memory", "persistent_workers"),
}
# Star trains and predicts in loops of its own, which would bypass an override of these.
FIXED_METHODS = "infer", "fit_loop", "get_dataset", "get_iterator", "predict_proba"
CHECKPOINTS = callbacks.Checkpoint, callbacks.TrainEndCheckpoint


def prepare(net: Any, sizes: dict[str, int], *, snapshots: bool) -> NeuralNet:
    """Return a quiet, unfitted copy with these ``sizes``, or say what is amiss."""
    _refuse_unsupported(net)
    if net.initialized_ and not isinstance(net.module, nn.Module):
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


def split_rows(
    net: NeuralNet, X: RowArrays, y: Array, weight: Array
) -> tuple[Array, Array]:
    """Return the training and validation rows of ``train_split`` that have weight."""
    if not net.train_split:
        return np.flatnonzero(weight), np.arange(0)
    sides = net.train_split(Dataset(X, y), y)
    if not all(isinstance(part, Subset) for part in sides):
        raise ValueError(
            "train_split must choose among the rows of X. Add your validation rows to "
            "X, and use ValidSplit(sklearn.model_selection.PredefinedSplit(...))."
        )
    train, valid = (np.asarray(part.indices) for part in sides)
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
    """Raise for a setting that would change the result, and that Star cannot keep."""
    if not isinstance(net, NeuralNet):
        raise ValueError(
            f"estimator must be a skorch net or None, got {type(net).__name__}. Wrap a "
            "torch module in skorch's NeuralNetRegressor or NeuralNetClassifier."
        )
    options = {
        *net.get_params_for("iterator_train"),
        *net.get_params_for("iterator_valid"),
    } - LOADER_OPTIONS
    modules = {name: getattr(type(net), name).__module__ for name in FIXED_METHODS}
    overridden = [name for name, m in modules.items() if not m.startswith("skorch.")]
    own = [callback for _, callback in _callbacks(net)]
    remedy = "transform X beforehand, or inside the module"
    if net.dataset is not Dataset:
        what = "a custom dataset"
    elif {net.iterator_train, net.iterator_valid} != {DataLoader}:
        what = "a custom iterator"
    elif options:
        what = f"the loader options {sorted(options)}"
    elif overridden:
        what, remedy = f"a net that overrides {overridden}", "move that into the module"
    elif callable(net.predict_nonlinearity):
        what, remedy = "predict_nonlinearity", "move it into the module"
    elif getattr(net, "threshold", 0.5) != 0.5:
        what, remedy = "a threshold", "wrap the ensemble in FixedThresholdClassifier"
    elif any(isinstance(c, callbacks.LoadInitState) for c in own):
        what, remedy = "LoadInitState", "load the weights into a module, and pass that"
    elif any(isinstance(c, callbacks.Checkpoint) and c.load_best for c in own):
        what, remedy = "Checkpoint(load_best=True)", "use EarlyStopping(load_best=True)"
    else:
        return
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


@dataclass(frozen=True)
class ModuleInterface:
    """The dtypes and forms that a net's module and criterion work with.

    ``gives`` is the form of the module's output, and ``expects`` that of the
    criterion's input. ``output_shape`` is the shape of the output for one row.
    """

    input_dtype: Any
    output_dtype: torch.dtype
    gives: str
    expects: str
    output_shape: tuple[int, ...]

    def targets(self, y: Array) -> Tensor:
        """Return ``y`` in the dtype and shape that the criterion needs."""
        if self.expects in ("logits", "probabilities"):
            return torch.tensor(y, dtype=torch.int64)
        # Any other shape would broadcast in the loss, and train on nonsense.
        return as_input(y, self.output_dtype).reshape(-1, *self.output_shape)


def find_interface(net: NeuralNet, X: RowArrays, coding: Coding) -> ModuleInterface:
    """Learn the interface of an initialised net by running it on a few rows."""
    dtype, output = probe(net, X)
    if not isinstance(output, Tensor):
        raise ValueError(
            f"The module returns a {type(output).__name__}. Return a tensor, or a "
            "tuple that starts with one."
        )
    width = output[0].numel()
    binary = coding.classes is not None and coding.n_outputs == 2
    if width != coding.n_outputs and not (binary and width == 1):
        what = "target(s)" if coding.classes is None else "class(es)"
        raise ValueError(
            f"The module has {width} output(s), but y has {coding.n_outputs} {what}. "
            "Resize its last layer, or name the parameter that does in n_outputs_param."
        )
    gives = expects = "values"
    if coding.classes is not None:
        gives, expects = _classifier_forms(net, output.reshape(len(output), -1))
    return ModuleInterface(dtype, output.dtype, gives, expects, tuple(output.shape[1:]))


def _classifier_forms(net: NeuralNet, output: Tensor) -> tuple[str, str]:
    """Return the forms that the module gives and that the criterion expects."""
    criterion = net.criterion_
    if output.shape[1] == 1:
        # Values between 0 and 1 could be either; the criterion or last layer tells.
        last = list(net.module_.modules())[-1]
        squashed = isinstance(criterion, nn.BCELoss) or isinstance(last, nn.Sigmoid)
        in_range = 0 <= output.min() <= output.max() <= 1
        gives = "probability" if squashed and in_range else "logit"
    else:
        sums_to_one = bool((output.sum(dim=1) - 1).abs().max() < 1e-3)
        gives = "probabilities" if sums_to_one and output.min() >= 0 else "logits"
    if isinstance(criterion, nn.NLLLoss):
        # NeuralNetClassifier takes the log itself; a bare NeuralNet does not.
        takes_log = isinstance(net, NeuralNetClassifier)
        return gives, "probabilities" if takes_log else "logits"
    if isinstance(criterion, nn.CrossEntropyLoss):
        return gives, "logits"
    if not isinstance(criterion, nn.BCELoss | nn.BCEWithLogitsLoss):
        return gives, gives
    if output.shape[1] > 1:
        raise ValueError(
            f"{type(criterion).__name__} needs a module with one output. With one for "
            "each class, use CrossEntropyLoss."
        )
    return gives, "probability" if isinstance(criterion, nn.BCELoss) else "logit"


@dataclass(eq=False, repr=False)
class ModuleMember(Member):
    """A trained module, kept on the CPU so that it loads anywhere.

    It takes ``dtype``, gives ``form``, and predicts on ``device`` where that is there.
    """

    module: nn.Module
    form: str
    dtype: Any
    batch_size: int
    device: str

    def run(self, X: Any) -> Array:
        """Return the outputs for rows of numbers."""
        device = torch.device(self.device)
        if device.type == "cuda" and (device.index or 0) < torch.cuda.device_count():
            module = copy.deepcopy(self.module).to(device)
            return self._run(module, X, self.dtype, device)
        # In float32, a row's output depends slightly on the rest of its batch. Tables
        # are cheap enough to keep the user's float64, unless the module casts inside.
        if not isinstance(X, dict) and X.dtype == np.float64 and X.ndim == 2:
            dtype = torch.float64 if self.dtype.is_floating_point else self.dtype
            with contextlib.suppress(RuntimeError):
                return self._run(copy.deepcopy(self.module).double(), X, dtype, "cpu")
        return self._run(self.module, X, self.dtype, "cpu")

    @torch.no_grad()
    def _run(self, module: nn.Module, X: RowArrays, dtype: Any, device: Any) -> Array:
        outputs = []
        for batch in gen_batches(len(parts(X)[0]), self.batch_size):
            rows = as_input(take_rows(X, batch), dtype)
            rows = map_parts(lambda part: part.to(device), rows)
            output = module(**rows) if isinstance(rows, dict) else module(rows)
            outputs.append(first_output(output))
        return to_common(torch.cat(outputs), self.form).cpu().numpy()


class MemberRegressor(PredictsValues, ModuleMember):
    """One of the user's nets in a Star regressor."""


class MemberClassifier(PredictsClasses, ModuleMember):
    """One of the user's nets in a Star classifier."""


def average_folds(members: Sequence[ModuleMember], mix: str) -> ModuleMember:
    """Return one member in place of its nets in all the folds."""
    if len(members) == 1:
        return members[0]
    module = FoldAverage([m.module for m in members], [m.form for m in members], mix)
    form = "values" if mix == "values" else "logits"
    return replace(members[0], module=module.eval(), form=form)
