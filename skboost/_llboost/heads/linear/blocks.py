"""An old and a boosted head, run side by side on blocks of stored rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from skboost._llboost.arrays.backend import Array, Backend, HostArray
from skboost._llboost.constraints.base import Outputs
from skboost._llboost.heads.linear.adapter import Opened


@dataclass(frozen=True)
class HeadPair:
    """Two heads, in a form that can be sent to a worker.

    scikit-learn runs on the host alone. So on a device each head's ``weights``, its
    coef and intercept, stand in for it, if it predicts from nothing else.
    """

    heads: tuple[Opened, Opened]
    weights: list[tuple[HostArray, HostArray]] | None

    def outputs(
        self, blocks: Iterable[Any], backend: Backend
    ) -> Iterator[tuple[Outputs, Outputs]]:
        """Yield the outputs before and after."""
        if backend.name == "cpu" or self.weights is None:
            for block in map(backend.fetch, blocks):
                runs = (
                    h.outputs(block) if self.weights is None else h.margins(block)
                    for h in self.heads
                )
                yield from zip(*runs, strict=True)
            return
        own = self.weights[0][0].dtype.name
        maps = [[backend.asarray(part, own) for part in each] for each in self.weights]
        for block in blocks:
            single = block.dtype == (backend.xp if backend.owns(block) else np).float32
            rows = backend.asarray(block, own if single else "float64")
            before, after = (_scores(rows, coef, bias, backend) for coef, bias in maps)
            yield before, after


def _scores(rows: Array, coef: Array, intercept: Array, backend: Backend) -> Outputs:
    return Outputs(backend.asarray(coef @ rows.T + intercept[:, None]))
