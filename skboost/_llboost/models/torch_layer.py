"""A torch model's last linear layer: finding it, reading its inputs, and writing it.

Forward hooks record the layers as the model runs. ``boost_model`` and the adapter of
skorch nets call this. It imports torch, so they import it only when needed.
"""

import copy
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.frozen import FrozenEstimator
from torch import Tensor, nn
from torch.nn.functional import linear

from skboost._llboost.models.linear_models import make_head, multilabel_head
from skboost._utils.backend import HostArray, to_host
from skboost._utils.blocks import block_slices

_LINKS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda scores: scores,
    "softmax": lambda scores: scores.softmax(dim=-1),
    "log-softmax": lambda scores: scores.log_softmax(dim=-1),
    "sigmoid": torch.sigmoid,
}


@dataclass(frozen=True)
class LastLayer:
    """A layer whose outputs are the model's, or become them through ``link``.

    Its ``layout`` is "samples" if it runs once a sample. Otherwise it runs once a
    token, and the model returns all "tokens", or picks "one token" of each sample.

    ``dtype`` is that of its scores, which under autocast is not that of its weights.
    ``eps`` is the relative rounding of the least precise linear layer in the model.

    ``probed`` sets the last two fields. A layer ``is_shared`` if the rest of the model
    uses its weights too, so that its inputs move with them. It ``is_affine`` unless a
    subclass, a hook or a parametrisation makes it more than ``x @ weight.T + bias``.
    Nothing is known about the inside of such a layer. So its scores serve as the
    features, and the head on top of them is the identity.
    """

    name: str
    layer: nn.Linear
    link: str | None
    layout: str
    dtype: torch.dtype
    eps: float
    is_shared: bool = False
    is_affine: bool = True

    @property
    def is_plain(self) -> bool:
        """Whether a linear solver's weights can simply be written into the layer."""
        return self.is_affine and not self.is_shared

    @property
    def is_half(self) -> bool:
        """Whether the model computes in 16 bits, by its weights or by autocast."""
        return self.eps > 1e-4

    def record(self, run: Callable[[], Any]) -> tuple[HostArray, HostArray]:
        """Return the layer's inputs and scores, over all its calls within ``run``.

        Their shapes are (n_rows, n_features) and (n_rows, n_outputs).
        """
        inputs, scores = (
            to_host(torch.cat([call.reshape(-1, call.shape[-1]) for call in calls]))
            for calls in zip(*self._calls(run)[0], strict=True)
        )
        return inputs, scores

    def tensors(self, run: Callable[[], Any]) -> tuple[Tensor, Tensor]:
        """Return a batch's features and scores, on the device and with any graph.

        Their shapes are (n_samples, n_features) and (n_samples, n_outputs), with the
        axes of the tokens in between if the layout is "tokens". Every batch is checked,
        for what follows the layer may act on a few rows only.
        """
        calls, output = self._calls(run)
        if (rows := self._rows_of_output(scores_in(output), *calls[-1])) is None:
            raise ValueError(
                f"For some samples the model's output is not that of the layer "
                f"{self.name!r}. Remove what follows it, such as a clamp or a mask."
            )
        return rows if self.is_affine else (rows[1], rows[1])

    def probed(self, run: Callable[[], Any]) -> Self:
        """Find out what a change of the weights does, by trying one and undoing it.

        Call this on a copy only. Its class and its hooks do not tell: a subclass may
        be plain, and any ``forward`` may read a plain layer's weights.
        """
        weights, random = list(self.layer.parameters()), torch.Generator("cpu")
        start, inputs = snapshot(weights), []
        affine = isinstance(self.layer.weight, nn.Parameter)
        for size in (1, 0):  # the second round puts the weights back
            for weight, old in zip(weights, start, strict=True):
                noise = torch.randn(old.shape, generator=random, device="cpu").to(old)
                weight.detach().copy_(old + size * (old.abs().mean() + 0.01) * noise)
            written = self.weights()
            features, scores = self.record(run)
            inputs.append(features)
            affine = (
                affine
                and features.shape[1] == self.layer.in_features
                and np.array_equal(written, self.weights())  # forward may clip them
                and are_close(self.scores(features).T, scores, self.eps)
            )
        shared = self.is_shared or not are_close(inputs[0], inputs[1], self.eps)
        return replace(self, is_shared=shared, is_affine=affine)

    def weights(self) -> HostArray:
        """Return the weights in float64: (n_outputs, n_features + has_bias)."""
        columns = [to_host(w) for w in self._parameters() if w is not None]
        return np.column_stack(columns).astype(float)

    def split(self, weights: HostArray) -> tuple[HostArray, HostArray]:
        """Return the matrix and the bias of such weights. Without a bias, ignore it."""
        return weights[:, : self.layer.in_features], weights[:, -1]

    def scores(self, features: HostArray) -> HostArray:
        """Return these rows' scores, rounded as the layer does: (n_outputs, n_rows)."""
        weight, bias = self._parameters()
        weight = weight.to(self.dtype)
        bias = None if bias is None else bias.to(self.dtype)
        blocks = block_slices(max(1, len(features)), max(weight.shape))
        rows = (torch.tensor(features[block]).to(weight) for block in blocks)
        with torch.autocast("cuda" if weight.is_cuda else "cpu", enabled=False):
            return np.vstack([to_host(linear(each, weight, bias)) for each in rows]).T

    def head(self, kind: str) -> Any:
        """Return the layer as a frozen head for "values", "classes" or "labels"."""
        if self.link and kind == "values":
            raise ValueError(
                f"The model ends in a {self.link}, so its outputs are not affine and "
                "it cannot be boosted as a regressor. Give class indices as targets."
            )
        weight, bias = self._parameters()
        if kind == "labels":
            return FrozenEstimator(multilabel_head(weight, bias))
        classes = np.arange(max(2, self.layer.out_features))
        return make_head(weight, bias, classes if kind == "classes" else None)

    def write(self, model: nn.Module, coef: HostArray, intercept: Any) -> None:
        """Round new weights into this layer of ``model``, which is a copy."""
        layer: Any = model.get_submodule(self.name)
        layer.weight.detach().copy_(torch.tensor(coef))
        if layer.bias is not None:
            layer.bias.detach().copy_(torch.tensor(intercept))

    def _parameters(self) -> tuple[Any, Any]:
        """Return the head's weight, and its bias or None."""
        if self.is_affine:
            return self.layer.weight, self.layer.bias
        return torch.eye(self.layer.out_features, dtype=self.dtype), None

    def _calls(self, run: Callable[[], Any]) -> tuple[list[tuple[Tensor, Tensor]], Any]:
        """Return the inputs and scores of each call of the layer, and run's result."""
        with _recording({self.name: self.layer}) as calls:
            output = run()
        if not calls:
            raise ValueError(
                f"The layer {self.name!r} does not run on every batch, or a copy of "
                "the model calls the original's. Keep forward in the class, and refer "
                "to layers through self."
            )
        return calls[self.name], output

    def _rows_of_output(
        self, output: Tensor, inputs: Tensor, scores: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """Return the inputs and scores that make the model's output, if any do."""
        link = _LINKS[self.link]
        if self.layout == "one token":
            if scores.ndim != 3 or scores[:, 0].numel() != output.numel():
                return None
            picked = _picked_tokens(link(scores), output)
            inputs, scores = inputs[picked], scores[picked]
        if self.layout != "tokens":
            inputs, scores = inputs.flatten(1), scores.flatten(1)
        if scores.numel() != output.numel():
            return None
        linked = link(scores.detach()).to(output).reshape(output.shape)
        room = 8 * torch.finfo(self.dtype).eps
        same = torch.allclose(linked, output, room, room, equal_nan=True)
        return (inputs, scores) if same else None


def are_close(values: HostArray, wanted: HostArray, eps: float) -> bool:
    """Tell whether two arrays differ only by the rounding of the largest entry."""
    room = max(2 * eps, 1e-4) * np.abs(wanted).max(initial=0)
    return values.shape == wanted.shape and np.allclose(values, wanted, 0, room)


def find_last_layer(
    model: nn.Module, run: Callable[[], Any], name: str | None = None
) -> LastLayer:
    """Return the last ``nn.Linear`` that ``run`` calls, or the one named, verified."""
    check_is_readable(model)
    layers = {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear)}
    if name is not None and name not in layers:
        raise ValueError(
            f"layer must name one of the model's nn.Linear: {list(layers)}."
        )
    with _recording(layers) as calls:
        output = scores_in(run())
    quantised = any("quant" in type(m).__module__ for m in model.modules())
    hint = " Quantised layers cannot be changed: boost first." if quantised else ""
    if any(isinstance(m, torch.jit.ScriptModule) for m in model.modules()):
        hint = " Layers in TorchScript cannot be read: boost first, and script then."
    if not calls or name not in (None, *calls):
        raise ValueError(
            f"No nn.Linear{f' {name!r}' if name else ''} runs in the model.{hint}"
        )
    name = name or list(calls)[-1]
    layer, (inputs, scores) = layers[name], calls[name][-1]

    def refuse(reason: str) -> ValueError:
        return ValueError(f"The layer {name!r} cannot be boosted: {reason}")

    if "lora_" in name or name.endswith("base_layer"):
        raise refuse(
            "it is part of a LoRA layer. Call merge_and_unload() first, or list the "
            "head in modules_to_save and not in target_modules."
        )
    addresses = [weight.data_ptr() for weight in model.parameters()]
    for weight in layer.parameters():
        if type(weight) is not nn.Parameter or not weight.is_floating_point():
            raise refuse("its weight is quantised. Boost the plain layer first.")
        if addresses.count(weight.data_ptr()) > 1:  # a copy would not share it
            raise refuse("it is tied through .data. Tie the Parameter itself.")
    layout = "samples"
    if inputs.numel() != len(output) * layer.in_features:
        layout = "tokens" if output.numel() == scores.numel() else "one token"
    eps = max(torch.finfo(each[-1][1].dtype).eps for each in calls.values())
    runs_twice = len(calls[name]) > 1
    for link in _LINKS:
        last = LastLayer(name, layer, link, layout, scores.dtype, eps, runs_twice)
        if last._rows_of_output(output, inputs, scores) is not None:
            return last
    raise refuse(
        "the model's output is not this layer's, nor its softmax or sigmoid. Name the "
        f"right one with layer=, or remove what follows it.{hint}"
    )


