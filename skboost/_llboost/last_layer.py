"""Find a torch model's last linear layer, and read its inputs."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skboost._llboost.device import HostArray, to_host
from skboost._llboost.linear import make_head

_LINKS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda scores: scores,
    "softmax": lambda scores: scores.softmax(dim=1),
    "log-softmax": lambda scores: scores.log_softmax(dim=1),
    "sigmoid": torch.sigmoid,
}


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put every module in eval mode without gradients, then back in its own."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@dataclass(frozen=True)
class LastLayer:
    """A layer whose outputs are the model's, or become them through ``link``."""

    name: str
    layer: nn.Linear
    link: str | None

    def inputs(self, run: Callable[[], Any]) -> HostArray:
        """Call the model through ``run``, and return what this layer was given."""
        with _recording({self.name: self.layer}) as calls:
            run()
        given = torch.cat([inputs.flatten(1) for inputs, _ in calls[self.name]])
        return to_host(given)

    def head(self, *, classify: bool) -> Any:
        """Return the layer as a frozen head, whose classes are 0, 1, ..."""
        if self.link and not classify:
            raise ValueError(
                f"The model ends in a {self.link}, so its outputs are not affine and "
                "it cannot be boosted as a regressor. Give class indices as targets."
            )
        classes = np.arange(max(2, self.layer.out_features)) if classify else None
        return make_head(self.layer.weight, self.layer.bias, classes)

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
    linear = {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear)}
    if name is not None and name not in linear:
        raise ValueError(
            f"layer must name one of the model's nn.Linear: {list(linear)}."
        )
    with _recording(linear if name is None else {name: linear[name]}) as calls:
        output = _scores_in(run())
    quantised = any("quant" in type(m).__module__ for m in model.modules())
    hint = " Quantised layers cannot be changed: boost first." if quantised else ""
    if not calls:
        raise ValueError(
            f"No nn.Linear{f' {name!r}' if name else ''} runs in the model.{hint}"
        )
    name = list(calls)[-1]
    layer, (inputs, scores) = linear[name], calls[name][-1]

    def refuse(reason: str) -> ValueError:
        return ValueError(f"The layer {name!r} cannot be boosted: {reason}")

    if inputs.numel() != len(output) * layer.in_features:
        raise refuse(
            f"it runs per token or position (its input has the shape "
            f"{tuple(inputs.shape)}). Pool before it, so that a sample is one row."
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
    scores, output = scores.flatten(1), output.reshape(len(output), -1)
    tolerance = 8 * torch.finfo(scores.dtype).eps
    for link, function in _LINKS.items():
        if scores.shape == output.shape and torch.allclose(
            function(scores).to(output), output, rtol=tolerance, atol=tolerance
        ):
            return LastLayer(name, layer, link)
    raise refuse(
        "the model's output is not this layer's, nor its softmax or sigmoid. Name the "
        f"right one with layer=, or remove what follows it.{hint}"
    )


def _scores_in(output: Any) -> Tensor:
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
