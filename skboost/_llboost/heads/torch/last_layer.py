"""Find a torch model's last linear layer, and read its inputs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.frozen import FrozenEstimator
from torch import Tensor, nn

from skboost._llboost.arrays.backend import HostArray, block_slices, to_host
from skboost._llboost.heads.linear.models import make_head, multilabel_head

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
    """

    name: str
    layer: nn.Linear
    link: str | None
    layout: str = "samples"

    def record(self, run: Callable[[], Any]) -> tuple[HostArray, HostArray]:
        """Call the model through ``run``, and return this layer's inputs and scores."""
        inputs, scores = self.tensors(run)
        return to_host(inputs), to_host(scores)

    def tensors(self, run: Callable[[], Any]) -> tuple[Tensor, Tensor]:
        """Return the same on the model's device, with any graph."""
        with _recording({self.name: self.layer}) as calls:
            output = run()
        if not calls:
            raise ValueError(
                f"The layer {self.name!r} does not run on every batch, or a copy of "
                "the model calls the original's. Keep forward in the class, and refer "
                "to layers through self."
            )
        inputs, scores = map(torch.cat, zip(*calls[self.name], strict=True))
        if self.layout == "one token":
            picked = _picked_tokens(_LINKS[self.link](scores), scores_in(output))
            inputs, scores = inputs[picked], scores[picked]
        if self.layout != "tokens":
            inputs, scores = inputs.flatten(1), scores.flatten(1)
        return inputs, scores

    def weights(self) -> HostArray:
        """Return the weights in float64, with any bias as their last column."""
        columns = [
            to_host(w) for w in (self.layer.weight, self.layer.bias) if w is not None
        ]
        return np.column_stack(columns).astype(float)

    def scores(self, features: HostArray) -> HostArray:
        """Return the layer's own scores of these rows: (n_outputs, n_rows)."""
        blocks = block_slices(max(1, len(features)), max(self.layer.weight.shape))
        rows = (torch.tensor(features[block]).to(self.layer.weight) for block in blocks)
        return np.vstack([to_host(self.layer(each)) for each in rows]).T

    def head(self, kind: str) -> Any:
        """Return the layer as a frozen head for "values", "classes" or "labels"."""
        if self.link and kind == "values":
            raise ValueError(
                f"The model ends in a {self.link}, so its outputs are not affine and "
                "it cannot be boosted as a regressor. Give class indices as targets."
            )
        weight, bias = self.layer.weight, self.layer.bias
        if kind == "labels":
            return FrozenEstimator(multilabel_head(weight, bias))
        classes = np.arange(max(2, self.layer.out_features))
        return make_head(weight, bias, classes if kind == "classes" else None)

    def write(self, model: nn.Module, coef: HostArray, intercept: Any) -> nn.Linear:
        """Round new weights into this layer of ``model``, which is a copy."""
        layer = model.get_submodule(self.name)
        assert isinstance(layer, nn.Linear)
        with torch.no_grad():
            layer.weight.copy_(torch.tensor(coef))
            if layer.bias is not None:
                layer.bias.copy_(torch.tensor(intercept))
        return layer


def find_last_layer(
    model: nn.Module, run: Callable[[], Any], name: str | None = None
) -> LastLayer:
    """Return the last ``nn.Linear`` that ``run`` calls, or the one named, verified."""
    check_is_plain(model)
    linear = {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear)}
    if name is not None and name not in linear:
        raise ValueError(
            f"layer must name one of the model's nn.Linear: {list(linear)}."
        )
    with _recording(linear if name is None else {name: linear[name]}) as calls:
        output = scores_in(run())
    quantised = any("quant" in type(m).__module__ for m in model.modules())
    hint = " Quantised layers cannot be changed: boost first." if quantised else ""
    if any(isinstance(m, torch.jit.ScriptModule) for m in model.modules()):
        hint = " Layers in TorchScript cannot be read: boost first, and script then."
    if not calls:
        raise ValueError(
            f"No nn.Linear{f' {name!r}' if name else ''} runs in the model.{hint}"
        )
    name = list(calls)[-1]
    layer, (inputs, scores) = linear[name], calls[name][-1]

    def refuse(reason: str) -> ValueError:
        return ValueError(f"The layer {name!r} cannot be boosted: {reason}")

    if "lora_" in name or name.endswith("base_layer"):
        raise refuse(
            "it is part of a LoRA layer. Call merge_and_unload() first, or list the "
            "head in modules_to_save and not in target_modules."
        )
    if type(layer.weight) is not nn.Parameter or not layer.weight.is_floating_point():
        raise refuse(
            "its weight is quantised or computed. Boost the plain layer first."
        )
    tensors = [p.data_ptr() for _, p in model.named_parameters(remove_duplicate=False)]
    if len(calls[name]) > 1 or any(
        tensors.count(p.data_ptr()) > 1 for p in layer.parameters()
    ):
        raise refuse("it is tied to another use in the model. Give it its own weights.")
    layout = "samples"
    if inputs.numel() != len(output) * layer.in_features:
        layout = "tokens" if output.numel() == scores.numel() else "one token"
    if layout == "samples":
        scores = scores.flatten(1)
    tolerance = 8 * torch.finfo(scores.dtype).eps
    for link, function in _LINKS.items():
        linked = function(scores).to(output)
        if (
            layout == "one token"
            and linked.ndim == 3
            and linked[:, 0].numel() == output.numel()
        ):
            linked = linked[_picked_tokens(linked, output)]
        if len(linked) == len(output) and linked.numel() == output.numel():
            output = output.reshape(linked.shape)
            if torch.allclose(linked, output, rtol=tolerance, atol=tolerance):
                return LastLayer(name, layer, link, layout)
    raise refuse(
        "the model's output is not this layer's, nor its softmax or sigmoid. Name the "
        f"right one with layer=, or remove what follows it.{hint}"
    )


def check_is_plain(model: nn.Module) -> None:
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
    """Index the token of each sample whose scores the model returned."""
    misses = (scores - output.reshape(len(output), 1, -1).to(scores)).abs().amax(dim=2)
    return torch.arange(len(scores), device=scores.device), misses.argmin(dim=1)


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
