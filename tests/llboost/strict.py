"""array-api-strict's second device, whose arrays refuse to mix with the host's."""

from contextlib import nullcontext

import array_api_strict
import numpy as np

from skboost._utils import backend

DEVICE = array_api_strict.Device("device1")


class StrictBackend(backend.Backend):
    def to_host(self, array):
        assert array.device == self.device
        on_host = array.to_device(array_api_strict.Device("CPU_DEVICE"))
        return np.from_dlpack(on_host).copy()  # as CuPy's get does


def open_strict(_, seed):
    rng = backend.cpu_backend(seed).rng
    return nullcontext(StrictBackend("device1", array_api_strict, DEVICE, rng, 2**40))
