"""Seed the global generators for a while, and leave them as they were found."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

# Threads share the global generators, so they have to take turns.
_TURN = threading.RLock()


@contextmanager
def seeded(seed: int, device: Any = "cpu") -> Iterator[None]:
    """Seed Python, NumPy, and torch on the CPU and on ``device``."""
    device = torch.device(device)
    gpus = [device] if device.type == "cuda" else []
    with _TURN, torch.random.fork_rng(gpus):
        python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
        try:
            random.seed(seed)
            np.random.seed(seed)  # noqa: NPY002
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                with torch.cuda.device(gpu):
                    torch.cuda.manual_seed(seed)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002
