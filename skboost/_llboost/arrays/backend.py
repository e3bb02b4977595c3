"""Where the numerics run: an array namespace, its device and its random numbers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import array_api_compat
import numpy as np
import psutil
from numpy.typing import NDArray

Array: TypeAlias = Any  # lives on a backend's device
HostArray: TypeAlias = NDArray[Any]

# Arrays that grow with the data are cut into blocks of about this many entries.
BLOCK_ENTRIES = 2**21
# Where a Linux container finds its limit of memory, under either version of cgroups.
MEMORY_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


def on_gpu(data: Any) -> bool:
    """Tell whether ``data`` is a CuPy array or a CUDA tensor."""
    return array_api_compat.is_cupy_array(data) or (
        array_api_compat.is_torch_array(data) and data.is_cuda
    )


def off_host(data: Any) -> bool:
    """Tell whether ``data`` is an array of any library on a device of its own."""
    standard = hasattr(data, "__array_namespace__") and hasattr(data, "__dlpack__")
    return on_gpu(data) or (standard and not isinstance(data, np.ndarray | np.generic))


def to_host(data: Any) -> Any:
    """Return other libraries' arrays and tensors as NumPy's, and all else as it is."""
    if isinstance(data, np.ndarray):
        return data
    if array_api_compat.is_cupy_array(data):
        return data.get()
    if array_api_compat.is_torch_array(data):
        if data.is_floating_point() and data.element_size() < 4:
            data = data.float()  # NumPy has no bfloat16
        return data.numpy(force=True)
    return np.from_dlpack(data, device="cpu") if off_host(data) else data


def block_slices(n_items: int, entries_per_item: int) -> Iterator[slice]:
    """Cut ``range(n_items)`` so that a block holds about ``BLOCK_ENTRIES`` entries."""
    step = max(1, BLOCK_ENTRIES // max(1, entries_per_item))
    for start in range(0, n_items, step):
        yield slice(start, min(start + step, n_items))


@dataclass(frozen=True)
class Backend:
    """An array namespace on one device, with a generator that draws there.

    ``memory`` is in bytes: all that the host has, or what is free on a GPU.
    """

    name: str
    xp: Any
    device: Any
    rng: Any
    memory: int

    def owns(self, data: Any) -> bool:
        """Tell whether ``data`` is an array that lives on this device, off the host."""
        if self.name == "cpu" or type(data) is not type(self.zeros(0)):
            return False
        return data.device == self.device

    def require_memory(self, what: str, n_bytes: int, remedy: str) -> None:
        """Refuse work that needs more memory than the device has."""
        if n_bytes > self.memory:
            raise MemoryError(
                f"{what} would need about {n_bytes / 1e9:,.1f} GB, and {self.name!r} "
                f"has {self.memory / 1e9:,.1f} GB for it. {remedy}"
            )

    def fetch(self, matrix: Any) -> Any:
        """Return a matrix on the host, whether it was there or on this device."""
        return self.to_host(matrix) if self.owns(matrix) else matrix

    def adopt(self, data: Any) -> Any:
        """Return an array of this device as it is, and any other on the host."""
        tensor = array_api_compat.is_torch_array(data)
        if (
            tensor
            and on_gpu(data)
            and str(data.device) == self.name
            and data.element_size() >= 4
        ):
            return self.xp.from_dlpack(data.detach())
        return data if self.owns(data) else to_host(data)

    def asarray(self, data: Any, dtype: str = "float64") -> Array:
        """Put ``data`` on the device, in that type."""
        if self.owns(data):
            return self.xp.astype(data, getattr(self.xp, dtype), copy=False)
        return self.xp.asarray(data, dtype=getattr(self.xp, dtype), device=self.device)

    def to_host(self, array: Array) -> HostArray:
        """Fetch an array from the device."""
        return to_host(array)

    def zeros(self, *shape: int, dtype: str = "float64") -> Array:
        """Return zeros on the device."""
        return self.xp.zeros(shape, dtype=getattr(self.xp, dtype), device=self.device)

    def times(self, batch: Array, matrix: Array) -> Array:
        """Return ``batch @ matrix`` as one product, which is faster than a stack."""
        flat = self.xp.reshape(batch, (-1, batch.shape[2])) @ matrix
        return self.xp.reshape(flat, (*batch.shape[:2], -1))

    def normal(self, *shape: int) -> Array:
        """Draw standard normal float32 numbers."""
        return self.asarray(
            self.rng.standard_normal(shape, dtype=np.float32), "float32"
        )

    def chi_square(self, degrees: int, size: int) -> Array:
        """Draw the squared lengths of ``size`` normal vectors, in float32."""
        if degrees <= 0:
            return self.zeros(size, dtype="float32")
        return self.asarray(self.rng.chisquare(degrees, size), "float32")


class HostGenerator(np.random.Generator):
    """NumPy's generator, with faster normal draws: the random search's largest cost."""

    def standard_normal(self, size: tuple[int, ...], dtype: type) -> HostArray:  # type: ignore[override]
        """Use Box and Muller's transform, which vectorises as the ziggurat does not."""
        count = math.prod(size)
        bits = self.bit_generator.random_raw((count + 1) // 2).view(np.int32)
        draws: HostArray = bits.astype(dtype)
        radius, angle = draws.reshape(2, -1)
        np.abs(radius, out=radius)
        radius += 0.5
        radius *= 2.0**-31
        np.log(radius, out=radius)
        radius *= -2
        np.sqrt(radius, out=radius)
        angle *= math.pi * 2.0**-31
        cosine = np.cos(angle)
        np.sin(angle, out=angle)
        angle *= radius
        radius *= cosine
        return draws[:count].reshape(size)


def cpu_backend(seed: int) -> Backend:
    """Return NumPy as a backend."""
    limits = (path.read_text().strip() for path in MEMORY_LIMITS if path.exists())
    memory = min(
        [psutil.virtual_memory().total, *map(int, filter(str.isdigit, limits))]
    )
    return Backend("cpu", np, "cpu", HostGenerator(np.random.SFC64(seed)), memory)