def check_is_readable(model: nn.Module) -> None:
    """Refuse a model whose layers cannot be read or copied."""
    if isinstance(model, torch.jit.ScriptModule):
        raise ValueError(
            "A TorchScript model cannot be boosted, for its layers cannot be read. "
            "Boost the nn.Module that it was made from, and script that again."
        )
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError(
            "Some of the model's weights are offloaded, so it cannot be copied. Load "
            "it whole on one device, without device_map."
        )


def _picked_tokens(scores: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
    """Index the token of each sample whose scores the model returned.

    The shapes are (n_samples, n_tokens, n_outputs) and (n_samples, n_outputs).
    """
    errors = scores - output.reshape(len(scores), 1, -1).to(scores)
    distances = errors.abs().amax(dim=2)
    return torch.arange(len(scores), device=scores.device), distances.argmin(dim=1)


def scores_in(output: Any) -> Tensor:
    """Return the tensor in what a model returned."""
    output = output.get("logits", output) if isinstance(output, Mapping) else output
    output = getattr(output, "logits", output)
    output = output[0] if isinstance(output, tuple) else output
    if not isinstance(output, Tensor):
        raise ValueError(
            f"The model returns a {type(output).__name__}; it must return a tensor, or "
            "an object with .logits."
        )
    return torch.atleast_1d(output)


@contextmanager
def _recording(
    layers: dict[str, nn.Linear],
) -> Iterator[dict[str, list[tuple[Tensor, Tensor]]]]:
    """Collect the layers' inputs and outputs, in the order of their last calls."""
    calls: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def hook(name: str) -> Callable[..., None]:
        def record(_: Any, args: Any, kwargs: Any, output: Tensor) -> None:
            # Copies, because a later step may work in place.
            call = (*args, *kwargs.values())[0].clone(), output.clone()
            calls[name] = [*calls.pop(name, []), call]

        return record

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(
                layer.register_forward_hook(hook(name), with_kwargs=True)
            )
        yield calls


def copy_with(owner: Any, model: nn.Module) -> Any:
    """Return a deep copy of ``owner``, which is ``model`` or holds it.

    torch refuses to copy a tensor that is part of a graph, such as the last loss.
    """
    tensors = (t for module in model.modules() for t in _tensors(vars(module)))
    memo = {id(t): t.detach().clone() for t in tensors if not t.is_leaf}
    return copy.deepcopy(owner, memo)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def drop_shared_forwards(copied: nn.Module, model: nn.Module) -> None:
    """Remove each ``forward`` set on an instance that the copy shares with the model.

    Such a function calls the original's layers.
    """
    for own, other in zip(copied.modules(), model.modules(), strict=True):
        if vars(own).get("forward", own) is vars(other).get("forward"):
            del own.forward


@contextmanager
def evaluating(*models: nn.Module) -> Iterator[None]:
    """Put every module in eval mode without gradients, then back in its own."""
    modes = {module: module.training for model in models for module in model.modules()}
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        # Compiled code would skip the hooks that read a layer.
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            for model in models:
                model.eval()
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode


def snapshot(weights: Sequence[Tensor]) -> list[Tensor]:
    """Return copies of the weights, for ``assign`` to put back."""
    return [weight.detach().clone() for weight in weights]


def assign(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Round each of the values into its tensor."""
    for target, value in zip(targets, values, strict=True):
        target.detach().copy_(value)
