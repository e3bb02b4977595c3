"""Copies of torch models as training leaves them, and running them as they are."""

import copy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def copy_with(thing: Any, model: nn.Module) -> Any:
    """Return a deep copy of ``thing``, which holds ``model``.

    torch refuses to copy a tensor that is part of a graph, such as the last loss.
    """
    tensors = (t for module in model.modules() for t in _tensors(vars(module)))
    memo = {id(t): t.detach().clone() for t in tensors if not t.is_leaf}
    return copy.deepcopy(thing, memo)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def drop_shared_forwards(twin: nn.Module, model: nn.Module) -> None:
    """Remove each ``forward`` set on an instance that the copy shares with the model.

    Such a function calls the original's layers.
    """
    for own, other in zip(twin.modules(), model.modules(), strict=True):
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
